"""The trade-off front: the policies that no other beats on cost and fidelity at once."""

from collections.abc import Iterable, Sequence

from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.pareto import pareto_front
from automl.runs.episodes import Episode
from automl.runs.result import Point
from automl.searching.context import RunContext
from automl.searching.goals import SAME_SIZE, WithinBudget
from automl.searching.planner import Planner
from automl.workers.candidates import Screen

_Tried = tuple[str, tuple[int, ...], float | None, float | None]
"""A policy's name, values, score and divergence."""

_SHARES = (-0.6, -0.3, 0.25, 0.5)
"""Of the way from the budget down to the lowest cost, or up to the highest."""


def front_measures(context: RunContext) -> list[str]:
    return list(context.space.limits(context.job.budget)) or [context.space.measure]


def trade_off_front(
    context: RunContext, goal: WithinBudget, planner: Planner, episodes: Sequence[Episode]
) -> list[Point]:
    """The front, cheapest first. It goes by divergence, as scores on few samples are noisy."""
    found = [(f"episode-{e.episode}", e.values, e.score, e.divergence) for e in episodes]
    return _front_of(context, [*found, *_screened_sizes(context, goal, planner)])


def front_so_far(goal: WithinBudget, planner: Planner) -> list[Point]:
    """The front of what a search without episodes has built anyway. One point makes none.

    Where the search has chosen the size, that choice is then shown beside screens of others.
    """
    context, built = goal.context, {each.values: each.scores for each in goal.race.entered}
    found: list[_Tried] = [
        (f"built-{number}", values, scores.score, scores.divergence)
        for number, (values, scores) in enumerate(built.items(), 1)
    ]
    if context.job.budget.within and len(_front_of(context, found)) < 2:
        found += _screened_sizes(context, goal, planner)
    front = _front_of(context, found)
    return front if len(front) > 1 else []


def _screened_sizes(context: RunContext, goal: WithinBudget, planner: Planner) -> list[_Tried]:
    if not context.has_time("the trade-off at other sizes", {Screen.kind: 4 * len(_SHARES)}):
        return []
    others = _other_sizes(context, goal, planner)
    screened = context.gather([context.screen(values) for values in others.values()], 0)
    pairs = zip(others.items(), screened, strict=True)
    return [(name, values, s.score, s.divergence) for (name, values), s in pairs if s]


def _front_of(context: RunContext, found: Iterable[_Tried]) -> list[Point]:
    points = [
        Point(
            name=name, values=values, cost=context.space.cost(values), score=score, divergence=far
        )
        for name, values, score, far in found
        if far is not None
    ]
    return unbeaten(points, front_measures(context))


def _other_sizes(
    context: RunContext, goal: WithinBudget, planner: Planner
) -> dict[str, tuple[int, ...]]:
    """The prior at other budgets. Episodes all fill the one budget, so alone they show no curve."""
    space, measure, opened = context.space, front_measures(context)[0], goal.space
    lowest, highest = lowest_cost(space), space.cost(opened.values(opened.highest))
    limits, policies = goal.limits or goal.space_of(goal.race.incumbent).limits, {}
    for share in _SHARES:
        end = highest if share > 0 else lowest
        moved = {name: limit + (end[name] - limit) * abs(share) for name, limit in limits.items()}
        sized = BudgetedSpace(space, {name: max(moved[name], lowest[name]) for name in moved})
        values = tuple(sized.values(planner.guess(sized)))
        size = 100 * space.cost(values)[measure] / space.original[measure]
        policies[f"prior-at-{size:.0f}"] = values
    return policies


def unbeaten(points: Sequence[Point], measures: Sequence[str]) -> list[Point]:
    def costs(point: Point) -> list[float]:
        return [point.cost[name] for name in measures]

    return pareto_front(points, costs, lambda each: each.divergence, same_cost=SAME_SIZE)
