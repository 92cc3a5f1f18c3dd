"""Samples held as arrays: working out their layout, range and labels."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from automl.errors import InputError
from automl.job.inputs import DataSettings
from automl.task.batch import Batch
from automl.task.sources.pixels import Pixels
from automl.task.splits import Samples, Source, spread_rows

Array = NDArray[Any]
ArrayParts = dict[str, tuple[Array, Array | None]]
_CHANNEL_COUNTS = (1, 3, 4)
_ROWS_PROBED = 256


@dataclass(frozen=True, eq=False)
class ArraySamples:
    """Inputs stay as stored, usually bytes, and become floats a batch at a time."""

    inputs: Array
    targets: Array | None
    scale: float
    pixels: Pixels

    def __len__(self) -> int:
        return len(self.inputs)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        rows = np.asarray(indices)
        target = None if self.targets is None else torch.from_numpy(self.targets[rows])
        stored = self.inputs[rows]
        is_tokens = stored.ndim == 2 and stored.dtype.kind in "iu" and self.scale == 1
        if is_tokens and not (self.pixels.mean or self.pixels.std):
            return Batch(torch.from_numpy(stored.astype(np.int64, order="C")), target)
        inputs = torch.from_numpy(stored.astype(np.float32, order="C")).div_(self.scale)
        if inputs.ndim == 4:
            inputs = self.pixels.fit(inputs)
        return Batch(self.pixels.normalise(inputs), target)

    def fingerprint(self) -> str:
        checksum = 0 if self.targets is None else zlib.crc32(self.targets.tobytes())
        for start in range(0, len(self), _ROWS_PROBED):
            checksum = zlib.crc32(self.inputs[start : start + _ROWS_PROBED].tobytes(), checksum)
        return f"{self.inputs.shape} {checksum}"


def open_arrays(
    arrays: ArrayParts, where: str, settings: DataSettings, classes: list[str] | None = None
) -> Source:
    for part, (inputs, labels) in arrays.items():
        _check(inputs, labels, f"The {part} split of {where}")
    labelled = {part: labels for part, (_, labels) in arrays.items() if labels is not None}
    if labelled and len(labelled) < len(arrays):
        bare = next(part for part in arrays if part not in labelled)
        raise InputError(f"{where} has no labels for {bare}. Give them for every split or none.")
    targets, classes = _targets(labelled, settings.classes or classes, where)
    pixels = Pixels.of(settings)
    parts: dict[str, Samples] = {}
    for part, (stored, _) in arrays.items():
        inputs = _channels_first(stored, settings)
        parts[part] = ArraySamples(inputs, targets.get(part), _scale(inputs), pixels)
    shapes = {part: tuple(each.batch([0]).inputs.shape[1:]) for part, each in parts.items()}
    if len(set(shapes.values())) > 1:
        raise InputError(f"The splits of {where} differ in shape: {shapes}. Make them agree.")
    return Source(parts, pixels.describe(next(iter(shapes.values())), classes))


def _check(inputs: Array, labels: Array | None, where: str) -> None:
    if inputs.dtype.kind not in "buif" or inputs.ndim < 2 or inputs.size == 0:
        raise InputError(
            f"{where} has inputs of shape {inputs.shape} and type {inputs.dtype}. "
            "Save numbers, with one sample in each row."
        )
    if labels is not None and labels.shape[:1] != inputs.shape[:1]:
        raise InputError(
            f"{where} has {len(inputs)} inputs but labels of shape {labels.shape}. "
            "Save one label for each input."
        )
    for array in (inputs, labels):
        is_float = array is not None and array.dtype.kind == "f"
        if is_float and not np.isfinite([np.min(array), np.max(array)]).all():  # type: ignore[arg-type]
            raise InputError(f"{where} holds NaN or infinite values. Remove those samples.")


def _channels_first(inputs: Array, settings: DataSettings) -> Array:
    if settings.layout != "auto":
        return np.moveaxis(inputs, -1, 1) if settings.layout == "channels_last" else inputs
    if inputs.ndim == 3:
        is_square = inputs.shape[1] == inputs.shape[2]
        is_image = inputs.dtype == np.uint8 or is_square or settings.channels or settings.size
        return inputs[:, None] if is_image else inputs
    ends_in_channels = inputs.ndim > 3 and inputs.shape[-1] in _CHANNEL_COUNTS
    if ends_in_channels and inputs.shape[1] in _CHANNEL_COUNTS:
        raise InputError(
            f"Inputs of shape {inputs.shape} could have their channels first or last. "
            "Set data.layout to channels_first or channels_last."
        )
    return np.moveaxis(inputs, -1, 1) if ends_in_channels else inputs


def _scale(inputs: Array) -> float:
    """255 for bytes, also where images of bytes were saved in a wider type."""
    if inputs.dtype == np.uint8:
        return 255
    if inputs.ndim != 4 or inputs.dtype.kind == "b":
        return 1
    probe = inputs[spread_rows(len(inputs), _ROWS_PROBED)]
    return 255 if _is_whole(probe) and probe.min() >= 0 and 1 < probe.max() <= 255 else 1


def _is_whole(values: Array) -> bool:
    return values.dtype.kind in "bui" or bool((values == np.round(values)).all())


def _is_one_hot(labels: Array) -> bool:
    return labels.ndim == 2 and bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _targets(
    labels: Mapping[str, Array], classes: list[str] | None, where: str
) -> tuple[dict[str, Array], list[str] | None]:
    """Class numbers where the labels are classes in any form, and floats otherwise."""
    flat = {part: each[:, 0] if each.shape[1:] == (1,) else each for part, each in labels.items()}
    if any(each.dtype.kind in "US" for each in flat.values()):
        names = {part: each.astype(str).ravel().tolist() for part, each in flat.items()}
        present = set().union(*names.values())
        classes = classes or sorted(present)
        if unknown := sorted(present - set(classes)):
            raise InputError(f"{where} has the label {unknown[0]!r}. Add it to data.classes.")
        number = {name: index for index, name in enumerate(classes)}
        flat = {part: np.array([number[name] for name in each]) for part, each in names.items()}
    elif all(map(_is_one_hot, flat.values())):
        flat = {part: each.argmax(1) for part, each in flat.items()}
    if all(_are_class_numbers(each) for each in flat.values()):
        return {part: each.astype(np.int64, order="C") for part, each in flat.items()}, classes
    return {part: each.astype(np.float32, order="C") for part, each in labels.items()}, classes


def _are_class_numbers(labels: Array) -> bool:
    """One for each sample, or a map of them for segmentation."""
    if labels.ndim == 1:
        return _is_whole(labels)
    return labels.ndim == 3 and labels.dtype.kind in "bui"
