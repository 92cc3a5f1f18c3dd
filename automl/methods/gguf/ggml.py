"""GGUF's tensor types, and llama.cpp's own code for quantising to them."""

import ctypes
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from automl.errors import InputError, import_extra

SUPER_BLOCK, SMALL_BLOCK = 256, 32
_INSTALL = (
    "Install it on every machine of the run, with its programs on PATH: for example by "
    "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, or from its releases."
)


class TensorType(NamedTuple):
    """One of GGUF's ways to store a run of a row's weights, which it calls a block."""

    name: str
    bits: int
    """The number in its name, which leaves out the scales."""
    block: int
    size: int
    """The bytes that 256 weights take."""
    scales: tuple[int, ...] = (0,)
    """The bytes of a block at which its float16 scale lies, and any for its offsets."""

    @property
    def block_bytes(self) -> int:
        return self.size * self.block // SUPER_BLOCK

    @property
    def code(self) -> Any:
        return gguf_package().GGMLQuantizationType[self.name]


# Of two with one size, the first is the more accurate. Q4_0 is left out as IQ4_NL always is.
TENSOR_TYPES = (
    TensorType("Q2_K", 2, SUPER_BLOCK, 84, (80, 82)),
    TensorType("IQ3_XXS", 3, SUPER_BLOCK, 98),
    TensorType("Q3_K", 3, SUPER_BLOCK, 110, (108,)),
    TensorType("IQ4_XS", 4, SUPER_BLOCK, 136),
    TensorType("Q4_K", 4, SUPER_BLOCK, 144, (0, 2)),
    TensorType("IQ4_NL", 4, SMALL_BLOCK, 144),
    TensorType("Q4_1", 4, SMALL_BLOCK, 160, (0, 2)),
    TensorType("Q5_K", 5, SUPER_BLOCK, 176, (0, 2)),
    TensorType("Q5_0", 5, SMALL_BLOCK, 176),
    TensorType("Q5_1", 5, SMALL_BLOCK, 192, (0, 2)),
    TensorType("Q6_K", 6, SUPER_BLOCK, 210, (208,)),
    TensorType("Q8_0", 8, SMALL_BLOCK, 272),
)


def types_for(columns: int) -> dict[int, TensorType]:
    """The best type of each size for rows of this length, smallest first."""
    fitting = [each for each in TENSOR_TYPES if columns % each.block == 0]
    return dict(sorted({each.size: each for each in reversed(fitting)}.items()))


def gguf_package() -> Any:
    return import_extra("gguf")


def llama_program(name: str) -> Path:
    """One of llama.cpp's programs. Raises InputError if it is not installed."""
    if (found := shutil.which(name)) is None:
        raise InputError(f"The gguf format needs llama.cpp, and {name} was not found. {_INSTALL}")
    return Path(found)


def llama_library(name: str) -> Path:
    """One of llama.cpp's shared libraries, which lie with its programs or in `../lib`.

    Each link to a program counts as its place: Homebrew links two packages into one prefix.
    """
    places = [llama_program("llama-quantize")]
    while places[-1].is_symlink():
        places.append(places[-1].parent / places[-1].readlink())
    homes = [each.parent.resolve() for each in reversed(places)]
    files = (f"lib{name}.so", f"lib{name}.so.0", f"lib{name}.dylib", f"lib{name}.0.dylib")
    for folder in (f for home in homes for f in (home, home.parent / "lib", home.parent / "lib64")):
        for file in (*files, f"{name}.dll"):
            if (folder / file).is_file():
                return folder / file
    raise InputError(
        f"The gguf format needs llama.cpp's shared libraries, and the one in {homes[0]} comes "
        f"without {name}. {_INSTALL}"
    )


@cache
def _quantize_chunk() -> Any:
    function = ctypes.CDLL(str(llama_library("ggml-base"))).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    function.restype = ctypes.c_size_t
    return function


def quantise(kind: TensorType, weights: Tensor, importance: Tensor | None) -> Tensor:
    """Each row's blocks as bytes. `importance` weighs each column's squared error."""
    rows, columns = weights.shape
    weights = torch.empty(rows, columns).copy_(weights)
    # ggml ends the whole process on either of these.
    if columns % kind.block:
        raise InputError(f"{kind.name} needs rows of a multiple of {kind.block}, not {columns}.")
    if not weights.isfinite().all():
        raise FloatingPointError("The weights to quantise are not finite.")
    if importance is not None:
        importance = importance.to("cpu", torch.float32).contiguous()
    blocks = torch.empty(rows, columns // kind.block * kind.block_bytes, dtype=torch.uint8)
    emphasis = None if importance is None else importance.data_ptr()
    _quantize_chunk()(kind.code, weights.data_ptr(), blocks.data_ptr(), 0, rows, columns, emphasis)
    return blocks


def dequantise(kind: TensorType, blocks: Tensor) -> Tensor:
    """The weights that the blocks stand for. A model loads without llama.cpp too, more slowly."""
    return _decoder(kind)(blocks.cpu())


@cache
def _decoder(kind: TensorType) -> Callable[[Tensor], Tensor]:
    def by_package(blocks: Tensor) -> Tensor:
        return torch.from_numpy(gguf_package().dequantize(blocks.numpy(), kind.code))

    try:
        library = ctypes.CDLL(str(llama_library("ggml-base")))
        function = library[f"dequantize_row_{kind.name.lower().replace('_k', '_K')}"]
    except (InputError, OSError, AttributeError):
        return by_package
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64], None

    def by_library(blocks: Tensor) -> Tensor:
        each = blocks.contiguous().view(torch.uint8).unflatten(-1, (-1, kind.block_bytes))
        weights = torch.empty(*each.shape[:-1], kind.block, dtype=torch.float32, device="cpu")
        function(each.data_ptr(), weights.data_ptr(), weights.numel())
        return weights.flatten(-2)

    # An older build reads every scale as zero unless its program has filled a table.
    trial = (torch.arange(kind.size, device="cpu") % 61).to(torch.uint8).unsqueeze(0)
    return by_library if torch.allclose(by_library(trial), by_package(trial)) else by_package


def rescaled(kind: TensorType, blocks: Tensor, factors: Sequence[Tensor | float]) -> Tensor:
    """The blocks with each of their scales multiplied, by one factor or by one for each block."""
    each = blocks.cpu().view(-1, kind.block_bytes).clone()
    for start, factor in zip(kind.scales, factors, strict=True):
        scales = each.view(torch.float16)[:, start // 2]
        scales.copy_(scales.float() * torch.as_tensor(factor).cpu())
    return each.view(blocks.shape)
