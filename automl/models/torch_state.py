"""Process-wide state, mostly set for one block: threads, precision, random seeds and memory."""

import ctypes
import gc
import platform
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from automl.memory import memory_budget
from automl.models.offloading import offloading_device

_LARGE_WEIGHT = 2**22
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def half_precision(device: torch.device, *, on_cpu: bool = False) -> torch.dtype | None:
    """The type that autocast uses on this device. A CPU has one only if asked, and fast."""
    if device.type != "cuda":
        has = torch.cpu.get_capabilities() if on_cpu else {}
        return torch.bfloat16 if has.get("avx512_bf16") or has.get("amx_bf16") else None
    native_bfloat = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bfloat else torch.float16


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def channels_last(tensor: Tensor) -> Tensor:
    """A batch of images in NHWC memory order; any other tensor as it is."""
    if tensor.ndim != 4 or not tensor.is_floating_point():
        return tensor
    # Unlike contiguous(), this also sets the strides of a one-channel image.
    blank = torch.empty_like(tensor, memory_format=torch.channels_last)
    return tensor if blank.stride() == tensor.stride() else blank.copy_(tensor)


def keep_freed_memory() -> None:
    """Stops glibc from returning each large tensor to the kernel, only to fault the next one in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, memory_budget() // 2)


def release_freed_memory(*, always: bool = False) -> None:
    """Returns the holes that heavy work left in the heap, once they might raise a peak that counts.

    Faulting them in again took a fifth of a repair's time, so `always` is for work's end.
    """
    is_large = always or psutil.Process().memory_info().rss > memory_budget()
    if is_large and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def settled_heap() -> Iterator[None]:
    """Hides the objects that exist now from the garbage collector, for a block.

    Imported libraries hold a million, and every full collection would spend half a second on them.
    """
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # Or the caller has its own use for this.
            gc.collect()
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


def release_memory_after(weight: Tensor) -> None:
    """The same, after work on a large weight: its temporaries lie between tensors that stay."""
    if weight.is_cpu and weight.numel() >= _LARGE_WEIGHT:
        release_freed_memory()


def reseed(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would also seed every GPU, which `seeded` does not put back.
    torch.default_generator.manual_seed(seed % 2**63)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the random generators for a block, and puts their states back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device = offloading_device() or device  # Offloaded weights do not say where the work runs.
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        reseed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
