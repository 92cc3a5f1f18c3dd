"""Ranking: a cross-encoder gives each pair of a query and a passage one score."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from automl.config.inputs import DataSettings
from automl.data.beir import beir_folder, open_beir
from automl.data.loading import open_path
from automl.data.queries import by_query, in_pairs
from automl.data.splits import DataSource
from automl.errors import InputError
from automl.models.conventions import Conventions
from automl.models.huggingface import has_head
from automl.runs.result import MetricInfo
from automl.task.kind import TaskKind, Trial
from automl.task.objective import Answer, Metric, SumMetric
from automl.task.outputs import main_output
from automl.task.regression import Regression

DEPTH = 10
_CONTENDERS = 3 * DEPTH
_NDCG = MetricInfo(
    name="ndcg@10",
    higher_is_better=True,
    is_share=True,
    meaning="The relevance of a query's first ten passages, as a share of the best order's.",
)
_AGREEMENT = MetricInfo(
    name="ranking agreement",
    higher_is_better=True,
    is_share=True,
    meaning="nDCG@10, where the original's first ten passages are the relevant ones, in its order.",
    large_drop=0.15,  # Every change counts, harmful or not.
)


@dataclass(frozen=True)
class Ranking(Regression):
    """Scores of passages, judged by nDCG as trec_eval has it (Järvelin and Kekäläinen, 2002).

    The metric and the expected loss take one query's passages at a time.
    """

    metric = _NDCG
    answer: ClassVar[Answer] = None

    def check_target(self, target: Tensor) -> None:
        if (target < 0).any():
            raise InputError(
                f"The data has the relevance {target.min().item():g}. Write 0 for an irrelevant "
                "passage and more for a better one, or set task.score=mse."
            )

    def stand_in_target(self, reference: Any) -> Tensor:
        return _discounts(_scores(reference))

    def loss(self, outputs: Any, target: Tensor) -> Tensor:
        """Whether a passage is relevant, as most rerankers are trained."""
        wanted = target.flatten().float().clamp_max(1)
        return functional.binary_cross_entropy_with_logits(_scores(outputs), wanted)

    def new_metric(self) -> Metric:
        return SumMetric(self._sample_scores)

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor:
        """The nDCG that is lost if only the contenders are relevant, by the original's scores.

        Two passages that it scores alike then change places at no cost, as on average they do.
        Counted from a query's worst passage, all the good ones would seem about equally relevant.
        """
        theirs = _scores(reference)
        gains = (theirs - theirs.topk(min(_CONTENDERS, len(theirs))).values[-1]).clamp_min(0)
        return _ndcg(theirs, gains) - _ndcg(_scores(outputs), gains)

    def _sample_scores(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        score = _ndcg(_scores(outputs), target.flatten().float())
        return torch.stack([score, torch.ones_like(score)])


@dataclass(frozen=True)
class RankingAgreement(Ranking):
    """Without labels, a passage is as relevant as the original's ranking makes it prominent."""

    metric = _AGREEMENT


def _scores(outputs: Any) -> Tensor:
    return main_output(outputs).flatten()


def _discounts(scores: Tensor) -> Tensor:
    """The weight of each passage's rank. Passages that tie share their ranks' weights."""
    ranks = torch.arange(len(scores), device=scores.device)
    above = functional.pad(((ranks < DEPTH) / torch.log2(ranks + 2.0)).double().cumsum(0), (1, 0))
    keys = -scores.nan_to_num()
    first, last = (torch.searchsorted(keys.sort().values, keys, side=s) for s in ("left", "right"))
    return ((above[last] - above[first]) / (last - first)).float()


def _ndcg(scores: Tensor, gains: Tensor) -> Tensor:
    """It is 0 where no passage is relevant."""
    return (_discounts(scores) @ gains) / (_discounts(gains) @ gains).clamp_min(1e-12)


def ranking(trial: Trial) -> Ranking | None:
    if trial.labelled.groups is None:
        return None
    return RankingAgreement() if trial.labelled.target is None else Ranking()


def _recognises(model: nn.Module, score: str) -> bool:
    config: Any = getattr(model, "config", None)
    return score == "auto" and has_head(model, "SequenceClassification") and config.num_labels == 1


def _read(path: Path, settings: DataSettings, model: Conventions) -> DataSource:
    if folder := beir_folder(path):
        return open_beir(folder, settings, model)
    # The name of its one output is no class.
    return by_query(open_path(path, settings, replace(model, classes=None)))


TASK = TaskKind(
    ranking,
    (_NDCG, _AGREEMENT),
    _recognises,
    read=_read,
    collated=lambda data, model: in_pairs(data),
)
