"""Image restoration, such as denoising and super-resolution."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from automl.runs.result import MetricInfo
from automl.task.kind import TaskKind, Trial
from automl.task.regression import Regression, regression

_HIGHEST_PSNR = 100.0
"""What an exact image scores, where the formula gives infinity."""
_PSNR = MetricInfo(
    name="psnr",
    higher_is_better=True,
    is_share=False,
    meaning="Peak signal-to-noise ratio, in decibels.",
    large_drop=1.0,
    decibels=(_HIGHEST_PSNR, 30.0),
)


@dataclass(frozen=True)
class Psnr(Regression):
    """The mean over images of each one's peak signal-to-noise ratio, in decibels."""

    peak: float = 1.0
    metric = _PSNR

    def _sample_scores(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        errors = self._errors(outputs, target).reshape(samples, -1).square().mean(1)
        ratios = (10 * torch.log10(self.peak**2 / errors)).clamp_max(_HIGHEST_PSNR)
        return torch.stack([ratios.sum(), torch.ones_like(ratios).sum()])


def restoration(trial: Trial) -> Psnr | None:
    return Psnr(trial.settings.peak) if trial.score == "psnr" and regression(trial) else None


TASK = TaskKind(restoration, (_PSNR,), lambda model, score: score == "psnr", targets="values")
