"""Keeping a policy within the budget, and using the budget up.

Everything here relies only on the cost never falling when a level rises. It need not be a sum.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .protocol import Levels, SlotSpace

_Point = TypeVar("_Point", int, float)

_SPENT_FRACTION = 0.995
# An exchange moves a slot by at most this much of the action axis, or else by a few levels.
_EXCHANGE_DISTANCE = 0.1
_EXCHANGE_LEVELS = 2
# Stands in for a position of zero, which no factor could raise.
_SMALLEST_POSITION = 1e-3
_BISECTIONS = 24
# Pairs of slots are too many to try in a large model, and each round may gain next to nothing.
_MOST_EXCHANGES = 1024


def nearest_level(positions: NDArray[np.float64], action: float) -> int:
    """The level of one slot that lies closest to `action`; the cheaper one on a tie."""
    above = int(positions.searchsorted(action))
    if above == 0:
        return 0
    if above == len(positions) or action - positions[above - 1] <= positions[above] - action:
        return above - 1
    return above


def positions_of(space: SlotSpace, levels: Sequence[int]) -> tuple[float, ...]:
    """Where a policy lies on each slot's action axis."""
    return tuple(float(axis[level]) for axis, level in zip(space.positions, levels, strict=True))


def require_reachable(space: SlotSpace) -> None:
    """Raises `ValueError` unless the cheapest policy fits."""
    lowest = space.budget_fraction((0,) * len(space.positions))
    if lowest > 1.0:
        raise ValueError(f"the budget is unreachable: the cheapest policy costs {lowest:.3g} of it")


def max_feasible_level(space: SlotSpace, chosen: Sequence[int]) -> int:
    """The highest level for the slot after `chosen` that fits with later slots at their minimum."""
    slot = len(chosen)
    cheapest = (*chosen, *(0,) * (len(space.positions) - slot))
    return _highest_fitting(space, cheapest, slot) or 0


def bisect_budget(
    space: SlotSpace,
    policy_at: Callable[[_Point], Levels],
    *,
    cheap: _Point,
    dear: _Point,
    middle: Callable[[_Point, _Point], _Point],
    steps: int,
) -> _Point | None:
    """Bisects a family of policies for the dearest one that fits the budget.

    Args:
        space: Says whether a policy fits.
        policy_at: The policy at a point. Its cost must not fall from `cheap` towards `dear`.
        cheap: One end of the range, which may be the higher number. It is not tried.
        dear: The other end, which is not tried either.
        middle: The point to try between the present cheap and dear ends.
        steps: The most points to try.

    Returns:
        The point of that policy, or None if no policy that was tried fits.
    """
    found = None
    for _ in range(steps):
        point = middle(cheap, dear)
        if point in (cheap, dear):
            break
        if space.budget_fraction(policy_at(point)) <= 1.0:
            cheap = found = point
        else:
            dear = point
    return found


def fit(space: SlotSpace, wanted: Sequence[float] | NDArray[np.float64]) -> Levels:
    """Scales the wanted positions by the largest common factor that fits. The rest is not spent."""
    require_reachable(space)
    actions = [max(float(each), _SMALLEST_POSITION) for each in wanted]
    slots = list(zip(space.positions, actions, strict=True))

    def scaled(factor: float) -> Levels:
        return tuple(nearest_level(axis, action * factor) for axis, action in slots)

    return _largest_fitting(space, scaled, (0,) * len(slots))


def shrunk_to_fit(space: SlotSpace, levels: Sequence[int]) -> Levels:
    """The policy itself if it fits, or else the largest of its shape that does."""
    if space.budget_fraction(levels) <= 1.0:
        return tuple(map(int, levels))
    return fit(space, positions_of(space, levels))


def top_up(space: SlotSpace, levels: Sequence[int]) -> Levels:
    """Shrinks the policy if it is over budget, and raises slots until none can rise further."""
    return _fill(space, shrunk_to_fit(space, levels), positions_of(space, levels))


def spend(space: SlotSpace, levels: Sequence[int]) -> Levels:
    """Uses up the budget while keeping the policy's shape. A policy over budget is shrunk first.

    No slot of the result can rise further. Where coarse steps leave more than 0.5% unused, small
    exchanges between slots are made for as long as one uses more of the budget, up to a fixed
    number of trials.
    """
    wanted, spent = positions_of(space, levels), top_up(space, levels)
    trials = iter(range(_MOST_EXCHANGES))
    while (fraction := space.budget_fraction(spent)) < _SPENT_FRACTION:
        offers = (each for _, each in zip(trials, _exchanges(space, spent), strict=False))
        if (exchanged := _best_exchange(space, offers, fraction)) is None:
            break
        spent = _fill(space, exchanged, wanted)
    return spent


def _fill(space: SlotSpace, levels: Levels, wanted: Sequence[float]) -> Levels:
    """Raises slots in proportion to `wanted` until none can take another step."""
    positions = space.positions
    wanted = [max(each, _SMALLEST_POSITION) for each in wanted]

    def can_rise(slot: int) -> bool:
        higher = levels[slot] + 1
        return (
            higher < len(positions[slot])
            and space.budget_fraction(with_level(levels, slot, higher)) <= 1.0
        )

    def scaled(factor: float) -> Levels:
        raised = list(levels)
        for slot in rising:
            reached = int(positions[slot].searchsorted(wanted[slot] * factor, side="right")) - 1
            raised[slot] = max(levels[slot], reached)
        return tuple(raised)

    rising = list(range(len(levels)))
    while rising := [slot for slot in rising if can_rise(slot)]:
        levels = _largest_fitting(space, scaled, levels)
        # A common factor stops at the first step too dear for it; the others go on one by one.
        waiting = [slot for slot in rising if levels[slot] + 1 < len(positions[slot])]
        for slot in sorted(waiting, key=lambda s: positions[s][levels[s] + 1] / wanted[s]):
            if can_rise(slot):
                levels = with_level(levels, slot, levels[slot] + 1)
    return levels


def _best_exchange(space: SlotSpace, offers: Iterator[Levels], now: float) -> Levels | None:
    """The first exchange that spends the budget, or else the closest that spends more than now."""
    best, best_fraction = None, now
    for candidate in offers:
        fraction = space.budget_fraction(candidate)
        if best_fraction < fraction <= 1.0:
            best, best_fraction = candidate, fraction
            if fraction >= _SPENT_FRACTION:
                break
    return best


def _exchanges(space: SlotSpace, levels: Levels) -> Iterator[Levels]:
    """Nearby policies with one slot up and others down, the least disturbing kinds first."""
    positions = space.positions
    floors = [
        min(max(level - _EXCHANGE_LEVELS, 0), nearest_level(axis, axis[level] - _EXCHANGE_DISTANCE))
        for axis, level in zip(positions, levels, strict=True)
    ]
    for step in range(1, _EXCHANGE_LEVELS + 1):
        raised = {
            slot: with_level(levels, slot, level + step)
            for slot, level in enumerate(levels)
            if level + step < len(positions[slot])
        }
        for up, over_budget in raised.items():
            yield _lower_evenly(space, over_budget, with_level(floors, up, over_budget[up]))
        lowerable = [slot for slot, level in enumerate(levels) if floors[slot] < level]
        for up, down in product(raised, lowerable):
            if up != down:
                level = _highest_fitting(space, with_level(raised[up], down, floors[down]), down)
                yield levels if level is None else with_level(raised[up], down, level)


def _lower_evenly(space: SlotSpace, levels: Levels, floors: Levels) -> Levels:
    """Moves every slot the same share of the way to its floor until the policy fits, if it can."""
    if space.budget_fraction(floors) > 1.0:
        return floors
    # Listing every single step down, in turn order, lets one bisection find where to stop.
    depths = np.subtract(levels, floors)
    slots = np.repeat(np.arange(len(levels)), depths)
    turns = np.concatenate([np.arange(1, depth + 1) / max(depth, 1) for depth in depths])
    steps = slots[np.argsort(turns, kind="stable")]

    def lowered(count: int) -> Levels:
        return tuple((levels - np.bincount(steps[:count], minlength=len(levels))).tolist())

    counts = range(len(steps) + 1)
    return lowered(
        bisect_left(counts, True, key=lambda count: space.budget_fraction(lowered(count)) <= 1.0)
    )


def _highest_fitting(space: SlotSpace, levels: Levels, slot: int) -> int | None:
    """How high `slot` can go from its present level; None if that level is already too dear."""

    def too_dear(level: int) -> bool:
        return space.budget_fraction(with_level(levels, slot, level)) > 1.0

    if too_dear(levels[slot]):
        return None
    candidates = range(len(space.positions[slot]))
    return bisect_left(candidates, True, lo=levels[slot] + 1, key=too_dear) - 1


def _largest_fitting(
    space: SlotSpace, scaled: Callable[[float], Levels], fallback: Levels
) -> Levels:
    """The policy of the largest factor that fits, found on a log scale."""
    factor = bisect_budget(
        space,
        scaled,
        cheap=_SMALLEST_POSITION / 2,
        dear=2 / _SMALLEST_POSITION,
        middle=lambda cheap, dear: (cheap * dear) ** 0.5,
        steps=_BISECTIONS,
    )
    return fallback if factor is None else scaled(factor)


def with_level(levels: Sequence[int], slot: int, level: int) -> Levels:
    """The policy with one slot at another level."""
    return (*levels[:slot], level, *levels[slot + 1 :])
