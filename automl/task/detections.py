"""Object detection as torchvision gives it: for each image, a dict of boxes, scores and labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from automl.data.batch import tensors_in
from automl.errors import InputError
from automl.runs.result import MetricInfo
from automl.task.kind import TaskKind, Trial
from automl.task.objective import Answer, Metric
from automl.task.outputs import mean_square
from automl.task.regression import Regression

Found = Mapping[str, Tensor]
"""One image's objects. A box is its left, top, right and bottom."""

_KEYS = ("boxes", "scores", "labels")
_CONFIDENT = 0.3
"""Without labels, the original's detections with at least this score are the objects to find."""
_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_COMPARED = 10
"""The detections of an image whose masks or keypoints are compared."""
_MAP = MetricInfo(
    name="map",
    higher_is_better=True,
    is_share=True,
    meaning="Mean average precision: how well predicted boxes match the true ones.",
)


def detection(trial: Trial) -> "Detections | None":
    """A list with an item for each sample holds decoded results, whose first is no logits."""
    outputs, samples = trial.outputs, trial.samples
    if _are_dicts(outputs, set(_KEYS)) and trial.score == "auto":
        return Detections(reads_labels=trial.settings.score == "auto")
    is_listed = isinstance(outputs, list | tuple) and len(outputs) == samples
    if is_listed and any(each.shape[:1] != (samples,) for each in tensors_in(outputs)):
        raise InputError(
            "The model returns a list with a result for each sample, as a detector does. Set "
            "task.score and task.divergence, or return for each a dict of boxes, scores and labels."
        )
    return None


def _are_dicts(items: Any, keys: set[str]) -> bool:
    return isinstance(items, list) and all(
        isinstance(e, Mapping) and keys <= e.keys() for e in items
    )


@dataclass(frozen=True)
class Detections(Regression):
    """Decoded boxes, scored by COCO's mean average precision (Lin et al., 2014)."""

    metric = _MAP
    answer: ClassVar[Answer] = None
    reads_labels: bool = True
    """False under a user's own score, whose labels may have any form."""

    def check_target(self, target: Any) -> None:
        if self.reads_labels and not _are_dicts(target, {"boxes", "labels"}):
            raise InputError(
                "A detector's labels are a list with a dict of `boxes` and `labels` for each "
                "image. Give a DataLoader whose collate_fn makes that, or set task.score."
            )

    def stand_in_target(self, reference: Any) -> Any:
        return [
            {key: each[key][each["scores"] >= _CONFIDENT] for key in _KEYS} for each in reference
        ]

    def loss(self, outputs: Any, target: Any) -> Tensor:
        raise InputError("Decoded boxes have no built-in loss. Set task.loss, or finetune.steps=0.")

    def new_metric(self) -> Metric:
        return _MeanAveragePrecision()

    def smooth_score(self, outputs: Any, target: Any) -> None:
        return None

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> None:
        return None

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        """The distance between the two sets of boxes, which may differ in number and order."""
        pairs = zip(outputs, reference, strict=True)
        return torch.stack([_distance(*pair) + _other_errors(*pair) for pair in pairs]).mean()


def _overlaps(first: Found, second: Found) -> Tensor:
    """The intersection over union of each pair of boxes of one class."""
    a, b = first["boxes"].float().reshape(-1, 1, 4), second["boxes"].float().reshape(1, -1, 4)
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp_min(0).prod(2)
    union = sum((each[..., 2:] - each[..., :2]).prod(2) for each in (a, b)) - shared
    return shared / union.clamp_min(1e-9) * (first["labels"].unsqueeze(1) == second["labels"])


def _distance(mine: Found, theirs: Found) -> Tensor:
    """The maximum mean discrepancy (Gretton et al., 2012), with the overlap as its kernel."""

    def product(first: Found, second: Found) -> Tensor:
        return first["scores"].float() @ _overlaps(first, second) @ second["scores"].float()

    own = product(theirs, theirs)
    return (product(mine, mine) - 2 * product(mine, theirs) + own).clamp_min(0) / (own + 1)


def _other_errors(mine: Found, theirs: Found) -> Tensor:
    """The error in masks or keypoints, without which their layers could be pruned at no cost."""
    total = theirs["scores"].new_zeros((), dtype=torch.float32)
    if not len(mine["scores"]) or not len(theirs["scores"]):
        return total
    overlaps, matches = _overlaps(theirs, mine)[:_COMPARED].max(1)
    for key in sorted(theirs.keys() - set(_KEYS)):
        wanted, actual = theirs[key][:_COMPARED].float(), mine[key][matches].float()
        errors = (actual - wanted).square().reshape(len(wanted), -1).mean(1)
        total = total + (errors * overlaps).mean() / mean_square(wanted)
    return total


class _MeanAveragePrecision:
    """The mean over classes and overlaps. It ranks the detections of the whole split."""

    def __init__(self) -> None:
        self._objects = Counter[int]()
        self._found = defaultdict[int, list[tuple[float, NDArray[np.bool_]]]](list)

    def add(self, outputs: Any, target: Any, samples: int) -> None:
        for found, wanted in zip(outputs, target, strict=True):
            self._objects.update(wanted["labels"].tolist())
            # A column of zeros stands for no object.
            overlaps = np.pad(_overlaps(found, wanted).cpu().numpy(), ((0, 0), (0, 1)))
            is_free = np.ones((len(_OVERLAPS), overlaps.shape[1]), dtype=bool)
            scores, labels = found["scores"].tolist(), found["labels"].tolist()
            for row in np.argsort(np.negative(scores), kind="stable"):
                free = overlaps[row] * is_free
                hits = free.max(1) >= _OVERLAPS
                is_free[hits, free.argmax(1)[hits]] = False
                self._found[labels[row]].append((scores[row], hits))

    def result(self) -> float:
        return sum(map(self._average_precision, self._objects)) / max(len(self._objects), 1)

    def left_out(self) -> list[float]:
        """It keeps no batches apart, so it has no sampling error."""
        return []

    def _average_precision(self, label: int) -> float:
        ranked = [hits for _, hits in sorted(self._found[label], key=lambda each: -each[0])]
        found = np.reshape(ranked, (-1, len(_OVERLAPS))).cumsum(0)
        precisions = found / np.arange(1, len(found) + 1)[:, None]
        reached = found / self._objects[label] >= _RECALLS[:, None, None]
        return float((precisions * reached).max(1, initial=0).mean())


TASK = TaskKind(detection, (_MAP,))
