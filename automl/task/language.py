"""Language modelling: each output predicts the next token."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from automl.errors import InputError
from automl.task.objective import (
    Binary,
    Classification,
    Metric,
    SumMetric,
    Trial,
)
from automl.task.prediction import labels_are_the_inputs, prediction


@dataclass(frozen=True)
class Perplexity(Classification):
    """A language model's perplexity: e to the mean cross-entropy of all tokens."""

    higher_is_better = is_share = False

    @property
    def metric(self) -> str:
        return "perplexity"

    def new_metric(self) -> Metric:
        return SumMetric(self._cross_entropy, lambda sums: (sums[0] / sums[1]).exp())

    def smooth_score(self, outputs: Any, target: Tensor) -> None:
        return None

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor:
        """On the original's own text, the perplexity would rise by e to the divergence."""
        return self.divergence(outputs, reference).expm1()


def language(trial: Trial) -> Perplexity | None:
    is_own = trial.score == "auto" and labels_are_the_inputs(trial.labelled)
    if not (is_own or trial.score == "perplexity"):
        return None
    if not isinstance(found := prediction(trial), Classification):
        return None
    if found.labels == "none" or isinstance(found, Binary):
        raise InputError("Perplexity needs tokens as labels. Give the input's ids as labels.")
    return Perplexity(**asdict(found))
