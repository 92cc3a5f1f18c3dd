"""Whole searches at each `effort`."""

import json
import subprocess
import sys

import pytest
from building import weights_in

import automl
from automl.commands.inputs import Inputs
from automl.commands.search import run_search
from automl.config.reading import read_job
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import MemoryStore
from automl.searching.progress import ProgressTracker
from automl.workers import effort

pytestmark = pytest.mark.slow
JOB = ("export.formats=[]", "search.episodes=auto")


def search(job, *settings, **options):
    return automl.search(job, overrides=[*JOB, *settings], progress=False, **options).summary


def stop_at(stage):
    def listener(status):
        if status.stage == stage:
            raise KeyboardInterrupt

    return ProgressTracker([listener])


@pytest.fixture
def brief_training(monkeypatch):
    """So small a net would get the most steps."""
    monkeypatch.setattr(effort, "_DISTILLATION", 5e8)


def test_quick_imports_neither_ray_nor_rllib(tiny_job):
    script = """if True:
        import sys, automl
        summary = automl.search(sys.argv[1], overrides=sys.argv[2:], progress=False).summary
        print(summary["best_from"], summary["search"]["episodes"], "ray" in sys.modules)
    """
    settings = [*JOB, "effort=quick", "workers.count=auto", "search.agent=ddpg"]
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tiny_job, *settings], text=True
    )
    assert printed.split() == ["prior", "0", "False"]


def test_a_higher_effort_is_never_worse(tiny_job, brief_training):
    hard = ("budget.flops=0.1", "search.reward=fidelity", "search.lag=1")
    quick, standard, thorough = (
        search(tiny_job, *hard, f"effort={each}") for each in ("quick", "standard", "thorough")
    )
    assert quick["best"]["reward"] <= standard["best"]["reward"] < thorough["best"]["reward"]
    assert standard["best"]["finetune_steps"] == 0 < thorough["best"]["finetune_steps"]


@pytest.mark.parametrize(("episodes", "stops"), [("auto", True), ("20", False)])
def test_standard_ends_when_its_gains_do_not_pay_unless_episodes_are_given(
    tiny_job, episodes, stops
):
    summary = search(tiny_job, "search.lag=2", f"search.episodes={episodes}")["search"]
    assert (summary["effort"], summary["stopped_early"]) == ("standard", stops)
    assert summary["episodes"] in ((8, 16) if stops else (20,))


def test_thorough_keeps_its_plan_for_a_resume_and_for_apply(
    tiny_job, tmp_path, brief_training, monkeypatch
):
    settings = [*JOB, "effort=thorough", "search.episodes=2", "budget.flops=0.1"]
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        run_search(Inputs(read_job(tiny_job, settings)), open_store(run), stop_at("building"), None)
    planned = json.loads((run / "work" / "identity.json").read_text())["resolved"]
    assert read_job(run / "job.yaml").finetune.steps == planned["finetune.steps"] > 0

    monkeypatch.setattr(effort, "_DISTILLATION", 5e9)  # As ten times the workers would.
    summary = automl.resume(run, progress=False).summary
    assert summary["best"]["finetune_steps"] == planned["finetune.steps"]
    assert summary["search"]["candidate_steps"] == planned["search.candidate_steps"] > 0
    automl.apply(run / "job.yaml", run / "policy.json", out=tmp_path / "again", progress=False)
    assert weights_in(tmp_path / "again") == weights_in(run)


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        (["budget.flops=0.02"], True),
        (["budget.flops=0.7"], False),
        (["budget.flops=0.02", "effort=thorough", "finetune.recovery=50"], False),
    ],
)
def test_a_ruinous_budget_is_warned_of_before_the_episodes(tiny_job, caplog, settings, warns):
    inputs = Inputs(read_job(tiny_job, [*JOB, *settings]))
    with pytest.raises(KeyboardInterrupt):
        run_search(inputs, MemoryStore(), stop_at("searching"), None)
    assert ("This budget does much harm" in caplog.text) == warns
