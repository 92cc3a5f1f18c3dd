"""Language modelling: each output predicts the next token."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from automl.errors import InputError
from automl.models.huggingface import is_language_model
from automl.runs.result import MetricInfo
from automl.task.classification import Binary, Classification, classification, labels_are_the_inputs
from automl.task.kind import TaskKind, Trial
from automl.task.objective import Metric, SumMetric

_PERPLEXITY = MetricInfo(
    name="perplexity",
    higher_is_better=False,
    is_share=False,
    meaning="How many tokens a language model is in effect choosing among.",
)


@dataclass(frozen=True)
class Perplexity(Classification):
    """A language model's perplexity: e to the mean cross-entropy of all tokens."""

    metric = _PERPLEXITY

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
    if (found := classification(trial)) is None:
        return None
    if found.labels == "none" or isinstance(found, Binary):
        raise InputError("Perplexity needs tokens as labels. Give the input's ids as labels.")
    return Perplexity(**asdict(found))


def _recognises(model: nn.Module, score: str) -> bool:
    return score == "perplexity" or (score == "auto" and is_language_model(model))


TASK = TaskKind(language, (_PERPLEXITY,), _recognises, targets="other")
