"""Modules that stand in for a weight while a model is traced, and become ONNX operators."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from automl.methods.packing import pack_bits, unpack_bits
from automl.methods.quantisation.levels import Grid, Levels, from_ranges

PACKED_WIDTHS = (2, 4, 8)


def onnx_operator(
    name: str, *inputs: Tensor, dtype: torch.dtype, like: Tensor, **attributes: Any
) -> Tensor:
    """A node that exports as the named ONNX operator, with a result shaped like `like`."""
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=like.shape)


def _by_row(factors: Tensor, shape: torch.Size) -> Tensor:
    return factors.view(-1, *[1] * (len(shape) - 1))


class Dequantised(nn.Module):
    """Integers and DequantizeLinear, with one step or one for each row."""

    codes: Tensor
    steps: Tensor
    zeros: Tensor

    def __init__(self, codes: Tensor, steps: Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        self.register_buffer("steps", steps.clone())
        self.register_buffer("zeros", torch.zeros_like(steps, dtype=codes.dtype))

    def forward(self, _: Tensor) -> Tensor:
        inputs = (self.codes, self.steps, self.zeros)
        return onnx_operator(
            "DequantizeLinear", *inputs, dtype=torch.float32, like=self.codes, axis=0
        )


def integer_rows(codes: Tensor, steps: Tensor, finest: Tensor) -> Dequantised:
    """A weight that integer kernels can use. `steps` has one for each row, of either sign.

    No step stays below `finest`, where the row's bias would overflow its 32 bits. Such a row,
    typically one that its batch norm silences, adds next to nothing to that bias.
    """
    allowed = steps.abs().maximum(finest).clamp_min(1e-12)
    codes = (codes * _by_row(steps / allowed, codes.shape)).round().to(torch.int8)
    is_one_step = torch.allclose(allowed, allowed[0], rtol=1e-5, atol=0)
    return Dequantised(codes, allowed[0] if is_one_step else allowed)


def integer_bias(bias: Tensor, steps: Tensor) -> Dequantised:
    return Dequantised((bias.detach().double() / steps).round().to(torch.int32), steps)


class Widened(nn.Module):
    """A weight that is stored in half precision."""

    def forward(self, stored: Tensor) -> Tensor:
        return stored.float()


def stand_in(
    model: nn.Module, weight: Tensor, form: nn.Module, stored: Tensor | None = None
) -> None:
    """Makes all that holds this weight compute it as `form(stored)`, and lets the weight go."""
    kept = nn.Parameter(torch.empty(0) if stored is None else stored, requires_grad=False)
    for module in list(model.modules()):
        for name in [n for n, each in module.named_parameters(recurse=False) if each is weight]:
            setattr(module, name, kept)
            parametrize.register_parametrization(module, name, form, unsafe=True)


def packed_width(bits: int) -> int:
    """The bits that an integer takes in an ONNX file, where a byte holds a whole number of them."""
    return next(width for width in (1, *PACKED_WIDTHS) if width >= bits)


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The integers in the bytes along the last axis, as floats."""
    if bits == 8:
        return packed.float()
    shifts = torch.tensor([0.5**shift for shift in range(0, 8, bits)])
    return (packed.float().unsqueeze(-1) * shifts).floor().fmod(2.0**bits).flatten(-2)


class Packed(nn.Module):
    """Small integers, several to a byte. It unpacks them with operators that all runtimes have."""

    def __init__(self, integers: Tensor, bits: int) -> None:
        super().__init__()
        self.bits, self.shape = packed_width(bits), integers.shape
        self.bytes = pack_bits(integers, self.bits)

    def forward(self) -> Tensor:
        return from_ranges(unpacked(self.bytes, self.bits), self.shape)

    def integers(self) -> Tensor:
        return unpack_bits(self.bytes, self.bits, self.shape.numel()).view(self.shape)


class _PackedWeight(nn.Module):
    """A weight as the index of each level, which a runtime looks up once when it loads the file.

    `factors`, a folded batch norm, multiply its rows. Its tensors are no buffers, so that a trace
    which never reads them does not list them.
    """

    def __init__(
        self, indices: Tensor, bits: int, shape: torch.Size, factors: Tensor, mask: Tensor | None
    ) -> None:
        super().__init__()
        self.shape, self.range_size, self.indices = shape, indices.shape[1], Packed(indices, bits)
        self.factors = None if (factors == 1).all() else _by_row(factors, shape)
        self.mask = None if mask is None else Packed(mask, 1)

    def forward(self, _: Tensor) -> Tensor:
        values = from_ranges(self._values(), self.shape)
        values = values if self.factors is None else values * self.factors
        return values if self.mask is None else values * self.mask()

    def _values(self) -> Tensor:
        """As [range, weight]."""
        raise NotImplementedError


class PackedGrid(_PackedWeight):
    """Weights on a `Grid`. Where it `has_zero`, `offsets` are the indices of zero."""

    def __init__(
        self,
        grid: Grid,
        indices: Tensor,
        shape: torch.Size,
        factors: Tensor,
        mask: Tensor | None,
        column_scale: Tensor | None = None,
    ) -> None:
        super().__init__(indices, grid.bits, shape, factors, mask)
        self.smoothing = None
        """What each input is multiplied by, where a row is one range."""
        if column_scale is not None and (column_scale != 1).any():
            self.smoothing = 1 / column_scale
        steps, offsets = grid.table.split(1, 1)
        self.stride, self.has_zero, self.steps = (
            grid.stride,
            grid.has_zero,
            steps.to(Grid.stored_as),
        )
        self.offsets = (
            Packed(offsets / grid.stride, grid.bits) if grid.has_zero else Packed(offsets, 8)
        )

    def codes(self) -> Tensor:
        """The int8 values that the steps multiply, as floats."""
        if self.has_zero:
            return (self.indices() - self.offsets()) * self.stride
        return self.indices() * self.stride - self.offsets()

    def _values(self) -> Tensor:
        values = self.codes() * self.steps.float()
        return values if self.smoothing is None else values * self.smoothing


class PackedCodebook(_PackedWeight):
    """Weights from a `Codebook`."""

    def __init__(
        self, book: Levels, indices: Tensor, shape: torch.Size, factors: Tensor, mask: Tensor | None
    ) -> None:
        super().__init__(indices, book.bits, shape, factors, mask)
        self.table = book.table.clone()

    def _values(self) -> Tensor:
        return self.table.gather(1, self.indices().long())
