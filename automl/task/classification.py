"""Classification: classes, told from values by the shapes of the outputs and the labels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from automl.data.batch import Batch, tensors_in
from automl.errors import InputError
from automl.runs.result import MetricInfo
from automl.task.kind import OWN_SCORE, TaskKind, Trial, mismatch
from automl.task.objective import NO_LABEL, TEMPERATURE, Answer, Metric, SumMetric
from automl.task.outputs import (
    main_output,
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

_TEMPERATURES = (1.0, 0.7, 1.4, 2.0, 2.8, 4.0)
"""None is far below 1, where a model that is right on all its few samples would send it."""
_MARGIN_SCALE = 0.5
_MIN_PROBABILITY = 1e-30
_VOID_PIXEL = 255
_share = partial(MetricInfo, higher_is_better=True, is_share=True)
_TOP = {
    1: _share(name="top1", meaning="The share of samples whose label is the model's first choice."),
    5: _share(
        name="top5",
        meaning="The share of samples whose label is among the model's first five choices.",
    ),
}
# Without labels every change counts, harmful or not.
_AGREEMENT = {
    1: _share(name="agreement", large_drop=0.15),
    5: _share(
        name="top5 agreement",
        large_drop=0.15,
        meaning="The share of samples whose original answer is among the model's first five.",
    ),
}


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

    answer: ClassVar[Answer] = "class"

    @property
    def metric(self) -> MetricInfo:
        return (_AGREEMENT if self.labels == "none" else _TOP)[self.top]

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
            main = torch.cat([kl(mine, theirs, temperature) for mine, theirs in pairs])
        else:
            main = kl(self._logits(outputs), self._logits(reference), temperature)
        return main.mean() * temperature**2 + side_divergence(outputs, side_outputs(reference))

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        real = None if batch is None else self._real_tokens(outputs, batch)
        if real is None and not self._is_large:
            return noisy_kl(self._logits(outputs), TEMPERATURE).sum()
        chunks, temperature = self._token_chunks(outputs), 1.0 if self._is_large else TEMPERATURE
        each = torch.cat([noisy_kl(logits, temperature).sum(1) for logits in chunks])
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
    def metric(self) -> MetricInfo:
        return _share(name="accuracy")

    def _logits(self, outputs: Any) -> Tensor:
        values = main_output(outputs).reshape(-1, 1)
        return functional.pad(values.logit(1e-7) if self.gives_probabilities else values, (1, 0))

    def _indices(self, target: Tensor) -> Tensor:
        return super()._indices(target).flatten()


def classification(trial: Trial) -> Classification | None:
    """None where the outputs are values. Other tasks start from what it finds."""
    (outputs, target), name = trial.tensors(), trial.score
    if name == "mse":
        return None
    ignored = trial.settings.ignore_label
    if target is None:
        found = _without_labels(outputs, name)
    elif target.shape[1:].numel() == outputs.shape[1:].numel():
        found = _for_a_target_per_output(outputs, target, ignored)
    else:
        found = _for_indices(outputs, trial.labelled, name)
    if found is None:
        if name != "auto":
            raise InputError(f"task.score is {name}, and this model and data have no classes.")
        return None
    if name == "top5" and found.classes <= 5:
        raise InputError(f"With {found.classes} classes, top5 is always 100%. Use top1.")
    if ignored is None:
        is_mask = target is not None and target.ndim > 2 and found.classes <= _VOID_PIXEL
        ignored = _VOID_PIXEL if is_mask else NO_LABEL
    return replace(found, ignored=ignored, top=5 if name == "top5" else 1)


def labels_are_the_inputs(labelled: Batch) -> bool:
    target = labelled.target
    if not isinstance(target, Tensor) or target.ndim != 2 or target.is_floating_point():
        return False
    return any(
        each.shape == target.shape and bool(((each == target) | (target == NO_LABEL)).all())
        for each in tensors_in(labelled.inputs)
    )


def _without_labels(outputs: Tensor, name: str) -> Classification | None:
    if outputs.ndim < 2 or (outputs.ndim > 2 and name == "auto"):
        return None
    axis = 2 if outputs.ndim == 3 and name != "miou" else 1
    return _classification(outputs, axis, "none") if outputs.shape[axis] > 1 else None


def _for_indices(outputs: Tensor, labelled: Batch, name: str) -> Classification:
    target = labelled.target
    axes = [
        axis
        for axis in sorted({1, outputs.ndim - 1} - {0})
        if outputs.ndim > 1 and outputs.select(axis, 0).shape[1:] == target.shape[1:]
    ]
    if len(axes) == 2 and (name in ("miou", "perplexity") or labels_are_the_inputs(labelled)):
        axes = axes[:1] if name == "miou" else axes[1:]
    if len(axes) == 1:
        found = _classification(outputs, axes[0], "indices")
        return replace(found, shifts=labels_are_the_inputs(labelled))
    fix = (
        "Either of two axes could be the classes: return [samples, classes] from the model."
        if axes
        else "Give a class index for each set of logits, or targets of the outputs' shape."
    )
    raise mismatch(outputs, target, f"{fix} {OWN_SCORE}")


def _for_a_target_per_output(
    outputs: Tensor, target: Tensor, ignored: int | None
) -> Classification | None:
    is_map = target.ndim > 2
    void = _VOID_PIXEL if is_map and ignored is None else ignored or 0
    values = target.float()  # Bytes cannot be compared with a negative label.
    if not ((values == 0) | (values == 1) | (values == void) | (values == NO_LABEL)).all():
        if is_map and not target.is_floating_point():
            raise InputError(
                "The labels are maps of whole numbers, and the model has one output for each "
                "pixel. For images, set task.score to psnr or mse. Masks must hold 0 and 1, and "
                f"task.ignore_label where unknown. {OWN_SCORE}"
            )
        return None
    if is_map and ignored is None and (values == void).any() and not (values == 1).any():
        raise InputError(
            "The masks hold only 0 and 255, and 255 means 'unknown'. If it marks the object, save "
            "them as 0 and 1; if not, set task.ignore_label=255. For images, set task.score to "
            "psnr or mse."
        )
    if target.ndim == 2 and target.shape[1] > 1 and (target.sum(1) == 1).all():
        return _classification(outputs, 1, "one-hot")
    return Binary(gives_probabilities=_are_probabilities(outputs))


def _classification(outputs: Tensor, axis: int, labels: Any) -> Classification:
    sums_to_one = torch.allclose(outputs.sum(axis), outputs.new_ones(()), atol=1e-3)
    gives_probabilities = sums_to_one and _are_probabilities(outputs)
    return Classification(outputs.shape[axis], axis, labels, gives_probabilities)


def _are_probabilities(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())


def _total_cross_entropy(logits: Tensor, indices: Tensor) -> Tensor:
    rows = logits.movedim(1, -1).flatten(0, -2)
    return functional.cross_entropy(rows, indices.flatten(), reduction="sum")


def kl(logits: Tensor, reference: Tensor, temperature: float) -> Tensor:
    """The KL divergence of each set of logits, which lie along the second axis."""
    mine, theirs = (functional.log_softmax(each / temperature, 1) for each in (logits, reference))
    return (theirs.exp() * (theirs - mine)).sum(1)


def noisy_kl(logits: Tensor, temperature: float) -> Tensor:
    """The terms of `Objective.noisy_loss` for that divergence."""
    probabilities = functional.softmax(logits.detach() / temperature, 1)
    noise = probabilities.sqrt() * torch.randn_like(probabilities)
    return logits * (noise - probabilities * noise.sum(1, keepdim=True))


TASK = TaskKind(
    classification,
    scores=(*_TOP.values(), *_AGREEMENT.values()),
    recognises=lambda model, score: score in ("top1", "top5"),
    targets="classes",
)
