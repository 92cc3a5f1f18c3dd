"""A model and its data, checked against each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar, cast

import torch
from torch import nn

from automl.config.schema import Job
from automl.config.task import SCORES, TaskSettings
from automl.data.batch import Batch, briefly, run_model, tensors_in
from automl.data.loading import Data
from automl.data.splits import Split, skim
from automl.errors import AutomlError, InputError
from automl.models.precision import is_large, make_working
from automl.models.seq2seq import (
    DECODER_IDS,
    encoder_inputs,
    generates,
    most_positions,
    written_lengths,
)
from automl.models.torch_state import channels_last
from automl.task.choosing import choose_objective
from automl.task.kind import Trial
from automl.task.objective import Objective
from automl.task.outputs import main_output
from automl.task.randomness import randomness_warning
from automl.task.user_objective import UserObjective

_TRIAL_SAMPLES = 8
_TYPICAL_SAMPLES = 64
_LABEL_BYTES = 64 * 2**20
_TOKENS_FOR_A_STEP = 8
"""A decoder's step waits for its weights, for about as long as so many tokens take in one pass."""
_SAMPLE_BYTES = 512 * 2**20
_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class Task:
    """A model, its data and its objective, checked against each other."""

    model: nn.Module
    data: Data
    objective: Objective
    example: Batch
    accepts_channels_last: bool
    _facts: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def once(self, measure: Callable[[nn.Module, Batch], _Fact]) -> _Fact:
        """What `measure` finds of the model on the example. It runs only the first time."""
        if measure not in self._facts:
            self._facts[measure] = measure(self.model, self.example)
        return cast(_Fact, self._facts[measure])

    @cached_property
    def randomness_warning(self) -> str | None:
        return randomness_warning(self.model, self.once(briefly))

    def draw(self, split: Split, wanted: int) -> Batch:
        """Up to `wanted` random samples, decoded; fewer where they would fill the memory."""
        if self.data.label_problem:
            raise InputError(self.data.label_problem)
        affordable = max(_SAMPLE_BYTES * len(self.example) // self.example.nbytes, 2)
        batch = split.batch(range(min(wanted, len(split), affordable)))
        self._check(batch)
        return batch

    def typical_input(self, job: Job) -> Batch:
        """What to time the model on: the example, with texts at their usual length.

        That is the mean of the longest in each timed batch, unless the files take only one length.
        """
        inputs = self.example.inputs
        if generates(self.model) and isinstance(inputs, Mapping) and DECODER_IDS in inputs:
            return self._like_generating()
        if not (
            job.export.free_axes and isinstance(inputs, Mapping) and "attention_mask" in inputs
        ):
            return self.example
        samples = Batch(self.draw(self.data.calibration, _TYPICAL_SAMPLES).inputs)
        if (mask := samples.token_mask) is None:
            return self.example
        lengths = mask.sum(1)
        length = round(fmean(int(each.max()) for each in lengths.split(job.latency.batch_size)))
        longest = int(lengths.argmax())
        real = mask[longest].nonzero().flatten()[: max(length, 2)]
        return samples.select([longest] * 2).map(
            lambda each: each[:, real] if each.shape[1:2] == mask.shape[1:] else each
        )

    def _like_generating(self) -> Batch:
        """The example, with so many tokens that one pass takes about as long as generating."""
        ids = self.draw(self.data.calibration, _TRIAL_SAMPLES).inputs[DECODER_IDS]
        length = round(_TOKENS_FOR_A_STEP * float(written_lengths(ids).float().mean()))
        ids = self.example.inputs[DECODER_IDS][:, :1]
        ids = ids.repeat(1, min(length, most_positions(self.model) or length))
        return Batch(encoder_inputs(self.example.inputs) | {DECODER_IDS: ids})

    def verify(self, split: Split, rows: Sequence[int], size: int, *, decode: bool) -> None:
        """Raises for a bad sample or label among these. It holds `size` of them at a time."""
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            self._check(split.batch(some) if decode else skim(split, some))

    def _check(self, batch: Batch) -> None:
        _require_finite(batch)
        if batch.target is not None:
            self.objective.check_target(batch.target)


@torch.no_grad()
def make_task(
    model: nn.Module, data: Data, settings: TaskSettings, code: Mapping[str, Any]
) -> Task:
    """Builds the task and tries a batch, so that a mismatch fails here and not on a worker."""
    count = len(data.calibration)
    affordable = max(_LABEL_BYTES // max(data.calibration.batch([0]).nbytes, 1), 2)
    rows = range(min(data.label_samples, affordable))
    labelled = data.calibration.batch([row % count for row in rows])
    _require_finite(labelled)
    tried = 2 if is_large(model) or affordable < _TRIAL_SAMPLES * 2 else _TRIAL_SAMPLES
    trial, given = (labelled.slice(0, tried).map(torch.clone) for _ in range(2))
    make_working(model)
    try:
        outputs = run_model(model, given.inputs)
    except AutomlError:
        raise
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(trial.inputs))
        raise InputError(
            f"The model fails on a batch of the data (shape {shapes}): {error}. "
            "Check the inputs' size, channel order and type against what the model expects."
        ) from error
    if not all(map(torch.equal, tensors_in(given.inputs), tensors_in(trial.inputs))):
        model.register_forward_pre_hook(_copy_inputs, with_kwargs=True)
    classes = data.preprocessing.get("classes") or ()
    objective = choose_objective(
        Trial(model, outputs, labelled, settings, len(trial), data.tokenizer, classes), code
    )
    prediction = main_output(outputs)
    if not prediction.isfinite().all():
        raise InputError(
            "The model's outputs on this data are NaN or infinite, so its loss would be NaN. "
            "Check the weights, and data.mean and data.std."
        )
    if objective.answer == "neighbour" and settings.score in SCORES:
        data, trial = data.without_labels(), Batch(trial.inputs)
    if isinstance(objective, UserObjective):
        _try_users_code(objective, outputs, trial)
    return Task(
        model,
        data,
        objective,
        example=trial.slice(0, 2).map(torch.clone),
        accepts_channels_last=_accepts_channels_last(model, trial, prediction),
    )


def _try_users_code(objective: UserObjective, outputs: Any, trial: Batch) -> None:
    target = objective.stand_in_target(outputs) if trial.target is None else trial.target
    metric = objective.new_metric()
    metric.add(outputs, target, len(trial))
    metric.result()
    objective.divergence(outputs, outputs)
    if objective.own_loss is None or trial.target is None:
        return
    with torch.enable_grad():
        tracked = Batch(outputs).map(lambda t: t.clone().requires_grad_(t.is_floating_point()))
        if not objective.loss(tracked.inputs, target).requires_grad:
            raise InputError("task.loss has no gradient. Return a tensor, without .item().")


def _copy_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """For a model that changes its inputs in place, which would spoil samples that are kept."""
    return Batch((args, kwargs)).map(torch.clone).inputs


def _require_finite(batch: Batch) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors_in((batch.inputs, batch.target))):
        raise InputError(
            "The data holds NaN or infinite values, so the loss would be NaN. "
            "Remove or fill in those samples."
        )


def _accepts_channels_last(model: nn.Module, trial: Batch, expected: torch.Tensor) -> bool:
    if all(each.ndim != 4 for each in tensors_in(trial.inputs)):
        return False
    try:
        actual = main_output(run_model(model, trial.map(channels_last).inputs))
    except RuntimeError:  # Typically a .view() that needs the usual layout.
        return False
    if actual.shape != expected.shape or not expected.numel():
        return False
    return bool((actual - expected).abs().max() <= 1e-3 * expected.abs().max())
