"""The prior: a first policy, found by a knapsack over each slot's measured sensitivity."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from automl.envs.budget import spend, top_up, with_level
from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace
from automl.searching.chains import chains_of, cheapest_levels
from automl.searching.error_model import Curve, ErrorModel, spread_levels

_LINEARISATIONS = 3
_NEAR = 1.15
"""A linearisation holds for policies whose cost is within this factor of its own."""
_OFFERED_LEVELS = 32
_LOG_PRICE, _BISECTIONS = 40.0, 24
_RULED_OUT = 1e6


class Solver:
    """Solves one space's knapsacks, each from where the last one ended.

    Costs do not add up, as a layer's inputs and outputs multiply, and nor do the errors of methods
    that meet in a layer. Both are therefore linearised round the answer, which is what takes time.
    """

    def __init__(self) -> None:
        self._measures: tuple[str, ...] | None = None
        self._near: Levels = ()
        self._costs: list[Curve] = []
        """In shares of the dearest policy's cost."""
        self._unlinked: dict[int, Curve] = {}
        """The same for the slots that round, without the conversions between their layers."""
        self._effects: list[Curve] = []
        """As `ErrorModel.effects`, with the others' error as a share of the whole."""

    def least_error(self, space: BudgetedSpace, curves: Sequence[Curve]) -> Levels:
        """The policy with the least expected error that fits."""
        model = ErrorModel(space, curves)

        def solve(errors: Sequence[Curve], costs: Sequence[Curve]) -> Levels:
            fitting = _knapsack(space, errors, costs, lambda e: space.budget_fraction(e) <= 1)
            return _upgraded(space, fitting, errors, costs)

        # At the uniform policy, one method may hide what another would save.
        uniform = space.uniform()
        best = min(self._answers(space, model, solve, uniform), key=model.total)
        # An exchange that only uses the budget up may lower a slot that is best left whole.
        return min(best, top_up(space, best), spend(space, best), uniform, key=model.total)

    def least_cost(self, space: BudgetedSpace, curves: Sequence[Curve], error: float) -> Levels:
        """The policy that takes least of the space's budget, of those within this error."""
        model = ErrorModel(space, curves)

        def solve(errors: Sequence[Curve], costs: Sequence[Curve]) -> Levels:
            return _knapsack(space, errors, costs, lambda e: model.total(e) <= error, at_most=True)

        return min(self._answers(space, model, solve), key=space.budget_fraction)

    def _answers(
        self,
        space: BudgetedSpace,
        model: ErrorModel,
        solve: Callable[[Sequence[Curve], Sequence[Curve]], Levels],
        start: Levels | None = None,
    ) -> Iterator[Levels]:
        """One for each linearisation. The first knapsack has all; a later one only if it moves."""
        is_first = self._measures != tuple(space.limits) or len(space.limits) > 1
        if is_first:
            self._measures, self._near = tuple(space.limits), space.highest
            self._costs = _costs_around(space, space.highest)
            self._unlinked = _without_conversions(space, self._costs)
            self._costs = self._unlinked_costs()
            self._costs = (
                _halfway(self._costs, _costs_around(space, start)) if start else self._costs
            )
            self._effects = [np.array([[1.0], [0.0]])] * len(space.slots)
        for left in reversed(range(_LINEARISATIONS + 1)):
            whole = model.total(self._near)
            pairs = zip(model.curves, self._effects, strict=True)
            errors = [curve * share + whole * others for curve, (share, others) in pairs]
            # The last start leaves the input whole, and so is the better one to linearise round.
            *others, current = (solve(each, self._costs) for each in _starts(space, errors))
            yield from (*others, current)
            if self._unlinked and left == _LINEARISATIONS and not is_first:
                yield solve(errors, self._unlinked_costs())
            moved = space.budget_fraction(current) / max(space.budget_fraction(self._near), 1e-30)
            if not left or (not is_first and 1 / _NEAR < moved < _NEAR):
                return
            self._near, self._costs = current, _halfway(self._costs, _costs_around(space, current))
            if not model.is_sum:
                self._effects = _halfway(self._effects, _effects_around(space, model, current))

    def _unlinked_costs(self) -> list[Curve]:
        return [self._unlinked.get(index, each) for index, each in enumerate(self._costs)]


def _without_conversions(space: BudgetedSpace, in_float: Sequence[Curve]) -> dict[int, Curve]:
    """What a layer's time in integers is worth in a run of such layers.

    Alone among floats it pays for two conversions, so no layer would be the first. Among integers,
    a float one pays for them. In the mean of the two they cancel.
    """
    slots = space.slots
    if "latency" not in space.limits or not any(slot.rounds for slot in slots):
        return {}
    rounded = tuple(0 if s.rounds else top for s, top in zip(slots, space.highest, strict=True))
    costs = _halfway(in_float, _costs_around(space, rounded))
    return {index: costs[index] for index, slot in enumerate(slots) if slot.rounds}


def prior_policy(space: BudgetedSpace, curves: Sequence[Curve]) -> Levels:
    """The policy with the least expected error that fits."""
    return Solver().least_error(space, curves)


def _starts(space: BudgetedSpace, curves: Sequence[Curve]) -> Iterator[Sequence[Curve]]:
    """The curves; and beside a chain, the same with the input's size kept whole.

    Most of that slot's error comes with its first step. A price cannot weigh such a curve against
    a chain's, which saves the same work.
    """
    yield curves
    rivals = [not (slot.is_repaired or slot.chain) for slot in space.slots]
    if any(rivals) and chains_of(space.slots):
        yield [
            c * _RULED_OUT if is_rival else c for c, is_rival in zip(curves, rivals, strict=True)
        ]


def _halfway(old: Sequence[Curve], new: Sequence[Curve]) -> list[Curve]:
    return [(before + after) / 2 for before, after in zip(old, new, strict=True)]


def _effects_around(space: BudgetedSpace, model: ErrorModel, levels: Levels) -> list[Curve]:
    scale = np.array([[1], [1 / max(model.total(levels), 1e-30)]])
    alone = np.array([[1.0], [0.0]])
    slots = enumerate(space.slots)
    return [alone if slot.chain else scale * model.effects(levels, n) for n, slot in slots]


def _costs_around(space: BudgetedSpace, around: Levels) -> list[Curve]:
    """A slot in a chain is costed alone, as its errors are."""
    costs, slots = [], zip(space.slots, around, space.highest, strict=True)
    unchained = tuple(highest if slot.chain else level for slot, level, highest in slots)
    fraction = cache(space.budget_fraction)
    for index, positions in enumerate(space.positions):
        tried = spread_levels(len(positions))
        levels = unchained if space.slots[index].chain else around
        fractions = [fraction(with_level(levels, index, level)) for level in tried]
        costs.append(np.interp(positions, positions[tried], fractions))
    return [each / max(fraction(space.highest), 1e-30) for each in costs]


def _upgraded(
    space: BudgetedSpace, levels: Levels, errors: Sequence[Curve], costs: Sequence[Curve]
) -> Levels:
    """Spends what a coarse step, such as a branch, left over: on the best gain for its cost."""
    offers = [
        ((error[now] - error[level]) / max(cost[level] - cost[now], 1e-12), slot, level)
        for slot, (now, error, cost) in enumerate(zip(levels, errors, costs, strict=True))
        for level in np.unique(
            np.linspace(0, len(error) - 1, _OFFERED_LEVELS).round().astype(int)
        ).tolist()
        if level > now and not space.slots[slot].chain
    ]
    too_dear = set[int]()
    for _, slot, level in sorted(offers, reverse=True):
        if level > levels[slot] and slot not in too_dear:
            raised = with_level(levels, slot, level)
            if space.budget_fraction(raised) <= 1.0:
                levels = raised
            else:
                too_dear.add(slot)
    return levels


def _knapsack(
    space: BudgetedSpace,
    curves: Sequence[Curve],
    costs: Sequence[Curve],
    passes: Callable[[Levels], bool],
    *,
    at_most: bool = False,
) -> Levels:
    """Each slot minimises its error plus its priced cost, at the lowest price that passes.

    With `at_most` it is the highest such price.
    """

    def choices(log_price: float, others: Levels | None) -> Levels:
        pairs, price = zip(curves, costs, strict=True), np.exp(log_price)
        levels = np.array(others or [(c + price * cost).argmin() for c, cost in pairs], dtype=int)
        for chain in chains_of(space.slots):
            slots, errors = [space.slots[n] for n in chain], [curves[n] for n in chain]
            levels[chain] = cheapest_levels(slots, errors, [costs[n] for n in chain], price)
        return tuple(levels.tolist())

    def bisected(found: Levels, others: Levels | None) -> Levels:
        safe, bold = (-_LOG_PRICE, _LOG_PRICE) if at_most else (_LOG_PRICE, -_LOG_PRICE)
        for _ in range(_BISECTIONS):
            if passes(levels := choices(middle := (safe + bold) / 2, others)):
                safe, found = middle, levels
            else:
                bold = middle
        return found

    found = bisected(tuple(len(curve) - 1 if at_most else 0 for curve in curves), None)
    # A chain takes up what a coarse step left over as a whole, and not slot by slot.
    return bisected(found, found) if chains_of(space.slots) else found
