"""The layout of a GGUF file in float that the user gives, for a model of any family.

llama.cpp's converter renames a model's matrices, and splits, stacks and reorders them, but seldom
changes a row. So each row of the file is looked for among the model's, and needs no name.
"""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.errors import InputError
from automl.export.gguf.architecture import name_map
from automl.export.gguf.file import (
    ARCHITECTURE_KEY,
    FLOAT_TYPES,
    Copied,
    Keys,
    Layout,
    Piece,
    Source,
)
from automl.methods.gguf.ggml import gguf_package
from automl.models.upcasting import held

_SAMPLED_COLUMNS = 64
_MOST_COPIED = 0.1
"""Of the file's bytes. A model may lack a few of its tensors, such as those that draft tokens."""
_NOT_KEPT = ("GGUF.", "split.", ARCHITECTURE_KEY, "general.alignment", "general.file_type")
_NORM_OFFSETS = (0.0, 1.0)
_KEY = "export.float_gguf"

_Prints = NDArray[np.uint64]


def layout_of(path: Path, model: nn.Module) -> Layout:
    """The file's settings, with the parameters that its tensors are. Others are kept as given."""
    reader = _open(path)
    architecture = reader.fields[ARCHITECTURE_KEY].contents()
    finder, sources, copied = _Finder(model, architecture), list[Source](), dict[str, Copied]()
    for tensor in sorted(reader.tensors, key=lambda each: each.name.endswith(".bias")):
        kind, data = tensor.tensor_type.name, tensor.data.view(np.uint8)
        if kind not in FLOAT_TYPES and len(tensor.shape) > 1 and not kind[1:].isdigit():
            raise InputError(f"{_KEY}: {tensor.name} is {kind}. Give a file in F16, BF16 or F32.")
        rows = torch.from_numpy(data)
        source = kind in FLOAT_TYPES and finder.source(tensor.name, rows.view(FLOAT_TYPES[kind]))
        if source:
            sources.append(source)
        else:
            copied[tensor.name] = Copied(rows, kind)
    sizes = {name: each.rows.nbytes for name, each in copied.items()}
    if not sources or sum(sizes.values()) > _MOST_COPIED * sum(t.n_bytes for t in reader.tensors):
        raise InputError(
            f"{_KEY}: {path} does not hold this model's weights: no parameter has the rows of "
            f"{max(sizes, key=sizes.__getitem__, default='any tensor')}. Convert the very model "
            "that the job compresses, in F16, BF16 or F32."
        )
    copied = {name: each._replace(rows=each.rows.clone()) for name, each in copied.items()}
    return Layout(architecture, _keys(reader), sources, copied)


def _open(path: Path) -> Any:
    try:
        reader = gguf_package().GGUFReader(path, "c")  # torch wants to be able to write.
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise InputError(f"{_KEY}: {path} cannot be read as a GGUF file: {error}") from error
    parts = reader.fields.get("split.count")
    if parts and parts.contents() > 1:
        raise InputError(f"{_KEY}: {path} is one of several. Join them by llama-gguf-split.")
    if ARCHITECTURE_KEY not in reader.fields:
        raise InputError(f"{_KEY}: {path} names no architecture, so it holds no model.")
    return reader


def _keys(reader: Any) -> Keys:
    gguf, keys = gguf_package(), {}
    for name, field in reader.fields.items():
        if field.data and not name.startswith(_NOT_KEPT):
            kind, *inner = field.types
            # A token need not be valid text.
            tokens = (field.parts[index].tobytes() for index in field.data)
            value = list(tokens) if inner == [gguf.GGUFValueType.STRING] else field.contents()
            keys[name] = gguf.GGUFValue(value, kind, *inner)
    return keys | {
        "general.quantization_version": gguf.GGUFValue(
            gguf.GGML_QUANT_VERSION, gguf.GGUFValueType.UINT32
        )
    }


def _prints(rows: Tensor, dtype: torch.dtype) -> _Prints:
    """A hash of each row, from some of its values as they are in this type."""
    sampled = rows[:, :: max(rows.shape[1] // _SAMPLED_COLUMNS, 1)].cpu().to(dtype).float()
    words = sampled.contiguous().numpy().view(np.uint32).astype(np.uint64)
    factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    return np.asarray((words ^ words >> 13) @ (factors | 1))


class _Rows:
    """All of a model's rows of one length, numbered through its parameters."""

    def __init__(self, matrices: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._names = list(matrices)
        self._starts = np.cumsum([0, *map(len, matrices.values())])
        self._prints = np.concatenate([_prints(each, dtype) for each in matrices.values()])
        self._order = np.argsort(self._prints, kind="stable")
        self._sorted = self._prints[self._order]

    def pieces(self, prints: _Prints, likely: str | None) -> list[Piece] | None:
        """Where rows with these prints are. None unless all are found."""
        if likely in self._names:
            index = self._names.index(likely)
            if np.array_equal(prints, self._prints[slice(*self._starts[index : index + 2])]):
                return [Piece(likely)]
        first, last = (np.searchsorted(self._sorted, prints, side) for side in ("left", "right"))
        if (first == last).any():
            return None
        numbers = self._by_neighbours(self._order[first], prints, last - first == 1)
        owners, pieces = np.searchsorted(self._starts, numbers, "right") - 1, []
        for owner, group in groupby(zip(owners, numbers, strict=True), lambda pair: pair[0]):
            rows = torch.tensor([number for _, number in group]) - self._starts[owner]
            pieces.append(Piece(self._names[owner], rows))
        return pieces

    def _by_neighbours(self, numbers: Any, prints: _Prints, is_sure: NDArray[np.bool_]) -> Any:
        """Of equal rows, such as zeros, takes the one that goes on from the row before or after."""
        unsure = np.flatnonzero(~is_sure).tolist()
        is_sure = is_sure.copy() if is_sure.any() else np.arange(len(prints)) == 0
        for step, places in ((1, unsure), (-1, unsure[::-1])):
            for place in places:
                if not is_sure[place] and is_sure[other := (place - step) % len(prints)]:
                    number = (numbers[other] + step) % len(self._prints)
                    if self._prints[number] == prints[place]:
                        numbers[place], is_sure[place] = number, True
        return numbers


class _Finder:
    """Finds a file's tensors among a model's parameters."""

    def __init__(self, model: Any, architecture: str) -> None:
        self._parameters = {name: held(each.detach()) for name, each in model.named_parameters()}
        self._tables: dict[tuple[int, torch.dtype], _Rows | None] = {}
        self._found: dict[str, Source] = {}
        self._used: set[str] = set()
        # Names only break ties, as between norms that are still all ones.
        names = name_map(architecture, model.config.get_text_config().num_hidden_layers)
        self._likely = {
            names.get_name(own.replace("language_model.", ""), (".weight", ".bias")): own
            for own in (self._parameters if names else ())
        }

    def source(self, name: str, values: Tensor) -> Source | None:
        ways = self._vectors(name, values) if values.ndim == 1 else self._matrices(name, values)
        if source := next(ways, None):
            self._found[name] = source
            self._used.update(each.parameter for each in source.pieces)
        return source

    def _unused(self, name: str, shape: torch.Size) -> Iterator[tuple[str, Tensor]]:
        for own in sorted(self._parameters, key=lambda each: each != self._likely.get(name)):
            if own not in self._used and self._parameters[own].shape == shape:
                yield own, self._parameters[own].cpu()

    def _matrices(self, name: str, values: Tensor) -> Iterator[Source]:
        rows, dtype, stack = values.flatten(0, -2), values.dtype, tuple(values.shape[:-2])
        # The converter leaves in float32 what llama.cpp takes in no other type.
        is_float32 = "gate_inp" in name or "conv" in name
        table = self._table(rows.shape[1], dtype)
        if pieces := table and table.pieces(_prints(rows, dtype), self._likely.get(name)):
            yield Source(name, pieces, stack, is_float32)
        wanted = _prints(rows.T, dtype)
        for own, tensor in self._unused(name, rows.shape):
            prints = _prints(tensor.T, dtype)
            if np.array_equal(np.sort(prints), np.sort(wanted)):
                places = np.argsort(np.argsort(wanted, kind="stable"))
                columns = torch.from_numpy(np.argsort(prints, kind="stable")[places])
                yield Source(name, [Piece(own)], stack, is_float32, columns)

    def _table(self, columns: int, dtype: torch.dtype) -> _Rows | None:
        if (columns, dtype) not in self._tables:
            matrices = {
                name: each.flatten(0, -2)
                for name, each in self._parameters.items()
                if each.ndim > 1 and each.shape[-1] == columns
            }
            self._tables[columns, dtype] = _Rows(matrices, dtype) if matrices else None
        return self._tables[columns, dtype]

    def _vectors(self, name: str, values: Tensor) -> Iterator[Source]:
        weight = self._found.get(name.replace(".bias", ".weight"))
        # A bias has the order of its weight's rows.
        biases = [
            each._replace(parameter=each.parameter.replace(".weight", ".bias"))
            for each in (weight.pieces if weight else ())
        ]
        if biases and all(each.parameter in self._parameters for each in biases):
            found = torch.cat([each.of(self._parameters[each.parameter].cpu()) for each in biases])
            if torch.equal(found.to(values.dtype), values):
                yield Source(name, biases)
        for own, tensor in self._unused(name, values.shape):
            for offset in _NORM_OFFSETS:
                if torch.equal((tensor.float() + offset).to(values.dtype), values):
                    yield Source(name, [Piece(own)], offset=offset)
