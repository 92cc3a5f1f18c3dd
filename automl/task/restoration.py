"""Image restoration, such as denoising and super-resolution."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from automl.task.objective import (
    Regression,
    Trial,
)
from automl.task.prediction import prediction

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


def restoration(trial: Trial) -> Psnr | None:
    is_own = trial.score == "psnr" and isinstance(prediction(trial), Regression)
    return Psnr(trial.settings.peak) if is_own else None
