"""The ask/tell loop, with a real agent, model and journal, and workers that finish on demand."""

import math
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from automl.commands.inputs import Inputs
from automl.commands.prepare import local_context, read_saved_agent
from automl.config.reading import read_job
from automl.methods.budgeted import BudgetedSpace, reachable_limits
from automl.methods.registry import make_space
from automl.runs.episodes import AGENT_FILE
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import MemoryStore
from automl.runs.work_results import Scores
from automl.searching.sensitivity import calibrate
from automl.searching.context import SearchCallbacks
from automl.searching.episodes import episodes_since_gain, run_episodes
from automl.searching.goals import SearchStart
from automl.searching.progress import ProgressTracker
from automl.training.recipe import Recipe
from automl.workers.caching import CachingPool, Ledger
from automl.workers.effort import plan_effort
from automl.workers.workload import make_workload

pytestmark = pytest.mark.slow


class SlowPool:
    """Work finishes only when it is waited for."""

    def __init__(self, pool, events):
        self._pool, self._events = pool, events

    def submit(self, work):
        if work.give_up is not None:  # which only episodes have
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
    job = read_job(tiny_job)
    task = Inputs(job).load()
    workload = make_workload(job, task, make_space(job, task), Recipe(job.finetune))
    context = local_context(workload, task, ProgressTracker())
    calibrate(context)
    return replace(context, pool=CachingPool(context.pool, Ledger(MemoryStore())))


def prepared(context, **settings):
    job = context.job.model_copy(update={"search": context.job.search.model_copy(update=settings)})
    effort = plan_effort(job, context.space)
    context = replace(context, workload=replace(context.workload, job=job, effort=effort))
    space = BudgetedSpace(context.space, reachable_limits(context.space, job.budget))
    return context, SearchStart(space, space.uniform(), space.uniform())


def search(context, store=None, **settings):
    context, start = prepared(context, **settings)
    return run_episodes(context, MemoryStore() if store is None else store, start)


def slowed(context, events):
    return replace(context, pool=SlowPool(context.pool, events))


@pytest.mark.parametrize("lag", [1, 3])
def test_it_waits_only_when_the_lag_is_reached(context, lag):
    events = []
    callbacks = SearchCallbacks()
    callbacks.on_episode = lambda *_: events.append("record")
    search(replace(slowed(context, events), callbacks=callbacks), episodes=6, lag=lag)
    assert events == ["submit"] * lag + ["record", "submit"] * (6 - lag) + ["record"] * lag


def test_neither_the_workers_speed_nor_a_resume_changes_the_episodes_or_the_agent(context):
    store, events, settings = MemoryStore(), [], {"agent": "ddpg", "episodes": 14}
    whole = search(context, store, **settings)
    agent = store.read(AGENT_FILE)
    store.write("episodes.jsonl", b"".join(store.read("episodes.jsonl").splitlines(True)[:9]))
    store.delete(AGENT_FILE)
    assert search(slowed(context, events), store, **settings) == whole
    assert (len(events), store.read(AGENT_FILE)) == (5, agent)


def test_a_journal_that_the_agent_would_not_have_written_is_kept_and_learnt_from(context):
    lopsided, store, events = replace(context, pool=TargetPool([12, 4, 21])), MemoryStore(), []
    earlier = search(lopsided, store, agent="random", prior=False, episodes=30)
    whole = search(slowed(lopsided, events), store, agent="evolution", episodes=36)
    assert (whole[:30], len(events)) == (earlier, 6)
    assert max(e.reward for e in whole[30:]) > np.quantile([e.reward for e in earlier], 0.8)


@pytest.mark.parametrize("agent", ["random", "evolution", "ddpg"])
def test_no_policy_is_scored_twice(context, agent):
    context, start = prepared(
        replace(context, pool=TargetPool([8, 8, 8])), agent=agent, episodes=30
    )
    found = {episode.values for episode in run_episodes(context, MemoryStore(), start)}
    assert len(found - {tuple(start.space.values(start.prior))}) == 30


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"episodes": "auto"}, 64),
        ({"episodes": 70}, 70),
        ({"episodes": 70, "patience": 5}, 8),
        ({"episodes": "auto", "patience": None}, 200),
    ],
)
def test_patience_ends_a_search_that_does_not_gain(context, settings, count):
    flat = replace(context, pool=TargetPool([1e6] * 3))
    assert len(search(flat, lag=4, **settings)) == count


def test_small_gains_add_up_to_one_that_renews_the_patience():
    assert episodes_since_gain([0.0, 0.004, 0.008, math.nan]) == 3
    assert episodes_since_gain([0.0, 0.004, 0.008, math.nan, 0.012, -1.0]) == 1


def test_a_saved_agent_gives_a_head_start(context, tmp_path):
    # The tiny model's own best policy is hardly better than a cold start, so it cannot show this.
    lopsided, store = replace(context, pool=TargetPool([12, 4, 21])), open_store(tmp_path)
    search(lopsided, store, agent="ddpg", prior=False, episodes=24)
    settings = {"agent": "ddpg", "prior": False, "episodes": 4}
    job = prepared(context, start_from=str(tmp_path), **settings)[0].job
    saved = read_saved_agent(job, context.space)
    assert saved.networks
    cold, warm = (search(replace(lopsided, saved_agent=s), **settings) for s in (None, saved))
    cold_error, warm_error = (np.mean([e.divergence for e in each]) for each in (cold, warm))
    assert warm_error < 0.5 * cold_error
