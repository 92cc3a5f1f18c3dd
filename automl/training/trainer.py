"""The training loop. It can stop after any step and go on elsewhere from its state."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from automl.analysis.layers import BatchNorm
from automl.errors import InputError
from automl.space.attachments import attachments_of
from automl.task.batch import call_arguments
from automl.task.devices import autocast, half_precision
from automl.task.objective import Objective
from automl.task.seeding import seeded
from automl.training.lessons import Lesson
from automl.training.recipe import Recipe

_MAX_GRADIENT_NORM = 5.0


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        recipe: Recipe,
        steps: int,
        device: torch.device,
    ) -> None:
        self._model, self._objective, self._recipe = model, objective, recipe
        self._steps, self._device = steps, device
        if recipe.settings.batch_size == 1 and any(
            isinstance(m, nn.BatchNorm1d) for m in model.modules()
        ):
            raise InputError("Batch norms cannot train on one sample. Raise finetune.batch_size.")
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        self._attachments = attachments_of(model)
        own = [tensor for each in self._attachments for tensor in each.trained_tensors(model)]
        self._trained = [*model.parameters(), *own]
        self._optimizer = recipe.optimizer(list(model.parameters()), own, device)
        needs_scaling = half_precision(device) == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, enabled=needs_scaling)

    def train(self, lessons: Iterable[Lesson], first_step: int) -> Tensor:
        """Takes a step on each lesson. The mean loss stays on the device: reading it waits."""
        total, taken = torch.zeros((), device=self._device), 0
        self._model.train()
        for attachment in self._attachments:
            attachment.begin_training(self._model)
        # Fused optimisers fail on a tensor whose first gradient comes later than the others'.
        for tensor in self._trained:
            tensor.grad = torch.zeros_like(tensor) if tensor.requires_grad else None
        with seeded(self._recipe.settings.seed + first_step, self._device), torch.enable_grad():
            for taken, lesson in enumerate(lessons, 1):
                step = first_step + taken - 1
                for group in self._optimizer.param_groups:
                    group["lr"] = self._recipe.lr(step, self._steps)
                # A candidate's short training passes through the phases of the full one.
                phase = step * max(self._recipe.settings.steps, self._steps) // self._steps
                self._freeze_norms(phase)
                loss = self._loss(lesson, phase)
                self._scaler.scale(loss).backward()
                self._scaler.unscale_(self._optimizer)
                nn.utils.clip_grad_norm_(self._trained, _MAX_GRADIENT_NORM)
                self._scaler.step(self._optimizer)
                self._scaler.update()
                self._optimizer.zero_grad(set_to_none=False)
                total += loss.detach()
        for attachment in self._attachments:
            attachment.end_training(self._model)
        self._model.eval()
        return total / max(taken, 1)

    def _freeze_norms(self, step: int) -> None:
        first = self._recipe.settings.freeze_norms
        for module in self._model.modules() if first is not None and step >= first else ():
            if isinstance(module, BatchNorm):
                module.eval()

    def _loss(self, lesson: Lesson, step: int) -> Tensor:
        stand_ins: dict[str, Tensor] = {}
        for attachment in self._attachments:
            stand_ins |= attachment.at_step(self._model, step)
        with autocast(self._device):
            outputs = functional_call(self._model, stand_ins, *call_arguments(lesson.batch.inputs))
        if lesson.reference is None:
            return self._objective.loss(outputs, lesson.batch.target)
        temperature, share = self._recipe.settings.temperature, self._recipe.distill
        soft = self._objective.divergence(outputs, lesson.reference, temperature)
        if lesson.batch.target is None:
            return soft
        return share * soft + (1 - share) * self._objective.loss(outputs, lesson.batch.target)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": value
            for index, entries in self._optimizer.state_dict()["state"].items()
            for name, value in entries.items()
            if isinstance(value, Tensor)
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        saved = self._optimizer.state_dict()
        for key, value in tensors.items():
            index, _, name = key.partition("/")
            saved["state"].setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(saved)
