"""Subclasses of `nn.Linear` that only spell out its product, as Falcon's `x @ weight.T` does."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TRANSPOSES = frozenset({"__get__", "t", "transpose", "permute"})
_PRODUCTS = frozenset({"matmul", "__matmul__", "einsum"})
_SUMS = frozenset({"add", "__add__", "__radd__", "add_", "__iadd__"})


class _Operations(TorchFunctionMode):
    """Collects the names of the torch functions that give a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := func(*args, **(kwargs or {})), Tensor):
            self.names.add(func.__name__)
        return result


def with_plain_linears(model: nn.Module) -> nn.Module:
    """In place: such layers become `nn.Linear`, which every method and format knows."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and _only_replaces_forward(module) and _is_linear(module):
            module.__class__ = nn.Linear
    return model


def _only_replaces_forward(module: nn.Module) -> bool:
    kinds = type(module).__mro__
    added = {name for kind in kinds[: kinds.index(nn.Linear)] for name in vars(kind)}
    return {name for name in added if not name.startswith("__")} == {"forward"}


def _is_linear(module: nn.Linear) -> bool:
    """Whether a small one of its class, training or not, computes that product and no more.

    That one has none of the module's own attributes, so code that depends on any fails.
    """
    trial = nn.Linear(3, 5, module.bias is not None, device="meta")
    generator = torch.Generator().manual_seed(0)
    for name, each in list(trial.named_parameters()):
        setattr(trial, name, nn.Parameter(torch.randn(each.shape, generator=generator)))
    inputs = torch.randn(2, 4, 3, generator=generator)
    expected = trial(inputs)
    trial.__class__ = type(module)
    try:
        with _Operations() as seen:
            outputs = [trial.train(mode)(inputs) for mode in (False, True)]
        is_same = all(torch.allclose(each, expected, atol=1e-5) for each in outputs)
    except Exception:  # Its code needs more than a linear layer has.
        return False
    takes_more = len(signature(trial.forward).parameters) > 1
    return is_same and seen.names <= _TRANSPOSES | _PRODUCTS | _SUMS and not takes_more
