from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from automl.config.reading import job_from_mapping
from automl.runs.sweep import TrialRecord
from automl.sweeping.early_stopping import HalvingAmongRivals
from automl.sweeping.trial_context import TrialResources, share_resources
from automl.workers.distributed.demand import worker_demand


def share_out(nodes, trials, concurrent="auto", **workers):
    job = job_from_mapping(
        {
            "model": {"source": "zoo:resnet20"},
            "data": {"source": "data.npz"},
            "workers": workers,
            "sweep": {"concurrent": concurrent},
        },
        Path(),
    )
    return job, share_resources(job, worker_demand(job, nodes), nodes, trials)


@pytest.mark.parametrize(
    ("cores", "count", "trials", "expected"),
    [
        (1, "auto", 4, (1, 1)),
        (2, "auto", 4, (2, 1)),
        (2, "auto", 1, (1, 2)),
        (2, 1, 4, (1, 1)),
        (12, "auto", 5, (3, 4)),
        (64, "auto", 2, (2, 8)),
        (0, 8, 4, (1, 8)),
        (8, 0, 4, (1, 0)),
    ],
)
def test_trials_at_once_and_workers_of_each(cores, count, trials, expected):
    _, trial_resources = share_out([{"CPU": cores}], trials, count=count)
    assert (trial_resources.concurrent, trial_resources.workers) == expected


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 20), st.integers(1, 20))
def test_the_total_is_kept_and_no_trial_can_starve(cores, count, trials, concurrent):
    _, trial_resources = share_out([{"CPU": cores}], trials, concurrent, count=count)
    assert 1 <= trial_resources.concurrent * trial_resources.workers <= count
    assert (trial_resources.concurrent - 1) * trial_resources.workers < cores
    assert trial_resources.concurrent <= concurrent


def test_a_gpu_is_shared_by_the_workers_of_all_trials():
    nodes = [{"CPU": 8, "GPU": 1}]
    job, trial_resources = share_out(nodes, 4, count=4)
    assert trial_resources.concurrent == 4
    assert worker_demand(trial_resources.restrict(job), nodes).resources["GPU"] == 0.25


def test_time_is_split_among_the_rounds_that_are_left():
    trial_resources = TrialResources(concurrent=2, workers=1, gpus_per_worker=0)
    assert [trial_resources.seconds_each(60, left) for left in (5, 4, 1)] == [20, 30, 60]
    assert trial_resources.seconds_each(-5, 1) > 0


def test_a_trial_is_stopped_only_by_its_rivals_also_from_before_a_resume():
    def trial(name, rivals, **rest):
        return TrialRecord(number=1, name=name, settings={}, rivals=rivals, samples=0, **rest)

    earlier = trial("earlier", 0, state="finished", rungs={1: 0.8, 2: 0.9})
    scheduler = HalvingAmongRivals([earlier, trial("slow", 0), trial("tighter budget", 1)])

    def verdict(name, **result):
        return scheduler.on_trial_result(None, SimpleNamespace(config={"name": name}), result)

    assert verdict("tighter budget", rung=1, best_reward=0.1) == scheduler.CONTINUE
    assert verdict("slow", best_reward=0.1) == scheduler.CONTINUE
    assert verdict("slow", rung=1, best_reward=0.85) == scheduler.CONTINUE
    assert verdict("slow", rung=2, best_reward=0.85) == scheduler.STOP
