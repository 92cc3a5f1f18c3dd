"""A space seen under a budget, in the form that the environment works on."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from automl.config.budget import Budget
from automl.envs.budget import fit, spend
from automl.envs.protocol import Levels
from automl.errors import BudgetError
from automl.methods.method import Slot, leaders_of
from automl.methods.space import Space
from automl.units import with_unit

_WHOLE_FILE = (
    " That is the whole file that export.formats asks for, with its graph or header. A .pt2 file"
    " stores quantised weights as floats, and it and an ONNX file store zeros."
)


class BudgetedSpace:
    """A `Space` under cost limits, as the environment's `SlotSpace`.

    It has only the slots that offer a choice, and turns their levels into the values of all slots.
    Slots that must take one value count as one. `automl.envs.protocol` explains these forms.
    """

    def __init__(
        self,
        space: Space,
        limits: Mapping[str, float],
        sensitivities: Sequence[float] | None = None,
    ) -> None:
        self.space, self.limits = space, dict(limits)
        self.open = [i for i, s in enumerate(space.slots) if len(s.values) > 1 and not s.follows]
        leaders = np.array(leaders_of(space.slots))
        self.members = [np.flatnonzero(leaders == index).tolist() for index in self.open]
        """For each of its slots, the indices of the space's slots that it sets."""
        self.slots = [_joined([space.slots[i] for i in members]) for members in self.members]
        self.positions = [slot.positions for slot in self.slots]
        self._sensitivities = sensitivities or [0.0] * len(self.slots)
        self._lowest = [int(space.slots[leader].values[0]) for leader in leaders]
        self._tables = [slot.values.tolist() for slot in self.slots]
        self._divisors = self.limits or {space.measure: space.original[space.measure]}

    @property
    def features(self) -> NDArray[np.float64]:
        """One row for each slot: its method, the shape of its first layer, its sensitivity."""
        layers = {layer.name: layer for layer in self.space.weights}
        methods = [method.name for method in self.space.methods]
        rows = []
        for slot, sensitivity in zip(self.slots, self._sensitivities, strict=True):
            layer = layers[slot.layers[0]]
            outputs, inputs = layer.weight_shape[:2]
            kind = [methods.index(slot.method), layer.kind == "linear", len(slot.layers)]
            rows.append([*kind, inputs, outputs, layer.kernel, layer.stride, sensitivity])
        return np.array(rows, dtype=float)

    @property
    def highest(self) -> Levels:
        """The dearest policy, whether or not it fits."""
        return tuple(len(table) - 1 for table in self._tables)

    def values(self, levels: Sequence[int]) -> list[int]:
        """The policy as a value for every slot, fixed ones included."""
        values = self._lowest.copy()
        for members, table, level in zip(self.members, self._tables, levels, strict=True):
            for index in members:
                values[index] = table[level]
        return values

    def levels(self, values: Sequence[int]) -> Levels:
        """The inverse of `values`, for a policy that is read back from a run."""
        return tuple(t.index(values[i]) for i, t in zip(self.open, self._tables, strict=True))

    def budget_fraction(self, levels: Sequence[int]) -> float:
        """Cost over limit, for the tightest limit. Without any, cost over the original's."""
        cost = self.space.cost(self.values(levels))
        return max(cost[measure] / limit for measure, limit in self._divisors.items())

    def uniform(self) -> Levels:
        """The same share of every slot, as nearly as whole values and the budget allow."""
        even = fit(self, [1.0] * len(self.slots))
        # Leftover budget raises no slot beyond where the next step of the coarsest would lead.
        steps = (axis[level + 1 :][:1] for axis, level in zip(self.positions, even, strict=True))
        ceiling = max((float(each[0]) for each in steps if len(each)), default=1.0)
        capped = copy.copy(self)
        capped.positions = [
            axis[: max(int(axis.searchsorted(ceiling, side="right")), level + 1)]
            for axis, level in zip(self.positions, even, strict=True)
        ]
        return spend(capped, even)


def _joined(slots: Sequence[Slot]) -> Slot:
    layers = dict.fromkeys(name for slot in slots for name in slot.layers)
    return replace(slots[0], layers=tuple(layers))


def lowest_cost(space: Space) -> dict[str, float]:
    """The cost with every slot at its minimum."""
    return space.cost([int(slot.values[0]) for slot in space.slots])


def reachable_limits(space: Space, budget: Budget) -> dict[str, float]:
    """The budget's absolute limits. Raises BudgetError if the bounds cannot meet one."""
    limits, lowest = space.limits(budget), lowest_cost(space)
    for measure in limits:
        original = space.original[measure]
        if lowest[measure] > limits[measure]:
            whole = _WHOLE_FILE if measure == "bytes" else ""
            raise BudgetError(
                f"The budget of {with_unit(measure, limits[measure])} cannot be reached: with "
                f"every slot at its minimum the model still has "
                f"{with_unit(measure, lowest[measure])} ({lowest[measure] / original:.1%} of the "
                f"original).{whole} Raise budget.{measure}, loosen the bounds and pins, or change "
                "what `compress` names; `automl inspect` shows the bounds and what is frozen."
            )
    return limits
