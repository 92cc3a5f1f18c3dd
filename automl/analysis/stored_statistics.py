"""Calibration statistics as they are stored: flat named tensors, with nothing held twice."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from automl.analysis.statistics import LayerStatistics, Moments, Statistics
from automl.analysis.triangles import Triangles

_LARGE_BYTES = 64 * 2**20


def are_large(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these packed statistics are worth some time to save their memory."""
    return sum(each.nbytes for each in tensors.values()) > _LARGE_BYTES


def pack_statistics(statistics: Statistics) -> dict[str, Tensor]:
    """As flat named tensors: shared moments once, and of each covariance its lower triangle."""
    tensors, holders = {}, dict[int, str]()
    for name, layer in statistics.items():
        tensors[f"{name}/importance"] = layer.importance
        if layer.couplings is not None:
            tensors[f"{name}/couplings"] = layer.couplings
        if (holder := holders.setdefault(id(layer.moments), name)) != name:
            tensors[f"{name}/moments_of"] = torch.tensor([*holder.encode()], dtype=torch.uint8)
            continue
        tensors[f"{name}/mean"] = layer.moments.mean
        triangles = Triangles.of(layer.moments.covariances)
        tensors |= {f"{name}/triangle{n}": each for n, each in enumerate(triangles.packed)}
        tensors |= {f"{name}/deviations{n}": each for n, each in enumerate(triangles.deviations)}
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
        packed = Triangles(numbered(f"{name}/triangle"), len(mean), numbered(f"{name}/deviations"))
        moments[name] = Moments(mean, packed if stay_packed else tuple(packed))
    for name in names("/moments_of"):
        moments[name] = moments[bytes(tensors[f"{name}/moments_of"].tolist()).decode()]
    return {
        n: LayerStatistics(own, tensors[f"{n}/importance"], tensors.get(f"{n}/couplings"))
        for n, own in moments.items()
    }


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
