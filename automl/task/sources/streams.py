"""Data that can only be iterated, and data that comes already in batches."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_RESERVOIR_BYTES = 2**30
STREAM_FACTOR = 10
"""A stream may be endless, so only this many times the reservoir's size is read."""

_ARRAYS = (Tensor, np.ndarray)


def _plain(item: Any) -> Any:
    return dict(item) if isinstance(item, Mapping) else item


def _arrays_in(item: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(_plain(item)) if isinstance(leaf, _ARRAYS)]


def is_batch(item: Any) -> bool:
    """Whether all fields share a first dimension that is not an image's channels."""
    arrays = _arrays_in(item)
    has_scalar = any(isinstance(leaf, int | float | np.number) for leaf in tree_leaves(item))
    if has_scalar or not arrays or arrays[0].ndim < 2:
        return False
    if any(array.shape[:1] != arrays[0].shape[:1] for array in arrays):
        return False
    looks_like_image = arrays[0].ndim == 3 and len(arrays[0]) in (1, 3)
    return not looks_like_image or any(array.ndim == 1 for array in arrays)


def _row(batch: Any, row: int) -> Any:
    return tree_map_only(_ARRAYS, lambda array: array[row], _plain(batch))


def samples_in(items: Iterable[Any]) -> Iterator[Any]:
    """The items, taken apart if the first is a batch."""
    batched = None
    for item in items:
        batched = is_batch(item) if batched is None else batched
        if batched:
            yield from (_row(item, row) for row in range(len(_arrays_in(item)[0])))
        else:
            yield item


def reservoir(stream: Iterable[Any], size: int, seed: int) -> list[Any]:
    """A uniform draw from the start of the stream (Vitter's algorithm R)."""
    generator = random.Random(seed)
    kept: list[Any] = []
    for seen, sample in enumerate(itertools.islice(stream, STREAM_FACTOR * size)):
        if seen == 0:
            sample_bytes = sum(array.nbytes for array in _arrays_in(sample))
            size = min(size, max(1, MAX_RESERVOIR_BYTES // max(1, sample_bytes)))
        if seen < size:
            kept.append(owned(sample))
        elif (slot := generator.randrange(seen + 1)) < size:
            kept[slot] = owned(sample)
    return kept


def owned(sample: Any) -> Any:
    """A copy, as a view would keep its whole batch alive, and pickle it too."""
    sample = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), sample)
    return tree_map_only(np.ndarray, np.copy, sample)
