"""COCO's mean average precision (Lin et al., 2014), as pycocotools gives it."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from automl.errors import import_extra

Found = Mapping[str, Tensor]
"""One image's objects. A box is its left, top, right and bottom."""
_MOST_LEFT_OUT = 128
"""Each batch that is left out has all the others ranked again."""


class AveragePrecision:
    """The mean over classes and overlaps. It ranks the detections of all the batches."""

    def __init__(self) -> None:
        self._found: list[dict[str, Any]] = []
        self._true: list[dict[str, Any]] = []
        self._batches: list[range] = []

    def add(self, outputs: Iterable[Found], target: Iterable[Found], samples: int) -> None:
        first = self._batches[-1].stop if self._batches else 0
        for image, (found, true) in enumerate(zip(outputs, target, strict=True), first):
            self._found += _annotations(found, image)
            self._true += _annotations(true, image)
        self._batches.append(range(first, first + samples))
        vars(self).pop("_matched", None)

    def result(self) -> float:
        return self._without(range(0))

    def left_out(self) -> list[float]:
        return list(
            map(self._without, self._batches if len(self._batches) <= _MOST_LEFT_OUT else ())
        )

    @cached_property
    def _matched(self) -> tuple[Any, list[Any]]:
        """The library's evaluation, and its matches for each class and image."""
        coco, cocoeval = (
            import_extra(f"pycocotools.{e}", "detection") for e in ("coco", "cocoeval")
        )
        common = {
            "images": [{"id": image} for batch in self._batches for image in batch],
            "categories": [{"id": n} for n in {each["category_id"] for each in self._true}],
        }
        with redirect_stdout(io.StringIO()):
            true, found = coco.COCO(), coco.COCO()
            for index, rows in ((true, self._true), (found, self._found)):
                numbered = [row | {"id": number} for number, row in enumerate(rows, 1)]
                index.dataset = common | {"annotations": numbered}
                index.createIndex()
            evaluation = cocoeval.COCOeval(true, found, "bbox")
            settings = evaluation.params
            settings.areaRng, settings.maxDets = settings.areaRng[:1], settings.maxDets[-1:]
            evaluation.evaluate()
        return evaluation, evaluation.evalImgs

    def _without(self, images: range) -> float:
        if not self._true:
            return 0.0
        evaluation, matches = self._matched
        evaluation.evalImgs = [
            e if e and int(e["image_id"]) not in images else None for e in matches
        ]
        with redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        precisions = evaluation.eval["precision"]
        return float(known.mean()) if (known := precisions[precisions >= 0]).size else 0.0


def _annotations(found: Found, image: int) -> Iterator[dict[str, Any]]:
    boxes, zeros = found["boxes"].double().reshape(-1, 4), torch.zeros(len(found["labels"]))
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)
    columns = (boxes, found["labels"], found.get("scores", zeros), found.get("iscrowd", zeros))
    for box, label, score, crowd in zip(*(each.tolist() for each in columns), strict=True):
        own = {"bbox": box, "area": box[2] * box[3], "score": score, "iscrowd": int(crowd)}
        yield own | {"image_id": image, "category_id": int(label)}
