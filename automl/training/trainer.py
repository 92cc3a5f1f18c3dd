"""The inner training loop: gradient steps on one model."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from automl.analysis.layers import BatchNorm
from automl.config.section import number
from automl.data.batch import run_model
from automl.errors import InputError
from automl.models.attachments import TrainingStep, attachments_of
from automl.models.calling import call_with
from automl.models.constants import constant_modules, constants_of
from automl.models.precision import widen
from automl.models.torch_state import autocast, seeded
from automl.task.objective import Objective
from automl.training import recovery
from automl.training.batches import DistillationBatch
from automl.training.initialisation import warm_up
from automl.training.process_group import ProcessGroup
from automl.training.recipe import Recipe
from automl.training.scales import TunedScales

Watcher = Callable[[int, Callable[..., Any]], None]
"""Is given each step's number, and a function that runs the model as that step sees it."""

_ALONE = ProcessGroup()
_SCALER, _SCALER_KEYS = "scaler/", ("scale", "_growth_tracker")


class Trainer:
    """Trains one model in place, with distillation and its attachments' rules and penalties.

    Its randomness depends only on the step, so it can stop anywhere and go on from `state`.
    """

    losses: Tensor
    """After `train`, a row for each of its steps: the loss, and the attachments' penalty."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        recipe: Recipe,
        steps: int,
        device: torch.device,
        is_mixed: bool = True,
    ) -> None:
        """With `is_mixed`, forward passes run in the recipe's precision."""
        self._model, self._objective, self._recipe = model, objective, recipe
        self._steps, self._device, self._dtype = steps, device, recipe.precision(device, is_mixed)
        at_once = recipe.settings.batch_size // recipe.settings.micro_batches
        if at_once == 1 and any(isinstance(m, nn.BatchNorm1d) for m in model.modules()):
            raise InputError("Batch norms cannot train on one sample. Raise finetune.batch_size.")
        self._attachments = attachments_of(model)
        if recipe.tunes_scales:
            scaled = (each for each in self._attachments if each.has_scales)
            self._attachments = [TunedScales(each, model, self._dtype) for each in scaled]
        else:
            widen(model)
        constants = set(constants_of(model))
        tables = recovery.tables_of(model) if recipe.recovers else ()
        for name, parameter in model.named_parameters():
            stays = name in constants or id(parameter) in tables or recipe.tunes_scales
            parameter.requires_grad_(parameter.is_floating_point() and not stays)
        own = [tensor for each in self._attachments for tensor in each.trained_tensors(model)]
        self._clipped = [*model.parameters(), *own]
        moved = [] if recipe.tunes_scales else list(model.parameters())
        self._optimizers = [recipe.optimizer(moved, own, device)]
        gates = [(list(each.gates(model)), each.gate_lr(steps)) for each in self._attachments]
        if groups := [{"params": tensors, "lr": lr} for tensors, lr in gates if tensors]:
            self._optimizers.append(torch.optim.Adam(groups, fused=device.type == "cuda"))
        self._trained = [*self._clipped, *(tensor for tensors, _ in gates for tensor in tensors)]
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def train(
        self,
        training_batches: Iterable[DistillationBatch],
        first_step: int,
        *,
        lr_scale: float = 1.0,
        process_group: ProcessGroup = _ALONE,
        watcher: Watcher | None = None,
    ) -> Tensor:
        """Takes a step on each batch. The mean loss stays on the device: reading it waits."""
        # Recovery fits the function that is delivered: no dropout, and the norms' own statistics.
        self._model.train(not self._recipe.recovers)
        constants = set(constant_modules(self._model))
        for name, module in self._model.named_modules():
            if name in constants and isinstance(module, BatchNorm):
                module.eval()
            elif isinstance(module, nn.RNNBase):
                module.train()  # cuDNN has no backward pass otherwise.
        for attachment in self._attachments:
            attachment.begin_training(self._model)
        if first_step == 0 and self._recipe.warm_start:
            warm_up(self._model, self._recipe.warm_start, whole=self._recipe.compressed)
        # Fused optimisers fail on a tensor whose first gradient comes later than the others'.
        for tensor in self._trained:
            tensor.grad = torch.zeros_like(tensor) if tensor.requires_grad else None
        losses = []
        for step, training_batch in enumerate(training_batches, first_step):
            for group in self._optimizers[0].param_groups:
                group["lr"] = lr_scale * group.get("scale", 1) * self._recipe.lr(step, self._steps)
            with self._seeded(step), torch.enable_grad():
                losses.append(self._take_gradients(step, training_batch, process_group, watcher))
                process_group.average(
                    [each.grad for each in self._trained if each.grad is not None]
                )
                self._update()
        for attachment in self._attachments:
            attachment.end_training(self._model)
        self._model.eval()
        self.losses = torch.stack(losses) if losses else torch.zeros(0, 2, device=self._device)
        process_group.average([self.losses])
        return self.losses[:, 0].sum() / max(len(losses), 1)

    def _seeded(self, *place: int) -> AbstractContextManager[None]:
        """Noise depends only on the step, so it does not matter where a training was stopped."""
        seed = np.random.SeedSequence([self._recipe.settings.seed, *place]).generate_state(1)
        return seeded(int(seed[0]), self._device)

    def _take_gradients(
        self,
        step: int,
        training_batch: DistillationBatch,
        process_group: ProcessGroup,
        watcher: Watcher | None,
    ) -> Tensor:
        """Returns the loss and the penalty."""
        # A candidate's short training passes through the phases of the full one.
        full = max(number(self._recipe.settings.steps), self._steps)
        progress = TrainingStep(step * full // self._steps, full)
        self._freeze_norms(progress.step)
        stand_ins: dict[str, Tensor] = {}
        for attachment in self._attachments:
            comes_later = self._recipe.recovers and attachment.is_fine
            now = TrainingStep(-1, full) if comes_later else progress
            stand_ins |= attachment.at_step(self._model, now, stand_ins)

        def forward(*args: Any, **kwargs: Any) -> Any:
            with autocast(self._device, self._dtype):
                return call_with(self._model, stand_ins, args, kwargs)

        def add_gradients(part: DistillationBatch, is_last: bool) -> Tensor:
            recording = recovery.recorded_states(self._model, self._recipe.hidden)
            with process_group.sharing_norms(), recording as states:
                outputs = run_model(forward, part.batch.inputs)
            is_shorter = recovery.may_lose_tokens(self._model)
            hidden = recovery.hidden_loss(states, part.states, part.batch, loses_tokens=is_shorter)
            loss = self._loss(outputs, part) + recovery.HIDDEN_WEIGHT * hidden
            loss = loss * (len(part.batch) / len(training_batch.batch))
            penalty = self._penalty(progress) if is_last else torch.zeros_like(loss)
            # All parts go back through the stand-ins' graph. A part's own ends with this call.
            self._scaler.scale(loss + penalty).backward(retain_graph=not is_last)
            return torch.stack([loss.detach().float(), penalty.detach().float()])

        if watcher is not None:
            with self._seeded(step):
                watcher(step, forward)
        parts = training_batch.parts(self._recipe.settings.micro_batches)
        # Workers draw the same noise for their weights, but each its own for its samples.
        with self._seeded(step, 1 + process_group.rank):
            return torch.stack([add_gradients(part, part is parts[-1]) for part in parts]).sum(0)

    def _penalty(self, progress: TrainingStep) -> Tensor:
        penalties = [each.penalty(self._model, progress) for each in self._attachments]
        return sum((p for p in penalties if p is not None), torch.zeros((), device=self._device))

    def _update(self) -> None:
        self._scaler.unscale_(self._optimizers[0])
        if (limit := self._recipe.settings.clip) is not None:
            nn.utils.clip_grad_norm_(self._clipped, limit)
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

    def _loss(self, outputs: Any, training_batch: DistillationBatch) -> Tensor:
        recipe, target = self._recipe, training_batch.batch.target
        if training_batch.reference is None:
            return self._objective.loss(outputs, target)
        soft = self._objective.divergence(
            outputs, training_batch.reference, recipe.settings.temperature
        )
        if target is None:
            return soft
        if recipe.label_weight == 0:  # The task may have no loss.
            return recipe.distill * soft
        return recipe.distill * soft + recipe.label_weight * self._objective.loss(outputs, target)

    def state(self) -> dict[str, Tensor]:
        """The optimisers' tensors and, in float16, the loss scale."""
        scaler = self._scaler.state_dict()
        return {_SCALER + key: torch.tensor(scaler[key]) for key in _SCALER_KEYS if scaler} | {
            f"{number}/{index}/{name}": value
            for number, optimizer in enumerate(self._optimizers)
            for index, entries in optimizer.state_dict()["state"].items()
            for name, value in entries.items()
            if isinstance(value, Tensor)
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes what `state` gave, among any other tensors."""
        scaler = {k: tensors[_SCALER + k].item() for k in _SCALER_KEYS if _SCALER + k in tensors}
        self._scaler.load_state_dict(self._scaler.state_dict() | scaler)
        saved = [optimizer.state_dict() for optimizer in self._optimizers]
        for key in (key for key in tensors if key[0].isdigit()):
            number, index, name = key.split("/")
            saved[int(number)]["state"].setdefault(int(index), {})[name] = tensors[key]
        for optimizer, state in zip(self._optimizers, saved, strict=True):
            optimizer.load_state_dict(state)
            # A fused step needs a tensor's state in that tensor's own layout.
            for tensor, entries in optimizer.state.items():
                for name in [name for name in entries if entries[name].shape == tensor.shape]:
                    entries[name] = torch.empty_like(tensor).copy_(entries[name])
