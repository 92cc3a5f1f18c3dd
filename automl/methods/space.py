"""The slots of all of a job's methods, as one space of policies."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from automl.analysis.layers import Layer
from automl.config.budget import Budget
from automl.envs.budget import with_level
from automl.methods.cost import Cost, CostModel, Plan
from automl.methods.inherited import Inherited
from automl.methods.method import Method, Pick, Slot
from automl.repair.candidate import TrainingHooks
from automl.runs.policy import Choice, Policy


class Shaper(Protocol):
    """An export format, as far as it limits and prices a space. See `automl.export.format`."""

    @property
    def name(self) -> str: ...

    def holds(self, slot: Slot) -> NDArray[np.bool_]: ...

    def why_whole(self, slot: Slot) -> str | None: ...

    def cost(self, plan: Plan, cost: Cost) -> Cost: ...


class Space:
    """The search space: the slots of a job's methods in order, and the cost of any policy.

    `values` are always one for each slot. `layers` are the original model's, `matrices` its other
    weights that have slots, and `original` is its cost. A space is never changed; `narrowed`,
    `with_cost` and `timed` give new ones.
    """

    def __init__(
        self,
        methods: Sequence[Method],
        layers: Sequence[Layer],
        costs: CostModel,
        inherited: Inherited,
    ):
        self.methods, self.layers = tuple(methods), tuple(layers)
        self.slots = _with_experts_tied([s for method in methods for s in method.slots], layers)
        self._spans = _spans_of(methods)
        self._costs, self.matrices = costs, costs.matrices
        self.other_weights = costs.others
        """The names of the weights that no slot changes."""
        self.formats: tuple[Shaper, ...] = ()
        """The export formats that shaped it, fitted to the job."""
        self._adjustments: tuple[Callable[[Plan, Cost], Cost], ...] = ()
        self.inherited = inherited
        self.original = self._given_cost()
        self.given_bits = costs.given_bits()
        self.picks: tuple[Pick, ...] = ()
        """Empty unless `compress: auto` chose the methods."""

    @property
    def weights(self) -> tuple[Layer, ...]:
        """The layers and the matrices: all that a slot may name."""
        return (*self.layers, *self.matrices)

    @property
    def measure(self) -> str:
        """The cost by which one model counts as smaller than another."""
        return self.methods[-1].measure

    @property
    def has_own_start(self) -> bool:
        return any(method.has_own_start for method in self.methods)

    @property
    def full_values(self) -> list[int]:
        """The values that leave the model as it is."""
        return [slot.full for slot in self.slots]

    @property
    def labels(self) -> list[str]:
        """The slots' names in a ratio list. Several methods may have a slot for one layer."""
        several = len(self.methods) > 1
        return [f"{slot.method}/{slot.name}" if several else slot.name for slot in self.slots]

    @property
    def is_guided(self) -> bool:
        """Whether all its methods are. No layer then depends on what the others get."""
        return all(method.is_guided for method in self.methods)

    @property
    def equalises(self) -> bool:
        """Whether channels are scaled. A refit, or levels that the model came with, forbid that."""
        is_wanted = any(method.equalises for method in self.methods)
        return is_wanted and self.is_guided and not self.inherited.names

    def method(self, name: str) -> Method:
        return next(method for method in self.methods if method.name == name)

    def alone(self, index: int, value: int) -> list[int]:
        """The values that change only one slot."""
        return list(with_level(self.full_values, index, int(value)))

    def only(self, names: Collection[str], picks: Sequence[Pick] = ()) -> Self:
        """The same space, with only some of its methods."""
        other = self.narrowed([slot for slot in self.slots if slot.method in names])
        other.methods = tuple(method for method in self.methods if method.name in names)
        other._spans, other.picks = _spans_of(other.methods), tuple(picks)
        return other

    def narrowed(self, slots: Sequence[Slot]) -> Self:
        """The same space, with fewer values in its slots."""
        other = copy.copy(self)
        other.slots = tuple(slots)
        return other

    def for_formats(self, formats: Sequence[Shaper]) -> Self:
        """The same space, which takes these fitted formats along to the workers."""
        other = copy.copy(self)
        other.formats = tuple(formats)
        return other

    def with_cost(self, adjust: Callable[[Plan, Cost], Cost]) -> Self:
        """The same space, with every cost passed through `adjust`, the original model's too.

        Adjustments run in the order in which they were added.
        """
        other = copy.copy(self)
        other._adjustments = (*self._adjustments, adjust)
        other.original = other._given_cost()
        return other

    def timed(self, latency: Callable[[Plan], float]) -> Self:
        """The same space, with latency among its costs."""
        return self.with_cost(partial(_with_latency, latency))

    def limits(self, budget: Budget) -> Cost:
        """The budget in absolute amounts. Latency is left out unless the space is timed."""
        limits, original = budget.limits(), self.original
        return {name: limits[name].absolute(original[name]) for name in limits if name in original}

    def cost(self, values: Sequence[int]) -> Cost:
        """What the model with these values would cost, without building it."""
        return self._cost_of(self.plan(values))

    def _given_cost(self) -> Cost:
        """The cost of the model as it came, whose file holds any zeros that no run has packed."""
        cost = self.cost(self.full_values)
        if self.inherited.names:
            dense = self._cost_of(self._costs.untouched())["bytes"]
            cost["bytes"] = dense - self.inherited.packed_savings
        return cost

    def _cost_of(self, plan: Plan) -> Cost:
        cost = self._costs.cost(plan)
        for adjust in self._adjustments:
            cost = adjust(plan, cost)
        return cost

    def plan(self, values: Sequence[int]) -> Plan:
        """What these values do to each layer."""
        plan, array = self._costs.untouched(), np.asarray(values)
        for method, span in zip(self.methods, self._spans, strict=True):
            method.write(array[span], plan)
        self.inherited.write(plan)
        return plan

    def policy(self, values: Sequence[int]) -> Policy:
        """The values as named choices, which can be stored and built."""
        return tuple(
            Choice(method=s.method, slot=s.name, value=int(value), full=s.full, layers=s.layers)
            for s, value in zip(self.slots, values, strict=True)
        )

    def settle(self, policy: Policy, training_hooks: TrainingHooks) -> Policy:
        """The policy with the slow picks filled in, such as the channels that the lasso keeps."""
        parts = (
            method.settle(choices, training_hooks) for method, choices in self.by_method(policy)
        )
        return tuple(choice for part in parts for choice in part)

    def by_method(self, policy: Policy) -> Iterator[tuple[Method, Policy]]:
        """Each method with its part of the policy, in the order in which they are applied."""
        for method, span in zip(self.methods, self._spans, strict=True):
            yield method, policy[span]


def _with_experts_tied(slots: Sequence[Slot], layers: Sequence[Layer]) -> tuple[Slot, ...]:
    """A block's experts of one role take one value, where the job leaves them the same ones."""
    experts = {layer.name: layer.expert for layer in layers if layer.expert}
    firsts: dict[object, str] = {}
    leaders: dict[tuple[str, str], str] = {}
    tied = []
    for slot in slots:
        expert = experts.get(slot.layers[0], "") if slot.layers else ""
        leader = slot.follows and leaders[slot.method, slot.follows]
        if not leader and expert and slot.name.startswith(expert) and len(slot.values) > 1:
            role = expert.rpartition(".")[0], slot.name.removeprefix(expert)
            leader = firsts.setdefault((slot.method, role, slot.values.tobytes()), slot.name)
        leader = leaders[slot.method, slot.name] = leader or slot.name
        tied.append(slot if leader == slot.name else replace(slot, follows=leader))
    return tuple(tied)


def _spans_of(methods: Sequence[Method]) -> list[slice]:
    ends = accumulate((len(method.slots) for method in methods), initial=0)
    return [slice(start, stop) for start, stop in pairwise(ends)]


def _with_latency(latency: Callable[[Plan], float], plan: Plan, cost: Cost) -> Cost:
    return cost | {"latency": latency(plan)}
