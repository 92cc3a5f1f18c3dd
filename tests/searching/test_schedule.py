"""The time limit's arithmetic, at stated rates."""

import time
from dataclasses import replace

import pytest
from building import evaluator_of

from automl.commands.inputs import Inputs
from automl.config.reading import read_job
from automl.methods.registry import make_space
from automl.runs.artifacts import Artifact
from automl.runs.state import Clock, Status
from automl.runs.storage.store import MemoryStore
from automl.searching.sensitivity import calibrate, measure_sensitivity
from automl.searching.context import RunContext
from automl.searching.estimator import ThroughputEstimator
from automl.searching.goals import SearchStart, WithinBudget
from automl.searching.progress import ProgressTracker
from automl.searching.schedule import Schedule
from automl.searching.stages import (
    CALIBRATING,
    EXPORTING,
    FINALISTS,
    PROBING,
    SEARCHING,
    TRAINING,
    WorkKind,
    search_stages,
)
from automl.searching.step_budget import StepBudget
from automl.training.recipe import Recipe
from automl.workers.work import LocalPool
from automl.workers.workload import make_workload

HOUR = 3600.0


@pytest.fixture(scope="module")
def workload(tiny_job):
    job = read_job(tiny_job, ["search.episodes=1000000", "finetune.steps=1000000"])
    task = Inputs(job).load()
    return make_workload(job, task, make_space(job, task), Recipe(job.finetune))


def scheduled(workload, limit, spent=0.0, store=None):
    clock = Clock(seconds=spent, rates=dict.fromkeys(WorkKind, 1.0))
    estimator = ThroughputEstimator(workload, search_stages(workload), clock, time.monotonic())
    tracker, store = ProgressTracker(), store or MemoryStore()
    tracker.forecast = estimator.seconds_left
    return RunContext(workload, None, tracker, store, estimator, Schedule(estimator, store, limit))


def test_endless_episodes_and_endless_training_both_get_time(workload):
    schedule = scheduled(workload, 1000 * HOUR).schedule
    assert 300 * HOUR < schedule.allowance(SEARCHING) < 500 * HOUR
    assert schedule.allowance(TRAINING) < 1000 * HOUR - schedule.seconds(EXPORTING)


def test_only_one_round_of_finalists_is_reserved_and_more_are_built_if_there_is_time(workload):
    def most(limit, workers):
        schedule = scheduled(workload, limit).schedule
        schedule.estimator.workers = lambda: workers
        return schedule.most(FINALISTS, 4)

    assert [most(1, 1), most(1, 2), most(1000 * HOUR, 1), most(None, 1)] == [1, 2, 4, 4]
    schedule = scheduled(workload, HOUR).schedule
    one, reserved = (
        schedule.seconds(FINALISTS, 1),
        schedule.spare(FINALISTS) - schedule.spare(PROBING),
    )
    assert one <= reserved < 1.5 * one


def test_earlier_processes_time_counts(workload):
    schedule = scheduled(workload, 1000 * HOUR, spent=1000 * HOUR).schedule
    assert not schedule.allows(SEARCHING, 1, schedule.estimator.elapsed)


def test_training_shrinks_to_fit_and_a_resume_keeps_its_step_budget(workload):
    def step_budget(limit, spent):
        context = scheduled(workload, limit, spent, store)
        return StepBudget(context, TRAINING, [Artifact.of(b"weights")], 1_000_000), context.schedule

    store = MemoryStore()
    # So little time that no trial of the training's speed is worth it.
    first, schedule = step_budget(2.5 * HOUR, 0)
    intervals = list(first.intervals())
    assert 0 < schedule.seconds(TRAINING) < schedule.spare(TRAINING)
    assert len(intervals) > 1
    assert intervals[-1][1] == first.steps
    assert f"{first.steps} of 1000000 fine-tuning steps" in schedule.notes()[0]
    assert list(step_budget(2.5 * HOUR, 2.5 * HOUR)[0].intervals()) == intervals
    assert step_budget(None, 2.5 * HOUR)[0].steps == 1_000_000


def test_a_new_limit_keeps_only_what_the_episodes_rest_on(workload):
    store = MemoryStore()
    for stage in (PROBING, SEARCHING):
        scheduled(workload, HOUR, store=store).schedule.decide(stage, lambda: 3)
    schedule = scheduled(workload, None, store=store).schedule
    assert (schedule.decided(PROBING), schedule.decided(SEARCHING)) == (3, None)


def test_the_time_left_follows_the_measured_rate_and_the_workers(workload):
    context = scheduled(workload, None)
    schedule, before = context.schedule, context.schedule.seconds(SEARCHING)
    schedule.estimator.workers = lambda: 99
    assert schedule.seconds(SEARCHING) == pytest.approx(before / workload.job.search.lag)
    context.tracker.begin(SEARCHING)
    slow = context.tracker.status.seconds_left
    schedule.estimator.record(WorkKind.TRAINING, 0.1)
    context.tracker.advance(0)
    assert context.tracker.status.seconds_left < slow / 2


def test_the_time_left_is_known_at_once_and_falls_during_long_work(workload):
    estimator = ThroughputEstimator(workload, search_stages(workload), Clock(), 0.0, first_rate=1.0)
    status, expected = Status(stage=CALIBRATING, total=1), estimator.seconds(CALIBRATING)
    later = sum(map(estimator.seconds, estimator.after(CALIBRATING)))
    left = [estimator.seconds_left(status, share * expected) - later for share in (0, 0.5, 1, 2, 9)]
    assert left[:2] == pytest.approx([expected, expected / 2])
    assert left[1] > left[2] > left[3] > left[4] > 0


@pytest.mark.parametrize(("limit", "built"), [(None, "prior"), (1, "uniform")])
def test_screening_takes_the_only_finalists_place_only_from_an_unprobed_prior(
    tiny_job, limit, built
):
    evaluator = evaluator_of(tiny_job)
    context = replace(scheduled(evaluator.workload, limit), pool=LocalPool(evaluator))
    goal = WithinBudget(context, {}, measure_sensitivity(context, calibrate(context)))
    space, context.schedule.limit = goal.budgeted(), 1
    start = SearchStart(space, prior=(0,) * len(space.slots), uniform=space.highest)
    assert [each.origin for each in goal.finalists(start, [])] == [built]
