"""Generation: an encoder-decoder writes a text, which is scored by its edits from the wanted one.

The test split is really decoded. All else reads one pass in which the decoder is given its tokens.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from automl.data.batch import Batch
from automl.models.seq2seq import DECODER_IDS, Greedy, generates
from automl.runs.result import MetricInfo
from automl.task.classification import Classification
from automl.task.kind import TaskKind, Trial
from automl.task.objective import NO_LABEL, Answer, Decoder, Metric, SumMetric
from automl.task.outputs import stored_output
from automl.task.top_logits import TokenReference

_TOKEN_ERRORS = MetricInfo(
    name="token error rate",
    higher_is_better=False,
    is_share=True,
    meaning="The edits that turn what the model writes into the wanted text, for each token.",
    large_drop=0.05,
    counts_answers=False,
)


class Written(NamedTuple):
    """The tokens that a model gave for one sample."""

    tokens: Sequence[int]
    is_cut: bool = False
    """Whether they are only the start, as the decoder's inputs had no room for more."""


@dataclass(frozen=True)
class Generation(Classification):
    """Logits for each token that the decoder was given, scored by the token error rate."""

    axis: int = 2
    greedy: Greedy = Greedy((), (), 0)  # noqa: RUF009
    pad: int | None = None
    """The token that fills the decoder's inputs, where they have no stop token before it."""

    answer: ClassVar[Answer] = None

    @property
    def metric(self) -> MetricInfo:
        return _TOKEN_ERRORS

    def new_metric(self) -> Metric:
        return SumMetric(self._errors, lambda sums: sums[0] / sums[1].clamp_min(1))

    def smooth_score(self, outputs: Any, target: Tensor) -> None:
        return None

    def calibrated(self, labelled: Iterable[tuple[Any, Tensor]]) -> Self:
        return self

    def stand_in_target(self, reference: Any) -> Tensor:
        best = super().stand_in_target(reference)
        real = reference.real if isinstance(reference, TokenReference) else None
        return best if real is None else best.where(real, NO_LABEL)

    def decoded(self, outputs: Any, batch: Batch, decoder: Decoder | None) -> list[Written]:
        if decoder is None:
            real = self._real_tokens(outputs, batch)
            best = stored_output(outputs).argmax(2).where(real, NO_LABEL)
            is_cut = real[:, -1] & ~torch.isin(best[:, -1], best.new_tensor(self.greedy.stops))
            return list(map(Written, _rows(best), is_cut.tolist()))
        return [self._generated(batch.slice(n, n + 1), decoder) for n in range(len(batch))]

    def _generated(self, sample: Batch, decoder: Decoder) -> Written:
        """One sample at a time, so that no other's length or range of activations touches it."""
        [tokens] = self.greedy(decoder.steps(sample.inputs), sample.inputs[DECODER_IDS][:, 0])
        return Written(tokens[1:])

    def _real_tokens(self, outputs: Any, batch: Batch) -> Tensor:
        ids = batch.inputs[DECODER_IDS]
        ends = [*self.greedy.stops, *([] if self.pad is None else [self.pad])]
        is_end = torch.isin(ids, ids.new_tensor(ends))
        is_end[:, 0] = False  # Some decoders start from such a token.
        return torch.as_tensor(is_end.cumsum(1) == 0)

    def _errors(self, outputs: Any, target: Any, samples: int) -> Tensor:
        if not (isinstance(outputs, list) and isinstance(outputs[0], Written)):
            outputs = [Written(each) for each in stored_output(outputs).argmax(2).tolist()]
        edits = count = 0
        for written, wanted in zip(outputs, self._wanted(target), strict=True):
            units = self._units(written.tokens)
            wanted = wanted[: len(units)] if written.is_cut else wanted
            edits, count = edits + self._edits(wanted, units), count + len(wanted)
        return torch.tensor([edits, count])

    def _wanted(self, target: Any) -> list[list[Any]]:
        rows = _rows(target) if isinstance(target, Tensor) else [each.tokens for each in target]
        return list(map(self._units, rows))

    def _units(self, tokens: Sequence[int]) -> list[Any]:
        """What is counted: the tokens up to the first stop."""
        ends = (place for place, each in enumerate(tokens) if each in self.greedy.stops)
        return list(tokens[: next(ends, None)])

    def _edits(self, wanted: Sequence[Any], written: Sequence[Any]) -> int:
        """The Levenshtein distance, a row at a time."""
        row = places = np.arange(len(written) + 1)
        for each in wanted:
            kept = np.minimum(row[1:] + 1, row[:-1] + np.not_equal(written, each))
            row = np.minimum.accumulate(np.append(row[0] + 1, kept) - places) + places
        return int(row[-1])


def _rows(tokens: Tensor) -> list[Sequence[int]]:
    return [[each for each in row if each >= 0] for row in tokens.tolist()]


def generation(trial: Trial) -> Generation | None:
    model: Any = trial.model
    inputs, target = trial.labelled.inputs, trial.labelled.target
    is_fed = generates(model) and isinstance(inputs, Mapping) and DECODER_IDS in inputs
    if not is_fed or trial.score != "auto":
        return None
    if target is not None and getattr(target, "shape", None) != inputs[DECODER_IDS].shape:
        return None
    return Generation(
        stored_output(trial.outputs).shape[2],
        labels="none" if target is None else "indices",
        greedy=Greedy.of(model),
        pad=getattr(model.config, "pad_token_id", None),
    )


TASK = TaskKind(generation, (_TOKEN_ERRORS,))
