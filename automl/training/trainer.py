"""The training loop. It can stop after any step and go on elsewhere from its state."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from automl.analysis.layers import BatchNorm
from automl.errors import InputError
from automl.space.attachments import Moment, attachments_of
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
        self._clipped = [*model.parameters(), *own]
        self._optimizers = [recipe.optimizer(list(model.parameters()), own, device)]
        gates = [(list(each.gates(model)), each.gate_lr(steps)) for each in self._attachments]
        if groups := [{"params": tensors, "lr": lr} for tensors, lr in gates if tensors]:
            self._optimizers.append(torch.optim.Adam(groups, fused=device.type == "cuda"))
        self._trained = [*self._clipped, *(tensor for tensors, _ in gates for tensor in tensors)]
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
                for group in self._optimizers[0].param_groups:
                    group["lr"] = self._recipe.lr(step, self._steps)
                # A candidate's short training passes through the phases of the full one.
                full = max(self._recipe.settings.steps, self._steps)
                moment = Moment(step * full // self._steps, full)
                self._freeze_norms(moment.step)
                loss = self._loss(lesson, moment)
                penalties = [each.penalty(self._model, moment) for each in self._attachments]
                self._scaler.scale(sum((p for p in penalties if p is not None), loss)).backward()
                self._update()
                total += loss.detach()
        for attachment in self._attachments:
            attachment.end_training(self._model)
        self._model.eval()
        return total / max(taken, 1)

    def _update(self) -> None:
        self._scaler.unscale_(self._optimizers[0])
        nn.utils.clip_grad_norm_(self._clipped, _MAX_GRADIENT_NORM)
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
            optimizer.zero_grad(set_to_none=False)
        self._scaler.update()
        for attachment in self._attachments:
            attachment.after_step(self._model)

    def _freeze_norms(self, step: int) -> None:
        first = self._recipe.settings.freeze_norms
        for module in self._model.modules() if first is not None and step >= first else ():
            if isinstance(module, BatchNorm):
                module.eval()

    def _loss(self, lesson: Lesson, moment: Moment) -> Tensor:
        stand_ins: dict[str, Tensor] = {}
        for attachment in self._attachments:
            stand_ins |= attachment.at_step(self._model, moment, stand_ins)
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
            f"{number}/{index}/{name}": value
            for number, optimizer in enumerate(self._optimizers)
            for index, entries in optimizer.state_dict()["state"].items()
            for name, value in entries.items()
            if isinstance(value, Tensor)
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        saved = [optimizer.state_dict() for optimizer in self._optimizers]
        for key, value in tensors.items():
            number, index, name = key.split("/")
            saved[int(number)]["state"].setdefault(int(index), {})[name] = value
        for optimizer, state in zip(self._optimizers, saved, strict=True):
            optimizer.load_state_dict(state)
