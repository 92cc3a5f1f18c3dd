"""Least squares from a layer's input patches to the outputs that it should give."""

import torch
from torch import Tensor

from automl.analysis.statistics import column_blocks
from automl.space.least_squares import DAMPING, cholesky, gram, mirrored, ridge
from automl.space.method import Blocks

_MOMENTUM = 0.6
_SCARCITY_DAMPING = 0.3
"""Extra pull towards the starting weights for each column per row, against overfitting."""


class Regression:
    def __init__(self, patches: Tensor, kernel: int, *, intercept: bool) -> None:
        """`patches` is [group, row, column], and is centred in place."""
        _, rows, columns = patches.shape
        self.mean = patches.mean(1, keepdim=True) * intercept
        self._patches, self._intercept = patches.sub_(self.mean), intercept
        self._strength = DAMPING + _SCARCITY_DAMPING * columns / rows
        self._grams = [(part, gram(patches[..., part])) for part in column_blocks(columns, kernel)]

    def blocks(self) -> Blocks:
        return [(part, mirrored(lower) / self._patches.shape[1]) for part, lower in self._grams]

    def solve(
        self, actual: Tensor, wanted: Tensor, rounds: int, *, rectified: bool
    ) -> tuple[Tensor, Tensor]:
        """The change of weights [group, output, column] and of offsets that best turns the actual
        outputs into the wanted ones. Before a ReLU, any negative value will do for a negative one.
        """
        patches, strength = self._patches, self._strength
        blocks = [(part, cholesky(g, strength), ridge(g, strength)) for part, g in self._grams]
        change = patches.new_zeros(len(patches), patches.shape[2], wanted.shape[2])
        offsets = torch.zeros_like(wanted[:, :1])
        previous = (change, offsets, actual)
        free = (wanted <= 0) if rectified else None
        for _ in range(rounds if rectified or len(blocks) > 1 else 1):
            current = (change, offsets, actual)
            change, offsets, actual = (
                old.lerp(new, 1 + _MOMENTUM) for old, new in zip(previous, current, strict=True)
            )
            previous = current
            goal = wanted if free is None else torch.where(free, actual.clamp_max(0), wanted)
            drift = (goal - actual).mean(1, keepdim=True) * self._intercept
            offsets += drift
            actual += drift
            for part, factor, damping in blocks:
                pull = patches[..., part].mT @ (goal - actual) - damping * change[:, part]
                step = torch.cholesky_solve(pull, factor).to(change.dtype)
                change[:, part] += step
                actual += patches[..., part] @ step
        return change.mT, offsets - self.mean @ change
