"""Large float32 products by oneDNN, on the processors where torch's own take twice as long.

Torch multiplies by MKL, which leaves AMD's AVX-512 unused. Its kernels are replaced, and not their
callers, so that a model's own code and backward passes gain too.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

LEAST_WORK = 2**24
"""In multiplications. A smaller product takes less time than oneDNN needs to prepare it."""
_USES_PER_COPY = 256
"""A matrix that has to be copied first pays for that if each value is multiplied so often."""


def is_onednn_faster() -> bool:
    info, onednn = Path("/proc/cpuinfo"), torch.backends.mkldnn
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    has_both = torch.backends.mkl.is_available() and onednn.is_available() and onednn.enabled
    return bool(is_wide and has_both and info.exists() and "AuthenticAMD" in info.read_text())


@contextmanager
def onednn_products() -> Iterator[None]:
    """For a block on the main thread. Torch's kernels are the process's, so no other may do it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # That they replace torch's own.
            for name, product in (("mm", _mm), ("bmm", _bmm), ("addmm", _addmm)):
                kernel = partial(
                    _or_usual, product, torch.library.get_kernel(f"aten::{name}", "CPU")
                )
                library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        yield
    finally:
        library._destroy()


def _or_usual(
    product: Callable[..., Tensor | None], usual: Any, keys: Any, *args: Tensor, **factors: float
) -> Any:
    is_plain = not factors and all(each.dtype == torch.float32 for each in args)
    result = product(*args) if is_plain else None
    return usual.call_boxed(keys, *args, **factors) if result is None else result


def _mm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not (left.ndim == right.ndim == 2 and left.shape[1] == len(right)):
        return None
    (rows, depth), columns, weight = left.shape, right.shape[1], right.T
    is_dense = weight.is_contiguous() or right.is_contiguous()
    if (
        rows * depth * columns < LEAST_WORK
        or (columns < _USES_PER_COPY and not left.is_contiguous())
        or (rows < _USES_PER_COPY and not weight.is_contiguous())
    ):
        return None
    weight = weight if is_dense else right.contiguous().T
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
    return result


def _bmm(left: Tensor, right: Tensor) -> Tensor | None:
    is_one = left.ndim == right.ndim == 3 and len(left) == len(right) == 1
    result = _mm(left[0], right[0]) if is_one else None
    return None if result is None else result.unsqueeze(0)


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    return _mm(left, right, bias.contiguous()) if bias.shape == right.shape[1:] else None
