"""Calibration statistics as they are stored: flat named tensors, with nothing held twice."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from automl.analysis.statistics import LayerStatistics, Moments, Statistics

_LARGE_BYTES = 64 * 2**20


def are_large(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these packed statistics are worth some time to save their memory."""
    return sum(each.nbytes for each in tensors.values()) > _LARGE_BYTES


def pack_statistics(statistics: Statistics) -> dict[str, Tensor]:
    """As flat named tensors: shared moments once, and of each covariance its lower triangle."""
    tensors, holders = {}, dict[int, str]()
    for name, layer in statistics.items():
        tensors[f"{name}/importance"] = layer.importance
        if (holder := holders.setdefault(id(layer.moments), name)) != name:
            tensors[f"{name}/moments_of"] = torch.tensor([*holder.encode()], dtype=torch.uint8)
            continue
        tensors[f"{name}/mean"] = layer.moments.mean
        for index, covariance in enumerate(layer.moments.covariances):
            tensors[f"{name}/triangle{index}"] = covariance.masked_select(_lower(covariance))
    return tensors


def unpack_statistics(tensors: Mapping[str, Tensor]) -> Statistics:
    """Reads what `pack_statistics` gives.

    Large statistics stay packed, and a covariance is made whole each time that it is read.
    """

    def names(suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]

    def numbered(stem: str) -> list[Tensor]:
        found = list[Tensor]()
        while (key := f"{stem}{len(found)}") in tensors:
            found.append(tensors[key])
        return found

    moments, stay_packed = {}, are_large(tensors)
    for name in names("/mean"):
        mean = tensors[f"{name}/mean"]
        packed = _Triangles(numbered(f"{name}/triangle"), len(mean))
        moments[name] = Moments(mean, packed if stay_packed else tuple(packed))
    for name in names("/moments_of"):
        moments[name] = moments[bytes(tensors[f"{name}/moments_of"].tolist()).decode()]
    return {n: LayerStatistics(own, tensors[f"{n}/importance"]) for n, own in moments.items()}


@dataclass(frozen=True)
class _Triangles(Sequence[Tensor]):
    """Symmetric matrices [group, column, column], held as their lower triangles."""

    packed: Sequence[Tensor]
    groups: int

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, index: Any) -> Any:
        triangles = self.packed[index]
        width = math.isqrt(2 * len(triangles) // self.groups)
        matrices = triangles.new_zeros(self.groups, width, width)
        matrices.masked_scatter_(_lower(matrices), triangles)
        return matrices.add_(matrices.tril(-1).mT)


class StoredStatistics(Statistics):
    """Packed statistics that are loaded when first read, and again after `release`."""

    def __init__(self, load: Callable[[], Mapping[str, Tensor]]) -> None:
        self._load = load

    @cached_property
    def _unpacked(self) -> Statistics:
        return unpack_statistics(self._load())

    def release(self) -> None:
        vars(self).pop("_unpacked", None)

    def __getitem__(self, key: str) -> LayerStatistics:
        return self._unpacked[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._unpacked)

    def __len__(self) -> int:
        return len(self._unpacked)


def _lower(matrices: Tensor) -> Tensor:
    return torch.ones_like(matrices, dtype=torch.bool).tril_()
