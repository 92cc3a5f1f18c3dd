"""A search, from its first look at the data to its winner.

A policy is either *screened*, with a cheap repair on few samples, or *built* as it would be
delivered. The first build is the prior's. All later work looks for a model that clearly beats it,
so a search that is cut short at any point delivers what a shorter one would have.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from automl.config.section import number
from automl.envs.protocol import Levels
from automl.runs.episodes import Episode
from automl.runs.result import Gain, Origin, Point
from automl.runs.storage.store import Store
from automl.searching.context import RunContext
from automl.searching.deadline import Pieces
from automl.searching.episodes import AgentSearch
from automl.searching.finalists import Finalist, brief_steps, fine_tune
from automl.searching.front import front_so_far, trade_off_front
from automl.searching.goals import WithinBudget
from automl.searching.planner import Planner
from automl.searching.race import gain_over, recovery_pays
from automl.searching.sensitivity import Sensitivity, calibrate
from automl.searching.stages import TRAINING, TUNING_FINALISTS
from automl.workers.caching import CachingPool, SharedCache
from automl.workers.candidates import ScoreOnTest, Screen
from automl.workers.exports import Export
from automl.workers.finetune import Finetune

_EPISODES_PER_LAG, _LAG_PER_BUILD = 4, 4
"""A round grows with `search.lag`, so that it keeps as many workers busy."""
_GAIN_PER_DOUBLING = 0.1
"""What twice the builds must take off the divergence, for more rounds to pay for their time."""


class Workers(NamedTuple):
    """How a search brings in all of its workers, and lets them go."""

    start: Callable[[Pieces], bool] = lambda _: True
    """It does nothing, and gives False, if that would leave no time for this work."""
    stop: Callable[[], None] = lambda: None
    """For one model's training, which is faster on all of one machine's threads."""


_ALREADY_THERE = Workers()


@dataclass(frozen=True)
class SearchOutcome:
    """All that a search found."""

    winner: Finalist
    rivals: Mapping[Origin, Finalist]
    """The best finalist of each origin."""
    episodes: list[Episode]
    screening_rewards: dict[str, float | None]
    """Of the prior, to compare the episodes with."""
    front: list[Point]
    gain: Gain | None
    stopped_early: bool
    cost_with_less_error: Callable[[float], Mapping[str, float]]
    """The cost of the cheapest policy that is expected to have so many times less error."""


def run_stages(
    context: RunContext,
    goal: WithinBudget,
    *,
    shared: Store | None = None,
    on_first_build: Callable[[Finalist], None] = lambda _: None,
    workers: Workers = _ALREADY_THERE,
) -> SearchOutcome:
    """Runs a search.

    Args:
        context: The run.
        goal: What to search for.
        shared: Holds other searches' calibration and probes.
        on_first_build: Is shown the first model that could be delivered.
        workers: Those that the agent's rounds are spread over.
    """
    race, job = goal.race, context.job
    planner = _calibrated(context, shared)
    goal.begin(planner)
    on_first_build(race.incumbent)
    if context.deadline is not None:
        context.deadline.begin_allowance()

    if job.effort != "quick" and goal.has_choice:
        goal.refine(planner)
    steps = max(job.delivery_steps, _recovery_steps(context, goal, planner))
    if not steps and context.deadline is not None:
        context.deadline.leave_out_training()
    work, agent = _round_and_training(goal, steps), None
    goes_on = bool(job.search.episodes and goal.has_choice)
    if goes_on:
        _round(goal, planner, [], work)
    episodes = Counter({Screen.kind: _EPISODES_PER_LAG * number(job.search.lag) // 2})
    if goes_on and workers.start(episodes + Counter(work)):
        with closing(AgentSearch(context, goal, planner)) as agent:
            _search_rounds(goal, planner, agent, work)
        goal.refine(planner)
    goal.require_met()
    front = (
        trade_off_front(context, goal, planner, agent.episodes)
        if agent
        else front_so_far(goal, planner)
    )

    winner = race.incumbent
    if winner.steps < steps and (goal.steps < steps or winner.is_draft):
        workers.stop()
        winner = _trained(goal, steps)
    rivals = race.rivals
    has_both = {"agent", "prior"} <= rivals.keys() and not job.budget.holds_score
    return SearchOutcome(
        winner,
        rivals,
        episodes=agent.episodes if agent else [],
        screening_rewards={"prior": agent.prior_reward} if agent else {},
        front=front,
        gain=gain_over(context, rivals["agent"], rivals["prior"]) if has_both else None,
        cost_with_less_error=partial(goal.cost_with_less_error, planner),
        stopped_early=bool(agent and agent.stopped_early),
    )


def _calibrated(context: RunContext, shared: Store | None) -> Planner:
    """Calibrates and surveys the slots, beside the work on the original that the report needs.

    Done now, that work shows early what cannot be exported, and how long the ending will take.
    """
    own, sharing = context.pool, context
    if shared is not None:
        sharing = replace(context, pool=CachingPool(own, SharedCache(shared)))
    with context.callbacks.calibrating():
        own.submit(Export(None))
        sensitivity = Sensitivity(sharing, calibrate(sharing))
        own.submit(ScoreOnTest(None))
        sensitivity.survey()
    return Planner(context, sensitivity)


def _builds(context: RunContext) -> int:
    return max(number(context.job.search.lag) // _LAG_PER_BUILD, 2)


def _recovery_steps(context: RunContext, goal: WithinBudget, planner: Planner) -> int:
    """The winner's: none unless a brief recovery pays, which later builds then get too."""
    job, subject = context.job, goal.to_recover
    if not (steps := number(job.finetune.recovery)):
        return 0
    if job.effort == "thorough":  # It has the time, and a long one may pay where a brief one fails.
        goal.recover(planner, goal.steps, steps)
    elif recovery_pays(subject, goal.train([subject], brief_steps(context))[0]):
        goal.recover(planner, brief_steps(context), steps)
    else:
        return 0
    return steps


def _round_and_training(goal: WithinBudget, steps: int) -> Pieces:
    """A round's builds, and the winner's training, which the rounds must leave its time."""
    context, builds = goal.context, _builds(goal.context)
    width = context.deadline.workers if context.deadline else 1
    return Counter(
        {
            goal.work_of(goal.space.highest).kind: builds,
            Export.kind: builds * (context.job.budget.latency is not None),
            Screen.kind: 2 * builds,
            Finetune.kind: goal.steps * -(-builds // width) + steps * (steps > goal.steps),
        }
    )


def _round(goal: WithinBudget, planner: Planner, proposals: list[Levels], work: Pieces) -> None:
    """Builds the agent's best new policy beside priors that test the correction, and races them."""
    space, count = goal.space, _builds(goal.context)
    space = space if goal.fills_limits else goal.space_of(goal.race.incumbent)
    own: list[tuple[Origin, Levels]] = [("agent", each) for each in proposals if goal.is_new(each)]
    entrants = dict[Levels, Origin]()
    priors: Iterator[tuple[Origin, Levels]] = (
        ("prior", each) for each in planner.varied(space) if goal.is_new(each)
    )
    for origin, levels in chain(own[: count // 2], priors):
        entrants.setdefault(levels, origin)
        if len(entrants) == count:
            break
    context = goal.context
    unbuilt = [each for each in entrants if not context.pool.has(goal.work_of(each))]
    if unbuilt and not context.has_time("more builds", {**work, Screen.kind: 0}):
        entrants = {levels: origin for levels, origin in entrants.items() if levels not in unbuilt}
    goal.build([(origin, levels) for levels, origin in entrants.items()])


def _search_rounds(goal: WithinBudget, planner: Planner, agent: AgentSearch, work: Pieces) -> None:
    """Rounds of episodes and builds, until their gains no longer pay or time runs out."""
    context, search, race = goal.context, goal.context.job.search, goal.race
    length, last_gain = _EPISODES_PER_LAG * number(search.lag), 0
    while agent.run(length, work):
        before, builds = race.incumbent, len(race.entered)
        _round(goal, planner, agent.best_policies(), work)
        gain = gain_over(context, race.incumbent, before)
        needed = _GAIN_PER_DOUBLING * (1 - builds / len(race.entered))
        if race.incumbent is not before and (gain is None or gain.share >= needed):
            last_gain = agent.told
        if search.patience is not None and agent.told - last_gain >= number(search.patience):
            agent.stop()


def _trained(goal: WithinBudget, steps: int) -> Finalist:
    """The incumbent after all its training. What the job did not ask for must win its place."""
    context, best = goal.context, goal.race.incumbent
    [trained] = fine_tune(context, [best], steps, TRAINING)
    if context.workload.recipe.recovers:  # It has kept its weights only if the divergence fell.
        return best if goal.prefers(trained, best) is False else trained
    is_raced = context.job.effort == "thorough" and context.job.finetune.keep == "best"
    is_kept = trained.weights == best.weights or not is_raced
    return trained if is_kept or goal.race.beats(trained, best) else best


def trained_alone(context: RunContext, built: Finalist) -> Finalist:
    """A given policy's model, trained as a search would have trained it."""
    job = context.job
    if not (steps := number(job.finetune.recovery)) or job.effort == "thorough":
        return fine_tune(context, [built], job.training_steps, TRAINING)[0]
    if (trial := brief_steps(context)) < steps:
        [brief] = fine_tune(context, [built], trial, TUNING_FINALISTS)
        if not recovery_pays(built, brief):
            return brief
        built = brief
    return fine_tune(context, [built], steps, TRAINING)[0]
