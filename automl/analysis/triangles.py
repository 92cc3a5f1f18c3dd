"""Covariance matrices held in less memory, and made whole each time that they are read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

ROUNDED_SAVING = 4
"""How many times less memory rounded triangles take than whole matrices."""
_LEVELS = torch.iinfo(torch.int16).max


@dataclass(frozen=True)
class Triangles(Sequence[Tensor]):
    """Symmetric matrices [group, column, column], held as their lower triangles."""

    packed: Sequence[Tensor]
    groups: int
    deviations: Sequence[Tensor] = ()
    """[group, column] for each, if its triangle holds correlations as 16-bit integers."""

    @classmethod
    def of(cls, covariances: Sequence[Tensor]) -> Self:
        if isinstance(covariances, cls):
            return covariances
        packed = [each.masked_select(_lower(each)) for each in covariances]
        return cls(packed, len(covariances[0]))

    @classmethod
    def rounded(cls, covariances: Sequence[Tensor]) -> Self:
        """The rounding is far finer than what samples can tell of a correlation."""
        deviations = [each.diagonal(dim1=1, dim2=2).clamp_min(1e-30).sqrt() for each in covariances]
        packed = []
        for each, own in zip(covariances, deviations, strict=True):
            correlations = (each / own.unsqueeze(1)).div_(own.unsqueeze(2)).clamp_(-1, 1)
            packed.append(correlations.mul_(_LEVELS).round_().short().masked_select(_lower(each)))
        return cls(packed, len(deviations[0]), deviations)

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, index: Any) -> Any:
        triangles = self.packed[index]
        width = math.isqrt(2 * len(triangles) // self.groups)
        matrices = triangles.new_zeros(self.groups, width, width)
        matrices.masked_scatter_(_lower(matrices), triangles)
        matrices.add_(matrices.tril(-1).mT)
        if not self.deviations:
            return matrices
        own = self.deviations[index]
        return (matrices * (own / _LEVELS).unsqueeze(1)).mul_(own.unsqueeze(2))


def _lower(matrices: Tensor) -> Tensor:
    return torch.ones_like(matrices, dtype=torch.bool).tril_()
