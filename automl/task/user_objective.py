"""A user's own loss, score and divergence. What they leave out stays as it is built in."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from automl.data.batch import Batch, tensors_in
from automl.errors import InputError
from automl.models.user_code import blamed_on_input
from automl.runs.result import MetricInfo
from automl.task.objective import Answer, Metric, Objective, SumMetric
from automl.task.outputs import main_output, mean_square, side_outputs
from automl.task.regression import Regression

Compare = Callable[[Any, Any], Any]
_HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Unscored(Regression):
    """The base objective for outputs and labels that no built-in score fits."""

    def loss(self, outputs: Any, target: Any) -> Tensor:
        raise InputError(
            "No built-in loss fits these outputs and labels. Set task.loss to a function of "
            "(outputs, target), or learn from the original alone with finetune.distill=1."
        )

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        """Each output counts alike, whatever its unit."""
        mine, theirs = ([main_output(each), *side_outputs(each)] for each in (outputs, reference))
        if [each.shape for each in mine] != [each.shape for each in theirs]:
            raise InputError(
                "The shapes of the model's outputs depend on its weights, as decoded boxes do, so "
                "they cannot be compared with the original's. Return the raw outputs and decode "
                "them in task.score, or set task.divergence."
            )
        pairs = zip(mine, theirs, strict=True)
        errors = [(a - b).square().mean() / mean_square(b) for a, b in pairs if b.numel()]
        return sum(errors, mine[0].new_zeros(()))


@dataclass(frozen=True)
class UserObjective:
    """An objective with the user's own score, loss or divergence, and the rest from `base`."""

    base: Objective
    metric: MetricInfo
    own_score: Any = None
    own_loss: Compare | None = None
    own_divergence: Compare | None = None

    @property
    def answer(self) -> Answer:
        return self.base.answer

    def check_target(self, target: Any) -> None:
        if self.own_score is None or self.own_loss is None:
            self.base.check_target(target)

    def reference(self, outputs: Any, batch: Batch, temperature: float = 1.0) -> Any:
        """The user's own code gets the original's outputs in full."""
        stands_in = self.own_score is not None and batch.target is None
        if stands_in or self.own_divergence is not None:
            return outputs
        return self.base.reference(outputs, batch, temperature)

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor | None:
        is_built_in = self.own_score is None
        return self.base.expected_loss(outputs, reference, has_labels) if is_built_in else None

    def stand_in_target(self, reference: Any) -> Any:
        return self.base.stand_in_target(reference) if self.own_score is None else reference

    def loss(self, outputs: Any, target: Any) -> Tensor:
        if self.own_loss is None:
            return self.base.loss(outputs, target)
        return _called("loss", self.own_loss, outputs, target)

    def new_metric(self) -> Metric:
        if self.own_score is None:
            return self.base.new_metric()
        return (
            _Accumulated(self.own_score)
            if accumulates(self.own_score)
            else SumMetric(self._weighted_score)
        )

    def smooth_score(self, outputs: Any, target: Any) -> Tensor | None:
        return self.base.smooth_score(outputs, target) if self.own_score is None else None

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        if self.own_divergence is None:
            return self.base.divergence(outputs, reference, temperature)
        return _called("divergence", self.own_divergence, outputs, reference)

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        return self.base.noisy_loss(outputs, batch)

    def _weighted_score(self, outputs: Any, target: Any, samples: int) -> Tensor:
        mean = _called("score", self.own_score, outputs, target).double()
        return torch.stack([mean, torch.ones_like(mean)]) * samples


def accumulates(score: Any) -> bool:
    """Whether a score has `update` and `compute`, as those of torchmetrics do."""
    return hasattr(score, "update") and hasattr(score, "compute")


class _Accumulated:
    """A metric over a fresh copy of the user's object with `update` and `compute`."""

    def __init__(self, score: Any) -> None:
        with blamed_on_input("Making task.score", "It must need no arguments."):
            self._own = score() if isinstance(score, type) else copy.deepcopy(score)
            if hasattr(self._own, "reset"):
                self._own.reset()

    def add(self, outputs: Any, target: Any, samples: int) -> None:
        with blamed_on_input("task.score's update(outputs, target)", "Check it."):
            _on_device_of(self._own, outputs).update(*_widened(outputs, target))

    def result(self) -> float:
        with blamed_on_input("task.score's compute()", "It must return one number."):
            return float(self._own.compute())

    def left_out(self) -> list[float]:
        """Nothing can be taken out of such an object again."""
        return []


def _widened(*values: Any) -> Any:
    """Autocast leaves outputs in half precision, which many losses and all of NumPy refuse."""
    if not any(each.dtype in _HALVES for each in tensors_in(values)):
        return values
    return Batch(values).map(lambda each: each.float() if each.dtype in _HALVES else each).inputs


def _on_device_of(code: Any, outputs: Any) -> Any:
    """A module's own tensors, such as class weights, have to be where the outputs are."""
    return code.to(tensors_in(outputs)[0].device) if isinstance(code, nn.Module) else code


def _called(name: str, function: Compare, outputs: Any, other: Any) -> Tensor:
    """One number. Values for each sample are averaged, and the named terms of a loss added."""
    second = "reference" if name == "divergence" else "target"
    with blamed_on_input(f"task.{name}(outputs, {second})", "It must return a number."):
        value = _on_device_of(function, outputs)(*_widened(outputs, other))
        terms = value.values() if isinstance(value, dict) and name != "score" else [value]
        device = tensors_in(outputs)[0].device
        return torch.stack([torch.as_tensor(t, device=device).float().mean() for t in terms]).sum()
