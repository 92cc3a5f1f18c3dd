"""The floating-point types in which a model came, and in which its results are delivered.

All work is done on a *working model*, whose tensors are float32 or, if it is large, act as if they
were. It remembers its types, so that sizes are counted and files are written in them.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from automl.memory import memory_budget
from automl.models.cloning import named_tensors
from automl.models.offloading import offloading_device
from automl.models.upcasting import Upcast, held, widened

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
_ATTRIBUTE = "_automl_dtypes"
_LARGE_MODEL = 2**26
"""Parameters. A smaller model is simply widened: that is quicker, and costs under 128 MB."""
_LARGE_WEIGHT = 2**16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Dtypes:
    """The type of most of a model's weights and of its inputs, and the tensors that have others."""

    usual: torch.dtype = torch.float32
    others: Mapping[str, torch.dtype] = field(default_factory=dict)

    def of(self, name: str) -> torch.dtype:
        """The type of the named tensor. A layer's factors have the layer's."""
        whole = ".".join(part for part in name.split(".") if part not in ("first", "second"))
        return self.others.get(name) or self.others.get(whole, self.usual)

    def element_size(self, name: str, tensor: Tensor) -> int:
        """The bytes of one of a working model's numbers, in its own type."""
        return (self.of(name) if _is_float(tensor) else tensor.dtype).itemsize

    def stored(self, name: str, tensor: Tensor) -> Tensor:
        """A working model's tensor in its own type."""
        tensor = held(tensor)
        return tensor.to(self.of(name)) if _is_float(tensor) else tensor

    def dump(self) -> dict[str, Any]:
        others = {name: dtype_name(dtype) for name, dtype in self.others.items()}
        return {"usual": dtype_name(self.usual), "others": others}

    @classmethod
    def parse(cls, dumped: Mapping[str, Any]) -> Self:
        others = {name: DTYPES[each] for name, each in dumped["others"].items()}
        return cls(DTYPES[dumped["usual"]], others)


def dtypes_of(model: nn.Module) -> Dtypes:
    """The types that a working model remembers, or that any other model has."""
    if (remembered := vars(model).get(_ATTRIBUTE)) is not None:
        return remembered
    floats = {name: each for name, each in named_tensors(model).items() if _is_float(each)}
    counts = Counter[torch.dtype]()
    for each in floats.values():
        counts[each.dtype] += each.numel() * isinstance(each, nn.Parameter)
    usual = max(counts, key=counts.__getitem__, default=torch.float32)
    return Dtypes(usual, {name: each.dtype for name, each in floats.items() if each.dtype != usual})


def remembers_dtypes(model: nn.Module) -> bool:
    """Whether it is a working model that came in, or is delivered in, another type than float32."""
    return _ATTRIBUTE in vars(model)


def stored_bytes(model: nn.Module, tensors: Mapping[str, Tensor]) -> int:
    """What these named tensors of the model take in their own types."""
    dtypes = dtypes_of(model)
    return sum(each.numel() * dtypes.element_size(name, each) for name, each in tensors.items())


def is_large(model: nn.Module) -> bool:
    return sum(each.numel() for each in model.parameters()) >= _LARGE_MODEL


def stays_packed(model: nn.Module) -> bool:
    """Whether a second copy of its weights is too large, so that quantised ones are kept packed."""
    halves = (each for each in model.parameters() if isinstance(each, Upcast) and each.is_cpu)
    return 2 * sum(each.numel() for each in halves) > memory_budget() and not offloading_device()


def make_working(model: nn.Module, dtypes: Dtypes | None = None) -> nn.Module:
    """Makes this a working model, in place. `dtypes` are to be delivered, if not its own."""
    dtypes = dtypes or dtypes_of(model)
    saves_memory = is_large(model)

    def working(name: str, tensor: Tensor) -> Tensor:
        if saves_memory and tensor.numel() >= _LARGE_WEIGHT and dtypes.of(name).itemsize == 2:
            # A copy, as weights that are mapped from their file cannot be shared by candidates.
            return Upcast(dtypes.stored(name, tensor).clone())
        return widened(dtypes.stored(name, tensor)).float()

    if dtypes != Dtypes() or dtypes != dtypes_of(model):
        _convert(model, working)
        vars(model)[_ATTRIBUTE] = dtypes
    return model


def widen(model: nn.Module) -> nn.Module:
    """Gives a working model plain float32 tensors throughout, in place, as training needs."""
    _convert(model, lambda _, tensor: widened(tensor))
    return model


def in_own_dtypes(model: nn.Module, dtypes: Dtypes | None = None) -> nn.Module:
    """Turns a working model, in place, into an ordinary one with its own types or with these."""
    _convert(model, (dtypes or dtypes_of(model)).stored)
    vars(model).pop(_ATTRIBUTE, None)
    return model


def as_dtype(values: Any, dtype: torch.dtype) -> Any:
    """A model's inputs or outputs, with their floating-point tensors in this type."""
    return tree_map_only(Tensor, lambda each: each.to(dtype) if _is_float(each) else each, values)


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in DTYPES.values()


def _convert(model: nn.Module, convert: Callable[[str, Tensor], Tensor]) -> None:
    """Replaces one tensor at a time, so that the old one is freed. Ties are kept."""
    owners: dict[int, list[str]] = {}
    for name, tensor in named_tensors(model).items():
        if _is_float(tensor):
            owners.setdefault(id(tensor), []).append(name)
    for names in owners.values():
        places = [(model.get_submodule(n.rpartition(".")[0]), n.rpartition(".")[2]) for n in names]
        old = getattr(*places[0])
        plain = old.detach()
        if (new := convert(names[0], plain)) is not plain:
            new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            for module, attribute in places:
                setattr(module, attribute, new)
