"""Quantised linear layers and embeddings as ONNX Runtime's integer kernels.

Each kernel is a module that takes over a layer's `forward` while the model is traced.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from automl.config.methods import MAX_BITS
from automl.config.schema import ExportSettings
from automl.methods.packing import pack_bits
from automl.methods.quantisation.activations import DynamicActivation
from automl.methods.quantisation.onnx_ops import PackedGrid, unpacked
from automl.models.attachments import attachments_of
from automl.models.edits import Factorised
from automl.models.patches import is_patchwise

ROW_BLOCK = 32
"""A row with one step is filled up to whole blocks of at least so many weights."""
SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128
_INT8_ACTIVATIONS = 4
"""MatMulNBits' `accuracy_level`. At any other, 2 and 8 bits are some hundred times slower."""


def uses_n_bit(model: nn.Module, settings: ExportSettings) -> bool:
    """Unless the job says, only where they matter is it worth tying the file to ONNX Runtime."""
    if settings.ort_operators != "auto":
        return settings.ort_operators
    modules = (each for each in model.modules() if isinstance(each, nn.Linear | nn.Embedding))
    held = sum(weight.numel() for weight in {each.weight for each in modules})
    return 2 * held > sum(each.numel() for each in model.parameters())


def use_kernels(model: nn.Module, *, n_bit: bool) -> None:
    """Gives a kernel to each layer of a lowered model whose packed weight fits one."""
    dynamic = {
        _reader(model.get_submodule(each.target)): each
        for each in attachments_of(model)
        if isinstance(each, DynamicActivation) and each.bits == MAX_BITS
    }
    users: dict[PackedGrid, list[Any]] = {}
    for module in model.modules():
        is_suited = _is_plain(module) or (module in dynamic and is_patchwise(module))
        if is_suited and parametrize.is_parametrized(module, "weight"):
            form = module.get_submodule("parametrizations.weight.0")
            if isinstance(form, PackedGrid) and form.mask is None:
                users.setdefault(form, []).append(module)
    for form, modules in users.items():
        quantisers = [dynamic[each] for each in modules if each in dynamic]
        is_multiplied = not all(isinstance(each, nn.Embedding) for each in modules)
        kernel: _DynamicInt8 | _NBit
        is_plain_table = not is_multiplied and form.indices.bits == MAX_BITS
        if (quantisers or is_plain_table) and _has_row_steps(form):
            kernel = _DynamicInt8(form, is_table=len(quantisers) < len(modules))
            for each in quantisers:
                each.mode = "off"
        elif len(form.shape) == 2 and (
            (n_bit or not is_multiplied) and form.smoothing is None and (block := _block_size(form))
        ):
            kernel = _NBit(form, block, is_multiplied)
        else:
            continue
        for module in modules:
            module.kernel, module.forward = kernel, partial(_forward, module)


def _reader(module: nn.Module) -> nn.Module:
    """The layer that a module's input goes into."""
    return module.first if isinstance(module, Factorised) else module


def _is_plain(module: Any) -> bool:
    if type(module).forward is nn.Embedding.forward:
        return module.max_norm is None
    return type(module).forward is nn.Linear.forward


def _forward(module: Any, input: Tensor) -> Tensor:
    kernel: _DynamicInt8 | _NBit = module.kernel
    if isinstance(module, nn.Embedding):
        return kernel.look_up(input)
    is_convolution = isinstance(module, nn.Conv2d)
    rows = _patches(input, *module.stride) if is_convolution else input
    # A symbolic operator takes any width, so that axis would seem free.
    torch._check(rows.shape[-1] == kernel.columns)
    outputs = kernel.multiply(rows)
    outputs = outputs if module.bias is None else outputs + module.bias
    return outputs.movedim(-1, -3) if is_convolution else outputs


def _patches(images: Tensor, height: int, width: int) -> Tensor:
    """[sample, row, column, the patch's values]. Pixels beyond the last patch are left out.

    In ONNX's own operators, as torch's would fix the size to a whole number of patches.
    """

    def step(
        name: str, x: Tensor, shape: Sequence[int], *numbers: Any, **attributes: Any
    ) -> Tensor:
        inputs = (x, *map(torch.tensor, numbers))
        return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=x.dtype, shape=shape)

    count, channels, high, wide = images.shape
    rows, columns, size = high // height, wide // width, channels * height * width
    ends = [rows * height, columns * width]
    x = step("Slice", images, (count, channels, *ends), [0, 0], ends, [2, 3])
    parted = [channels, rows, height, columns, width]
    x = step("Reshape", x, (count, *parted), [0, *parted])
    moved = (count, rows, columns, channels, height, width)
    x = step("Transpose", x, moved, perm=[0, 2, 4, 1, 3, 5])
    return step("Reshape", x, (count, rows, columns, size), [0, 0, 0, size])


def _has_row_steps(form: PackedGrid) -> bool:
    return form.range_size in (form.shape[1:].numel(), form.shape.numel())


def block_size(columns: int, size: int) -> int | None:
    """A power of two that divides each range of a row. None if the kernel cannot take them."""
    if size == columns:
        return max(math.gcd(columns, _LARGEST_BLOCK), ROW_BLOCK) if columns >= ROW_BLOCK else None
    block = math.gcd(size, _LARGEST_BLOCK)
    return block if block >= SMALLEST_BLOCK and columns % size == 0 else None


def _block_size(form: PackedGrid) -> int | None:
    columns = form.shape[1]
    if _has_row_steps(form):
        return block_size(columns, columns)
    return block_size(columns, form.range_size) if form.has_zero else None


def _by_row(form: PackedGrid, values: Tensor) -> Tensor:
    """One value for each range, as [row, range within the row]."""
    rows = form.shape[0]
    return values.reshape(1, 1).expand(rows, 1) if len(values) == 1 else values.view(rows, -1)


def _row_steps(form: PackedGrid) -> Tensor:
    steps = _by_row(form, form.steps)
    return steps if form.factors is None else steps.float() * form.factors.flatten(1)


class _NBit(nn.Module):
    """`MatMulNBits` and a table's look-up, over one copy of a weight in 2, 4 or 8 bits.

    The operator's inputs are stored as it takes them, since runtimes want them constant. Its zero
    points are whole: where a row's zero lies between two levels, `shifts` has the rest.
    """

    indices: Tensor
    scales: Tensor
    zeros: Tensor
    shifts: Tensor | None

    def __init__(self, form: PackedGrid, block: int, is_multiplied: bool) -> None:
        super().__init__()
        (rows, self.columns), bits, stride = form.shape, form.indices.bits, form.stride
        self.rows, self.block, self.bits = rows, block, bits
        self.blocks = math.ceil(self.columns / block)
        packed = form.indices.bytes
        if missing := self.blocks * block - self.columns:
            whole = functional.pad(form.indices.integers().view(form.shape), (0, missing))
            packed = pack_bits(whole, bits)
        steps, offsets = _row_steps(form), _by_row(form, form.offsets.integers().long())
        offsets = offsets * stride if form.has_zero else offsets
        shifts = -steps[:, 0] * (offsets[:, 0] % stride)
        # A table that is only looked up keeps one narrow scale for each range.
        count = self.blocks if is_multiplied else steps.shape[1]
        scales, zeros = (
            each.repeat_interleave(count // steps.shape[1], 1)
            for each in (steps * stride, offsets // stride)
        )
        # Zero points are packed as the weights are, each row in whole bytes.
        zeros = functional.pad(zeros, (0, -count % (8 // bits)))
        self.register_buffer("indices", packed.view(rows, self.blocks, -1))
        self.register_buffer("scales", scales.float() if is_multiplied else scales)
        self.register_buffer("zeros", pack_bits(zeros, bits).view(rows, -1))
        self.register_buffer("shifts", shifts if shifts.any() else None)

    def multiply(self, inputs: Tensor) -> Tensor:
        outputs = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            (inputs, self.indices, self.scales, self.zeros),
            {"K": self.columns, "N": self.rows, "bits": self.bits, "block_size": self.block}
            | {"accuracy_level": _INT8_ACTIVATIONS},
            dtype=torch.float32,
            shape=(*inputs.shape[:-1], self.rows),
            version=1,
        )
        if self.shifts is None:
            return outputs
        return outputs + inputs.sum(-1, keepdim=True) * self.shifts.float()

    def look_up(self, ids: Tensor) -> Tensor:
        """Unpacks only the rows that are read, with operators that all runtimes have."""
        count = self.scales.shape[1]
        indices = unpacked(_gathered(self.indices, ids), self.bits).flatten(-2)
        zeros = unpacked(_gathered(self.zeros, ids), self.bits)[..., :count]
        levels = indices.unflatten(-1, (count, -1)) - zeros.unsqueeze(-1)
        rows = (levels * _gathered(self.scales, ids).float().unsqueeze(-1)).flatten(-2)
        rows = rows[..., : self.columns]
        if self.shifts is None:
            return rows
        return rows + _gathered(self.shifts, ids).float().unsqueeze(-1)


def _gathered(table: Tensor, ids: Tensor) -> Tensor:
    shape = (*ids.shape, *table.shape[1:])
    return torch.onnx.ops.symbolic("Gather", (table, ids), dtype=table.dtype, shape=shape)


class _DynamicInt8(nn.Module):
    """`DynamicQuantizeLinear` and `MatMulInteger`, which ONNX Runtime fuses into one kernel.

    It is also the shortest look-up of an 8-bit table.
    """

    codes: Tensor
    steps: Tensor
    smoothing: Tensor | None

    def __init__(self, form: PackedGrid, is_table: bool) -> None:
        super().__init__()
        codes, self.is_table = form.codes().view(form.shape[0], -1).to(torch.int8), is_table
        self.columns = codes.shape[1]
        self.register_buffer("codes", codes if is_table else codes.T.contiguous())
        self.register_buffer("steps", _row_steps(form)[:, 0].float())
        self.register_buffer("smoothing", form.smoothing)

    def multiply(self, inputs: Tensor) -> Tensor:
        inputs = inputs if self.smoothing is None else inputs * self.smoothing
        levels, step, zero = torch.onnx.ops.symbolic_multi_out(
            "DynamicQuantizeLinear",
            (inputs,),
            dtypes=(torch.uint8, torch.float32, torch.uint8),
            shapes=(inputs.shape, (), ()),
        )
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger",
            (levels, self.codes.T if self.is_table else self.codes, zero),
            dtype=torch.int32,
            shape=(*inputs.shape[:-1], len(self.steps)),
        )
        return sums.float() * (step * self.steps)

    def look_up(self, ids: Tensor) -> Tensor:
        steps = functional.embedding(ids, self.steps.unsqueeze(1))
        return functional.embedding(ids, self.codes).float() * steps
