"""The prior: a first policy, found by a knapsack over each slot's measured sensitivity."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from automl.envs.budget import spend, top_up
from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace
from automl.searching.chains import chains_of, cheapest_levels
from automl.searching.error_model import Curve, ErrorModel, sampled_levels

_LINEARISATIONS = 4
_UNEVEN_LEVELS, _COSTED_LEVELS = 12, 4
_LOG_PRICE, _BISECTIONS = 40.0, 24
_RULED_OUT = 1e6


def prior_policy(space: BudgetedSpace, curves: Sequence[Curve]) -> Levels:
    """The policy with the least expected error that fits."""
    found = (_least_error(space, each) for each in _starts(space, curves))
    return min(found, key=ErrorModel(space, curves).total)


def cheapest_policy(space: BudgetedSpace, curves: Sequence[Curve], error: float) -> Levels:
    """The policy that takes least of the space's budget, of those within this expected error."""
    found = (_least_cost(space, each, error) for each in _starts(space, curves))
    return min(found, key=space.budget_fraction)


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


def _least_error(space: BudgetedSpace, curves: Sequence[Curve]) -> Levels:
    """A knapsack's answer.

    Costs do not add up, as a layer's inputs and outputs multiply, and nor do the errors of methods
    that meet in a layer. Both are therefore linearised round the latest answer, several times over.
    """
    model, best = ErrorModel(space, curves), space.uniform()
    # At the uniform policy, one method may hide what another would save.
    errors, costs = (
        list(curves),
        _halfway(*(_costs_around(space, e) for e in (best, space.highest))),
    )
    for left in reversed(range(_LINEARISATIONS)):
        current = _knapsack(space, errors, costs, lambda each: space.budget_fraction(each) <= 1.0)
        # An exchange that only uses the budget up may lower a slot that is best left whole.
        upgraded = _upgraded(space, current, errors, costs)
        current = min(upgraded, top_up(space, upgraded), spend(space, upgraded), key=model.total)
        best = min(best, current, key=model.total)
        if left:
            costs = _halfway(costs, _costs_around(space, current))
        if left and not model.is_sum:
            errors = _halfway(errors, _errors_around(space, model, current))
    return best


def _least_cost(space: BudgetedSpace, curves: Sequence[Curve], error: float) -> Levels:
    model, current = ErrorModel(space, curves), space.highest
    errors, costs, found = list(curves), _costs_around(space, current), [current]
    for left in reversed(range(_LINEARISATIONS)):
        current = _knapsack(
            space, errors, costs, lambda levels: model.total(levels) <= error, at_most=True
        )
        found.append(current)
        if left:
            costs = _halfway(costs, _costs_around(space, current))
        if left and not model.is_sum:
            errors = _halfway(errors, _errors_around(space, model, current))
    return min(found, key=space.budget_fraction)


def _halfway(old: Sequence[Curve], new: Sequence[Curve]) -> list[Curve]:
    return [(before + after) / 2 for before, after in zip(old, new, strict=True)]


def _errors_around(space: BudgetedSpace, model: ErrorModel, levels: Levels) -> list[Curve]:
    pairs = enumerate(zip(space.slots, model.curves, strict=True))
    return [curve if slot.chain else model.around(levels, n) for n, (slot, curve) in pairs]


def _costs_around(space: BudgetedSpace, around: Levels) -> list[Curve]:
    """A slot in a chain is costed alone, as its errors are."""
    costs, slots = [], zip(space.slots, around, space.highest, strict=True)
    unchained = tuple(highest if slot.chain else level for slot, level, highest in slots)
    fraction = cache(space.budget_fraction)
    for index, positions in enumerate(space.positions):
        tried = _costed_levels(len(positions))
        levels = unchained if space.slots[index].chain else around
        fractions = [fraction((*levels[:index], level, *levels[index + 1 :])) for level in tried]
        costs.append(np.interp(positions, positions[tried], fractions))
    return costs


def _costed_levels(count: int) -> list[int]:
    """Costs are nearly linear, but for the step to a slot's full value, and for a few types."""
    if count <= _UNEVEN_LEVELS:
        return list(range(count))
    return [*np.linspace(0, count - 2, _COSTED_LEVELS).round().astype(int).tolist(), count - 1]


def _upgraded(
    space: BudgetedSpace, levels: Levels, errors: Sequence[Curve], costs: Sequence[Curve]
) -> Levels:
    """Spends what a coarse step, such as a branch, left over: on the best gain for its cost."""
    offers = [
        ((error[now] - error[level]) / max(cost[level] - cost[now], 1e-12), slot, level)
        for slot, (now, error, cost) in enumerate(zip(levels, errors, costs, strict=True))
        for level in sampled_levels(len(error)).tolist()
        if level > now and not space.slots[slot].chain
    ]
    too_dear = set[int]()
    for _, slot, level in sorted(offers, reverse=True):
        if level > levels[slot] and slot not in too_dear:
            raised = (*levels[:slot], level, *levels[slot + 1 :])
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
