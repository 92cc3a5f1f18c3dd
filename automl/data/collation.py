"""Turning a user's samples into a batch."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from automl.data.batch import JOINED, Batch, tensors_in
from automl.data.pixels import ImageTransform
from automl.data.splits import spread_rows
from automl.errors import InputError
from automl.models.torch_state import reseed, seeded
from automl.models.user_code import blamed_on_input

Collate = Callable[[list[Any]], Any]
TARGET_KEYS = ("label", "labels", "target", "targets")
_SAMPLES_HASHED = 64
_SEED_STRIDE = 1_000_003


@dataclass(frozen=True, eq=False)
class DatasetSamples:
    """One split from a map-style Dataset or a list, with the user's transforms and collation."""

    dataset: Any
    rows: Sequence[Any]
    collate: Collate | None
    pixels: ImageTransform

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        with seeded(seed):
            samples = [self._sample(int(index), seed) for index in indices]
            collated = self._collated(samples)
        other = self._layouts[len(indices) == 1]
        inputs, target = _inputs_and_target(_marked(collated, other))
        if self.collate is not None and isinstance(inputs, Mapping):
            inputs = self._parted(inputs, samples)
        inputs, target = tree_map(_as_input, inputs), tree_map(_as_target, target)
        if not tensors_in(inputs):
            raise InputError(
                "The data's samples hold no input tensor. Add a transform that makes one."
            )
        if isinstance(inputs, Tensor) and inputs.is_floating_point():
            inputs = self.pixels.normalise(self.pixels.fit(inputs) if inputs.ndim == 4 else inputs)
        elif self.pixels.mean or self.pixels.std:
            raise InputError(
                "data.mean and data.std need one input of floats. "
                "Remove them and normalise in the Dataset."
            )
        _require_rows(inputs, target, len(indices))
        return Batch(inputs, target)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(len(self)).encode())
        for row in spread_rows(len(self), _SAMPLES_HASHED):
            batch = self.batch([row])
            for tensor in tensors_in((batch.inputs, batch.target)):
                digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def _layouts(self) -> list[Any]:
        """What one sample and two collate to: a sequence that grows has an item for each."""
        with seeded(0):
            return [self._collated([self._sample(0, 0) for _ in range(n)]) for n in (1, 2)]

    def _parted(self, inputs: Mapping[str, Any], samples: list[Any]) -> Mapping[str, Any]:
        """The inputs, with each that only joins the samples' own rows as a list of those."""
        tensors = {key: each for key, each in inputs.items() if isinstance(each, Tensor)}
        if all(each.shape[:1] == (len(samples),) for each in tensors.values()):
            return inputs
        with seeded(0):
            alone = [_inputs_and_target(_marked(c, c))[0] for c in map(self._alone, samples)]
        parted = dict(inputs)
        for key, whole in tensors.items():
            if whole.ndim:
                parts = [each.get(key, whole[:0]) for each in alone]
                is_uneven = any(part.shape[:1] != (1,) for part in parts)
                if is_uneven and _are_rows_of(parts, whole):
                    del parted[key]
                    parted[key + JOINED] = parts
        return parted

    def _alone(self, sample: Any) -> Any:
        return self._collated([sample])

    def _collated(self, samples: list[Any]) -> Any:
        advice = "Give samples of one shape, or a DataLoader with a collate_fn."
        with blamed_on_input("Collating samples", advice):
            if self.collate is None:
                return default_collate([self._decoded(each) for each in samples])
            return self.collate(samples)

    def _sample(self, index: int, seed: int) -> Any:
        # Seeded one by one, so that a sample does not depend on its neighbours in the batch.
        reseed(seed * _SEED_STRIDE + index)
        with blamed_on_input(f"Reading sample {self.rows[index]}", "Check the Dataset."):
            return self.dataset[self.rows[index]]

    def _decoded(self, sample: Any) -> Any:
        def decode(leaf: Any) -> Any:
            return self.pixels.decode(leaf) if isinstance(leaf, Image.Image) else leaf

        if isinstance(sample, Mapping):
            return {key: _field(decode(value)) for key, value in sample.items()}
        if isinstance(sample, tuple | list):
            return tuple(_field(decode(value)) for value in sample)
        return decode(sample)


def _field(value: Any) -> Any:
    """A list of numbers, such as token ids, is one tensor; torch would collate it by position."""
    is_numbers = isinstance(value, list) and all(isinstance(each, int | float) for each in value)
    return torch.tensor(value) if is_numbers else value


def _marked(value: Any, other: Any) -> Any:
    """Lists where there is an item for each sample, and tuples elsewhere, as a Batch has them."""
    if isinstance(value, Batch):
        return Batch(_marked(value.inputs, other.inputs), _marked(value.target, other.target))
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        return {key: _marked(each, other.get(key)) for key, each in value.items()}
    if not isinstance(value, tuple | list):
        return value
    if not isinstance(other, tuple | list) or len(other) != len(value):
        return list(value)
    fields = tuple(map(_marked, value, other))
    return type(value)(*fields) if hasattr(value, "_fields") else fields


def _are_rows_of(parts: Sequence[Tensor], whole: Tensor) -> bool:
    """Indices into other fields are not: collating shifts them."""
    fit = all(each.ndim == whole.ndim and each.shape[1:] == whole.shape[1:] for each in parts)
    return fit and torch.equal(torch.cat(list(parts)), whole)


def _require_rows(inputs: Any, target: Any, count: int) -> None:
    for field in tree_leaves((inputs, target), is_leaf=lambda each: isinstance(each, list)):
        if isinstance(field, Tensor) and field.shape[:1] != (count,):
            raise InputError(
                f"A batch of {count} holds a tensor of shape {list(field.shape)}, so its samples "
                "cannot be told apart. Collate that field with the samples first, or as a list "
                "with one item for each sample."
            )


def _inputs_and_target(collated: Any) -> tuple[Any, Any]:
    if isinstance(collated, Batch):
        return collated.inputs, collated.target
    if isinstance(collated, Mapping):
        key = next((key for key in TARGET_KEYS if key in collated), None)
        return _keywords(collated, without=key), None if key is None else collated[key]
    if not isinstance(collated, tuple):
        return collated, None
    if len(collated) > 2:
        return tuple(collated[:-1]), collated[-1]
    inputs, target = collated[0], collated[1] if len(collated) == 2 else None
    if isinstance(inputs, Mapping):
        return _keywords(inputs), target
    return inputs, target


def _keywords(fields: Mapping[str, Any], without: str | None = None) -> dict[str, Any]:
    """Text, such as a file's name, describes a sample and is no input."""
    return {
        key: value
        for key, value in fields.items()
        if key != without
        and not (isinstance(value, list | tuple) and value and isinstance(value[0], str))
    }


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "buif":
        leaf = torch.tensor(leaf)
    if not isinstance(leaf, Tensor):
        return leaf
    leaf = leaf.detach().as_subclass(Tensor).cpu()
    return (leaf.float() if leaf.is_floating_point() else leaf).contiguous()


def _as_input(leaf: Any) -> Any:
    leaf = _on_cpu(leaf)
    is_bytes = isinstance(leaf, Tensor) and leaf.dtype == torch.uint8 and leaf.ndim >= 3
    return leaf.float() / 255 if is_bytes else leaf


def _as_target(leaf: Any) -> Any:
    leaf = _on_cpu(leaf)
    narrow = (torch.uint8, torch.int8, torch.int16, torch.int32)
    return leaf.long() if isinstance(leaf, Tensor) and leaf.dtype in narrow else leaf
