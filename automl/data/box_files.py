"""The objects in images, from label files in YOLO's or COCO's form."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from automl.config.yaml_text import WrittenScalar, parse_yaml
from automl.data.columns import is_number
from automl.data.splits import part_named
from automl.data.text_files import text_lines
from automl.errors import InputError
from automl.text import read_text

Box = tuple[float, float, float, float, float, float]
"""Its class's number; its centre, width and height as shares of the image; 1 for a crowd."""
_NAME_FILES = re.compile(r"(?i)(.*/)?(classes\.txt|labels\.txt|[^/]*\.names|[^/]*\.ya?ml)")
_SLACK = 0.05
"""Tools let a box reach a little beyond its image."""


@dataclass
class Labels:
    """What the label files say, by each image's path."""

    boxes: dict[str, list[Box]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)
    parts: dict[str, str] = field(default_factory=dict)
    """The split of the images whose label file is named for one."""
    is_yolo: bool = False


def read_yolo(root: Path, images: Sequence[str], others: set[str]) -> Labels | None:
    """A text file for each image, beside it or where `labels` stands for `images` in its path."""
    spelt = {name.lower(): name for name in others} | {name: name for name in others}
    found = {image: own for image in images if (own := _label_file(image, spelt))}
    if not found:
        return None
    labels = Labels(files=set(found.values()), is_yolo=True)
    has_keypoints = False
    for name in sorted(filter(_NAME_FILES.fullmatch, others - labels.files)):
        described = _description(root / name)
        if not (names := _names(described.get("names"), root / name)):
            continue
        if labels.names and names != labels.names:
            raise InputError(f"{root / name} names other classes than a file beside it. Keep one.")
        labels.names, has_keypoints = names, has_keypoints or "kpt_shape" in described
        labels.files.add(name)
    for image, name in found.items():
        lines = enumerate(map(str.split, text_lines(root / name)), 1)
        labels.boxes[image] = [
            _yolo_box(cells[:5] if has_keypoints else cells, f"{root / name}, line {number}")
            for number, cells in lines
            if cells and not cells[0].startswith("#")
        ]
    return labels


def _label_file(image: str, spelt: Mapping[str, str]) -> str | None:
    beside = str(PurePosixPath(image).with_suffix(".txt"))
    apart = re.sub(r"(?i)^(.*/)?images/", lambda found: f"{found[1] or ''}labels/", beside)
    return next(filter(None, map(spelt.get, (apart, beside, apart.lower(), beside.lower()))), None)


def _description(path: Path) -> Mapping[str, Any]:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return {"names": [line.strip() for line in read_text(path).strip().splitlines()]}
    described = parse_yaml(read_text(path), str(path))
    return described if isinstance(described, dict) else {}


def _names(written: Any, path: Path) -> dict[int, str]:
    def text(value: Any) -> str:
        return value.text if isinstance(value, WrittenScalar) else str(value)

    listed = dict(enumerate(written)) if isinstance(written, list) else written or {}
    if not isinstance(listed, dict) or not all(text(each).isdecimal() for each in listed):
        raise InputError(f"{path}: names must list the classes, or give each number's name.")
    return {int(text(number)): text(name) for number, name in listed.items()}


def _yolo_box(cells: list[str], where: str) -> Box:
    """A box, or the one around a polygon."""
    values = [float(each.replace(",", ".")) for each in cells if is_number(each)]
    if len(values) < max(len(cells), 5) or len(values) % 2 == 0 or values[0] != abs(int(values[0])):
        raise InputError(
            f"{where} is no box. It needs a class's number, then the centre's x and y, the width "
            "and the height, with spaces between them."
        )
    number, *shares = values
    if not all(-_SLACK <= each <= 1 + _SLACK for each in shares):
        raise InputError(f"{where} lies outside the image. Give shares of its size, from 0 to 1.")
    if len(shares) == 4:
        return number, shares[0], shares[1], shares[2], shares[3], 0
    (left, right), (top, bottom) = ((min(each), max(each)) for each in (shares[::2], shares[1::2]))
    return number, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, 0


def read_coco(root: Path, images: Sequence[str], others: set[str]) -> Labels | None:
    """JSON files of `images`, `annotations` and `categories`. An image has the first to list it."""
    labels, by_name = Labels(), defaultdict(list)
    for image in images:
        by_name[image.rpartition("/")[2]].append(image)
    files = sorted(each for each in others if each.lower().endswith(".json"))
    # COCO's own download has captions and keypoints of the same images.
    for name in [each for each in files if "instances" in each] or files:
        if (content := _coco_content(root / name)) is None:
            continue
        try:
            _add_coco(labels, content, name, by_name)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{root / name} is not in COCO's form ({cause}). Each image needs an id, "
                "file_name, width and height, and each annotation their image_id, a category_id "
                "among the categories and a bbox of left, top, width and height in pixels."
            ) from error
    return labels if labels.files else None


def _coco_content(path: Path) -> dict[str, Any] | None:
    text = "".join(text_lines(path))
    if '"annotations"' not in text:
        return None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Export it again.") from error
    return content if isinstance(content, dict) and "categories" in content else None


def _add_coco(
    labels: Labels, content: dict[str, Any], name: str, by_name: Mapping[str, list[str]]
) -> None:
    objects = defaultdict(list)
    for each in content["annotations"]:
        objects[str(each["image_id"])].append(each)
    if unknown := objects.keys() - {str(each["id"]) for each in content["images"]}:
        raise ValueError(f"no image has the id {min(unknown)}")
    words = re.findall(r"[a-z]+", PurePosixPath(name).stem.lower())
    part = next(filter(None, map(part_named, words)), None)
    for entry in content["images"]:
        image = _image_of(str(entry["file_name"]), name, by_name)
        if image is None or image in labels.boxes:
            continue
        labels.boxes[image] = [_coco_box(each, entry) for each in objects[str(entry["id"])]]
        labels.parts |= {image: part} if part else {}
        labels.files.add(name)
    for each in content["categories"] if name in labels.files else ():
        if labels.names.setdefault(int(each["id"]), str(each["name"])) != str(each["name"]):
            raise ValueError(f"the category {each['id']} has another name elsewhere")


def _image_of(written: str, file: str, by_name: Mapping[str, list[str]]) -> str | None:
    """Of several images of that name, the one whose path shares most with what names it."""

    def words(path: str) -> set[str]:
        return {part_named(each) or each for each in re.findall(r"[a-z]+|\d+", path.lower())}

    found = by_name.get(re.split(r"[/\\]", written)[-1], [])
    if len(found) < 2:
        return next(iter(found), None)
    shared = [len(words(each) & words(f"{file}/{written}")) for each in found]
    if shared.count(max(shared)) > 1:
        raise ValueError(f"{written} may be {found[0]} or {found[1]}")
    return found[shared.index(max(shared))]


def _coco_box(annotation: Mapping[str, Any], image: Mapping[str, Any]) -> Box:
    sizes = [float(image["width"]), float(image["height"])] * 2
    left, top, width, height = (
        float(a) / b for a, b in zip(annotation["bbox"], sizes, strict=True)
    )
    x, y = left + width / 2, top + height / 2
    if not (min(width, height) >= 0 and -_SLACK <= min(x, y) <= max(x, y) <= 1 + _SLACK):
        raise ValueError(f"the box {annotation['bbox']} lies outside {image['file_name']}")
    return int(annotation["category_id"]), x, y, width, height, int(annotation.get("iscrowd") or 0)
