"""The built-in scores for images and language: PSNR, mean IoU and perplexity."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from automl.task.objective import NO_LABEL, Binary, Classification, Metric, Regression, SumMetric

_HIGHEST_PSNR = 100.0
"""What an exact image scores, where the formula gives infinity."""


@dataclass(frozen=True)
class Psnr(Regression):
    """The mean over images of each one's peak signal-to-noise ratio, in decibels."""

    peak: float = 1.0
    higher_is_better = True

    @property
    def metric(self) -> str:
        return "psnr"

    def _sample_scores(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        errors = self._errors(outputs, target).reshape(samples, -1).square().mean(1)
        ratios = (10 * torch.log10(self.peak**2 / errors)).clamp_max(_HIGHEST_PSNR)
        return torch.stack([ratios.sum(), torch.ones_like(ratios).sum()])


@dataclass(frozen=True)
class MeanIou(Classification):
    """Intersection over union of each class across the split; absent classes do not count."""

    @property
    def metric(self) -> str:
        return "miou"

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


@dataclass(frozen=True)
class Perplexity(Classification):
    """A language model's perplexity: e to the mean cross-entropy of all tokens."""

    higher_is_better = is_share = False

    @property
    def metric(self) -> str:
        return "perplexity"

    def new_metric(self) -> Metric:
        return SumMetric(self._cross_entropy, lambda sums: (sums[0] / sums[1]).exp())

    def smooth_score(self, outputs: Any, target: Tensor) -> None:
        return None

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor:
        """On the original's own text, the perplexity would rise by e to the divergence."""
        return self.divergence(outputs, reference).expm1()
