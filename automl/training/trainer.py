"""The training loop. It can stop after any step and go on elsewhere from its state."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from automl.task.batch import run_model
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
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        self._optimizer = recipe.optimizer(model, device)
        needs_scaling = half_precision(device) == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, enabled=needs_scaling)

    def train(self, lessons: Iterable[Lesson], first_step: int) -> Tensor:
        """Takes a step on each lesson. The mean loss stays on the device: reading it waits."""
        total, taken = torch.zeros((), device=self._device), 0
        self._model.train()
        with seeded(self._recipe.settings.seed + first_step, self._device), torch.enable_grad():
            for taken, lesson in enumerate(lessons, 1):
                for group in self._optimizer.param_groups:
                    group["lr"] = self._recipe.lr(first_step + taken - 1, self._steps)
                loss = self._loss(lesson)
                self._scaler.scale(loss).backward()
                self._scaler.unscale_(self._optimizer)
                nn.utils.clip_grad_norm_(self._model.parameters(), _MAX_GRADIENT_NORM)
                self._scaler.step(self._optimizer)
                self._scaler.update()
                self._optimizer.zero_grad()
                total += loss.detach()
        self._model.eval()
        return total / max(taken, 1)

    def _loss(self, lesson: Lesson) -> Tensor:
        with autocast(self._device):
            outputs = run_model(self._model, lesson.batch.inputs)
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
