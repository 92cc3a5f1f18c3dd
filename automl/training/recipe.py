"""The training settings, with `auto` decided and the teacher loaded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from automl.config.section import number
from automl.config.training import FinetuneSettings
from automl.data.batch import Batch, run_model
from automl.errors import AutomlError, InputError
from automl.models.cloning import clone_model
from automl.models.placing import moved
from automl.models.precision import make_working
from automl.models.torch_state import half_precision
from automl.task.outputs import main_output
from automl.task.task import Task
from automl.training import recovery, scales

_REFERENCE_BATCH = 64


@dataclass(frozen=True)
class Teacher:
    """A model other than the original to distil from (Hinton et al., 2015)."""

    model: nn.Module

    def on(self, device: torch.device) -> Self:
        return type(self)(moved(clone_model(self.model), device))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the teacher on contiguous copies: it may change its inputs, or need that layout."""
        args, kwargs = Batch((args, kwargs)).map(_plain_copy).inputs
        return self.model(*args, **kwargs)


def _plain_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def make_teacher(model: nn.Module, task: Task) -> Teacher:
    """Tries one batch, so that a teacher that does not fit fails now and not on a worker."""
    teacher, own = Teacher(make_working(model).eval()), run_model(task.model, task.example.inputs)
    try:
        taught = run_model(teacher, task.example.inputs)
        mine, theirs = (list(main_output(each).shape[1:]) for each in (own, taught))
        if mine != theirs:
            raise InputError(
                f"finetune.teacher gives outputs of shape {theirs} and the model {mine}. "
                "Give a teacher for the same task."
            )
        is_finite = task.objective.divergence(own, taught).isfinite()
    except AutomlError:
        raise
    except Exception as error:  # The teacher's own code runs.
        raise InputError(
            f"finetune.teacher fails on a batch of the data: {error}. It has to take the "
            "model's inputs and give the same kind of outputs."
        ) from error
    if not is_finite:
        raise InputError("finetune.teacher's outputs are NaN or infinite. Check its weights.")
    return teacher


@dataclass(frozen=True)
class Recipe:
    """How a model is trained: the `finetune` section, with its `auto` values worked out."""

    settings: FinetuneSettings
    from_scratch: bool = False
    compressed: bool = True
    """Whether the model was made from the original, which is then its natural teacher."""
    teacher: Teacher | None = None
    """It takes the original's place."""
    warm_start: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    hidden: str | None = None
    """The block whose output is distilled too."""
    period: int | None = None
    """After so many steps the same batches come again."""
    unpads: bool = False
    """Whether its texts are batched by length, with no more padding than each batch needs."""
    tunes_scales: bool = False
    """Whether its recovery is that of `automl.training.scales`."""

    @property
    def recovers(self) -> bool:
        """Whether this is the training of `automl.training.recovery`."""
        return bool(number(self.settings.recovery))

    @property
    def has_relative_rate(self) -> bool:
        return self.recovers and self.settings.lr == "auto" and self.settings.optimizer == "adam"

    def precision(self, device: torch.device, is_mixed: bool) -> torch.dtype | None:
        """The type of its forward passes, if that is not float32."""
        return half_precision(device, on_cpu=self.recovers) if is_mixed else None

    @property
    def distill(self) -> float:
        """The weight of the teacher's loss."""
        if self.settings.distill != "auto":
            return self.settings.distill
        return 0.9 if self.compressed or self.teacher is not None else 0.0

    @property
    def label_weight(self) -> float:
        weight = self.settings.label_weight
        return 1 - self.distill if weight == "auto" else weight

    @property
    def peak_lr(self) -> float:
        settings, is_adam = self.settings, self.settings.optimizer == "adam"
        if settings.lr != "auto":
            rate, batch = settings.lr, settings.lr_batch or settings.batch_size
        elif self.has_relative_rate and self.tunes_scales:
            rate, batch = scales.RATE, settings.batch_size
        elif self.has_relative_rate:
            rate, batch = recovery.RELATIVE_RATE, recovery.RECOVERY_BATCH
        elif self.from_scratch or settings.retrain:
            rate, batch = 1e-3 if is_adam else 0.05, _REFERENCE_BATCH
        else:
            rate, batch = 2e-4 if is_adam else 0.005, _REFERENCE_BATCH
        scale = settings.batch_size / batch
        return rate * (math.sqrt(scale) if is_adam else scale)

    def lr(self, step: int, steps: int) -> float:
        """A linear warm-up, then the schedule."""
        settings, peak = self.settings, self.peak_lr
        peak *= recovery.boldness(steps) if self.has_relative_rate and not self.tunes_scales else 1
        warmup = math.ceil(settings.warmup * steps)
        if step < warmup:
            return peak * (step + 1) / warmup
        if settings.schedule == "cosine":
            return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        milestones = settings.milestones if settings.schedule == "steps" else ()
        return peak * settings.decay ** sum(step >= round(each * steps) for each in milestones)

    def optimizer(
        self, parameters: Sequence[Tensor], undecayed: Sequence[Tensor], device: torch.device
    ) -> torch.optim.Optimizer:
        settings = self.settings
        weights = [each for each in parameters if each.ndim > 1]
        others = [*(each for each in parameters if each.ndim <= 1), *undecayed]
        groups: list[dict[str, Any]] = [
            {"params": weights, "weight_decay": settings.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        if self.has_relative_rate:
            groups = [
                {**group, "params": [each], "scale": recovery.size_of(each)}
                for group in groups
                for each in group["params"]
            ]
        # A fused step takes the loss scaler's verdict on the device, with no synchronisation.
        fused = device.type == "cuda" or self.recovers
        if settings.optimizer == "adam":
            return torch.optim.AdamW(groups, lr=self.peak_lr, fused=fused)
        nesterov = settings.optimizer == "nesterov" and settings.momentum > 0
        return torch.optim.SGD(
            groups, lr=self.peak_lr, momentum=settings.momentum, nesterov=nesterov, fused=fused
        )
