"""The training settings, with `auto` decided."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from automl.job.training import FinetuneSettings

_REFERENCE_BATCH = 64


@dataclass(frozen=True)
class Recipe:
    settings: FinetuneSettings
    from_scratch: bool = False
    compressed: bool = True
    """Whether the model was made from the original, which is then its natural teacher."""

    @property
    def distill(self) -> float:
        """The teacher's share of the loss."""
        if self.settings.distill != "auto":
            return self.settings.distill
        return 0.9 if self.compressed else 0.0

    @property
    def peak_lr(self) -> float:
        if self.settings.lr != "auto":
            return self.settings.lr
        scale = self.settings.batch_size / _REFERENCE_BATCH
        if self.settings.optimizer == "adam":
            return (1e-3 if self.from_scratch else 2e-4) * math.sqrt(scale)
        return (0.05 if self.from_scratch else 0.005) * scale

    def lr(self, step: int, steps: int) -> float:
        """A linear warm-up, then a cosine down to zero."""
        warmup = math.ceil(self.settings.warmup * steps)
        if step < warmup:
            return self.peak_lr * (step + 1) / warmup
        return self.peak_lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    def optimizer(
        self, parameters: Sequence[Tensor], undecayed: Sequence[Tensor], device: torch.device
    ) -> torch.optim.Optimizer:
        settings = self.settings
        weights = [each for each in parameters if each.ndim > 1]
        others = [*(each for each in parameters if each.ndim <= 1), *undecayed]
        groups = [
            {"params": weights, "weight_decay": settings.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        # A fused step takes the loss scaler's verdict on the device, with no synchronisation.
        fused = device.type == "cuda"
        if settings.optimizer == "adam":
            return torch.optim.AdamW(groups, lr=self.peak_lr, fused=fused)
        nesterov = settings.optimizer == "nesterov" and settings.momentum > 0
        return torch.optim.SGD(
            groups, lr=self.peak_lr, momentum=settings.momentum, nesterov=nesterov, fused=fused
        )
