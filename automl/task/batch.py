"""A batch of samples, and the one way a model is called on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class Batch:
    """`inputs` is a tensor, a tuple of positional arguments or a dict of keyword arguments."""

    inputs: Any
    target: Any = None

    def __len__(self) -> int:
        return len(tensors_in(self.inputs)[0])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in((self.inputs, self.target)))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*tree_map_only(Tensor, change, (self.inputs, self.target)))

    def slice(self, start: int, stop: int) -> "Batch":
        return self.map(lambda tensor: tensor[start:stop])

    def resized(self, size: int) -> "Batch":
        """Exactly `size` samples, repeating these as needed."""
        return self.map(lambda tensor: tensor[torch.arange(size) % len(tensor)])

    def chunks(self, size: int) -> list["Batch"]:
        return [self.slice(start, start + size) for start in range(0, len(self), size)]

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


def call_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if isinstance(inputs, tuple) else (inputs,)), {}


def run_model(model: nn.Module | Callable[..., Any], inputs: Any) -> Any:
    args, kwargs = call_arguments(inputs)
    return model(*args, **kwargs)
