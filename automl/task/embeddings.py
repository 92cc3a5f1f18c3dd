"""Embedding: the model gives one vector for each sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from automl.data.batch import Batch
from automl.errors import InputError
from automl.models.huggingface import is_transformers_model
from automl.models.pooling import EMBEDDING, pooling_of
from automl.runs.result import MetricInfo
from automl.task.kind import TaskKind, Trial
from automl.task.objective import Answer, Metric
from automl.task.outputs import main_output, side_divergence, side_outputs
from automl.task.regression import Regression

NEIGHBOURS = 10
"""How many of each sample's nearest neighbours count, among at least ten times as many samples."""
_ROWS_AT_ONCE = 1024
_TIE = 1e-6
_FEWEST_FOR_PAIRS = 3
_KEPT = MetricInfo(
    name="neighbours kept",
    higher_is_better=True,
    is_share=True,
    meaning="The share of a sample's ten nearest neighbours that the original has too.",
    large_drop=0.3,  # Every change counts, harmful or not.
    counts_answers=False,
    closeness="The mean cosine to the original's vectors",
    changes="Test samples that have another nearest neighbour than before.",
)


@dataclass(frozen=True)
class Embeddings(Regression):
    """Vectors that are compared by their cosine, and scored by the nearest neighbours they keep.

    The original's vectors are the only targets.
    """

    metric = _KEPT
    answer: ClassVar[Answer] = "neighbour"

    def loss(self, outputs: Any, target: Any) -> Tensor:
        """One minus the mean cosine."""
        mine = main_output(outputs)
        if not isinstance(target, Tensor) or target.shape != mine.shape:
            raise InputError(
                "An embedding model has no built-in loss for labels. Set task.loss to a function "
                "of (outputs, target), or learn from the original alone with finetune.distill=1."
            )
        # The same as 1 - cosine, which would round to zero for nearly equal vectors.
        return (_unit(mine) - _unit(target)).square().sum(1).mean() / 2

    def new_metric(self) -> Metric:
        return _NeighboursKept()

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor | None:
        """One minus the correlation between the two models' similarities of pairs of samples.

        Any correlation of the similarities with people's judgements falls by about that share.
        """
        if (count := len(main_output(outputs))) < _FEWEST_FOR_PAIRS:
            return None
        rows, columns = torch.triu_indices(count, count, 1)
        units = (_unit(main_output(each)) for each in (outputs, reference))
        pairs = [(each @ each.T)[rows, columns] for each in units]
        mine, theirs = (functional.normalize(each - each.mean(), dim=0) for each in pairs)
        return (mine - theirs).square().sum() / 2

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        side = side_divergence(outputs, side_outputs(reference))
        return self.loss(outputs, main_output(reference)) + side

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        vectors = _unit(main_output(outputs))
        return (vectors * torch.randn_like(vectors)).sum()


def embedding(trial: Trial) -> Embeddings | None:
    is_pooled = isinstance(trial.outputs, Mapping) and list(trial.outputs) == [EMBEDDING]
    if trial.score != "neighbours" and not (is_pooled and trial.score == "auto"):
        return None
    if (vectors := main_output(trial.outputs)).ndim != 2:
        raise InputError(
            "The neighbours score needs one vector for each sample, and one output of the model "
            f"has shape {list(vectors.shape[1:])}. Set task.pooling, or pool in the model."
        )
    return Embeddings()


@dataclass
class _NeighboursKept:
    """The share of each sample's nearest neighbours in the split that are the original's too."""

    _mine: list[Tensor] = field(default_factory=list)
    _theirs: list[Tensor] = field(default_factory=list)

    def add(self, outputs: Any, target: Tensor, samples: int) -> None:
        self._mine.append(_unit(main_output(outputs)))
        self._theirs.append(_unit(target))

    def result(self) -> float:
        return float(self._shares().mean())

    def left_out(self) -> list[float]:
        shares = self._shares()
        batches = shares.split([len(each) for each in self._mine])
        return [float((shares.sum() - b.sum()) / (len(shares) - len(b))) for b in batches]

    def _shares(self) -> Tensor:
        mine, theirs = torch.cat(self._mine), torch.cat(self._theirs)
        count = min(max(len(mine) // NEIGHBOURS, 1), NEIGHBOURS)
        shares = []
        for rows in torch.arange(len(mine), device=mine.device).split(_ROWS_AT_ONCE):
            now, before = (
                (each[rows] @ each.T).scatter(1, rows.unsqueeze(1), -2.0) for each in (mine, theirs)
            )
            # Repeated texts tie, and any of them is as near as the last of the neighbours.
            least = before.topk(count).values[:, -1:] - _TIE
            shares.append((before.gather(1, now.topk(count).indices) >= least).double().mean(1))
        return torch.cat(shares)


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.float(), dim=1)


def _recognises(model: nn.Module, score: str) -> bool:
    return score == "neighbours" or (is_transformers_model(model) and bool(pooling_of(model)))


TASK = TaskKind(embedding, (_KEPT,), _recognises, targets="none")
