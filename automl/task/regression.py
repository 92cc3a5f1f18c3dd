"""Regression: real-valued outputs. It takes the jobs that no other task does."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from automl.data.batch import Batch
from automl.runs.result import MetricInfo
from automl.task.kind import TaskKind, Trial, mismatch
from automl.task.objective import Answer, Metric, SumMetric, noisy_squared_error
from automl.task.outputs import (
    main_output,
    mean_square,
    side_divergence,
    side_outputs,
)

_MSE = MetricInfo(name="mse", higher_is_better=False, is_share=False, meaning="Mean squared error.")


@dataclass(frozen=True)
class Regression:
    """Real-valued outputs, scored by their mean squared error."""

    metric: ClassVar[MetricInfo] = _MSE
    answer: ClassVar[Answer] = "value"

    def check_target(self, target: Any) -> None:
        """Any number will do."""

    def reference(self, outputs: Any, batch: Batch, temperature: float = 1.0) -> Any:
        return outputs

    def stand_in_target(self, reference: Any) -> Tensor:
        return main_output(reference)

    def loss(self, outputs: Any, target: Tensor) -> Tensor:
        return self._errors(outputs, target).square().mean()

    def new_metric(self) -> Metric:
        return SumMetric(self._sample_scores)

    def smooth_score(self, outputs: Any, target: Any) -> Tensor | None:
        return None

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor | None:
        """The share of the original's variance that is lost. Labels give a steady score too."""
        if has_labels:
            return None
        wanted = main_output(reference).float()
        return (main_output(outputs) - wanted).square().mean() / mean_square(wanted - wanted.mean())

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        wanted = main_output(reference)
        side = side_divergence(outputs, side_outputs(reference))
        # Not `loss`, which a task may change to suit its labels.
        return self._errors(outputs, wanted).square().mean() + mean_square(wanted) * side

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        return noisy_squared_error(main_output(outputs))

    def _sample_scores(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        mean = self.loss(outputs, target)
        return torch.stack([mean, torch.ones_like(mean)]).double() * samples

    def _errors(self, outputs: Any, target: Tensor) -> Tensor:
        prediction = main_output(outputs)
        return prediction - target.float().reshape(prediction.shape)


def regression(trial: Trial) -> Regression:
    outputs, target = trial.tensors()
    if target is not None and target.shape[1:].numel() != outputs.shape[1:].numel():
        raise mismatch(outputs, target, f"{trial.score} needs targets of the outputs' shape.")
    return Regression()


TASK = TaskKind(regression, (_MSE,), lambda model, score: score == "mse", targets="values")
