"""Settings that depend on the device: threads, precision and layout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def half_precision(device: torch.device) -> torch.dtype | None:
    """The type that autocast uses on this device; the CPU computes in float32."""
    if device.type != "cuda":
        return None
    native_bfloat = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bfloat else torch.float16


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    dtype = half_precision(device)
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def channels_last(tensor: Tensor) -> Tensor:
    if tensor.ndim != 4 or not tensor.is_floating_point():
        return tensor
    # Unlike contiguous(), this also sets the strides of a one-channel image.
    return torch.empty_like(tensor, memory_format=torch.channels_last).copy_(tensor)
