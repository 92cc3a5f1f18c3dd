"""Running a model that stays in host memory on a GPU that could not hold it.

The activations live on the GPU, and each weight is copied there for the operation that reads it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_ACROSS_DEVICES = frozenset({"to", "copy_", "grad", "backward", "__set__"})
"""Torch itself takes tensors of two devices in these."""
_WRITING = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
)


@contextmanager
def offloading(device: torch.device) -> Iterator[None]:
    """A block in which any operation may mix tensors in host memory with tensors on the device.

    It then runs on the device, unless it writes to a host tensor. A backward pass fetches the
    weights again, so that its graph does not keep them all on the device.
    """
    with (
        _Fetcher(device) as fetcher,
        torch.autograd.graph.saved_tensors_hooks(fetcher.pack, fetcher.unpack),
    ):
        yield


def offloading_device() -> torch.device | None:
    """The device of the `offloading` block that this runs in, if any."""
    modes = _get_current_function_mode_stack()
    return next((each.device for each in modes if isinstance(each, _Fetcher)), None)


class _Saved(NamedTuple):
    """What a graph keeps in place of a view of a fetched tensor."""

    source: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _Fetcher(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._sources = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name not in _ACROSS_DEVICES and len({each.is_cpu for each in tensors}) > 1:
            in_place = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
            written = kwargs.get("out", tensors[0] if in_place else None)
            move = Tensor.cpu if isinstance(written, Tensor) and written.is_cpu else self._fetch
            args, kwargs = tree_map_only(Tensor, move, (args, kwargs))
        return func(*args, **kwargs)

    def _fetch(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        copy = tensor.to(self.device)
        self._sources[copy] = tensor
        return copy

    def pack(self, tensor: Tensor) -> Tensor | _Saved:
        source = self._sources.get(tensor if tensor._base is None else tensor._base)
        if source is None:
            return tensor.detach()  # An output that held its own graph would never be freed.
        return _Saved(source.detach(), tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def unpack(self, saved: Tensor | _Saved) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        return saved.source.to(self.device).as_strided(saved.shape, saved.strides, saved.offset)
