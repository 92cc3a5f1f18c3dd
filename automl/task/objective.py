"""How outputs are trained, scored and compared with the original model's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from automl.config.task import SCORES, TaskSettings
from automl.data.batch import Batch
from automl.errors import InputError
from automl.task.outputs import (
    main_output,
    mean_square,
    side_divergence,
    side_outputs,
    stored_output,
)
from automl.task.top_logits import (
    HIGHEST_TEMPERATURE,
    MANY_CLASSES,
    TokenReference,
    log_probabilities,
    token_divergence,
    tokens_per_chunk,
    top_classes,
)

NO_LABEL = -100
TEMPERATURE = 2.0
"""Of every divergence that guides a search. At 1, the few samples near a class boundary decide."""
_TEMPERATURES = (1.0, 0.7, 1.4, 2.0, 2.8, 4.0)
"""None is far below 1, where a model that is right on all its few samples would send it."""
_MARGIN_SCALE = 0.5
_MIN_PROBABILITY = 1e-30


class Trial(NamedTuple):
    """A model's outputs on a few samples, by which each task tells whether the job is its own."""

    outputs: Any
    labelled: Batch
    """It may have more samples than the outputs do."""
    settings: TaskSettings
    samples: int

    @property
    def score(self) -> str:
        """The built-in score that the job names, or else `auto`."""
        return self.settings.score if self.settings.score in SCORES else "auto"


Answer = Literal["class", "value", "neighbour"] | None
"""What a report compares with the original's for each sample. Neighbours need no labels."""


class Metric(Protocol):
    """A score that is accumulated over the batches of a split."""

    def add(self, outputs: Any, target: Any, samples: int) -> None: ...

    def result(self) -> float: ...

    def left_out(self) -> list[float]:
        """The result without each batch in turn, from which its sampling error follows."""


@dataclass
class SumMetric:
    """A metric computed from sums over the samples, which stay on the device until the end."""

    measure: Callable[[Any, Any, int], Tensor]
    conclude: Callable[[Tensor], Tensor] = lambda sums: sums[0] / sums[1]
    _sums: list[Tensor] = field(default_factory=list)

    def add(self, outputs: Any, target: Any, samples: int) -> None:
        self._sums.append(self.measure(outputs, target, samples).double())

    def result(self) -> float:
        return float(self.conclude(torch.stack(self._sums).sum(0)))

    def left_out(self) -> list[float]:
        sums = torch.stack(self._sums)
        return torch.stack([self.conclude(rest) for rest in sums.sum(0) - sums]).tolist()


class Objective(Protocol):
    """A task's loss, its score, and the divergence of outputs from the original model's.

    Losses and divergences are means over a batch, as tensors left on their device.
    """

    @property
    def metric(self) -> str: ...

    @property
    def higher_is_better(self) -> bool: ...

    @property
    def is_share(self) -> bool:
        """Whether the score lies between 0 and 1."""

    @property
    def answer(self) -> Answer:
        """What kind of answer `stand_in_target` gives, if it is a tensor."""

    def check_target(self, target: Any) -> None:
        """Raises InputError for labels that the model cannot give."""

    def reference(self, outputs: Any, batch: Batch, temperature: float = 1.0) -> Any:
        """What to keep of the original's outputs, for `stand_in_target` and `divergence`.

        It is the outputs themselves, or for a language model a `TokenReference`, which holds for
        this temperature only. Both methods also take the outputs in full, padding and all.
        """

    def stand_in_target(self, reference: Any) -> Any:
        """What takes the place of a label in unlabelled data."""

    def loss(self, outputs: Any, target: Any) -> Tensor: ...

    def new_metric(self) -> Metric:
        """An empty metric, which gives the score of all the batches added to it."""

    def smooth_score(self, outputs: Any, target: Any) -> Tensor | None:
        """An estimate of the score that moves with every small change, where there is one."""

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor | None:
        """What the outputs are expected to lose against the original's, by the two alone.

        It is in points of a score that is a share, and else a share of the score. It is far
        steadier than a difference of scores. None where the task has no such estimate.
        """

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor: ...

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        """A sum whose gradient is random, with the divergence's curvature as its covariance.

        Given the batch, it leaves out a language model's padding.
        """


@dataclass(frozen=True)
class Classification:
    """Class logits, with cross-entropy, top-k accuracy and KL divergence."""

    classes: int
    axis: int = 1
    labels: Literal["indices", "one-hot", "none"] = "indices"
    gives_probabilities: bool = False
    """Whether the model ends in a softmax or a sigmoid."""
    ignored: int = NO_LABEL
    top: int = 1
    shifts: bool = False
    """Whether the labels are the inputs themselves, so that each output predicts the next."""
    overconfidence: float = 1.0
    """The temperature at which the original's probabilities match how often it is right."""

    higher_is_better = is_share = True
    answer: ClassVar[Answer] = "class"

    @property
    def metric(self) -> str:
        if self.labels == "none":
            return "agreement" if self.top == 1 else f"top{self.top} agreement"
        return f"top{self.top}"

    def check_target(self, target: Tensor) -> None:
        known = target[(target != self.ignored) & (target != NO_LABEL)]
        lowest, highest = (int(known.min()), int(known.max())) if len(known) else (0, 0)
        if lowest < 0 or highest >= self.classes:
            raise InputError(
                f"The data has labels from {lowest} to {highest} but the model has {self.classes} "
                "outputs. Check that the data belongs to this model and that labels start at 0. "
                "A label that means 'unknown' goes in task.ignore_label."
            )

    def reference(self, outputs: Any, batch: Batch, temperature: float = 1.0) -> Any:
        real, indices = self._real_tokens(outputs, batch), None
        if real is None and not self._is_large:
            return outputs
        chunks, shape = self._token_chunks(outputs), stored_output(outputs).shape[:2]
        if self._is_large and temperature <= HIGHEST_TEMPERATURE:
            kept, indices = (t.unflatten(0, shape) for t in top_classes(chunks, temperature))
        else:
            every = [log_probabilities(logits, None, temperature) for logits in chunks]
            kept = torch.cat(every).unflatten(0, shape)
        return TokenReference(kept, indices, real, tuple(side_outputs(outputs)), temperature)

    def stand_in_target(self, reference: Any) -> Tensor:
        if isinstance(reference, TokenReference):
            return reference.best_classes()
        if not self._is_large:
            return self._logits(reference).argmax(1)
        best = torch.cat([logits.argmax(1) for logits in self._token_chunks(reference)])
        return best.unflatten(0, stored_output(reference).shape[:2])

    def loss(self, outputs: Any, target: Tensor) -> Tensor:
        total, count = self._cross_entropy(outputs, target)
        return total / count.clamp_min(1)

    def new_metric(self) -> Metric:
        return SumMetric(self._correct_counts)

    def smooth_score(self, outputs: Any, target: Tensor) -> Tensor | None:
        total, count = self._summed(self._soft_correct, outputs, target)
        return total / count.clamp_min(1)

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor | None:
        """Half the KL divergence, between probabilities that are as sure as they are right.

        Noise of variance v in the margin between two classes changes the answers near their
        boundary, and loses v / 4 times the margins' density there. Its divergence is twice that.
        With more classes the divergence also counts those that change no answer, so this runs high.
        Leaving those out is exact, but a hundred samples then miss the few that lose most.
        """
        temperature = 1.0 if isinstance(reference, TokenReference) else self.overconfidence
        return self.divergence(outputs, reference, temperature) / temperature**2 / 2

    def calibrated(self, labelled: Iterable[tuple[Any, Tensor]]) -> Self:
        """With the `overconfidence` that best fits these outputs of the original and their labels.

        This is temperature scaling (Guo et al., 2017).
        """
        if self._is_large:
            return self
        losses = torch.zeros(len(_TEMPERATURES), dtype=torch.float64)
        for outputs, target in labelled:
            if isinstance(outputs, TokenReference):
                return self
            logits, indices = self._logits(outputs), self._indices(target)
            each = [_total_cross_entropy(logits / t, indices) for t in _TEMPERATURES]
            losses += torch.stack(each).cpu()
        return replace(self, overconfidence=_TEMPERATURES[int(losses.argmin())])

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        if isinstance(reference, TokenReference):
            size = tokens_per_chunk(stored_output(outputs))
            main = token_divergence(self._token_chunks(outputs), size, reference)
            return main + side_divergence(outputs, reference.side_outputs)
        if self._is_large:
            pairs = zip(self._token_chunks(outputs), self._token_chunks(reference), strict=True)
            main = torch.cat([_kl(mine, theirs, temperature) for mine, theirs in pairs])
        else:
            main = _kl(self._logits(outputs), self._logits(reference), temperature)
        return main.mean() * temperature**2 + side_divergence(outputs, side_outputs(reference))

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        real = None if batch is None else self._real_tokens(outputs, batch)
        if real is None and not self._is_large:
            return _noisy_kl(self._logits(outputs)).sum()
        each = torch.cat([_noisy_kl(logits).sum(1) for logits in self._token_chunks(outputs)])
        return (each if real is None else each.where(real.flatten(), 0)).sum()

    def _correct_counts(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        return self._summed(self._correct, outputs, target)

    def _cross_entropy(self, outputs: Any, target: Tensor, samples: int = 0) -> Tensor:
        return self._summed(_total_cross_entropy, outputs, target)

    def _correct(self, logits: Tensor, indices: Tensor) -> Tensor:
        best = logits.argmax(1, keepdim=True) if self.top == 1 else logits.topk(self.top, 1).indices
        return (best == indices.unsqueeze(1)).sum()

    def _soft_correct(self, logits: Tensor, indices: Tensor) -> Tensor:
        index, known = indices.unsqueeze(1).clamp_min(0), indices.unsqueeze(1) != NO_LABEL
        rivals = logits.scatter(1, index, -torch.inf).topk(self.top, 1).values
        margin = logits.gather(1, index) - rivals.amin(1, keepdim=True)
        return (torch.sigmoid(margin / _MARGIN_SCALE) * known).sum()

    def _summed(
        self, measure: Callable[[Tensor, Tensor], Tensor], outputs: Any, target: Tensor
    ) -> Tensor:
        """The sum of `measure(logits, labels)`, and how many labels it is over."""
        indices = self._indices(target)
        if self._is_large:
            labels = indices.flatten().split(tokens_per_chunk(stored_output(outputs)))
            total = torch.stack(list(map(measure, self._token_chunks(outputs), labels))).sum()
        else:
            total = measure(self._logits(outputs), indices)
        return torch.stack([total, (indices != NO_LABEL).sum()])

    @property
    def _is_large(self) -> bool:
        """Whether the outputs are [sample, token, class], with a vocabulary's worth of classes."""
        return self.axis == 2 and self.classes >= MANY_CLASSES

    def _real_tokens(self, outputs: Any, batch: Batch) -> Tensor | None:
        # A translator's mask may have its outputs' shape too, and yet be about another text.
        mask = batch.token_mask if self.shifts and self.axis == 2 else None
        return mask if mask is not None and mask.shape == stored_output(outputs).shape[:2] else None

    def _token_chunks(self, outputs: Any) -> Iterator[Tensor]:
        """[token, class] logits, a few tokens at a time, as they lie in memory."""
        values = stored_output(outputs)
        for chunk in values.flatten(0, 1).split(tokens_per_chunk(values)):
            yield self._as_logits(chunk.float())

    def _logits(self, outputs: Any) -> Tensor:
        return self._as_logits(main_output(outputs).movedim(self.axis, 1))

    def _as_logits(self, values: Tensor) -> Tensor:
        return values.clamp_min(_MIN_PROBABILITY).log() if self.gives_probabilities else values

    def _indices(self, target: Tensor) -> Tensor:
        if self.labels == "one-hot":
            return target.float().argmax(1)
        indices = target.long().masked_fill(target == self.ignored, NO_LABEL)
        return functional.pad(indices[:, 1:], (0, 1), value=NO_LABEL) if self.shifts else indices


@dataclass(frozen=True)
class Binary(Classification):
    """Binary or multi-label classification: a yes or no for each output, scored by accuracy."""

    classes: int = 2

    @property
    def metric(self) -> str:
        return "accuracy"

    def _logits(self, outputs: Any) -> Tensor:
        values = main_output(outputs).reshape(-1, 1)
        return functional.pad(values.logit(1e-7) if self.gives_probabilities else values, (1, 0))

    def _indices(self, target: Tensor) -> Tensor:
        return super()._indices(target).flatten()


@dataclass(frozen=True)
class Regression:
    """Real-valued outputs, scored by their mean squared error."""

    higher_is_better = is_share = False
    answer: ClassVar[Answer] = "value"

    @property
    def metric(self) -> str:
        return "mse"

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
        return self.loss(outputs, wanted) + mean_square(wanted) * side

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        return noisy_squared_error(main_output(outputs))

    def _sample_scores(self, outputs: Any, target: Tensor, samples: int) -> Tensor:
        mean = self.loss(outputs, target)
        return torch.stack([mean, torch.ones_like(mean)]).double() * samples

    def _errors(self, outputs: Any, target: Tensor) -> Tensor:
        prediction = main_output(outputs)
        return prediction - target.float().reshape(prediction.shape)


def noisy_squared_error(output: Tensor) -> Tensor:
    """`Objective.noisy_loss` for a squared error relative to the output's mean square."""
    scale = (mean_square(output) * max(output.shape[1:].numel(), 1)).rsqrt()
    return (output * torch.randn_like(output)).sum() * scale


def _total_cross_entropy(logits: Tensor, indices: Tensor) -> Tensor:
    rows = logits.movedim(1, -1).flatten(0, -2)
    return functional.cross_entropy(rows, indices.flatten(), reduction="sum")


def _kl(logits: Tensor, reference: Tensor, temperature: float) -> Tensor:
    mine, theirs = (functional.log_softmax(each / temperature, 1) for each in (logits, reference))
    return (theirs.exp() * (theirs - mine)).sum(1)


def _noisy_kl(logits: Tensor) -> Tensor:
    probabilities = functional.softmax(logits.detach() / TEMPERATURE, 1)
    noise = probabilities.sqrt() * torch.randn_like(probabilities)
    return logits * (noise - probabilities * noise.sum(1, keepdim=True))
