"""The episodes and the ledger, over real work that is spoilt for some policies."""

from concurrent.futures import Future

import pytest

from automl.commands.inputs import Inputs
from automl.commands.prepare import local_context
from automl.config.reading import read_job
from automl.errors import AutomlError
from automl.methods.budgeted import BudgetedSpace, reachable_limits
from automl.methods.registry import make_space
from automl.runs.storage.store import MemoryStore
from automl.runs.work_results import Scores
from automl.searching.sensitivity import calibrate
from automl.searching.context import RunContext
from automl.searching.episodes import forget_hopeless_episodes, run_episodes
from automl.searching.goals import SearchStart
from automl.searching.progress import ProgressTracker
from automl.training.recipe import Recipe
from automl.workers.caching import CachingPool, Ledger
from automl.workers.work import WorkFailed
from automl.workers.workload import make_workload


class Spoilt:
    def __init__(self, pool, outcomes):
        self._pool, self._outcomes = pool, iter(outcomes)

    def submit(self, work):
        outcome, future = next(self._outcomes, None), Future()
        if outcome == "nan":
            future.set_result(Scores.of(0.5, 0.5, float("nan")))
        elif outcome == "fail":
            future.set_exception(WorkFailed("it broke"))
        return future if outcome else self._pool.submit(work)


@pytest.fixture(scope="module")
def calibrated(tiny_job):
    job = read_job(tiny_job)
    task = Inputs(job).load()
    workload = make_workload(job, task, make_space(job, task), Recipe(job.finetune))
    context = local_context(workload, task, ProgressTracker())
    calibrate(context)
    return context


def play(context, store, outcomes):
    space = BudgetedSpace(context.space, reachable_limits(context.space, context.job.budget))
    retry = forget_hopeless_episodes(store)
    ledger = CachingPool(Spoilt(context.pool, outcomes), Ledger(store, retry_failures=retry))
    start = SearchStart(space, space.uniform(), space.uniform())
    return run_episodes(RunContext(context.workload, ledger, ProgressTracker()), store, start)


def test_failures_and_nan_are_recorded_skipped_and_remembered(calibrated):
    store = MemoryStore()
    episodes = play(calibrated, store, [None, None, "nan", "fail"])
    assert {e.error for e in episodes} == {None, "its outputs or its loss were NaN", "it broke"}
    assert all((e.reward is None) == (e.error is not None) for e in episodes)
    store.write("episodes.jsonl", store.read("episodes.jsonl").splitlines(keepends=True)[0])
    assert play(calibrated, store, ["fail"] * 99) == episodes


def test_a_search_in_which_all_fails_stops_and_may_be_tried_again(calibrated):
    store = MemoryStore()
    with pytest.raises(AutomlError, match="candidates all failed: it broke"):
        play(calibrated, store, ["fail"] * 99)
    assert play(calibrated, store, []) == play(calibrated, MemoryStore(), [])
