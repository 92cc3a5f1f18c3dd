"""The values that quantised weights may take.

A *range* is a run of consecutive weights with its own levels: a tensor, an output channel, a group
within one, or a bucket. Everything here works on [range, weight] tensors, with one row of `table`
for each range.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

Rounder = Callable[[Tensor], Tensor]
"""Gives the nearest level's value for each weight."""

INT8_LIMIT = 127
"""It leaves out -128, so that a channel's sign can be flipped."""
UNSATURATED_LIMIT = 64
"""Without VNNI, x86 kernels add two products of a uint8 and an int8 in 16 bits: 2 * 255 * 64."""


@dataclass(frozen=True)
class Levels:
    """The 2^bits values that each range's weights may take, described by a row of `table`."""

    stored_as: ClassVar[torch.dtype]
    bits: int
    table: Tensor

    def indices(self, weights: Tensor) -> Tensor:
        """The nearest level of each weight."""
        raise NotImplementedError

    def values(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def nearest(self, weights: Tensor) -> Tensor:
        return self.values(self.indices(weights))

    def rounder(self, *shape: int) -> Rounder:
        """A quick `nearest` for repeated use, on weights whose ranges are laid out as `shape`."""
        raise NotImplementedError

    def scaled(self, factors: Tensor) -> Self:
        raise NotImplementedError

    def with_table(self, table: Tensor) -> Self:
        return replace(self, table=table)


@dataclass(frozen=True)
class Grid(Levels):
    """Evenly spaced: `step * (stride * index - offset)`, with [step, offset] in each row.

    The bracket is always an int8, so that an integer runtime needs no zero point: per-channel
    zero points would keep it off its fast kernels. Where there is room the stride is 2, which
    lets zero lie half-way between two levels; at 2 bits that is much the better grid.
    """

    stored_as = torch.bfloat16
    limit: int = INT8_LIMIT
    """The bracket's greatest magnitude."""
    has_zero: bool = False
    """Whether zero must be a level, as in formats that store a whole zero point."""
    is_centred: bool = False
    """Whether zero must have the middle index, as in formats that store no zero point."""

    @property
    def stride(self) -> int:
        return 2 if self.bits <= 6 else 1

    @property
    def top(self) -> int:
        """The highest index."""
        return min((1 << self.bits) - 1, 2 * self.limit)

    def spanning(self, low: Tensor, high: Tensor) -> "Grid":
        """The grid of this kind that best covers each interval, which must include zero."""
        span, unit = self.stride * self.top, self.stride if self.has_zero else 1
        if self.is_centred:
            middle = self.stride << (self.bits - 1)
            step = torch.maximum(-low / middle, high / (span - middle))
            return self._of(step, torch.full_like(step, middle))
        offset = (-low / (high - low).clamp_min(1e-30) * (span // unit)).round() * unit
        least, most = max(span - self.limit, 0), min(span, self.limit)
        step = torch.maximum((high - low) / span, torch.maximum(-low, high) / self.limit)
        return self._of(step, offset.clamp(least, most))

    def _of(self, step: Tensor, offset: Tensor) -> "Grid":
        # Rounded now, so that a file gives back exactly what was scored.
        step = step.clamp_min(1e-30).to(self.stored_as).float()
        return self.with_table(torch.stack([step, offset], 1))

    def indices(self, weights: Tensor) -> Tensor:
        step, offset = self.table[:, :1], self.table[:, 1:]
        exact = (weights / (step * self.stride)).add_(offset / self.stride)
        return exact.round_().clamp_(0, self.top)

    def codes(self, indices: Tensor) -> Tensor:
        """The int8 values that a runtime multiplies by the step."""
        return indices * self.stride - self.table[:, 1:]

    def values(self, indices: Tensor) -> Tensor:
        step, offset = self.table[:, :1], self.table[:, 1:]
        return indices.to(step.dtype, copy=True).mul_(step * self.stride).sub_(offset * step)

    def rounder(self, *shape: int) -> Rounder:
        step, offset = (each.view(shape) for each in self.table.unbind(1))
        gap, zero, lowest, top = step * self.stride, offset / self.stride, -offset * step, self.top
        # Error feedback calls this for each column, so on a GPU each kernel counts.
        return lambda weights: lowest.addcmul(
            zero.addcdiv(weights, gap).round_().clamp_(0, top), gap
        )

    def scaled(self, factors: Tensor) -> "Grid":
        return self._of(self.table[:, 0] * factors, self.table[:, 1])


@dataclass(frozen=True)
class Codebook(Levels):
    """Any 2^bits values, ascending in each row."""

    stored_as = torch.float32

    def indices(self, weights: Tensor) -> Tensor:
        found = torch.searchsorted(self._borders(), weights.contiguous())
        # A border between neighbouring floats rounds onto one of them, and must not hide it.
        above = (found + 1).clamp_(max=self.table.shape[1] - 1)
        return torch.where(self.table.gather(1, above) == weights, above, found)

    def values(self, indices: Tensor) -> Tensor:
        return self.table.gather(1, indices.long())

    def rounder(self, *shape: int) -> Rounder:
        table, borders = self.table, self._borders()

        def nearest(weights: Tensor) -> Tensor:
            found = torch.searchsorted(borders, weights.reshape(len(table), -1).contiguous())
            return table.gather(1, found).view_as(weights)

        return nearest

    def _borders(self) -> Tensor:
        return (self.table[:, 1:] + self.table[:, :-1]).detach() / 2

    def scaled(self, factors: Tensor) -> "Codebook":
        return self.with_table(self.table * factors.unsqueeze(1))


def in_ranges(weights: Tensor, size: int) -> Tensor:
    """As [range, weight]. A last range that is too short is filled with zeros."""
    flat = weights.reshape(-1)
    missing = -len(flat) % size
    return (functional.pad(flat, (0, missing)) if missing else flat).view(-1, size)


def from_ranges(ranges: Tensor, shape: torch.Size) -> Tensor:
    """The reverse of `in_ranges`."""
    return ranges.reshape(-1)[: shape.numel()].view(shape)
