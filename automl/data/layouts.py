"""How a folder of images is laid out: which of its levels name the splits and the classes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from automl.data.columns import numbered_by
from automl.data.splits import PARTS, part_named, unused_note
from automl.errors import InputError

_IMAGE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?|photos)", re.I)
_MASK_FOLDER = re.compile(r"masks?|labels?|annotations?|segmentation\w*|gt|ground.?truth", re.I)


@dataclass(frozen=True)
class Part:
    """One split's images, by their paths from its folder."""

    folder: Path
    names: list[str]


@dataclass(frozen=True)
class ClassFolder:
    """Gives the class of an image's path: the folder at this depth, if it lies that deep."""

    depth: int = 0

    def __call__(self, name: str) -> str | None:
        folders = name.split("/")[:-1]
        return folders[self.depth] if self.depth < len(folders) else None


def is_stray(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or a tool."""
    is_left = name.lower() in ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")
    return name.startswith(".") or is_left


def files_under(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The relative path of every file below the folder."""
    real = folder.resolve()
    if real in above:  # A link back to a parent.
        return
    for entry in list(os.scandir(folder)):
        if is_stray(entry.name):
            continue
        if entry.is_dir():
            yield from files_under(folder / entry.name, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name


def is_about_the_data(name: str) -> bool:
    """Whether a file is a README or a licence, which nobody means as samples."""
    return Path(name).stem.lower() in ("readme", "license", "licence", "notice", "copying")


def unused_files(root: Path, names: Iterable[str]) -> list[str]:
    """A note that names these files of the data's folder, if there are any."""
    return unused_note(f"Files in {root}", (e for e in names if not is_about_the_data(e)))


def masks_among(images: Sequence[str]) -> set[str]:
    """The images in a folder such as `masks`, beside one such as `images`."""
    folders = {tuple(name.split("/")[:-1]) for name in images}
    nested = {path[: depth + 1] for path in folders for depth in range(len(path))}
    parents = {path[:-1] for path in nested if _IMAGE_FOLDER.fullmatch(path[-1])}
    found = (path for path in nested if path[:-1] in parents and _MASK_FOLDER.fullmatch(path[-1]))
    prefixes = tuple("/".join(path) + "/" for path in found)
    return {name for name in images if name.startswith(prefixes)}


def split_up(root: Path, images: list[str], classes: Sequence[str] | None) -> dict[str, Part]:
    """The images of each split: SPLIT/..., CLASS/SPLIT/... or, with no split folders, all."""
    below = _by_folder(images)
    are_classes = len(below) > 1 and numbered_by(classes, below)
    if not are_classes and (chosen := _split_folders(root, below)):
        return {part: Part(root / name, below[name]) for part, name in chosen.items()}
    # Archives wrap the data in folders of their own. Loose images beside one are previews.
    wrapper, inner = next(iter(below.items()), ("", []))
    holds_all = len(below) == 1 and 2 * len(inner) > len(images)
    if holds_all and _by_folder(inner) and not numbered_by(classes, below):
        return split_up(root / wrapper, inner, classes)
    inner_parts = [{part_named(name) for name in _by_folder(each)} for each in below.values()]
    if inner_parts and all(len(each - {None}) > 1 for each in inner_parts):
        parts = defaultdict(list)
        for name in images:
            parts[part_named(ClassFolder(1)(name) or "")].append(name)
        return {part: Part(root, parts[part]) for part in PARTS if part in parts}
    return {"train": Part(root, images)}


def class_level(names: Sequence[str], classes: Sequence[str] | None) -> ClassFolder:
    """The level whose folders are the known classes, or else the first that has several."""
    paths = {tuple(name.split("/")[:-1]) for name in names}
    levels = [
        {path[depth] for path in paths if depth < len(path)}
        for depth in range(max(map(len, paths)))
    ]
    named = (depth for depth, level in enumerate(levels) if numbered_by(classes, level))
    several = (depth for depth, level in enumerate(levels) if len(level) > 1)
    return ClassFolder(next(named, next(several, max(len(levels) - 1, 0))))


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    below = defaultdict(list)
    for name in names:
        folder, _, rest = name.partition("/")
        if rest:
            below[folder].append(rest)
    return dict(below)


def _split_folders(root: Path, below: dict[str, list[str]]) -> dict[str, str]:
    """The folder of each split; none if these folders are classes, of which one may be `train`."""
    found = defaultdict(list)
    for name in below:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", re.sub(r"(?i)(data)?sets?$", "", name))
        if part := part_named(name) or next(filter(None, map(part_named, words)), None):
            found[part].append(name)
    named = [name for each in found.values() for name in each]
    others = [name for name in below if name not in named]
    inner = {name: _by_folder(below[name]).keys() for name in below}
    if not named:
        return {}
    is_flat = not any(inner[name] for name in named)
    if others and is_flat and (len(found) < 2 or len(named) <= len(others)):
        return {}
    are_alike = others and len(found) == 1 and all(inner[name] for name in others)
    if are_alike and not any(inner[name] & inner[named[0]] for name in others):
        raise InputError(
            f"{root / named[0]} may be a split or a class, beside {others[0]}. Set data.source "
            "to it, or list the classes in data.classes."
        )
    chosen = {}
    for part in (each for each in PARTS if each in found):
        names = list(filter(part_named, found[part])) or found[part]
        if len(names) > 1:
            raise InputError(f"{root} has both {names[0]} and {names[1]}. Keep one of them.")
        chosen[part] = names[0]
    return chosen
