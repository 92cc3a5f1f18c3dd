"""Estimates and time limits, at stated rates."""

import io
import re

import pytest
from building import noise, space_of
from rich.console import Console
from torch import nn

import automl
from automl.commands.estimates import estimate_search, fitted_to_limit
from automl.reporting.inspection import print_inspection
from automl.training.recipe import Recipe
from automl.workers.workload import plan_workload

AUTO = {"calibration": "auto", "screening": "auto"}
RATE = 0.05


@pytest.fixture(scope="module")
def fit(tiny_job):
    space, task, job = space_of(tiny_job, samples=AUTO)

    def fit(limit, may_refuse=True):
        limited = job.model_copy(update={"time_limit": limit})
        workload = plan_workload(limited, task, space, Recipe(job.finetune))
        return fitted_to_limit(workload, task, RATE, 10.0, may_refuse=may_refuse)

    return fit


def test_a_short_limit_takes_samples_away_and_a_long_one_does_not(fit):
    unlimited = fit(None)
    least = estimate_search(unlimited, RATE).least_seconds
    assert fit(10 * least).effort == unlimited.effort
    hurried = fit(least)
    assert len(hurried.calibration) < len(unlimited.calibration)
    assert estimate_search(hurried, RATE).least_seconds < 0.7 * least


def test_a_limit_too_short_for_any_result_is_refused_with_one_that_will_do(fit):
    with pytest.raises(automl.InputError, match="too short for any result") as refusal:
        fit(5.0)
    enough = float(re.search(r"time_limit=(\d+)s", str(refusal.value))[1])
    assert fit(enough).effort == fit(5.0, may_refuse=False).effort
    with pytest.raises(automl.InputError):
        fit(0.8 * enough)


def test_a_refused_search_leaves_nothing_behind(tiny_job, tmp_path):
    with pytest.raises(automl.InputError, match="too short"):
        automl.search(tiny_job, time_limit="1s", out=tmp_path / "run", progress=False)
    assert not list(tmp_path.rglob("*.*"))


def test_the_estimate_grows_with_the_work(tiny_job):
    space, task, job = space_of(tiny_job)
    longer = job.model_copy(update={"search": job.search.model_copy(update={"episodes": 900})})
    few, many = (plan_workload(each, task, space, Recipe(job.finetune)) for each in (job, longer))
    assert estimate_search(many, RATE).seconds > 5 * estimate_search(few, RATE).seconds
    assert estimate_search(many, RATE).least_seconds == estimate_search(few, RATE).least_seconds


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


def test_inspect_counts_the_samples_that_a_time_limit_leaves(tiny_job):
    unlimited, hurried = (
        automl.inspect(tiny_job, overrides=["samples.calibration=auto", f"time_limit={limit}"])
        for limit in ("null", "1s")
    )
    counts = [each["effort"]["samples"]["calibration"] for each in (unlimited, hurried)]
    assert counts[1] < counts[0] / 2
