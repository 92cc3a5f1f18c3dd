"""The correction: how much of each slot's probed error a whole model has, fitted to those measured.

A probe changes one slot. Cuts that are made together do more harm than their sum, as each takes
away what would have stood in for another. A build then lets later layers make up for earlier ones,
and training undoes more of some methods than of others. So at each of these fidelities

    log(divergence) = log(sum of part[slot] * factor[slot])

where a part is what probes say that the slot adds to the policy's error, and each fidelity adds a
number for the slot's method and depth to the log factor of the one before.
"""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from automl.methods.budgeted import BudgetedSpace

Vector = NDArray[np.float64]

# Standard deviations before any measurement. All cuts are expected within a factor of two, and so
# is either end of the model against its middle.
_IN_COMMON, _BY_METHOD, _BY_DEPTH, _BY_METHOD_AND_DEPTH = 0.7, 0.5, 1.2, 0.7
_OTHER_SAMPLES = 0.3
"""Probes and screens use only the first of the reward samples."""
_NOISE, _NOISE_BY_SIZE = 0.05, 0.15
"""The factors hold near one size, so a policy far from the last one's error counts less."""
_SLOPE = math.log(4)
"""Before any build, the later layers are expected to undo half of an error midway."""


class Fidelity(IntEnum):
    """How much work a policy's model got before it was measured."""

    SCREENED = 0
    BUILT = 1
    TRAINED = 2


class Measurement(NamedTuple):
    """A whole policy's divergence, with each slot's part of its error by the probes."""

    parts: Vector
    divergence: float
    fidelity: Fidelity
    has_all_samples: bool = True


class Correction:
    """A factor for each slot at each fidelity, by Bayesian regression (Laplace's approximation)."""

    def __init__(self, space: BudgetedSpace, *, is_sequential: bool = True) -> None:
        """`is_sequential` says whether builds get more than the screen's repair."""
        slots, rows = space.slots, {e.name: row for row, e in enumerate(space.space.layers)}
        places = [[rows[name] for name in slot.layers if name in rows] for slot in slots]
        depths = np.array([np.mean(own or [0]) / max(len(rows) - 1, 1) - 0.5 for own in places])
        methods = np.array([slot.method for slot in slots])
        by_method = methods[:, None] == np.unique(methods)
        has_company = by_method @ by_method.sum(0) > 1
        # Rounding errors are independent of each other, and do add up.
        cuts = has_company & ~np.array([slot.rounds for slot in slots], bool)
        repaired = np.array([is_sequential and slot.is_repaired for slot in slots], bool)
        by_depth = np.column_stack(
            [_BY_DEPTH * depths, _BY_METHOD_AND_DEPTH * depths[:, None] * by_method]
        )

        def traits(common: NDArray[np.bool_], own: NDArray[np.bool_], *more: Vector) -> Vector:
            each = own[:, None] * np.column_stack([_BY_METHOD * by_method, *more])
            return np.column_stack([_IN_COMMON * common, each])

        every = np.ones(len(slots), bool)
        added = [
            traits(cuts, has_company),
            traits(repaired, repaired, by_depth),
            traits(every, every),
        ]
        self._traits = [
            np.hstack([each * (stage <= fidelity) for stage, each in enumerate(added)])
            for fidelity in Fidelity
        ]
        self.expected_repair = repaired * _SLOPE * (depths - 0.5)
        """What a build adds to the log factors, before any has been measured."""
        self._expected = [np.zeros(len(slots)), self.expected_repair, self.expected_repair]
        self._mean = np.zeros(self._traits[0].shape[1] + 1)
        self._covariance = np.eye(len(self._mean))

    def traits(self, fidelity: Fidelity) -> Vector:
        """[slot, unknown], scaled so that each unknown has a standard deviation of 1."""
        return self._traits[fidelity]

    def fit(self, measurements: Sequence[Measurement]) -> None:
        """They come in the order in which they were made."""
        usable = [each for each in measurements if min(each.parts.sum(), each.divergence) > 0]
        if not usable:
            return
        sizes = np.log([each.parts.sum() for each in usable])
        noise = _NOISE + _NOISE_BY_SIZE * np.abs(sizes - sizes[-1])
        parts = np.array([e.parts * np.exp(self._expected[e.fidelity]) for e in usable])
        traits = np.array([self._traits[each.fidelity] for each in usable])
        offsets = _OTHER_SAMPLES * np.array([each.has_all_samples for each in usable])
        measured = np.array([each.divergence for each in usable])

        def residuals(unknowns: Vector) -> Vector:
            totals = (parts * np.exp(traits @ unknowns[:-1])).sum(1)
            errors = offsets * unknowns[-1] + np.log(totals / measured)
            return np.concatenate([errors / noise, unknowns])

        found = least_squares(residuals, np.zeros_like(self._mean))
        self._mean, self._covariance = found.x, np.linalg.inv(found.jac.T @ found.jac)

    def log_factors(self, fidelity: Fidelity) -> Vector:
        """The most likely ones."""
        return np.asarray(self._expected[fidelity] + self._traits[fidelity] @ self._mean[:-1])

    def doubts(self, parts: Vector, fidelity: Fidelity) -> Iterator[Vector]:
        """Shifts of the log factors by a standard deviation each way, the greatest doubt first.

        The policies that are best under them test it, and one of each pair is a step towards the
        truth. A doubt counts by the `parts` of the slots that it would shift the error between.
        """
        shares = (parts / max(parts.sum(), 1e-30) + 1 / len(parts)) / 2
        spread = self._traits[fidelity] @ np.linalg.cholesky(self._covariance[:-1, :-1])
        weighted = (spread - shares @ spread) * np.sqrt(shares)[:, None]
        _, sizes, directions = np.linalg.svd(weighted, full_matrices=False)
        for direction in directions[sizes > _NOISE]:
            shift = spread @ direction
            shift *= np.sign(shift[np.abs(shift).argmax()])  # The sign differs between libraries.
            yield from (shift, -shift)
