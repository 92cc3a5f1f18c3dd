"""Samples held as arrays: working out their layout, range and labels."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from automl.config.inputs import DataSettings
from automl.data.batch import Batch
from automl.data.columns import numbered_by
from automl.data.pixels import ImageTransform
from automl.data.splits import ClassNames, DataSource, Samples, spread_rows
from automl.data.spool import StoredArray
from automl.errors import InputError
from automl.models.conventions import Conventions

Array = NDArray[Any]
Rows = Array | StoredArray
ArrayParts = Mapping[str, tuple[Rows, Rows | None]]
_CHANNEL_COUNTS = (1, 3, 4)
_HIGHEST_NORMALISED = 16
_ROWS_PROBED = 256
_CHUNK_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class ArrayField:
    """An array of inputs or targets, kept as stored and converted to tensors a batch at a time."""

    rows: Rows
    dtype: type = np.float32
    scale: float = 1
    channels_last: bool = False
    lacks_channels: bool = False
    drops_channel: bool = False

    def read(self, indices: Sequence[int]) -> torch.Tensor:
        stored = self.rows[np.asarray(indices)]
        stored = np.moveaxis(stored, -1, 1) if self.channels_last else stored
        stored = stored[:, None] if self.lacks_channels else stored
        stored = stored[:, 0] if self.drops_channel else stored
        values = torch.from_numpy(stored.astype(self.dtype, order="C"))
        return values if self.scale == 1 else values.div_(self.scale)


@dataclass(frozen=True, eq=False)
class ArraySamples:
    """One split whose inputs and targets are arrays."""

    inputs: ArrayField
    targets: ArrayField | None
    pixels: ImageTransform

    def __len__(self) -> int:
        return len(self.inputs.rows)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        inputs = self.inputs.read(indices)
        if inputs.is_floating_point():
            inputs = self.pixels.normalise(self.pixels.fit(inputs) if inputs.ndim == 4 else inputs)
        return Batch(inputs, self.targets and self.targets.read(indices))

    def skim(self, indices: Sequence[int]) -> Batch:
        """The inputs were checked as the arrays were opened."""
        return Batch((), self.targets and self.targets.read(indices))

    def fingerprint(self) -> str:
        checksum = 0
        for field in filter(None, (self.targets, self.inputs)):
            for chunk in _chunks(field.rows):
                checksum = zlib.crc32(chunk.tobytes(), checksum)
        return f"{self.inputs.rows.shape} {checksum}"


def open_arrays(
    arrays: ArrayParts,
    where: str,
    settings: DataSettings,
    model: Conventions,
    classes: list[str] | None = None,
) -> DataSource:
    """Checks each split's arrays, and infers their layout, scale and kind of labels."""
    if settings.label is False:
        arrays = {part: (inputs, None) for part, (inputs, _) in arrays.items()}
    for part, (inputs, labels) in arrays.items():
        _check(inputs, labels, f"The {part} split of {where}")
    labelled = {part: labels for part, (_, labels) in arrays.items() if labels is not None}
    if labelled and len(labelled) < len(arrays):
        bare = next(part for part in arrays if part not in labelled)
        raise InputError(f"{where} has no labels for {bare}. Give them for every split or none.")
    fields = {part: _input_field(inputs, settings) for part, (inputs, _) in arrays.items()}
    first = next(iter(fields.values()))
    given = settings.classes or classes
    targets, classes = _targets(labelled, first, given, model, where)
    unnumbered = None
    if classes and classes is not given and classes is not model.classes:
        unnumbered = ClassNames(classes, next(iter(targets.values())).rows[:])
    probe = first.read(_probed(first.rows))
    if probe.ndim == 4:
        is_open = model.pixels.get("mean") and not (model.from_job or settings.mean or settings.std)
        if is_open and probe.min() >= 0 and probe.max() > _HIGHEST_NORMALISED:
            raise InputError(
                f"The images in {where} have values from 0 to {probe.max():.4g}, which are neither "
                "bytes nor normalised. Scale them to 0 to 1, or set data.mean and data.std."
            )
        # Values outside 0 to 1 have been normalised already.
        settings = model.filled(settings, normalise=bool(probe.min() >= 0 and probe.max() <= 1))
    elif model.from_job and "size" not in model.pixels:
        settings = model.filled(settings)
    pixels = ImageTransform.of(settings)
    parts: dict[str, Samples] = {
        part: ArraySamples(field, targets.get(part), pixels) for part, field in fields.items()
    }
    shapes = {part: tuple(each.batch([0]).inputs.shape[1:]) for part, each in parts.items()}
    if len(set(shapes.values())) > 1:
        raise InputError(f"The splits of {where} differ in shape: {shapes}. Make them agree.")
    preprocessing = pixels.describe(next(iter(shapes.values())), classes)
    origin = f"the array of labels in {where}"
    return DataSource(parts, preprocessing, label_origin=origin, class_names=unnumbered)


def _rows_per_chunk(rows: Rows) -> int:
    return max(_CHUNK_VALUES // max(math.prod(rows.shape[1:]), 1), 1)


def _chunks(rows: Rows) -> Iterator[Array]:
    step = _rows_per_chunk(rows)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _probed(rows: Rows) -> list[int]:
    return spread_rows(len(rows), min(_ROWS_PROBED, _rows_per_chunk(rows)))


def _check(inputs: Rows, labels: Rows | None, where: str) -> None:
    if inputs.dtype.kind not in "buif" or inputs.ndim < 2 or 0 in inputs.shape:
        raise InputError(
            f"{where} has inputs of shape {inputs.shape} and type {inputs.dtype}. "
            "Save numbers, with one sample in each row."
        )
    if labels is not None and labels.shape[:1] != inputs.shape[:1]:
        raise InputError(
            f"{where} has {len(inputs)} inputs but labels of shape {labels.shape}. "
            "Save one label for each input."
        )
    floats = [each for each in (inputs, labels) if each is not None and each.dtype.kind == "f"]
    if not all(np.isfinite(chunk).all() for each in floats for chunk in _chunks(each)):
        raise InputError(f"{where} holds NaN or infinite values. Remove those samples.")


def _input_field(inputs: Rows, settings: DataSettings) -> ArrayField:
    shape, channels_last, lacks_channels = inputs.shape, settings.layout == "channels_last", False
    if settings.layout == "auto" and inputs.ndim == 3:
        is_image = inputs.dtype == np.uint8 or shape[1] == shape[2]
        lacks_channels = bool(is_image or settings.channels or settings.size)
    elif settings.layout == "auto":
        channels_last = inputs.ndim > 3 and shape[-1] in _CHANNEL_COUNTS
        if channels_last and shape[1] in _CHANNEL_COUNTS:
            raise InputError(
                f"Inputs of shape {shape} could have their channels first or last. "
                "Set data.layout to channels_first or channels_last."
            )
    scale = _scale(inputs, is_image=inputs.ndim + lacks_channels == 4)
    is_tokens = inputs.ndim == 2 and inputs.dtype.kind in "iu" and scale == 1
    dtype = np.int64 if is_tokens and not (settings.mean or settings.std) else np.float32
    return ArrayField(inputs, dtype, scale, channels_last, lacks_channels)


def _scale(rows: Rows, *, is_image: bool) -> float:
    """255 for bytes, also where images of bytes were saved in a wider type."""
    if rows.dtype == np.uint8:
        return 255
    if not is_image or rows.dtype.kind == "b":
        return 1
    probe = rows[_probed(rows)]
    return 255 if _is_whole(probe) and probe.min() >= 0 and 1 < probe.max() <= 255 else 1


def _is_whole(values: Array) -> bool:
    return values.dtype.kind in "bui" or bool((values == np.round(values)).all())


def _is_one_hot(labels: Rows) -> bool:
    return labels.ndim == 2 and all(
        np.isin(chunk, (0, 1)).all() and (chunk.sum(1) == 1).all() for chunk in _chunks(labels)
    )


def _targets(
    labels: Mapping[str, Rows],
    inputs: ArrayField,
    classes: list[str] | None,
    model: Conventions,
    where: str,
) -> tuple[dict[str, ArrayField], list[str] | None]:
    """Class numbers where the labels are classes in any form, and floats otherwise."""
    maps = [each for each in labels.values() if each.ndim > 2 and each.dtype.kind in "buif"]
    if maps and model.targets == "values":
        return {part: _real_targets(each, inputs) for part, each in labels.items()}, classes
    if maps and model.targets in ("classes", "masks") and _are_masks(maps):
        return {part: _mask_field(each) for part, each in labels.items()}, classes
    flat = {
        part: each[:][:, 0] if each.shape[1:] == (1,) else each for part, each in labels.items()
    }
    if any(each.dtype.kind in "US" for each in flat.values()):
        names = {part: each[:].astype(str).ravel().tolist() for part, each in flat.items()}
        present = set().union(*names.values())
        models = model.classes if numbered_by(model.classes, present) else None
        classes = classes or models or sorted(present)
        if (number := numbered_by(classes, present)) is None:
            unknown = min(present - set(classes))
            raise InputError(f"{where} has the label {unknown!r}. Add it to data.classes.")
        flat = {part: np.array([number[name] for name in each]) for part, each in names.items()}
    elif all(map(_is_one_hot, flat.values())):
        flat = {p: np.concatenate([c.argmax(1) for c in _chunks(e)]) for p, e in flat.items()}
    if all(_are_class_numbers(each) for each in flat.values()):
        return {part: ArrayField(each, np.int64) for part, each in flat.items()}, classes
    return {part: _real_targets(each, inputs) for part, each in labels.items()}, classes


def _real_targets(labels: Rows, inputs: ArrayField) -> ArrayField:
    """Images, as in super-resolution, are taken to be stored as the inputs are."""
    if labels.ndim < 3:
        return ArrayField(labels)
    like_inputs = inputs.scale if labels.dtype == inputs.rows.dtype else 1
    scale = 255 if labels.dtype == np.uint8 else like_inputs
    scale = scale if labels[_probed(labels)].max() > 1 else 1
    if labels.ndim == inputs.rows.ndim:
        return ArrayField(labels, np.float32, scale, inputs.channels_last, inputs.lacks_channels)
    # One of them is grey, and stored without channels.
    shape = labels.shape
    is_last = len(shape) == 4 and shape[-1] in _CHANNEL_COUNTS and shape[1] not in _CHANNEL_COUNTS
    return ArrayField(labels, np.float32, scale, is_last)


def _are_masks(maps: Sequence[Rows]) -> bool:
    """Whole numbers in one channel. A black and white image is scaled to 0 and 1 instead."""
    if not all(e.ndim == 3 or (e.ndim == 4 and 1 in (e.shape[1], e.shape[3])) for e in maps):
        return False
    probes = [each[_probed(each)] for each in maps]
    is_image = all(each.ndim == 4 and np.isin(each, (0, 255)).all() for each in probes)
    return all(map(_is_whole, probes)) and not is_image


def _mask_field(masks: Rows) -> ArrayField:
    has_channel = masks.ndim == 4
    is_last = has_channel and masks.shape[3] == 1
    return ArrayField(masks, np.int64, channels_last=is_last, drops_channel=has_channel)


def _are_class_numbers(labels: Rows) -> bool:
    """One for each sample, or a map of them for segmentation."""
    if labels.ndim == 1:
        return _is_whole(labels[:])
    return labels.ndim == 3 and labels.dtype.kind in "bui"
