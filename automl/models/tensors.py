"""A model's tensors as bytes: safetensors for storing and sending, and digests for comparing."""

import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from automl.models.upcasting import widened

_LENGTH_BYTES = 8
_PIECE_ELEMENTS = 2**18
_DTYPE_NAMES = {
    **{torch.int64: "I64", torch.float64: "F64", torch.complex64: "C64", torch.float32: "F32"},
    **{torch.int32: "I32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int16: "I16"},
    **{torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"},
}
"""In the order in which safetensors stores tensors."""


def to_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(_storable(tensors), metadata)


def to_file(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None, path: Path) -> None:
    safetensors.torch.save_file(_storable(tensors), path, metadata)


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous, on the CPU, and sharing no memory with each other, as safetensors wants."""
    storable, seen = {}, set[int]()
    for name, tensor in tensors.items():
        own = widened(tensor).detach().cpu().contiguous()
        storable[name] = own.clone() if (memory := own.untyped_storage()._cdata) in seen else own
        seen.add(memory)
    return storable


def header_entry(name: str, dtype: str, shape: Sequence[int], start: int, stop: int) -> str:
    """A tensor's entry in the header of a safetensors file."""
    entry = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, stop]}
    return _compact({name: entry})[1:-1]


def file_size(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> int:
    """The length of `to_bytes`, without the copy that it makes."""
    if any(each.dtype not in _DTYPE_NAMES for each in tensors.values()):
        return len(to_bytes(tensors, metadata))
    order = list(_DTYPE_NAMES)
    entries, start = [_compact({"__metadata__": metadata})], 0
    for name, tensor in sorted(tensors.items(), key=lambda t: (order.index(t[1].dtype), t[0])):
        stop = start + tensor.nbytes
        entries.append(header_entry(name, _DTYPE_NAMES[tensor.dtype], tensor.shape, start, stop))
        start = stop
    header = len(",".join(entries).encode())
    return _LENGTH_BYTES + header + -header % _LENGTH_BYTES + start


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def from_bytes(content: bytes) -> dict[str, Tensor]:
    return dict(sorted(safetensors.torch.load(content).items()))


def views_of(content: bytes | memoryview) -> dict[str, Tensor]:
    """As `from_bytes`, for a file of our own and without a copy. The tensors are read-only."""
    header, start = _header(content)
    dtypes = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
    with warnings.catch_warnings(action="ignore"):
        data = torch.frombuffer(content, dtype=torch.uint8)[start:]
    return {
        name: data[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).view(entry["shape"])
        for name, entry in sorted(header.items())
        if name != "__metadata__"
    }


def metadata_of(content: bytes) -> dict[str, str]:
    """A safetensors file's metadata, which the library reads only from a path."""
    return dict(_header(content)[0].get("__metadata__") or {})


def _header(content: bytes | memoryview) -> tuple[dict[str, Any], int]:
    """A safetensors file's header, and where its tensors start."""
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    return json.loads(bytes(content[_LENGTH_BYTES:end])), end


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    state = model.state_dict()
    return [
        (name, state[name])
        for name in sorted(state)
        if isinstance(state[name], Tensor) and not name.endswith("num_batches_tracked")
    ]


def architecture_fingerprint(model: nn.Module) -> str:
    """A digest of the tensors' names and shapes."""
    shapes = [(name, tuple(tensor.shape)) for name, tensor in _tensors(model)]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:32]


def weights_fingerprint(model: nn.Module) -> str:
    """A digest of the tensors' values."""
    digest = hashlib.sha256()
    for _, tensor in _tensors(model):
        for piece in byte_pieces(widened(tensor)):
            digest.update(piece)
    return digest.hexdigest()[:32]


def byte_pieces(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes, in copies: a NumPy view would end its sharing with other models."""
    for piece in tensor.detach().cpu().reshape(-1).split(_PIECE_ELEMENTS):
        yield piece.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
