"""The slots of all of a job's methods, as one space of policies."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import get_args

import numpy as np

from automl.analysis.layers import Layer
from automl.job.schema import Repair
from automl.records.policy import Choice, Policy
from automl.space.method import Method
from automl.space.plan import Cost, CostModel


class Space:
    def __init__(self, methods: Sequence[Method], layers: Sequence[Layer], costs: CostModel):
        self.methods, self.layers = tuple(methods), tuple(layers)
        self.slots = tuple(slot for method in methods for slot in method.slots)
        ends = accumulate((len(method.slots) for method in methods), initial=0)
        self._spans = [slice(start, stop) for start, stop in pairwise(ends)]
        self._costs = costs
        self.original = costs.cost(costs.untouched())
        self.given_bits = costs.given_bits()

    @property
    def measure(self) -> str:
        """The cost by which one model counts as smaller than another."""
        return self.methods[-1].measure

    @property
    def screening_repair(self) -> Repair:
        """The most careful that any of the methods needs."""
        return max((method.screening_repair for method in self.methods), key=get_args(Repair).index)

    @property
    def full_values(self) -> list[int]:
        return [slot.full for slot in self.slots]

    def method(self, name: str) -> Method:
        return next(method for method in self.methods if method.name == name)

    def cost(self, values: Sequence[int]) -> Cost:
        plan, array = self._costs.untouched(), np.asarray(values)
        for method, span in zip(self.methods, self._spans, strict=True):
            method.write(array[span], plan)
        return self._costs.cost(plan)

    def policy(self, values: Sequence[int]) -> Policy:
        return tuple(
            Choice(method=s.method, slot=s.name, value=int(value), full=s.full, layers=s.layers)
            for s, value in zip(self.slots, values, strict=True)
        )

    def by_method(self, policy: Policy) -> Iterator[tuple[Method, Policy]]:
        for method, span in zip(self.methods, self._spans, strict=True):
            yield method, policy[span]
