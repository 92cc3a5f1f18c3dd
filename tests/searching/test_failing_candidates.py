"""The episodes and the ledger, over real work that is spoilt for some policies."""

from concurrent.futures import Future
from dataclasses import replace

import pytest
from building import context_of, planner_of, play_episodes

from automl.errors import AutomlError
from automl.runs.storage.store import MemoryStore
from automl.runs.work_results import Scores
from automl.searching.episodes import forget_hopeless_episodes
from automl.workers.caching import CachingPool, Ledger
from automl.workers.work import WorkFailed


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
    context = context_of(tiny_job)
    return context, planner_of(context)


def play(calibrated, store, outcomes):
    (context, planner), retry = calibrated, forget_hopeless_episodes(store)
    ledger = CachingPool(Spoilt(context.pool, outcomes), Ledger(store, retry_failures=retry))
    return play_episodes(replace(context, pool=ledger, store=store), planner)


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
