"""What a task declares. Each task is one file, and one entry in `registry.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from automl.config.task import SCORES, TaskSettings
from automl.data.batch import Batch
from automl.data.decoder_inputs import with_decoder_inputs
from automl.data.loading import Data, Reader, open_path
from automl.errors import InputError
from automl.models.conventions import Targets
from automl.runs.result import MetricInfo
from automl.task.objective import Objective
from automl.task.outputs import main_output
from automl.task.usage import Usage

OWN_SCORE = "For another kind of task, set task.score to your own file.py:callable."


class Trial(NamedTuple):
    """A model's outputs on a few samples, by which each task tells whether the job is its own."""

    model: nn.Module
    outputs: Any
    labelled: Batch
    """It may have more samples than the outputs do."""
    settings: TaskSettings
    samples: int = 0
    """How many the outputs have."""
    tokenizer: Any = None
    classes: Sequence[str] = ()
    """The names of the model's outputs, as the data's reader has them."""

    @property
    def score(self) -> str:
        """The built-in score that the job names, or else `auto`."""
        return self.settings.score if self.settings.score in SCORES else "auto"

    def tensors(self) -> tuple[Tensor, Tensor | None]:
        """The prediction and the labels, for a task that needs one tensor of each."""
        target = self.labelled.target
        if target is not None and not isinstance(target, Tensor):
            kind = type(target).__name__
            raise InputError(f"A batch's labels are a {kind}, and not one tensor. {OWN_SCORE}")
        return main_output(self.outputs), target


@dataclass(frozen=True)
class TaskKind:
    """A task. The fields from `targets` on apply to the jobs that it `recognises`."""

    objective: Callable[[Trial], Objective | None]
    """Its score, losses and divergence, or None if the job is another task's."""
    scores: tuple[MetricInfo, ...] = ()
    """A user's own score of the same name is judged as these are."""
    recognises: Callable[[nn.Module, str], bool] = lambda model, score: False
    """Whether a model and `task.score` show that the job is its own, before any data is read."""
    targets: Targets = "auto"
    read: Reader = open_path
    """Opens the job's file or folder."""
    collated: Callable[[Data, nn.Module], Data] = with_decoder_inputs
    """The data with batches as the model takes them, whether from files or from a Dataset."""
    preparation: Callable[[Usage], str] = Usage.preparation
    """The report's snippet that makes the model's inputs."""


def mismatch(outputs: Tensor, target: Tensor, fix: str) -> InputError:
    return InputError(
        f"One output of the model has shape {list(outputs.shape[1:])} and one label has shape "
        f"{list(target.shape[1:])}. {fix}"
    )
