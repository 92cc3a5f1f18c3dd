"""Everything that a worker needs, sent to it once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn

from automl.analysis.layers import continues_text
from automl.analysis.survey import survey_of
from automl.config.schema import Job
from automl.config.section import number, with_settings
from automl.data.batch import Batch
from automl.data.splits import whole_count
from automl.data.typical import typical_batches
from automl.methods.space import Space
from automl.models.seq2seq import generates
from automl.models.torch_state import channels_last
from automl.task.objective import Objective
from automl.task.task import Task
from automl.training.recipe import Recipe
from automl.workers.effort import left_open, planned_samples

_ACTIVATION_BYTES = 768 * 2**20
"""A method may calibrate on one batch; this bounds that batch's largest tensor."""
_BATCH_BYTES = 96 * 2**20
"""The same for the batches that are scored and calibrated on, whose gradients need many such."""


@dataclass(frozen=True)
class Workload:
    """The job with its model, objective, space and samples: the inputs of every piece of work."""

    job: Job
    model: nn.Module
    objective: Objective
    space: Space
    recipe: Recipe
    example: Batch
    typical: tuple[Batch, ...]
    """What a latency budget is timed on."""
    calibration: Batch
    reward: Batch
    test_samples: int
    activation_bytes: int
    """Of the largest tensor in one sample's forward pass."""
    accepts_channels_last: bool
    open_samples: tuple[str, ...] = ()
    """The sample counts that the job left at `auto`, by their keys."""
    test_kinds: tuple[str, ...] = ()
    """The kind of each test text, where a language model wrote some of them."""

    @property
    def batch_size(self) -> int:
        """For scoring and calibrating: the job's, or as many as memory allows."""
        return min(self.job.samples.batch_size, max(_BATCH_BYTES // self.activation_bytes, 2))

    @property
    def repair_samples(self) -> int:
        """How many of the calibration samples can go through the whole model at once."""
        return min(max(_ACTIVATION_BYTES // self.activation_bytes, 2), len(self.calibration))

    @property
    def sample_counts(self) -> Mapping[str, int]:
        return {
            "calibration": len(self.calibration),
            "screening": min(number(self.job.samples.screening), len(self.reward)),
            "reward": len(self.reward),
            "test": self.test_samples,
        }

    def laid_out(self, batch: Batch) -> Batch:
        """The batch in the layout that convolutions run fastest in, if the model takes that."""
        if not self.accepts_channels_last:
            return batch
        return Batch(Batch(batch.inputs).map(channels_last).inputs, batch.target)

    def with_samples(self, task: Task) -> Self:
        """A planned workload with its samples drawn."""
        calibration, job = task.draw(task.data.calibration, len(self.calibration)), self.job
        typical = typical_batches(calibration, job.latency.batch_size) if job.budget.latency else ()
        calibration = self.laid_out(calibration)
        return replace(
            self,
            typical=typical,
            calibration=calibration,
            reward=self.laid_out(task.draw(task.data.reward, len(self.reward))),
        )

    def without_samples(self) -> Self:
        """A copy with empty samples, for a driver, which needs only their number."""
        calibration, reward = _empty(len(self.calibration)), _empty(len(self.reward))
        return replace(self, calibration=calibration, reward=reward)


def plan_workload(job: Job, task: Task, space: Space, recipe: Recipe) -> Workload:
    """A workload whose samples are counted but not yet drawn, which is enough for estimates."""
    flops, is_language = space.original["flops"], continues_text(task.model, space.layers)
    planned = planned_samples(
        job, space.layers, flops, task.example.filled, is_language, generates(task.model)
    )
    job = with_settings(job, planned := left_open(job, planned))
    samples, data = job.samples, task.data
    return Workload(
        job=job,
        model=task.model,
        objective=task.objective,
        space=space,
        recipe=recipe,
        example=task.example,
        typical=(),
        calibration=_empty(min(number(samples.calibration), len(data.calibration))),
        reward=_empty(whole_count(data.reward, number(samples.reward))),
        test_samples=whole_count(data.test, number(samples.test) or len(data.test)),
        activation_bytes=survey_of(task).activation_bytes,
        accepts_channels_last=task.accepts_channels_last,
        open_samples=tuple(planned),
        test_kinds=tuple(data.test_kinds),
    )


def make_workload(job: Job, task: Task, space: Space, recipe: Recipe) -> Workload:
    """A workload with its samples."""
    return plan_workload(job, task, space, recipe).with_samples(task)


def _empty(count: int) -> Batch:
    return Batch(torch.empty(count, 0))
