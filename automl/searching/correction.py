"""The correction: what a build leaves of each slot's screened error, fitted to the builds so far.

A screen refits each layer by itself. A build also lets later layers make up for earlier ones, and
may fine-tune, which undoes more of some methods than of others, and more at some depths. So

    log(built divergence / screened) = offset + log(sum of share[slot] * factor[slot])

where a share is the slot's part of the policy's expected error, and the logarithm of a factor is a
number for its method plus a slope times its depth. With no builds to go by, the factor is 1 for
the last layer, whose error nothing can make up for, and falls with every layer that can.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from automl.methods.budgeted import BudgetedSpace

Vector = NDArray[np.float64]

# Standard deviations before any build: a method is expected within a factor of two, and so is
# either end of the model against its middle.
_BY_METHOD, _BY_DEPTH, _BY_METHOD_AND_DEPTH = 0.7, 1.2, 0.7
_OFFSET, _NOISE = 10.0, 0.05
_SLOPE = math.log(4)
"""Before any build, the later layers are expected to undo half of an error midway."""


class Correction:
    """A factor for each slot, by Bayesian regression with a Laplace approximation."""

    def __init__(self, space: BudgetedSpace, *, is_sequential: bool = True) -> None:
        """`is_sequential` says whether builds get more than the screen's repair."""
        rows = {layer.name: row for row, layer in enumerate(space.space.layers)}
        places = [[rows[name] for name in slot.layers if name in rows] for slot in space.slots]
        depths = np.array([np.mean(own or [0]) / max(len(rows) - 1, 1) - 0.5 for own in places])
        depths[[not slot.is_repaired for slot in space.slots]] = 0.5
        self._expected = is_sequential * _SLOPE * (depths - 0.5)
        methods = np.array([slot.method for slot in space.slots])
        by_method = methods[:, None] == np.unique(methods)
        self._traits = np.column_stack(
            [
                _BY_METHOD * by_method,
                _BY_DEPTH * depths,
                _BY_METHOD_AND_DEPTH * depths[:, None] * by_method,
            ]
        )
        """Scaled so that each unknown has a standard deviation of 1."""
        self._shares: list[Vector] = []
        self._ratios: list[float] = []
        self._mean = np.zeros(self._traits.shape[1] + 1)
        self._covariance = np.eye(len(self._mean))

    def observe(self, parts: Vector, screened: float, built: float) -> None:
        """Adds a policy, with each slot's part of its expected error and its two divergences."""
        if min(screened, built, parts.sum()) <= 0:
            return
        self._shares.append(parts / parts.sum())
        self._ratios.append(math.log(built / screened))
        fit = least_squares(self._residuals, self._mean)
        self._mean, self._covariance = fit.x, np.linalg.inv(fit.jac.T @ fit.jac)

    def _residuals(self, unknowns: Vector) -> Vector:
        factors = np.exp(self._log_factors(unknowns))
        predicted = _OFFSET * unknowns[-1] + np.log(np.array(self._shares) @ factors)
        return np.concatenate([(predicted - self._ratios) / _NOISE, unknowns])

    @property
    def log_factors(self) -> Vector:
        """The most likely ones."""
        return self._log_factors(self._mean)

    def draw(self, rng: np.random.Generator) -> Vector:
        """Log factors that the builds allow. The policy that is best under them tests them."""
        unknowns = rng.multivariate_normal(self._mean, self._covariance, method="cholesky")
        return self._log_factors(unknowns)

    def _log_factors(self, unknowns: Vector) -> Vector:
        return np.asarray(self._expected + self._traits @ unknowns[:-1])
