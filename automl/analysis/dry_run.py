"""A forward pass that follows shapes and computes nothing from the first layer on."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from automl.analysis.dataflow import operation_name
from automl.analysis.layers import LAYER_OPERATIONS
from automl.data.batch import tensors_in

_QUESTIONS = frozenset(
    {"size", "dim", "numel", "stride", "__len__", "is_contiguous", "is_floating_point"}
)
_READ_ONLY_THE_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_KEEP_THE_SHAPE = frozenset(
    {"batch_norm", "layer_norm", "group_norm", "relu", "relu6", "hardtanh", "leaky_relu", "elu"}
    | {"gelu", "silu", "mish", "hardswish", "hardsigmoid"}
)
"""Torch infers their results in Python, which takes longer than a small network's real work."""


class _Result(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    argument: int | None
    """Which of its arguments it is, for an operation in place."""


class DryRun(TorchFunctionMode):
    """Skips every layer, and every operation that reads what a layer gave.

    Their results are *blanks*: tensors of the right shape, type and device that hold one element.
    Whatever depends on no layer, such as an attention mask or a rotary table, is really computed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_active = True
        self.blanks = WeakIdKeyDictionary()
        self._known: dict[Hashable, _Result] = {}

    def on_skipped(self, operation: str, read: list[Tensor], written: list[Tensor]) -> None:
        """Is told of each operation that was skipped."""
        for tensor in written:
            self.blanks[tensor] = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operation_name(func)
        if not self.is_active or _reads_no_values(name):
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        key = (func, _signature((args, tuple(kwargs.items())), tensors))
        read = tensors[:1] if name in _READ_ONLY_THE_FIRST else tensors
        if name not in LAYER_OPERATIONS and not any(each in self.blanks for each in read):
            return func(*args, **kwargs)
        if name == "__get__":  # Either a property such as `shape`, or a view such as `T`.
            if not isinstance(result := func(*args), Tensor):
                return result
            written = [result]
        elif name == "__setitem__":
            result, written = None, tensors[:1]
        elif name.rstrip("_") in _KEEP_THE_SHAPE and args and args[0] is tensors[0]:
            place = 0 if name.endswith("_") or kwargs.get("inplace") else None
            written = [result := _made(_Result(args[0].shape, args[0].dtype, place), tensors)]
        elif (known := self._known.get(key)) is not None:
            written = [result := _made(known, tensors)]
        else:
            written = tensors_in(result := self._infer(key, func, (args, kwargs), tensors))
        self.on_skipped(name, read, written)
        return result

    def _infer(self, key: Hashable, func: Any, call: Any, tensors: list[Tensor]) -> Any:
        shadows = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors}
        places = {id(shadows[id(tensor)]): index for index, tensor in enumerate(tensors)}

        def described(tensor: Tensor) -> _Result:
            return _Result(tensor.shape, tensor.dtype, places.get(id(tensor)))

        try:
            args, kwargs = tree_map_only(Tensor, lambda t: shadows[id(t)], call)
            result = func(*args, **kwargs)
        except (RuntimeError, TypeError):  # It needs values, as `nonzero` and `item` do.
            args, kwargs = tree_map_only(Tensor, self._with_values, call)
            return func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._known[key] = described(result)
        return tree_map_only(Tensor, lambda t: _made(described(t), tensors), result)

    def _with_values(self, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(tensor.shape) if tensor in self.blanks else tensor


def _reads_no_values(name: str) -> bool:
    return name in _QUESTIONS or name.startswith("new_") or name.endswith("_like")


def _signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """All that the shape of a result can depend on. It also lists the tensors that it meets."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return type(value), *(_signature(each, tensors) for each in value)
    return repr(value)


def _made(result: _Result, arguments: list[Tensor]) -> Tensor:
    if result.argument is not None:
        return arguments[result.argument]
    shape, device = result.shape, arguments[0].device
    blank = torch.empty_strided(shape, [0] * len(shape), dtype=result.dtype, device=device)
    if shape.numel():
        blank.as_strided((), ()).zero_()
    return blank
