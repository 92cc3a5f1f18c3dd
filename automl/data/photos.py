"""A detector's data: a folder of photos, with any boxes as the model's library has them."""

import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from automl.config.inputs import DataSettings
from automl.data.annotations import annotation_of
from automl.data.batch import APART, Batch
from automl.data.box_files import Labels, read_coco, read_yolo
from automl.data.folders import ImageFiles, has_images, images_among, packed
from automl.data.image_files import decoded, fitted_pixels, require_readable, upright_size
from automl.data.layouts import ClassFolder, files_under, masks_among, split_up, unused_files
from automl.data.loading import open_path
from automl.data.pixels import ImageTransform
from automl.data.splits import PARTS, DataSource, Split, Subset, spread_rows
from automl.errors import InputError, did_you_mean
from automl.models.conventions import LONGEST_SIDE, Conventions
from automl.text import folded

PIXELS = "pixel_values"
_PROBED = 32
_PLACEHOLDERS = {"na", "background"}
_COCO_NAMES = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}
"""Many lists of COCO's classes have Pascal VOC's words."""
_WITHOUT = "or set data.label=false to compare with the original's outputs"


@dataclass(frozen=True, eq=False)
class Photos(ImageFiles):
    """One split. torchvision's detectors take a list of images, and transformers' one tensor."""

    boxes: Sequence[NDArray[np.floating]] | None
    """For each photo, rows as in `Box`, with the model's own numbers."""
    for_transformers: bool
    sides: tuple[int, int] | None
    """The shorter side and the most for the longer, if the model's processor keeps each's shape."""
    is_apart: bool = False

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        files = [self.folder / self.names[index] for index in indices]
        images = [decoded(self._pixels_for(file), [file])[0] for file in files]
        target = None if self.boxes is None else list(map(self._objects, indices, images))
        if not self.for_transformers:
            return Batch(images, target)
        inputs = {PIXELS + APART: images} if self.is_apart else {PIXELS: torch.stack(images)}
        return Batch(inputs, target)

    def skim(self, indices: Sequence[int]) -> Batch:
        require_readable(self.pixels, [self.folder / self.names[index] for index in indices])
        return Batch(())

    def fingerprint(self) -> str:
        labels = zlib.crc32(b"\n".join(each.tobytes() for each in self.boxes or ()))
        return f"{super().fingerprint()} {labels}"

    def _pixels_for(self, file: Path) -> ImageTransform:
        if not (self.is_apart and self.sides):
            return self.pixels
        return replace(self.pixels, size=_scaled(upright_size(file), self.sides))

    def _objects(self, index: int, image: Tensor) -> dict[str, Tensor]:
        assert self.boxes is not None
        rows = torch.tensor(self.boxes[index])
        labels, boxes, crowds = rows[:, 0].long(), rows[:, 1:5], rows[:, 5].long()
        if self.for_transformers:
            return {"class_labels": labels, "boxes": boxes, "iscrowd": crowds}
        sizes = torch.tensor([image.shape[2], image.shape[1]] * 2)
        return {"labels": labels, "boxes": corners(boxes) * sizes, "iscrowd": crowds}


def corners(boxes: Tensor) -> Tensor:
    """Boxes of a centre, width and height, as left, top, right and bottom."""
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def at_own_sizes(split: Split) -> Split:
    """Photos as their model's processor scales them, so that they run apart. Others as they are."""
    if isinstance(split, Subset) and isinstance(photos := split.samples, Photos) and photos.sides:
        return replace(split, samples=replace(photos, is_apart=True))
    return split


def open_photos(path: Path, settings: DataSettings, model: Conventions) -> DataSource:
    """A folder of photos, which may be named by its data.yaml. Other data is read as usual."""
    root = path.parent if path.suffix.lower() in (".yaml", ".yml") else path
    if not root.is_dir() or not has_images(root):
        return open_path(path, settings, model)
    files = sorted(files_under(root))
    images = images_among(root, files)
    images = sorted(set(images) - masks_among(images))
    labels = None if settings.label is False else _labels(root, images, set(files) - set(images))
    found, notes = _splits(root, images, labels)
    classes, for_transformers = settings.classes or model.classes, PIXELS in model.arguments
    numbers = labels and _numbers(labels, classes, root, first=0 if for_transformers else 1)
    pixels, shape, sides = _pixels(root, next(iter(found.values())), settings, model)
    parts = {}
    for part, names in found.items():
        boxes = None if labels is None else [_rows(labels, numbers or {}, name) for name in names]
        parts[part] = Photos(
            root, packed(names), None, pixels, ClassFolder(), boxes, for_transformers, sides
        )
    used = set().union(*found.values(), labels.files if labels else ())
    if sides:
        notes.append(
            f"To form batches, a run stretches every photo to {shape[2]}x{shape[1]}. `automl "
            "evaluate` keeps each one's shape, as the model's processor does, so its score differs."
        )
    return DataSource(
        {**parts},
        pixels.describe(shape, classes) | ({} if pixels.size else {"size": None}),
        label_origin="its label file",
        notes=[*notes, *unused_files(root, set(files) - used)],
    )


def _labels(root: Path, images: Sequence[str], others: set[str]) -> Labels | None:
    labels = read_yolo(root, images, others) or read_coco(root, images, others)
    if labels is None and (other := annotation_of(root, images, others)):
        raise InputError(
            f"{root / other} labels the images in neither YOLO's form nor COCO's. Convert it, "
            f"{_WITHOUT}."
        )
    if labels is not None and not any(labels.boxes.values()):
        raise InputError(f"The label files in {root} hold no box. Fill them, {_WITHOUT}.")
    return labels


def _splits(
    root: Path, images: list[str], labels: Labels | None
) -> tuple[dict[str, list[str]], list[str]]:
    """Each split's images, and a note. To YOLO, an image without a label file shows no object."""
    found = {
        part: [(each.folder.relative_to(root) / name).as_posix() for name in each.names]
        for part, each in split_up(root, images, None).items()
    }
    if labels is None:
        return found, []
    if labels.parts.keys() == labels.boxes.keys():
        found = defaultdict(list)
        for name in sorted(labels.parts):
            found[labels.parts[name]].append(name)
    found = {
        part: [name for name in found[part] if labels.is_yolo or name in labels.boxes]
        for part in PARTS
        if not labels.boxes.keys().isdisjoint(found.get(part, ()))
    }
    if not found:
        raise InputError(f"No image in the splits of {root} has labels. Add them, {_WITHOUT}.")
    bare = set().union(*found.values()) - labels.boxes.keys()
    note = f"{len(bare):,} image(s) have no label file, and count as showing no object."
    return found, [note] if bare else []


def _numbers(labels: Labels, classes: list[str] | None, root: Path, first: int) -> dict[int, int]:
    """The model's output for each class that has a box. `first` is that of a model's first."""
    used = sorted({int(box[0]) for boxes in labels.boxes.values() for box in boxes})
    if labels.names and (unnamed := [each for each in used if each not in labels.names]):
        raise InputError(f"A box in {root} has the class {unnamed[0]}, which has no name. Add it.")
    if not classes:
        return {each: each + first * labels.is_yolo for each in used}
    outputs = {_plain(name): number for number, name in reversed(list(enumerate(classes)))}
    if not labels.names:
        if _PLACEHOLDERS & outputs.keys() or used[-1] >= len(classes):
            raise InputError(
                f"The boxes in {root} have only numbers for classes, which may not be the model's. "
                f"Name them in a data.yaml or a classes.txt there, {_WITHOUT}."
            )
        return {each: each for each in used}
    for name in (labels.names[each] for each in used):
        if _plain(name) not in outputs:
            raise InputError(
                f"{root} has boxes of the class {name!r}, which the model lacks."
                f"{did_you_mean(name, classes)} Rename it, list the model's outputs by the data's "
                f"names in data.classes, {_WITHOUT}."
            )
    return {each: outputs[_plain(labels.names[each])] for each in used}


def _plain(name: str) -> str:
    name = re.sub(r"[\s_/-]", "", folded(name))
    return _COCO_NAMES.get(name, name)


def _rows(labels: Labels, numbers: Mapping[int, int], image: str) -> NDArray[np.floating]:
    rows = [(numbers[int(box[0])], *box[1:]) for box in labels.boxes.get(image, ())]
    return np.array(rows, np.float32).reshape(-1, 6)


def _pixels(
    root: Path, names: Sequence[str], settings: DataSettings, model: Conventions
) -> tuple[ImageTransform, tuple[int, ...], tuple[int, int] | None]:
    """Nothing is cropped, which would lose objects. A transformers model's photos get one size."""
    if settings.crop or settings.resize:
        raise InputError("A detector's photos are not cropped. Remove data.crop and data.resize.")
    probes = [root / names[row] for row in spread_rows(len(names), _PROBED)]
    given = ImageTransform.of(model.filled(settings))
    given = replace(given, crop=False, resize=None, channels=given.channels or 3)
    sides: Any = None
    if given.size and not settings.size and (longest := model.pixels.get(LONGEST_SIDE)):
        sides = (given.size[0], longest)
        sizes = sorted(map(upright_size, probes), key=lambda size: size[1] / size[0])
        given = replace(given, size=_scaled(sizes[len(sizes) // 2], sides))
    pixels, shape = fitted_pixels(given, probes)
    return pixels if PIXELS in model.arguments else replace(pixels, size=given.size), shape, sides


def _scaled(size: tuple[int, int], sides: tuple[int, int]) -> tuple[int, int]:
    from transformers.image_transforms import get_size_with_aspect_ratio

    return get_size_with_aspect_ratio(size, *sides)
