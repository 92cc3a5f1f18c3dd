"""The correction: what a build leaves of each slot's probed error, fitted to the builds so far.

A screen refits each layer by itself. A build also lets later layers make up for earlier ones, and
may fine-tune, which undoes more of some methods than of others, and more at some depths. So

    log(built divergence) = offset + log(sum of part[slot] * factor[slot])

where a part is what probes say that the slot adds to the policy's error, and a log factor is a
number for its method plus a slope times its depth. With no builds to go by, the factor is 1 for
the last layer, whose error nothing can make up for, and falls with every layer that can.
"""

import math
from collections.abc import Iterable, Iterator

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
        self.traits = np.column_stack(
            [
                _BY_METHOD * by_method,
                _BY_DEPTH * depths,
                _BY_METHOD_AND_DEPTH * depths[:, None] * by_method,
            ]
        )
        """[slot, unknown], scaled so that each unknown has a standard deviation of 1."""
        self._mean = np.zeros(self.traits.shape[1] + 1)
        self._covariance = np.eye(len(self._mean))

    def fit(self, builds: Iterable[tuple[Vector, float]]) -> None:
        """Each build is each slot's part of its expected error, and its measured divergence."""
        usable = [(parts, built) for parts, built in builds if min(parts.sum(), built) > 0]
        if not usable:
            return
        parts, measured = (np.array(each) for each in zip(*usable, strict=True))

        def residuals(unknowns: Vector) -> Vector:
            totals = parts @ np.exp(self._log_factors(unknowns))
            errors = _OFFSET * unknowns[-1] + np.log(totals / measured)
            return np.concatenate([errors / _NOISE, unknowns])

        found = least_squares(residuals, np.zeros_like(self._mean))
        self._mean, self._covariance = found.x, np.linalg.inv(found.jac.T @ found.jac)

    @property
    def log_factors(self) -> Vector:
        """The most likely ones."""
        return self._log_factors(self._mean)

    def doubts(self, parts: Vector) -> Iterator[Vector]:
        """Log factors a standard deviation to either side, the greatest doubt first.

        The policies that are best under them test it, and one of each pair is a step towards the
        truth. A doubt counts by the `parts` of the slots that it would shift the error between.
        """
        shares = (parts / max(parts.sum(), 1e-30) + 1 / len(parts)) / 2
        spread = self.traits @ np.linalg.cholesky(self._covariance[:-1, :-1])
        weighted = (spread - shares @ spread) * np.sqrt(shares)[:, None]
        _, sizes, directions = np.linalg.svd(weighted, full_matrices=False)
        for direction in directions[sizes > _NOISE]:
            shift = spread @ direction
            shift *= np.sign(shift[np.abs(shift).argmax()])  # The sign differs between libraries.
            yield from (self.log_factors + shift, self.log_factors - shift)

    def _log_factors(self, unknowns: Vector) -> Vector:
        return np.asarray(self._expected + self.traits @ unknowns[:-1])
