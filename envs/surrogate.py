"""A model of the reward: the prior's error model, refitted to the episodes that were measured.

The prior gives each slot's part of a policy's error. Here a policy's reward, on a log scale, is

    offset - power * log(sum of scale[slot] * part[slot]) - size * log(cost)

and the unknowns are fitted by Bayesian regression, with a Laplace approximation. Before any
measurement all scales are 1, and the model agrees with the prior. Slots of one method, and slots of
a like shape, are expected to need like scales, so one measurement teaches it about many slots.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .budget import positions_of
from .protocol import Levels, SlotSpace

Vector = NDArray[np.float64]
Parts = Callable[[Levels], Vector]
"""Gives each slot's part of a policy's expected error."""

# Standard deviations before any measurement. The first three are of a slot's log scale.
_BY_METHOD, _BY_SHAPE, _BY_SLOT = 0.4, 0.25, 0.35
_WITHOUT_PRIOR = 2.5
"""The factor on those three where the parts are only a guess."""
_POWER, _SIZE, _OFFSET = 0.3, 0.5, 10.0
_NOISE, _NOISE_WEIGHT = 0.02, 4.0
"""A first guess at a reward's error, and how many measurements the guess counts for."""
_NEAR = 0.15
"""A reward this far below the best counts half, as the model need only be right near the top."""
_ROUNDS = 6
_LARGEST_MOVE = 1.0
_LEAST_ERROR = 1e-30


class Weights(NamedTuple):
    """The model's unknowns."""

    log_scales: Vector
    power: float
    size: float
    offset: float

    @classmethod
    def of(cls, vector: Vector) -> "Weights":
        return cls(vector[:-3], *vector[-3:].tolist())


class _Fit(NamedTuple):
    mean: Vector
    precision: NDArray[np.float64]
    estimates: dict[Levels, float]


class Surrogate:
    """Predicts any policy's reward from those that it has been shown.

    Args:
        space: The slots. The first of their features must number their methods.
        start: The policy that the search starts from.
        parts: The prior's error model. Without one, all slots are first taken to be alike.
        prices_size: Whether the reward also falls as the cost rises.
        log_scales: What an earlier search found.
    """

    def __init__(
        self,
        space: SlotSpace,
        start: Levels,
        parts: Parts | None = None,
        *,
        prices_size: bool = False,
        log_scales: Sequence[float] | None = None,
    ) -> None:
        self._space, self._start = space, start
        self.parts = parts or self._alike
        self.rewards: dict[Levels, float] = {}
        """Those measured, on a log scale. NaN is a failure."""
        self._rows: dict[Levels, Vector] = {start: self._row(start)}
        count = len(start)
        size = _SIZE / 2 if prices_size else 0.0
        power = _POWER if prices_size else 1.0
        scales = np.zeros(count) if log_scales is None else np.array(log_scales)
        self._mean = np.append(scales, [power, size, 0.0])
        covariance = np.diag(np.square([*[0.0] * count, _POWER, 2 * size + 1e-6, _OFFSET]))
        covariance[:count, :count] = _covariance(space, 1.0 if parts else _WITHOUT_PRIOR)
        self._precision = np.linalg.inv(covariance)
        self._correction = np.zeros(count), np.zeros((count, count))
        self._fit: _Fit | None = None

    def observe(self, levels: Levels, reward: float) -> None:
        """Adds a measured reward, on a log scale."""
        self.rewards[levels], self._rows[levels], self._fit = reward, self._row(levels), None

    def correct(self, log_factors: Vector, traits: Vector) -> None:
        """Replaces what the rewards say about some traits of the slots by what is better known.

        The rewards are fitted as measured. All that the surrogate tells is then corrected.

        Args:
            log_factors: Each slot's log scale, as far as the traits explain it.
            traits: [slot, trait]. The rewards still decide what these do not explain.
        """
        self._correction, self._fit = (log_factors, traits @ np.linalg.pinv(traits)), None

    def corrected(self, levels: Levels) -> float:
        """A measured reward, with what the correction adds to it."""
        mean = self._fitted().mean
        before, after = (self.predict(levels, w) for w in (Weights.of(mean), self._corrected(mean)))
        return self.rewards[levels] + after - before

    @property
    def weights(self) -> Weights:
        """The most likely ones."""
        return self._corrected(self._fitted().mean)

    def draw(self, rng: np.random.Generator) -> Weights:
        """Weights that the measurements allow. Acting on them is Thompson sampling."""
        mean, precision, _ = self._fitted()
        root = np.linalg.cholesky(precision).T
        return self._corrected(_bounded(mean + np.linalg.solve(root, rng.normal(size=len(mean)))))

    def predict(self, levels: Levels, weights: Weights) -> float:
        return float(self._predictions(self._row(levels)[None], weights)[0][0])

    @property
    def estimates(self) -> dict[Levels, float]:
        """For each policy that did not fail, the mean of its measured and its predicted reward.

        The best measured reward is partly luck, which the policies round it do not share.
        """
        return self._fitted().estimates

    @property
    def best(self) -> Levels:
        """The policy of the highest estimate, or the start while there is none."""
        return max(self.estimates, key=self.estimates.__getitem__, default=self._start)

    def _corrected(self, weights: Vector) -> Weights:
        given, (log_factors, explained) = Weights.of(weights), self._correction
        scales = given.log_scales
        return given._replace(log_scales=scales - explained @ scales + log_factors)

    def _alike(self, levels: Levels) -> Vector:
        kept = np.maximum(positions_of(self._space, levels), 0.01)
        return (1.02 - kept) ** 2 / np.sqrt(kept)

    def _row(self, levels: Levels) -> Vector:
        fraction = max(self._space.budget_fraction(levels), _LEAST_ERROR)
        return np.append(np.maximum(self.parts(levels), _LEAST_ERROR), math.log(fraction))

    def _predictions(self, rows: Vector, weights: Weights) -> tuple[Vector, Vector]:
        """The rewards, and their derivatives by the weights. The offset is the start's reward."""
        rows = np.vstack([rows, self._rows[self._start]])
        scaled = rows[:, :-1] * np.exp(weights.log_scales)
        totals = scaled.sum(1, keepdims=True)
        terms = np.hstack([weights.power * scaled / totals, np.log(totals), rows[:, -1:]])
        slopes = np.hstack([terms[-1] - terms[:-1], np.ones((len(rows) - 1, 1))])
        return slopes[:, -3:] @ weights[1:], slopes

    def _fitted(self) -> _Fit:
        self._fit = self._fit or self._refit()
        return self._fit

    def _refit(self) -> _Fit:
        """Gauss-Newton steps, between which the rewards' error is estimated anew."""
        # A candidate may fail through no fault of its policy, so failures teach nothing.
        policies = [levels for levels, reward in self.rewards.items() if math.isfinite(reward)]
        if not policies:
            return _Fit(self._mean, self._precision, {})
        rewards = np.array([self.rewards[levels] for levels in policies])
        rows = np.array([self._rows[levels] for levels in policies])
        trust = 1 / (1 + ((rewards.max() - rewards) / _NEAR) ** 2)
        expected = np.append(self._mean[:-1], rewards.max())
        mean, variance = expected, _NOISE**2
        predicted, slopes = self._predictions(rows, Weights.of(mean))
        for _ in range(_ROUNDS):
            weighted = slopes.T * trust / variance
            precision = self._precision + weighted @ slopes
            covariance = np.linalg.inv(precision)
            move = covariance @ (
                weighted @ (rewards - predicted) - self._precision @ (mean - expected)
            )
            mean = _bounded(mean + move / max(np.abs(move).max() / _LARGEST_MOVE, 1.0))
            freedom = len(rewards) - len(mean) + (covariance * self._precision).sum()
            predicted, slopes = self._predictions(rows, Weights.of(mean))
            squares = trust @ (rewards - predicted) ** 2
            variance = (squares + _NOISE_WEIGHT * _NOISE**2) / (freedom + _NOISE_WEIGHT)
        corrected, _ = self._predictions(rows, self._corrected(mean))
        estimates = (corrected + (rewards - predicted) / 2).tolist()
        return _Fit(mean, precision, dict(zip(policies, estimates, strict=True)))


def _bounded(weights: Vector) -> Vector:
    """More error is never better."""
    weights[-3] = max(weights[-3], 0.02)
    return weights


def _covariance(space: SlotSpace, factor: float) -> Vector:
    """Of the log scales."""
    features = np.asarray(space.features, dtype=np.float64)
    same_method = features[:, :1] == features[:, 0]
    shapes = np.log1p(features[:, 1:])
    distances = np.square(shapes[:, None] - shapes).sum(2)
    rest = same_method * _BY_SHAPE**2 * np.exp(-distances) + _BY_SLOT**2 * np.eye(len(features))
    return np.asarray(factor**2 * (same_method * _BY_METHOD**2 + rest))
