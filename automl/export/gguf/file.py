"""What a GGUF file holds, and writing one a tensor at a time."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from automl.errors import InputError
from automl.methods.gguf.ggml import gguf_package
from automl.methods.gguf.weights import GgufWeights
from automl.models.attachments import attachments_of
from automl.models.precision import dtypes_of
from automl.models.upcasting import held

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
ARCHITECTURE_KEY = "general.architecture"

Keys = dict[str, Any]
"""A header's entries: the `gguf` package's `GGUFValue`s by their keys."""


def keys_of(settings: Mapping[str, Any], architecture: str = "llama") -> Keys:
    """The entries for settings that are named as the writer's `add_` methods are, or by key."""
    writer = gguf_package().GGUFWriter(None, architecture)
    for name, value in settings.items():
        if "." in name:
            writer.add_uint32(name, value)
        else:
            getattr(writer, f"add_{name}")(value)
    return {key: each for key, each in writer.kv_data[0].items() if key != ARCHITECTURE_KEY}


class Piece(NamedTuple):
    """Rows of one of the model's parameters: these, in this order, or else all."""

    parameter: str
    rows: Tensor | None = None

    def of(self, values: Tensor) -> Tensor:
        rows = values.flatten(0, -2) if values.ndim > 1 else values
        return rows if self.rows is None else rows[self.rows]


@dataclass(frozen=True)
class Source:
    """Where one of the file's tensors comes from: pieces of parameters, one below the other."""

    name: str
    pieces: Sequence[Piece]
    stack: tuple[int, ...] = ()
    """The dimensions before its rows, such as the number of experts."""
    is_float32: bool = False
    """Whether llama.cpp takes it in no other type, as it does a router. Vectors always are."""
    columns: Tensor | None = None
    """The order of its columns, if that is not the parameters'."""
    offset: float = 0.0
    factor: float = 1.0
    """These two are for a vector: the file has `(value + offset) * factor`."""


class Copied(NamedTuple):
    """A tensor that is no parameter's: each row's bytes, and the name of its type."""

    rows: Tensor
    type_name: str = "F32"


@dataclass(frozen=True)
class Layout:
    """A file's architecture and settings, and what it has for each tensor."""

    architecture: str
    keys: Keys
    sources: Sequence[Source] = ()
    copied: Mapping[str, Copied] = field(default_factory=dict)


class _Weights:
    """A model's parameters as a file holds them. Quantised ones are the blocks that were scored."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters, self._dtypes = dict(model.named_parameters()), dtypes_of(model)
        attached = (each for each in attachments_of(model) if isinstance(each, GgufWeights))
        self._quantised = {id(each.replaces(model)[0]): each for each in attached}

    def type_of(self, source: Source) -> str:
        [name, *others] = {self._type_of(each.parameter, source) for each in source.pieces}
        if others:
            raise InputError(f"{source.name} is one tensor, and its layers have several types.")
        return name

    def _type_of(self, name: str, source: Source) -> str:
        parameter, names = self._parameters[name], {v: k for k, v in FLOAT_TYPES.items()}
        if attachment := self._quantised.get(id(parameter)):
            return attachment.tensor_type.name
        is_wide = parameter.ndim < 2 or source.is_float32
        return "F32" if is_wide else names.get(self._dtypes.of(name), "F32")

    def shape_of(self, source: Source) -> tuple[int, ...]:
        shapes = [self._shape_of(each) for each in source.pieces]
        rows = sum(each[0] for each in shapes) // math.prod(source.stack)
        return (*source.stack, rows, *shapes[0][1:])

    def _shape_of(self, piece: Piece) -> tuple[int, ...]:
        whole = Piece(piece.parameter).of(held(self._parameters[piece.parameter])).shape
        return (whole[0] if piece.rows is None else len(piece.rows), *whole[1:])

    def bytes_of(self, source: Source) -> Tensor:
        parts = [self._rows(each, source) for each in source.pieces]
        return (torch.cat(parts) if parts[1:] else parts[0]).contiguous().view(torch.uint8)

    def _rows(self, piece: Piece, source: Source) -> Tensor:
        parameter = self._parameters[piece.parameter]
        if attachment := self._quantised.get(id(parameter)):
            rows, block = piece.of(attachment.blocks.cpu()), attachment.tensor_type.block
        else:
            dtype = FLOAT_TYPES[self._type_of(piece.parameter, source)]
            rows, block = piece.of(held(parameter.detach()).cpu()).to(dtype), 1
        if parameter.ndim == 1:
            return (rows + source.offset) * source.factor
        if source.columns is None:
            return rows
        order = source.columns[::block] // block
        return rows.unflatten(1, (len(order), -1))[:, order].flatten(1)


def write_file(path: Path, layout: Layout, model: nn.Module) -> dict[str, str]:
    """Writes the file, with no more than one tensor copied at once. Returns each matrix's type."""
    gguf, weights = gguf_package(), _Weights(model)
    writer = _writer(path, layout.architecture, layout.keys)
    types, counts = dict[str, str](), Counter[str]()
    for source in layout.sources:
        name, shape = weights.type_of(source), weights.shape_of(source)
        block, size = gguf.GGML_QUANT_SIZES[code := gguf.GGMLQuantizationType[name]]
        writer.add_tensor_info(source.name, shape, None, math.prod(shape) // block * size, code)
        if len(shape) > 1 and not source.is_float32:
            types[source.name] = name
            counts[name] += math.prod(shape)
    for name, (rows, type_name) in layout.copied.items():
        code = gguf.GGMLQuantizationType[type_name]
        writer.add_tensor_info(name, rows.shape, rows.numpy().dtype, rows.nbytes, code)
    writer.add_file_type(_file_type(counts))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for source in layout.sources:
            writer.write_tensor_data(weights.bytes_of(source).numpy())
        for each in layout.copied.values():
            writer.write_tensor_data(each.rows.numpy())
    finally:
        writer.close()
    return types


def write_header(path: Path, keys: Keys) -> None:
    """Writes a file with no tensors, from which llama.cpp reads a vocabulary."""
    writer = _writer(path, "llama", keys)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def _writer(path: Path, architecture: str, keys: Keys) -> Any:
    writer = gguf_package().GGUFWriter(path, architecture)
    writer.kv_data[0] |= keys
    return writer


def _file_type(counts: Counter[str]) -> int:
    """The preset of the type that most weights have, by which tools label the file."""
    name, presets = counts.most_common(1)[0][0], gguf_package().LlamaFileType
    known = (f"MOSTLY_{name}", f"MOSTLY_{name}_M", "ALL_F32")
    return next(int(presets[each]) for each in known if each in presets.__members__)


def types_list(types: Mapping[str, str]) -> str:
    """What `llama-quantize --tensor-type-file` reads: a pattern and a type for each matrix."""
    return "".join(f"^{re.escape(name)}$={kind.lower()}\n" for name, kind in types.items())
