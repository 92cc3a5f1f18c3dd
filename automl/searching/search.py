"""A search from its first look at the data to its winner.

Candidates climb three rungs, each dearer and more exact than the last: episodes are screened
with a cheap repair on few samples, the shortlist is rechecked with the final repair, and the
finalists are built and fine-tuned as they would be delivered.
"""

import logging
import math
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from automl.export.format import ExportSource
from automl.export.registry import write_formats
from automl.runs.episodes import Episode
from automl.runs.result import Gain, Origin, Point
from automl.runs.storage.store import Store
from automl.runs.work_results import Exported, Scores
from automl.searching.calibration import calibrate, measure_sensitivity
from automl.searching.confirmation import gain_over
from automl.searching.context import RunContext
from automl.searching.episodes import run_episodes, stopped_early
from automl.searching.finalists import Finalist, fine_tune
from automl.searching.front import other_sizes, trade_off_front
from automl.searching.goals import SearchStart, WithinBudget, make_goal
from automl.searching.latency_budget import hold_to_latency, overshoot
from automl.searching.prior import Curve
from automl.searching.shortlist import choose_proposals
from automl.searching.stages import CALIBRATING, TRAINING, finalist_steps, search_stages
from automl.workers.caching import CachingPool, SharedCache
from automl.workers.candidates import Calibrate, ScoreOnTest, Screen
from automl.workers.exports import Export
from automl.workers.work import Work
from automl.workers.workload import Workload


@dataclass(frozen=True)
class SearchOutcome:
    """All that a search found."""

    winner: Finalist
    rivals: Mapping[Origin, Finalist]
    """The best finalist of each origin."""
    episodes: list[Episode]
    screening_rewards: dict[str, float | None]
    """Of the uniform and the prior policy, to compare the episodes with."""
    front: list[Point]
    gain: Gain | None
    stopped_early: bool


def run_stages(
    context: RunContext,
    limits: Mapping[str, float],
    shared: Store | None = None,
    *,
    times_finalists: bool = False,
) -> SearchOutcome:
    """Runs a search within the limits. `shared` holds other searches' calibration and probes."""
    goal = make_goal(context, limits, _sensitivity(context, shared))
    start = goal.start()
    # Submitted now, they keep the workers busy while the agent's libraries load.
    baselines = _submit_baselines(context, goal, start)
    if context.job.time_limit is None:
        goal.build_ahead(start)
    episodes = run_episodes(context, context.store, start)
    screened = {name: (work.values, context.collect(f, 0)) for name, (work, f) in baselines.items()}

    finalists = goal.finalists(start, choose_proposals(context, start, episodes))
    winner = goal.winner(finalists)
    if times_finalists:
        winner, finalists = hold_to_latency(context, goal, finalists)
    context.tracker.offer(winner.values, math.inf)

    def rank(finalist: Finalist) -> tuple[Any, ...]:
        return not overshoot(context, finalist), goal.merit(finalist)

    rivals = {
        origin: max((each for each in finalists if each.origin == origin), key=rank)
        for origin in dict.fromkeys(each.origin for each in finalists)
    } | {winner.origin: winner}
    gain = None
    if {"agent", "prior"} <= rivals.keys():
        gain = gain_over(context, rivals["agent"], rivals["prior"])
    if (steps := context.job.delivery_steps) > finalist_steps(context.workload):
        context.begin(TRAINING, steps)
        [winner] = fine_tune(context, [winner], steps, TRAINING)
    rewards = {name: context.reward(*screened[name]) for name in ("uniform", "prior")}
    front = trade_off_front(context, episodes, screened)
    return SearchOutcome(winner, rivals, episodes, rewards, front, gain, stopped_early(context))


def _sensitivity(context: RunContext, shared: Store | None) -> list[Curve]:
    # The report needs these anyway. Done now, they use a worker that calibration leaves idle,
    # show early what cannot be exported, and tell a time limit how long the ending takes.
    exporting = [Export(None)] if context.job.export.formats else []
    testing = [ScoreOnTest(None)] if _tests_early(context.workload) else []
    ending: list[Work[Any]] = [*exporting, *testing]
    pool = context.pool
    if shared is not None:
        context = replace(context, pool=CachingPool(pool, SharedCache(shared)))
    with context.callbacks.calibrating():
        context.pool.submit(Calibrate())
        futures = [pool.submit(work) for work in ending]
        stats = calibrate(context)
        if context.job.time_limit is not None:
            wait(futures)
        curves = measure_sensitivity(context, stats)
    if exporting and futures[0].exception() is None:
        _warn_of_failures(context.workload, futures[0].result())
    return curves


def _tests_early(workload: Workload) -> bool:
    """Not where a test would outlast calibration, unless a time limit needs its speed."""
    calibrating = search_stages(workload)[CALIBRATING].passes
    return workload.job.time_limit is not None or 2 * workload.test_samples <= calibrating


def _warn_of_failures(workload: Workload, original: Exported) -> None:
    # They are tried again here, where the cause can name a line of the user's own files.
    source = ExportSource(
        workload.model, workload.space.layers, workload.example, workload.job.export
    )
    failed = [each for each in workload.space.formats if each.name in original.failures]
    _, causes = write_formats(source, failed)
    for name, cause in (original.failures | causes).items():
        logging.getLogger(__name__).warning(
            "The original model cannot be written as %s, so expect no such file: %s. "
            "The search goes on, and its weights will load with automl.load.",
            name,
            cause.rstrip("."),
        )


def _submit_baselines(
    context: RunContext, goal: WithinBudget, start: SearchStart
) -> dict[str, tuple[Screen, Future[Scores]]]:
    """Screens the uniform policy, the prior, and the prior at other sizes for the front."""

    def submit(values: list[int]) -> tuple[Screen, Future[Scores]]:
        work = context.screen(values)
        return work, context.pool.submit(work)

    uniform, prior = start.space.values(start.uniform), start.space.values(start.prior)
    context.tracker.offer(prior, -math.inf)
    baselines = {"uniform": submit(uniform), "prior": submit(prior)}
    for work, future in baselines.values():
        future.add_done_callback(partial(_offer, context, work.values))
    return baselines | {name: submit(v) for name, v in other_sizes(context, goal, start).items()}


def _offer(context: RunContext, values: tuple[int, ...], done: Future[Scores]) -> None:
    if done.exception() is None:
        context.tracker.offer(values, context.reward(values, done.result()))
