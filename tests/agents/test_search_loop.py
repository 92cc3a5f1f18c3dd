"""The ask/tell loop, with a real agent, model and journal, and workers that finish on demand."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
from building import context_of, planner_of, play_episodes

from automl.runs.episodes import AGENT_FILE, SavedAgent
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import MemoryStore
from automl.runs.work_results import Scores
from automl.searching.context import SearchCallbacks

pytestmark = pytest.mark.slow
BEFORE_EPISODES = 2
"""The screens of the prior and of the policy to beat."""


class SlowPool:
    """Work finishes only when it is waited for."""

    def __init__(self, pool, events):
        self._pool, self._events, self._submitted = pool, events, 0

    def submit(self, work):
        self._submitted += 1
        if self._submitted > BEFORE_EPISODES:
            self._events.append("submit")
        future = Future()
        future.result = self._pool.submit(work).result
        return future


class TargetPool:
    """A policy's divergence is its squared distance from the target's values."""

    def __init__(self, target):
        self._target = np.array(target)

    def submit(self, work):
        future = Future()
        future.set_result(Scores(divergence=float(np.square(work.values - self._target).sum())))
        return future


@pytest.fixture(scope="module")
def context(tiny_job):
    return context_of(tiny_job)


@pytest.fixture(scope="module")
def search(context):
    planner = planner_of(context)

    def search(context, store=None, **settings):
        context = replace(context, store=MemoryStore() if store is None else store)
        return play_episodes(context, planner, **settings)

    return search


def slowed(context, events):
    return replace(context, pool=SlowPool(context.pool, events))


@pytest.mark.parametrize("lag", [1, 3])
def test_it_waits_only_when_the_lag_is_reached(context, search, lag):
    events = []
    callbacks = SearchCallbacks()
    callbacks.on_episode = lambda *_: events.append("record")
    search(replace(slowed(context, events), callbacks=callbacks), episodes=6, lag=lag)
    assert events == ["submit"] * lag + ["record", "submit"] * (6 - lag) + ["record"] * lag


def test_neither_the_workers_speed_nor_a_resume_changes_the_episodes_or_the_agent(context, search):
    store, events, settings = MemoryStore(), [], {"agent": "ddpg", "episodes": 14}
    whole = search(context, store, **settings)
    agent = store.read(AGENT_FILE)
    store.write("episodes.jsonl", b"".join(store.read("episodes.jsonl").splitlines(True)[:9]))
    store.delete(AGENT_FILE)
    assert search(slowed(context, events), store, **settings) == whole
    assert (len(events), store.read(AGENT_FILE)) == (5, agent)


def test_a_journal_that_the_agent_would_not_have_written_is_kept_and_learnt_from(context, search):
    lopsided, store, events = replace(context, pool=TargetPool([12, 4, 21])), MemoryStore(), []
    earlier = search(lopsided, store, agent="random", prior=False, episodes=30)
    whole = search(slowed(lopsided, events), store, agent="evolution", prior=False, episodes=36)
    assert (whole[:30], len(events)) == (earlier, 6)
    assert max(e.reward for e in whole[30:]) > np.quantile([e.reward for e in earlier], 0.8)


@pytest.mark.parametrize("agent", ["random", "evolution", "surrogate", "ddpg"])
def test_no_policy_is_scored_twice(context, search, agent):
    episodes = search(replace(context, pool=TargetPool([8, 8, 8])), agent=agent, episodes=30)
    assert len({episode.values for episode in episodes}) == 30


def test_a_saved_agent_gives_a_head_start(context, search, tmp_path):
    # The tiny model's own best policy is hardly better than a cold start, so it cannot show this.
    lopsided, store = replace(context, pool=TargetPool([12, 4, 21])), open_store(tmp_path)
    search(lopsided, store, agent="ddpg", prior=False, episodes=24)
    settings = {"agent": "ddpg", "prior": False, "episodes": 4}
    saved = SavedAgent.read(tmp_path / AGENT_FILE, "it")
    assert saved.networks
    cold, warm = (search(replace(lopsided, saved_agent=s), **settings) for s in (None, saved))
    cold_error, warm_error = (np.mean([e.divergence for e in each]) for each in (cold, warm))
    assert warm_error < 0.5 * cold_error
