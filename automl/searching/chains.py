"""Chains of slots, in which a value also holds for the later slots until one has a lower value.

A slot's curve, of error or of cost, is for when it alone changes, and so covers all that follows
it. In a policy, a slot adds only the stretch of its curve from the value before it to its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from automl.methods.method import Slot
from automl.methods.steps import added_error

_Curve = NDArray[np.float64]


def chains_of(slots: Sequence[Slot], among: Iterable[int] | None = None) -> list[list[int]]:
    """The numbers of each chain's slots, in order."""
    chains = defaultdict[tuple[str, str], list[int]](list)
    for number in range(len(slots)) if among is None else among:
        if (name := slots[number].chain) is not None:
            chains[slots[number].method, name].append(number)
    return list(chains.values())


def stretches(
    slots: Sequence[Slot], curves: Sequence[_Curve], levels: dict[int, int]
) -> dict[int, float]:
    """The error that each of these slots adds at its level: outside a chain, its curve's."""
    added = {number: float(curves[number][level]) for number, level in levels.items()}
    for chain in chains_of(slots, levels):
        left = np.inf
        for number in chain:
            slot, value = slots[number], slots[number].values[levels[number]]
            before = np.interp(left, slot.values, curves[number]) if left < slot.full else 0.0
            added[number] = float(added_error(before, added[number])) if value < left else 0.0
            left = min(left, value)
    return added


def cheapest_levels(
    slots: Sequence[Slot], errors: Sequence[_Curve], costs: Sequence[_Curve], price: float
) -> list[int]:
    """The levels of one chain with the least error plus priced cost, by dynamic programming."""
    grid = np.unique(np.concatenate([*(slot.values for slot in slots), [slots[0].full]]))
    best, steps = np.where(grid == slots[0].full, 0.0, np.inf), []
    for slot, error, cost in zip(slots, errors, costs, strict=True):
        is_lowered = grid < slot.full
        harms = added_error(np.interp(grid, slot.values, error) * is_lowered, error[:, None])
        # Lowering the value at all may cost something, which an earlier slot does not pay for it.
        setup = _setup(slot, cost) * is_lowered * grid / slot.full
        priced = harms + price * (cost[:, None] - np.interp(grid, slot.values, cost) + setup)
        totals = np.where(slot.values[:, None] < grid, best + priced, np.inf)
        places, stays = grid.searchsorted(slot.values), best
        best, sources = stays.copy(), np.arange(len(grid))
        better = totals.min(1) < stays[places]
        best[places[better]], sources[places[better]] = (
            totals.min(1)[better],
            totals.argmin(1)[better],
        )
        steps.append(sources)
    place, levels = int(best.argmin()), list[int]()
    for slot, sources in zip(slots[::-1], steps[::-1], strict=True):
        is_idle = sources[place] == place
        levels.append(len(slot.values) - 1 if is_idle else slot.values.tolist().index(grid[place]))
        place = int(sources[place])
    return levels[::-1]


def _setup(slot: Slot, cost: _Curve) -> float:
    """How far the line through a slot's lowered costs passes above its cost when whole."""
    if len(cost) < 3:
        return 0.0
    (first, second), (low, high) = slot.values[-3:-1], cost[-3:-1]
    return max(float(high + (high - low) * (slot.full - second) / (second - first) - cost[-1]), 0)
