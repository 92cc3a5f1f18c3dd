"""The planner: the prior for any limits, from all that probes and builds have shown."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace
from automl.searching.context import RunContext
from automl.searching.correction import Correction, Vector
from automl.searching.error_model import Curve, ErrorModel
from automl.searching.finalists import Finalist
from automl.searching.prior import cheapest_policy, prior_policy
from automl.searching.sensitivity import Sensitivity

_PROBING_ROUNDS = 3


class Planner:
    """Joins the slots' sensitivity and the correction."""

    def __init__(self, context: RunContext, sensitivity: Sensitivity) -> None:
        self._context, self.sensitivity = context, sensitivity
        self._opened = BudgetedSpace(context.space, {})
        is_sequential = context.job.repair.final == "sequential"
        self.correction = Correction(self._opened, is_sequential=is_sequential)

    def prior(self, space: BudgetedSpace, log_factors: Vector | None = None) -> Levels:
        """The policy of least expected error, once probes have checked what it would cut."""
        return self.probed(lambda: self.guess(space, log_factors))

    def probed(self, solve: Callable[[], Levels]) -> Levels:
        """Solves again for as long as probes of the answer change what is known."""
        for _ in range(_PROBING_ROUNDS):
            if not self.sensitivity.probe(levels := solve()):
                return levels
        return solve()

    def guess(self, space: BudgetedSpace, log_factors: Vector | None = None) -> Levels:
        """The policy of least expected error by what is known now, or under these factors."""
        return prior_policy(space, self._curves(log_factors))

    def cheapest(self, measure: str, error: float) -> Levels:
        """The policy of least cost that is expected to stay within this error."""
        space = self._context.space
        priced = BudgetedSpace(space, {measure: space.original[measure]})
        return cheapest_policy(priced, self._curves(), error)

    def error(self, levels: Levels) -> float:
        """The divergence that is expected of a policy's build."""
        return ErrorModel(self._opened, self._curves()).total(levels)

    def _curves(self, log_factors: Vector | None = None) -> list[Curve]:
        factors = np.exp(self.correction.log_factors if log_factors is None else log_factors)
        return [c * f for c, f in zip(self.sensitivity.curves, factors, strict=True)]

    def varied(self, space: BudgetedSpace) -> Iterator[Levels]:
        """The prior, and then priors under other corrections that the builds so far allow."""
        yield (prior := self.prior(space))
        parts = ErrorModel(self._opened, self._curves()).parts(prior)
        for log_factors in self.correction.doubts(parts):
            yield self.prior(space, log_factors)

    def learn(self, finalists: Sequence[Finalist]) -> None:
        """Fits the correction to these builds."""
        errors = ErrorModel(self._opened, self.sensitivity.curves)
        self.correction.fit(
            (errors.parts(self._opened.levels(each.values)), each.scores.divergence or 0.0)
            for each in finalists
        )
