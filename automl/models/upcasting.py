"""Tensors that are held in half precision and compute in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten


class Upcast(Tensor):
    """A float32 tensor whose values are held in `stored`, a bfloat16 or float16 tensor.

    Each operation gets a float32 copy and gives plain tensors, so a large model takes half the
    memory while no other code has to know. Views and copies are held in the same way, and what is
    written is rounded. That would lose an optimiser's small steps, so training widens these first.
    """

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> "Upcast":
        wrapper = Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            strides=stored.stride(),
            storage_offset=stored.storage_offset(),
            dtype=torch.float32,
            device=stored.device,
        )
        wrapper.stored = stored
        return wrapper

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.stored.dtype

    def writable(self) -> Tensor:
        """`stored`, to be changed in place."""
        return self.stored

    def after(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that keeps the values, such as a view or a copy."""
        return tree_map_only(Tensor, Upcast, func(self.stored, *args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        # In inference mode `reshape` and `to` arrive whole, and they may or may not copy.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(first, Upcast):
            if func is aten.copy_.default:
                first.writable().copy_(held(rest[0]))
                return first
            if func in (aten.embedding.default, aten.index_select.default):
                return func(first.stored, *rest, **kwargs).float()
            if _keeps_values(func, kwargs):
                kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
                return first.after(func, rest, kwargs)
        return _in_float32(func, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["stored"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "Upcast":
        return Upcast(inner["stored"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Upcast({self.stored!r})"

    def numpy(self, *, force: bool = False) -> Any:
        return self.stored.float().numpy(force=force)

    def tolist(self) -> Any:
        return self.stored.tolist()


class Packed(Upcast):
    """An `Upcast` in host memory that is decoded whenever it is read, until it is written to.

    A quantised candidate of a large model then takes only the memory of its file.
    """

    _source: list[Callable[[], Tensor] | Tensor]
    """One item, in a list that its aliases share."""
    _dtype: torch.dtype

    def __new__(
        cls, source: list[Callable[[], Tensor] | Tensor], shape: torch.Size, dtype: torch.dtype
    ) -> "Packed":
        host = torch.device("cpu")
        wrapper = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=host)
        wrapper._source, wrapper._dtype = source, dtype
        return wrapper

    @property
    def stored(self) -> Tensor:  # type: ignore[override]
        [source] = self._source
        return source if isinstance(source, Tensor) else source().to(self._dtype).view(self.shape)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self._dtype

    def writable(self) -> Tensor:
        self._source[0] = stored = self.stored
        return stored

    def after(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(self._source[0], Tensor):
            return super().after(func, args, kwargs)
        is_alias = func in (aten.detach.default, aten.alias.default)
        if is_alias or func in (aten.clone.default, aten._lazy_clone.default):
            return Packed(self._source if is_alias else [*self._source], self.shape, self._dtype)
        kind = _Glimpse if func.is_view else Upcast
        return tree_map_only(Tensor, kind, func(self.stored, *args, **kwargs))


class _Glimpse(Upcast):
    """A view of a `Packed` tensor's decoded values, which that tensor does not keep."""

    def writable(self) -> Tensor:
        raise RuntimeError("A write into a view of packed weights would be lost.")

    def after(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = _Glimpse if func.is_view else Upcast
        return tree_map_only(Tensor, kind, func(self.stored, *args, **kwargs))


def widened(tensor: Tensor) -> Tensor:
    """A plain tensor with the same values: a float32 copy of an `Upcast`, and any other itself."""
    return tensor.stored.float() if isinstance(tensor, Upcast) else tensor


def multiplies_in_half(weight: Tensor) -> bool:
    """Whether this is an `Upcast` whose device has instructions for its type."""
    return isinstance(weight, Upcast) and (weight.is_cuda or _cpu_multiplies(weight.stored_dtype))


def _cpu_multiplies(half: torch.dtype) -> bool:
    return half == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


def float32_products(dtype: torch.dtype) -> AbstractContextManager[Any]:
    """A context for running an ordinary model of this type on a CPU that may lack its instructions.

    Torch's own half-precision products also sum in float32, but take about seven times as long.
    """
    return (
        _Float32Products() if dtype.itemsize == 2 and not _cpu_multiplies(dtype) else nullcontext()
    )


class _Float32Products(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten.convolution)
        if not (is_product and args[0].is_cpu and args[0].dtype in (torch.float16, torch.bfloat16)):
            return func(*args, **(kwargs or {}))
        return func(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {})).to(args[0].dtype)


def half_linear(input: Tensor, weight: Upcast, bias: Tensor | None = None) -> Tensor:
    """A linear layer that multiplies as the half-precision model itself does, and gives float32."""
    product = functional.linear(input.to(weight.stored_dtype), weight.stored).float()
    return product if bias is None else product + bias


def held(value: Any) -> Any:
    """What is really in memory: an `Upcast`'s half-precision tensor, and any other value itself."""
    return value.stored if isinstance(value, Upcast) else value


def held_like(other: Tensor, values: Tensor) -> Tensor:
    """A copy of the values with another tensor's device and type, held as that one is."""
    if isinstance(values, Packed) and isinstance(other, Upcast) and other.is_cpu:
        return values
    copy = held(values).to(other.device, held(other).dtype, copy=True)
    return Upcast(copy) if isinstance(other, Upcast) else copy


def _keeps_values(func: Any, kwargs: dict[str, Any]) -> bool:
    if func is aten._to_copy.default:
        return kwargs.get("dtype") in (None, torch.float32)
    copies = (aten.clone.default, aten._lazy_clone.default)
    return func in copies or (func.is_view and func is not aten.view.dtype)


def _in_float32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    upcast = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, Upcast)}
    copies = {key: widened(each) for key, each in upcast.items()}
    wide_args, wide_kwargs = tree_map_only(Upcast, lambda each: copies[id(each)], (args, kwargs))
    result = func(*wide_args, **wide_kwargs)
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    outputs = [given.get(each.name) for each in declared if each.is_write]
    written = {id(copies[id(each)]): each for each in tree_leaves(outputs) if id(each) in upcast}
    for each in written.values():
        each.writable().copy_(copies[id(each)])
    return tree_map(lambda value: written.get(id(value), value), result)
