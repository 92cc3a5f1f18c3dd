"""Folders of images: SPLIT/CLASS/image, where either level may be missing.

With `data.label: filename`, an image's class is in its own name.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from automl.config.inputs import DataSettings
from automl.data.annotations import annotation_of
from automl.data.batch import Batch
from automl.data.columns import numbered_by
from automl.data.image_files import decoded, fitted_pixels, require_readable
from automl.data.layouts import (
    Part,
    class_level,
    files_under,
    is_stray,
    masks_among,
    split_up,
    unused_files,
)
from automl.data.numbering import are_self_numbering
from automl.data.pixels import ImageTransform
from automl.data.splits import ClassNames, DataSource, Samples, spread_rows
from automl.errors import InputError
from automl.models.conventions import Conventions
from automl.text import folded

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga"),
)
_UNREADABLE = (".heic", ".heif", ".jxl", ".dcm", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw")
_FILES_PROBED = 32
_FILES_HASHED = 64
_FILES_MEASURED = 20_000
_WORDNET_ID = re.compile(r"(?<![^\W_])n\d{8}(?!\d)")
_CLASS_AND_NUMBER = re.compile(r"(.*?[^\d\s._(-]|.*?\d(?=[._-]))[\s._-]*\(?\d+\)?( \(\d+\))?")
_ClassOf = Callable[[str], str | None]


def _class_in_name(name: str) -> str | None:
    """A WordNet id as in n01440764_tench.JPEG, or else what precedes the number in cat.12.jpg."""
    stem = name.rpartition("/")[2].rpartition(".")[0]
    if found := _WORDNET_ID.search(stem):
        return found[0]
    found = _CLASS_AND_NUMBER.fullmatch(stem)
    return found[1] if found else None


@dataclass(frozen=True)
class ImageFiles:
    """One split of an image folder. Names are compressed, so a million are cheap to pickle."""

    folder: Path
    packed_names: bytes
    labels: dict[str, int] | None
    pixels: ImageTransform
    class_of: _ClassOf

    @cached_property
    def names(self) -> list[str]:
        return os.fsdecode(zlib.decompress(self.packed_names)).split("\0")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "names"}

    def __len__(self) -> int:
        return len(self.names)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        names = [self.names[index] for index in indices]
        inputs = decoded(self.pixels, [self.folder / name for name in names])
        return Batch(inputs, self._target(names))

    def skim(self, indices: Sequence[int]) -> Batch:
        names = [self.names[index] for index in indices]
        require_readable(self.pixels, [self.folder / name for name in names])
        return Batch((), self._target(names))

    def origin(self, index: int) -> str:
        return str(self.folder / self.names[index])

    def _target(self, names: Sequence[str]) -> torch.Tensor | None:
        if self.labels is None:
            return None
        return torch.tensor([self.labels[self.class_of(name) or ""] for name in names])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(zlib.decompress(self.packed_names))
        try:
            for row in spread_rows(len(self), _FILES_MEASURED):
                digest.update(b"%d," % os.stat(f"{self.folder}/{self.names[row]}").st_size)  # noqa: PTH116
            for row in spread_rows(len(self), _FILES_HASHED):
                digest.update((self.folder / self.names[row]).read_bytes())
        except OSError as error:
            raise InputError(f"An image cannot be read ({error}). Replace or remove it.") from error
        return digest.hexdigest()


def has_images(folder: Path) -> bool:
    return any(name.lower().endswith(EXTENSIONS + _UNREADABLE) for name in files_under(folder))


def open_image_folder(root: Path, settings: DataSettings, model: Conventions) -> DataSource:
    files = sorted(files_under(root))
    images = images_among(root, files)
    masks, known = masks_among(images), settings.classes or model.classes
    images = [name for name in images if name not in masks]
    found = split_up(root, images, known)
    by_name = str(settings.label).lower() == "filename"
    class_of: dict[str, _ClassOf] = {
        part: _class_in_name if by_name else class_level(each.names, known)
        for part, each in found.items()
    }
    labelled = {} if settings.label is False else _labelled(found, class_of, known, by_name)
    if not labelled and settings.label is not False:
        others = set(files) - set(images)
        if annotation := min(masks, default=None) or annotation_of(root, images, others):
            raise InputError(
                f"{root / annotation} labels the images. Masks and lists of labels are not read, "
                "and boxes only for transformers' and torchvision's detectors. Set "
                "data.label=false to compare with the original's outputs instead, put the images "
                "in a folder for each class, or give a Dataset."
            )
    found = labelled or found
    first = next(iter(found.values()))
    labels, classes, unnumbered, origin = (
        None,
        None,
        None,
        "its file name" if by_name else "its folder",
    )
    if labelled:
        written = {
            part: [class_of[part](n) or "" for n in each.names] for part, each in found.items()
        }
        empty = [] if by_name else _empty_classes(first, written[next(iter(found))])
        labels, classes = _classes(found, written, settings.classes, model.classes)
        if classes is known:
            origin += ", numbered by " + (
                "data.classes" if settings.classes else "the model's names"
            )
        else:
            codes = np.array([labels[name] for name in next(iter(written.values()))])
            unnumbered = ClassNames(classes, codes, [each for each in empty if each not in labels])
    probes = [
        first.folder / first.names[row] for row in spread_rows(len(first.names), _FILES_PROBED)
    ]
    pixels, shape = fitted_pixels(ImageTransform.of(model.filled(settings)), probes)
    parts: dict[str, Samples] = {
        part: ImageFiles(each.folder, packed(each.names), labels, pixels, class_of[part])
        for part, each in found.items()
    }
    prefixes = {
        part: "".join(f"{name}/" for name in each.folder.relative_to(root).parts)
        for part, each in found.items()
    }
    used = {prefixes[part] + name for part, each in found.items() for name in each.names}
    return DataSource(
        parts,
        pixels.describe(shape, classes),
        label_origin=origin,
        class_names=unnumbered,
        notes=unused_files(root, set(files) - used),
    )


def packed(names: Sequence[str]) -> bytes:
    return zlib.compress(os.fsencode("\0".join(names)), 1)


def images_among(root: Path, files: Sequence[str]) -> list[str]:
    images = [name for name in files if name.lower().endswith(EXTENSIONS)]
    if unreadable := [name for name in files if name.lower().endswith(_UNREADABLE)]:
        stems = {name.rpartition(".")[0] for name in images}  # Cameras save both forms.
        if lost := [name for name in unreadable if name.rpartition(".")[0] not in stems]:
            raise InputError(
                f"{len(lost):,} image(s), such as {root / lost[0]}, are in a format that cannot "
                "be read. Convert them to JPEG or PNG, or remove them."
            )
    if not images:
        raise InputError(
            f"{root} holds no images, tables, text, .npz, CIFAR or IDX files. "
            "Lay images out as train/CLASS/image.jpg and test/CLASS/image.jpg."
        )
    return images


def _labelled(
    found: Mapping[str, Part],
    class_of: Mapping[str, _ClassOf],
    known: list[str] | None,
    by_name: bool,
) -> dict[str, Part]:
    """The images that have a class. Beside class folders, a loose image is a preview."""
    kept = {
        p: Part(each.folder, list(filter(class_of[p], each.names))) for p, each in found.items()
    }
    if by_name:
        listed = ({each.folder: each.names for each in parts.values()} for parts in (found, kept))
        _require_classes_in_names(next(listed), next(listed), known)
        return {part: each for part, each in kept.items() if each.names}
    classes = {part: {class_of[part](n) or "" for n in each.names} for part, each in kept.items()}
    several = set().union(*(each for each in classes.values() if len(each) > 1))
    # A folder on its own, such as `photos` or `test/unknown`, is a class only if it is known.
    return {
        part: kept[part]
        for part, each in classes.items()
        if each and (each <= several or numbered_by(known, each))
    }


def _empty_classes(part: Part, classes: Sequence[str]) -> list[str]:
    """The folders beside the class folders that hold no image. A training may have counted them."""
    path = part.names[0].split("/")
    parent, present = part.folder.joinpath(*path[: path.index(classes[0])]), set(classes)
    names = (entry.name for entry in os.scandir(parent) if entry.is_dir())
    return sorted(name for name in names if name not in present and not is_stray(name))


def _require_classes_in_names(
    listed: dict[Path, list[str]], labelled: dict[Path, list[str]], known: list[str] | None
) -> None:
    """A split may have no classes at all, as a competition's test split has none."""
    advice = "Name the files as cat.12.jpg, Abyssinian_100.jpg or n01440764_tench.JPEG"
    for folder, names in listed.items():
        odd = set(names) - set(labelled[folder])
        if odd and (labelled[folder] or not any(labelled.values())):
            raise InputError(f"{folder / min(odd)} has no class in its name. {advice}.")
    where = next(iter(listed))
    found = sorted({_class_in_name(name) or "" for names in labelled.values() for name in names})
    if len(found) == 1 and not numbered_by(known, found):
        raise InputError(
            f"Every file name in {where} gives the class {found[0]!r}. {advice}, or remove "
            "data.label to do without labels."
        )
    spellings = {folded(name): name for name in found}
    if twin := next((name for name in found if spellings[folded(name)] != name), None):
        raise InputError(
            f"The file names in {where} give the classes {twin!r} and "
            f"{spellings[folded(twin)]!r}. Spell them alike."
        )


def _classes(
    parts: Mapping[str, Part],
    written: Mapping[str, Sequence[str]],
    ordered: list[str] | None,
    models: list[str] | None,
) -> tuple[dict[str, int], list[str]]:
    every = sorted(set().union(*written.values()))
    if not ordered and models and (labels := numbered_by(models, every)):
        return labels, models
    first = next(iter(written))
    classes = ordered or (every if are_self_numbering(every) else sorted(set(written[first])))
    if len(set(classes)) < len(classes):
        raise InputError("data.classes names a class twice. List each once, in label order.")
    for part, names in written.items():
        if unknown := sorted(set(names) - set(classes)):
            reference = "data.classes" if ordered else parts[first].folder
            raise InputError(
                f"{parts[part].folder} has classes that {reference} lacks: "
                f"{', '.join(unknown[:5])}. Rename them, or list every class in label order in "
                "data.classes."
            )
    return {name: label for label, name in enumerate(classes)}, classes
