"""Which channels must be removed together.

A *unit* is the smallest set of channels that can go. Every tracked tensor has a *label map*:
an integer tensor, broadcastable to it, that gives each element's unit.
"""

import torch
from torch import Tensor

FIXED = 0
"""The label of elements that belong to no unit."""

Axis = tuple[str, int]
"""A dimension of a named parameter or buffer."""


class Units:
    """A union-find over labels that remembers why a unit may not be removed."""

    def __init__(self) -> None:
        self._parents = [FIXED]
        self._reasons: dict[int, str] = {}
        self.axes: dict[Axis, Tensor] = {}

    def of_axis(self, axis: Axis, size: int) -> Tensor:
        if axis not in self.axes:
            first = len(self._parents)
            self._parents.extend(range(first, first + size))
            self.axes[axis] = torch.arange(first, first + size, dtype=torch.int32)
        return self.axes[axis]

    def root(self, label: int) -> int:
        while self._parents[label] != label:
            self._parents[label] = self._parents[self._parents[label]]
            label = self._parents[label]
        return label

    def roots(self, labels: Tensor) -> Tensor:
        distinct, places = labels.unique(return_inverse=True)
        return labels.new_tensor([self.root(label) for label in distinct.tolist()])[places]

    def join(self, first: Tensor, second: Tensor, fixed_reason: str) -> None:
        """Makes elements at the same place one unit; one that meets a fixed element is frozen."""
        first, second = torch.broadcast_tensors(first, second)
        for one, other in set(
            zip(first.flatten().tolist(), second.flatten().tolist(), strict=True)
        ):
            if FIXED in (one, other):
                self._reasons.setdefault(self.root(one + other), fixed_reason)
                continue
            kept, merged = sorted((self.root(one), self.root(other)))
            self._parents[merged] = kept
            if merged != kept and merged in self._reasons:
                self._reasons.setdefault(kept, self._reasons.pop(merged))

    def freeze(self, labels: Tensor, reason: str) -> None:
        for label in labels.unique().tolist():
            self._reasons.setdefault(self.root(label), reason)

    def reason(self, label: int) -> str | None:
        return self._reasons.get(self.root(label))


def varying_dims(labels: Tensor) -> set[int]:
    """The dimensions along which a compact label map changes, counted from the end."""
    return {dim - labels.ndim for dim, size in enumerate(labels.shape) if size > 1}


def compact(labels: Tensor) -> Tensor:
    """Shrinks to size one every dimension along which the labels do not change."""
    for dim, size in enumerate(labels.shape):
        if size > 1 and bool((labels == labels.narrow(dim, 0, 1)).all()):
            labels = labels.narrow(dim, 0, 1)
    return labels.clone()


def along(labels: Tensor, dim: int, ndim: int) -> Tensor:
    """A label map of `ndim` dimensions from one label for each index of `dim`."""
    shape = [1] * ndim
    shape[dim] = -1
    return labels.reshape(shape)
