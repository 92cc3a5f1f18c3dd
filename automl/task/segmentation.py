"""Segmentation: a class for each pixel."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from automl.runs.result import MetricInfo
from automl.task.classification import Binary, Classification, classification
from automl.task.kind import TaskKind, Trial
from automl.task.objective import NO_LABEL, Metric, SumMetric

_MIOU = MetricInfo(
    name="miou",
    higher_is_better=True,
    is_share=True,
    meaning="Intersection over union of the predicted and true pixels, averaged over classes.",
)


@dataclass(frozen=True)
class MeanIou(Classification):
    """Intersection over union of each class across the split; absent classes do not count."""

    metric = _MIOU

    def new_metric(self) -> Metric:
        return SumMetric(self._overlaps, lambda sums: (sums[0] / sums[1]).nanmean())

    def smooth_score(self, outputs: Any, target: Tensor) -> None:
        return None

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> None:
        return None

    def _overlaps(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        wanted = self._indices(target)
        found, wanted = self._logits(outputs).argmax(1)[wanted != NO_LABEL], wanted[wanted >= 0]
        both, either, other = (
            torch.bincount(each, minlength=self.classes)
            for each in (found[found == wanted], found, wanted)
        )
        return torch.stack([both, either + other - both])


@dataclass(frozen=True)
class BinaryIou(MeanIou, Binary):
    """Mean IoU for one logit a pixel: the mean of the object's and the background's."""

    classes: int = 2


def segmentation(trial: Trial) -> MeanIou | None:
    if (found := classification(trial)) is None:
        return None
    if isinstance(found, Binary):
        return BinaryIou(**asdict(found)) if trial.score == "miou" else None
    has_masks = found.labels == "indices" and trial.labelled.target.ndim > 2
    is_own = trial.score == "miou" or (trial.score == "auto" and has_masks)
    return MeanIou(**asdict(found)) if is_own else None


TASK = TaskKind(segmentation, (_MIOU,), lambda model, score: score == "miou", targets="masks")
