"""What merging costs in divergence: measured at a few blocks, and interpolated for the others.

A block's divergence is near a power of the logarithm of the share that it keeps. The power changes
little, while the factor falls by orders of magnitude from the first block to the last.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from automl.methods.steps import added_error
from automl.models.merging import WHOLE

_MEASURED_BLOCKS = 5
_FIRST_SHARES, _LAST_SHARES = (94, 80), (25, 10)
"""Later blocks bear more, and are measured nearer to where a search will take them."""
_POWERS = (1.0, 4.0)


def trials(blocks: int) -> list[tuple[int, int]]:
    """The blocks to measure, by their numbers, each with a share. The middle one comes first."""
    numbers = np.unique(np.linspace(0, blocks - 1, _MEASURED_BLOCKS).round().astype(int)).tolist()
    numbers.sort(key=lambda number: abs(2 * number + 1 - blocks))
    return [
        (number, round(first + (last - first) * number / max(blocks - 1, 1)))
        for number in numbers
        for first, last in zip(_FIRST_SHARES, _LAST_SHARES, strict=True)
    ]


def fitted(measured: Mapping[tuple[int, int], float], blocks: int) -> NDArray[np.float64]:
    """For each block, the factor and the power of its curve, from what `trials` measured."""
    points: dict[int, list[tuple[float, float]]] = {}
    for (number, share), divergence in sorted(measured.items()):
        points.setdefault(number, []).append((np.log(_lost(share)), np.log(divergence)))
    slopes = [(y - other_y) / (x - other_x) for (x, y), (other_x, other_y) in points.values()]
    powers = np.clip(np.add(slopes, np.median(slopes)) / 2, *_POWERS)  # Two points are few.
    xs, ys = np.mean(list(points.values()), axis=1).T
    logs, powers = (np.interp(range(blocks), list(points), e) for e in (ys - powers * xs, powers))
    return np.column_stack([np.exp(logs), powers])


def expected(curve: Iterable[float], shares: ArrayLike) -> NDArray[np.float64]:
    """The divergence at each share, given one block's row of `fitted`."""
    factor, power = curve
    return np.asarray(factor * _lost(shares) ** power)


def gradual(curves: NDArray[np.float64]) -> list[int]:
    """A schedule like a search's: each block alone would lose what the middle one does at half."""
    factors, powers = curves.T
    error = expected(curves[len(curves) // 2], WHOLE / 2)
    shares = np.rint(WHOLE * np.exp(-((error / factors) ** (1 / powers))))
    return list(map(int, np.minimum.accumulate(shares.clip(min(_LAST_SHARES)))))


def expected_of_all(curves: NDArray[np.float64], shares: Sequence[int]) -> float:
    """Each block adds the stretch of its curve from the share before it to its own."""
    steps = zip(curves, pairwise([WHOLE, *shares]), strict=True)
    return sum(float(added_error(*expected(curve, step))) for curve, step in steps)


def _lost(shares: ArrayLike) -> Any:
    return np.log(WHOLE / np.asarray(shares))
