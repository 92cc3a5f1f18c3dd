"""The planner: the prior for any limits, from all that probes, screens and builds have shown."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace
from automl.searching.context import RunContext
from automl.searching.correction import Correction, Fidelity, Measurement, Vector
from automl.searching.error_model import Curve, ErrorModel
from automl.searching.prior import Solver
from automl.searching.sensitivity import Sensitivity

_ROUNDS = 4
_NO_ERROR = 1e-6
_AS_EXPECTED = 1.15
"""A screen within this factor of its prediction would hardly change the answer."""


class Planner:
    """Joins the slots' sensitivity and the correction.

    Attributes:
        fidelity: That of the models which it plans for.
    """

    def __init__(self, context: RunContext, sensitivity: Sensitivity) -> None:
        self._context, self.sensitivity = context, sensitivity
        self._opened = BudgetedSpace(context.space, {})
        is_sequential = context.job.repair.final == "sequential"
        self.correction = Correction(self._opened, is_sequential=is_sequential)
        self.fidelity, self._solver = Fidelity.BUILT, Solver()
        self._measured: dict[tuple[Levels, Fidelity, bool], float] = {}

    def prior(self, space: BudgetedSpace, shift: Vector | float = 0.0) -> Levels:
        """The best of the policies that are solved for in turn, each with what the last showed.

        Probes check what a policy cuts. With several methods, a screen then shows how much more
        harm the cuts do together. `shift` is added to the correction's log factors.
        """
        if len({slot.method for slot in space.slots}) < 2:
            return self.probed(lambda: self.guess(space, shift))
        screened: dict[Levels, float] = {}
        for left in reversed(range(_ROUNDS)):
            levels = self.guess(space, shift)
            expected = self.error(levels, Fidelity.SCREENED)
            if left and self.sensitivity.probe(levels):
                self._refit()
            if levels in screened or (measured := self.sensitivity.screen(levels)) is None:
                break
            screened[levels] = measured
            self.learn(self._opened.values(levels), measured, Fidelity.SCREENED, False)
            if expected / _AS_EXPECTED <= measured <= expected * _AS_EXPECTED:
                break

        def estimate(levels: Levels) -> float:
            planned = ErrorModel(self._opened, self._curves(shift=shift)).total(levels)
            return screened[levels] * planned / max(self.error(levels, Fidelity.SCREENED), 1e-30)

        return min(screened, key=estimate, default=levels)

    def probed(self, solve: Callable[[], Levels]) -> Levels:
        """Solves again for as long as probes of the answer change what is known."""
        for _ in range(_ROUNDS - 1):
            if not self.sensitivity.probe(levels := solve()):
                return levels
            self._refit()
        return solve()

    def guess(self, space: BudgetedSpace, shift: Vector | float = 0.0) -> Levels:
        """The policy of least expected error by what is known now."""
        return self._solver.least_error(space, self._curves(shift=shift))

    def cheapest(self, measure: str, error: float, shift: Vector | float = 0.0) -> Levels:
        """The policy of least cost that is expected to stay within this error."""
        space = self._context.space
        priced = BudgetedSpace(space, {measure: space.original[measure]})
        return self._solver.least_cost(priced, self._curves(shift=shift), error)

    def only_rounded(self) -> Levels:
        """The fastest policy whose only error is that of rounding, however large."""
        slots = self._opened.slots
        return self.cheapest(
            "latency", _NO_ERROR, np.array([-np.inf if s.rounds else 0 for s in slots])
        )

    def error(self, levels: Levels, fidelity: Fidelity | None = None) -> float:
        """The divergence that is expected of a policy's model."""
        return ErrorModel(self._opened, self._curves(fidelity)).total(levels)

    def surprise(self, levels: Levels) -> float:
        """How many times more divergence a built policy has than was expected before any build."""
        unbuilt = self.correction.log_factors(Fidelity.SCREENED) + self.correction.expected_repair
        parts = ErrorModel(self._opened, self.sensitivity.curves).parts(levels)
        return self.error(levels, Fidelity.BUILT) / max(float(parts @ np.exp(unbuilt)), 1e-30)

    def _curves(self, fidelity: Fidelity | None = None, shift: Vector | float = 0.0) -> list[Curve]:
        log_factors = self.correction.log_factors(self.fidelity if fidelity is None else fidelity)
        factors = np.exp(log_factors + shift)
        return [c * f for c, f in zip(self.sensitivity.curves, factors, strict=True)]

    def varied(self, space: BudgetedSpace) -> Iterator[Levels]:
        """The prior, and then priors under other corrections that the measurements allow."""
        yield (prior := self.prior(space))
        parts = ErrorModel(self._opened, self._curves()).parts(prior)
        for shift in self.correction.doubts(parts, self.fidelity):
            yield self.prior(space, shift)

    def learn(
        self,
        values: Sequence[int],
        divergence: float | None,
        fidelity: Fidelity,
        has_all_samples: bool = True,
    ) -> None:
        """Fits the correction to one more measurement of a whole policy."""
        if divergence is not None and math.isfinite(divergence):
            self._measured[self._opened.levels(values), fidelity, has_all_samples] = divergence
            self._refit()

    def _refit(self) -> None:
        errors = ErrorModel(self._opened, self.sensitivity.curves)
        self.correction.fit(
            [
                Measurement(errors.parts(levels), divergence, fidelity, has_all_samples)
                for (levels, fidelity, has_all_samples), divergence in self._measured.items()
            ]
        )
