"""The second rung. The screening reward misranks near the top, so good episodes are rechecked."""

from collections.abc import Sequence

import numpy as np

from automl.envs.budget import positions_of
from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace
from automl.runs.episodes import Episode
from automl.searching.context import RunContext, worst_if_none
from automl.searching.goals import SearchStart
from automl.searching.problem import ranked_policies
from automl.searching.schedule import Schedule
from automl.searching.stages import SHORTLIST

_POOL_FACTOR = 4


def varied_best(space: BudgetedSpace, ranked: Sequence[Levels], count: int) -> list[Levels]:
    """A shortlist: half of it the very best, and the rest good ones that differ most from those."""
    pool = ranked[: _POOL_FACTOR * count]
    points = np.array([positions_of(space, levels) for levels in pool])
    chosen = list(range(min((count + 1) // 2, len(pool))))
    while len(chosen) < min(count, len(pool)):
        distances = np.abs(points[:, None] - points[chosen]).sum(2).min(1)
        chosen.append(int(distances.argmax()))
    return [pool[index] for index in chosen]


def _affordable(schedule: Schedule, wanted: int, finalists: int) -> int:
    """How many there is time to recheck; 0 if no more than become finalists anyway."""
    count = schedule.most(SHORTLIST, wanted)
    return count if count > finalists else 0


def choose_proposals(
    context: RunContext, start: SearchStart, episodes: Sequence[Episode]
) -> list[Levels]:
    """The agent's entries for the last rung."""
    effort, space = context.workload.effort, start.space
    ranked = ranked_policies(context, start, episodes)
    shortlist = varied_best(space, ranked, max(effort.shortlist, effort.finalists))
    if len(shortlist) <= effort.finalists:
        return shortlist
    if (schedule := context.schedule) is not None:
        wanted = len(shortlist)
        count = schedule.decide(SHORTLIST, lambda: _affordable(schedule, wanted, effort.finalists))
        schedule.report("rechecks of the best episodes", count, wanted)
        shortlist = shortlist[: max(count, effort.finalists)]
        if not count:
            return shortlist
    context.begin(SHORTLIST, len(shortlist))
    works = [context.recheck(space.values(levels)) for levels in shortlist]
    rewards = dict(zip(shortlist, map(worst_if_none, context.rewards(works)), strict=True))
    return sorted(shortlist, key=lambda levels: -rewards[levels])[: effort.finalists]
