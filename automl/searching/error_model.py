"""The divergence that a policy is expected to cause, from each slot's measured sensitivity.

A slot's curve is its error when it alone changes. Errors are added up, but methods that meet
inside a layer change each other's:

- a layer that is removed has no error of its own, whatever its other slots say;
- a layer that lost channels has a lower rank to begin with, so the same factors lose less of it,
  and nothing once they would no longer be cheaper and it stays whole;
- a slot in a chain adds only what it takes beyond the slots before it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from automl.envs.budget import with_level
from automl.methods.budgeted import BudgetedSpace
from automl.methods.cost import Amounts, Plan
from automl.searching.chains import chains_of, stretches

Curve = NDArray[np.float64]
"""One number for each level of a slot."""

_UNEVEN_LEVELS, _SPREAD_LEVELS = 12, 6
_LEAST_ERROR = 1e-30


def spread_levels(count: int) -> list[int]:
    """The levels at which to evaluate what is nearly linear, but for the step to the full value.

    Few levels, such as a format's types, may be uneven, and are all evaluated.
    """
    if count <= _UNEVEN_LEVELS:
        return list(range(count))
    return [*np.linspace(0, count - 2, _SPREAD_LEVELS).round().astype(int).tolist(), count - 1]


class ErrorModel:
    """Predicts the divergence of any policy of a space, without building it.

    Policies are given as levels. Only `space`'s slots matter, and not its limits.
    """

    def __init__(self, space: BudgetedSpace, curves: Sequence[Curve]) -> None:
        self._space, self.curves = space, list(curves)
        self.is_sum = len({slot.method for slot in space.space.slots}) == 1 or not any(
            slot.removes or slot.factorises for slot in space.space.slots
        )
        self._chained = [number for chain in chains_of(space.slots) for number in chain]
        self.is_sum &= not self._chained
        """Whether no slot changes another's error."""
        rows = {layer.name: row for row, layer in enumerate(space.space.layers)}
        self._layers = np.zeros((len(space.slots), len(rows)))
        """For each slot, the share that each layer has in it."""
        for number, slot in enumerate(space.slots):
            own = [rows[name] for name in slot.layers if name in rows]
            # A removal's own error is there because its layers are not.
            self._layers[number, own] = (not slot.removes) / max(len(own), 1)
        self._ranks = [n for n, slot in enumerate(space.slots) if slot.factorises]
        self._rank_rows = [rows[space.slots[number].layers[0]] for number in self._ranks]
        self._full_ranks = _full_ranks(space.space.plan(space.space.full_values))

    def total(self, levels: Sequence[int]) -> float:
        """The policy's expected divergence."""
        return float(self.parts(levels).sum())

    def parts(self, levels: Sequence[int]) -> Amounts:
        """Each slot's part of `total`, given the other slots."""
        parts = np.array([curve[level] for curve, level in zip(self.curves, levels, strict=True)])
        if self.is_sum:
            return parts
        plan = self._space.space.plan(self._space.values(levels))
        narrowing = _full_ranks(plan) / self._full_ranks
        for number, row in zip(self._ranks, self._rank_rows, strict=True):
            if not plan.ranks[row]:
                parts[number] = 0.0
            elif narrowing[row] < 1:
                parts[number] = self._narrowed(number, plan.ranks[row], narrowing[row])
        stays = 1 - self._layers @ plan.removed
        live = {number: levels[number] for number in self._chained if stays[number] > 0.5}
        parts[list(live)] = list(stretches(self._space.slots, self.curves, live).values())
        return np.asarray(parts * stays)

    def effects(self, levels: Sequence[int], slot: int) -> Curve:
        """[2, level] for one slot, with the others as in `levels`: the share of its own curve that
        counts, and the other slots' error."""
        curve, positions = self.curves[slot], self._space.positions[slot]
        tried = spread_levels(len(curve))[:-1]  # The highest has no error of which to take a share.
        is_simple = not (self._space.slots[slot].removes or self._space.slots[slot].narrows)
        if is_simple and not self._space.slots[slot].factorises:
            tried = tried[:1]
        tried += [len(curve) - 1] * (not is_simple)
        parts = np.array([self.parts(with_level(levels, slot, n)) for n in tried])
        shares = parts[:, slot] / np.maximum(curve[tried], _LEAST_ERROR)
        others = parts.sum(1) - parts[:, slot]
        return np.array([np.interp(positions, positions[tried], each) for each in (shares, others)])

    def _narrowed(self, number: int, rank: float, narrowing: float) -> float:
        """The error of a layer whose full rank has fallen to this share of the original's.

        Its spectrum is squeezed by about the root of that share, as the channels that went were
        the weakest.
        """
        ranks = self._space.slots[number].values
        return float(np.interp(rank / narrowing**0.5, ranks, self.curves[number]))


def _full_ranks(plan: Plan) -> Amounts:
    taps = plan.layout.second_kernels
    return np.minimum(plan.sizes[:, 0] * taps, plan.sizes[:, 1] * plan.layout.kernels / taps)
