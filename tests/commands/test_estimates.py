"""What `inspect` expects a search to take."""

import io
import re

import pytest
from building import noise, space_of
from rich.console import Console
from torch import nn

import automl
from automl.commands.estimates import estimate_search
from automl.config.section import with_settings
from automl.reporting.inspection import print_inspection
from automl.training.recipe import Recipe
from automl.workers.workload import plan_workload


def test_the_estimate_grows_with_the_work_up_to_the_time_limit(tiny_job):
    space, task, job = space_of(tiny_job, search={"patience": None})

    def seconds(episodes, limit=None):
        own = with_settings(job, {"search.episodes": episodes, "time_limit": limit})
        return estimate_search(plan_workload(own, task, space, Recipe(job.finetune)), 0, 0).seconds

    assert seconds(10**6) > 5 * seconds(12)
    assert seconds(10**8, limit=30.0) <= 30


def test_inspect_counts_recovery():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    none, long = (
        automl.inspect(model, noise(8), compress=["bits"], finetune={"recovery": steps})
        for steps in (0, 10**9)
    )
    assert (none["effort"]["finetune_steps"], long["effort"]["finetune_steps"]) == (0, 10**9)
    assert long["estimate"]["seconds"] > 5 * none["estimate"]["seconds"]


def test_the_memory_includes_what_a_step_of_training_keeps():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def peak(**finetune):
        facts = automl.inspect(
            model, noise(8), compress=["bits"], effort="quick", finetune=finetune
        )
        return facts["estimate"]["bytes"]

    kept = 4 * (8 + 16 + 16 + 8) * 2**20
    assert peak(steps=9, batch_size=2**20) - peak(steps=0) == pytest.approx(kept, rel=0.01)


def test_inspect_keeps_to_the_efforts_own_time(monkeypatch):
    monkeypatch.setattr("automl.searching.deadline._ALLOWANCE", 1)
    monkeypatch.setattr("automl.searching.deadline._TIMES_THE_FIRST", 0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    def seconds(**finetune):
        facts = automl.inspect(model, noise(8), compress=["bits"], finetune=finetune)
        return facts["estimate"]["seconds"]

    assert seconds() == seconds(recovery=0) == 1 < seconds(recovery=100)


def test_inspect_gives_the_estimate_and_groups_repeated_blocks():
    blocks = (nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(30))
    facts = automl.inspect(nn.Sequential(*blocks), noise(8), compress=["bits"])
    assert facts["estimate"]["seconds"] > 0
    assert facts["estimate"]["bytes"] > facts["original"]["bytes"]

    def printed(**options):
        console = Console(file=io.StringIO(), width=100)
        print_inspection(console, facts, **options)
        return console.file.getvalue()

    assert len(printed().splitlines()) < 30
    assert re.search(r"30 +\*\.2 +bits", printed())
    assert "minutes and" in printed()
    assert re.search(r"60 +29\.2 +bits", printed(every_slot=True))
