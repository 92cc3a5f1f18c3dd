"""Tagging: a class for each word, such as the kind of named entity that it is part of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from automl.data.batch import Batch
from automl.data.tag_schemes import OUTSIDE, Entity, Tagset, entities_in
from automl.data.tagged import open_tagged
from automl.errors import InputError
from automl.models.huggingface import has_head
from automl.runs.result import MetricInfo
from automl.task.classification import Classification, kl, noisy_kl
from automl.task.kind import TaskKind, Trial, mismatch
from automl.task.objective import NO_LABEL, TEMPERATURE, Metric, SumMetric
from automl.task.outputs import main_output

_F1 = MetricInfo(
    name="entity f1",
    higher_is_better=True,
    is_share=True,
    meaning="The harmonic mean of precision and recall. An entity needs its exact words and kind.",
)
_AGREEMENT = MetricInfo(
    name="entity agreement",
    higher_is_better=True,
    is_share=True,
    meaning="Entity F1, where the entities to find are those that the original finds.",
    large_drop=0.15,  # Every change counts, harmful or not.
)
_SPACE_MARKS = ("Ġ", "▁")


@dataclass(frozen=True)
class Tagging(Classification):
    """A class for each word, which is read at its first token. Padding counts nowhere.

    A reference has the original's `logits`, and masks of the `real` tokens and of the `words`.
    """

    axis: int = 2
    inner_tokens: frozenset[int] = field(default=frozenset(), repr=False)
    """Those that start no word. Without labels, they tell where the words are."""

    ignores_padding: ClassVar[bool] = True

    def reference(self, outputs: Any, batch: Batch, temperature: float = 1.0) -> Any:
        logits = main_output(outputs)
        words = real = _real(logits, batch)
        if isinstance(batch.target, Tensor):
            words = self._indices(batch.target.to(real.device)) != NO_LABEL
        elif isinstance(batch.inputs, Mapping) and "input_ids" in batch.inputs:
            ids = batch.inputs["input_ids"].to(real.device)
            words = real & ~torch.isin(ids, ids.new_tensor(list(self.inner_tokens)))
        return {"logits": logits, "real": real, "words": words}

    def stand_in_target(self, reference: Any) -> Tensor:
        return main_output(reference).argmax(2).where(_mask(reference, "words"), NO_LABEL)

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor:
        """The words that are expected to go wrong, as for a classifier, and what they are among."""
        pair = (main_output(each)[_mask(reference, "words")] for each in (outputs, reference))
        wrong = kl(next(pair), next(pair), self.overconfidence).sum() / 2
        return torch.stack([wrong, wrong.new_tensor(self._count(self.stand_in_target(reference)))])

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        """Over all real tokens, as transformers' pipeline also reads those within a word."""
        real = _mask(reference, "real")
        each = kl(main_output(outputs)[real], main_output(reference)[real], temperature)
        return each.mean() * temperature**2

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        logits = main_output(outputs)
        return noisy_kl(logits[_real(logits, batch)], TEMPERATURE).sum()

    def _count(self, target: Tensor) -> int:
        return int((target != NO_LABEL).sum())


@dataclass(frozen=True)
class Entities(Tagging):
    """Tags that mark entities, scored by their F1 (Tjong Kim Sang and De Meulder, 2003).

    A wrong word makes, loses or spoils about one entity, so losses are shares of the entities.
    """

    tags: tuple[str, ...] = (OUTSIDE,)

    @property
    def metric(self) -> MetricInfo:
        return _AGREEMENT if self.labels == "none" else _F1

    def new_metric(self) -> Metric:
        return SumMetric(self._matches, lambda sums: (sums[0] / sums[1]).nan_to_num(1.0))

    def smooth_score(self, outputs: Any, target: Tensor) -> None:
        return None

    def _count(self, target: Tensor) -> int:
        return len(self._entities(target))

    def _matches(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        wanted = self._indices(target)
        best = main_output(outputs).argmax(2).where(wanted != NO_LABEL, NO_LABEL)
        found, true = self._entities(best), self._entities(wanted)
        return torch.tensor([2 * len(found & true), len(found) + len(true)])

    def _entities(self, target: Tensor) -> set[Entity]:
        """An O after each sentence keeps its entities from the next one's."""
        rows = ([self.tags[n] for n in row if n != NO_LABEL] for row in target.tolist())
        return set(entities_in([tag for row in rows for tag in (*row, OUTSIDE)]))


def _real(logits: Tensor, batch: Batch | None) -> Tensor:
    mask = None if batch is None else batch.token_mask
    return (
        torch.ones_like(logits[..., 0], dtype=torch.bool)
        if mask is None
        else mask.to(logits.device)
    )


def _mask(reference: Any, name: str) -> Tensor:
    """Plain outputs have none, and then every token counts."""
    if isinstance(reference, Mapping) and name in reference:
        mask: Tensor = reference[name]
        return mask
    return _real(main_output(reference), None)


def _inner_tokens(tokenizer: Any) -> frozenset[int]:
    """A vocabulary marks either the tokens that follow a space, or those that do not."""
    if tokenizer is None:
        return frozenset()
    vocabulary = tokenizer.get_vocab()
    if 10 * sum(each.startswith(_SPACE_MARKS) for each in vocabulary) > len(vocabulary):
        inner = (e for e in vocabulary if e[:1].islower() and not e.startswith(_SPACE_MARKS))
    else:
        inner = (each for each in vocabulary if each.startswith("##"))
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    return frozenset({*map(vocabulary.get, inner), *special})


def tagging(trial: Trial) -> Tagging | None:
    if not _recognises(trial.model, trial.settings.score):
        return None
    logits, target = trial.tensors()
    if target is not None and target.shape[1:] != logits.shape[1:2]:
        raise mismatch(logits, target, "A tagger needs a label for each token, or -100 for none.")
    config: Any = trial.model.config
    names = trial.classes or [config.id2label[number] for number in range(logits.shape[2])]
    ignored, tagset = trial.settings.ignore_label, Tagset(tuple(names))
    common: dict[str, Any] = {
        "classes": logits.shape[2],
        "labels": "none" if target is None else "indices",
        "ignored": NO_LABEL if ignored is None else ignored,
        "inner_tokens": _inner_tokens(trial.tokenizer) if target is None else frozenset(),
    }
    if not tagset.marks_entities:
        return Tagging(**common)
    if len(names) != logits.shape[2]:
        raise InputError(
            f"data.classes has {len(names)} tags, and the model {logits.shape[2]} outputs. List "
            "one for each, in order."
        )
    entities_in([])  # A missing library is reported before any work.
    return Entities(**common, tags=tuple(tagset.tags))


def _recognises(model: nn.Module, score: str) -> bool:
    return score == "auto" and has_head(model, "TokenClassification")


TASK = TaskKind(tagging, (_F1, _AGREEMENT), _recognises, read=open_tagged)
