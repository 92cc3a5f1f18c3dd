"""The interface of an export format, and the model that is handed to one."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.export import ExportedProgram

from automl.analysis.layers import Layer
from automl.analysis.tracing import Axis
from automl.config.schema import ExportSettings, Job
from automl.data.batch import Batch
from automl.export.axes import Comparison, Traced, trace_freely
from automl.methods.cost import Cost, Plan
from automl.methods.method import Slot
from automl.methods.space import Space
from automl.models.cloning import share_model
from automl.models.precision import Dtypes, as_dtype, dtypes_of, in_own_dtypes
from automl.models.seq2seq import Step
from automl.task.outputs import plain_outputs
from automl.task.task import Task
from automl.task.usage import Usage

Runner = Callable[[Any], Any]
"""Takes a batch's inputs and gives the outputs."""


@runtime_checkable
class Decoder(Protocol):
    """A language model's runner whose runtime keeps a cache, and so can be timed on generating."""

    def decode(self, tokens: Sequence[int]) -> torch.Tensor:
        """The last logits of a new text, computed one token after another as in generating."""


@runtime_checkable
class Stepper(Protocol):
    """An encoder-decoder's runner that keeps a cache, and so is timed on whole generations."""

    def steps(self, inputs: Mapping[str, torch.Tensor]) -> Step:
        """Runs the encoder on a batch's inputs."""


@dataclass(frozen=True)
class ExportSource:
    """A model to export. It is traced once, however many formats want the trace."""

    model: nn.Module
    layers: Sequence[Layer]
    example: Batch
    settings: ExportSettings
    is_plain: bool = False
    """Whether to write only what the format's usual exporter would: the baseline of a speed-up."""

    @property
    def blank(self) -> Batch:
        """The example with zeros for its values: it is stored in the files, and data is private."""
        return self.example.resized(self.settings.batch_size or 2).map(torch.zeros_like)

    def in_own_dtypes(self) -> "ExportSource":
        """The model as it is delivered, with its inputs. As given, it computes in float32."""
        if (dtypes := dtypes_of(self.model)) == Dtypes():
            return self
        example = Batch(as_dtype(self.example.inputs, dtypes.usual), self.example.target)
        return replace(self, model=in_own_dtypes(share_model(self.model)), example=example)

    @cached_property
    def traced(self) -> Traced:
        with self.model.register_forward_hook(lambda _, __, outputs: plain_outputs(outputs)):
            return trace_freely(self.model, self.blank, self.settings)

    @property
    def program(self) -> ExportedProgram:
        return self.traced.program

    @property
    def free_axes(self) -> list[Axis]:
        """Those of the trace, with the batch's unless the job fixes it."""
        batch = [] if self.settings.batch_size else [Axis(0, len(self.blank))]
        return [*batch, *self.traced.free]

    def compared_with(self, run: Runner) -> Comparison:
        return Comparison(run, self.model, self.example.resized(len(self.blank)))


class Format:
    """A form in which some runtime loads a model without this package.

    A format writes any number of files into a folder. It may limit what a search chooses, price
    the choices in its own way, and run what it wrote. Before any work, `adapt` and then `fit` are
    called, and either raises InputError for a job that the format cannot satisfy.
    """

    name: ClassVar[str]
    """As `export.formats` names it."""
    path: ClassVar[str]
    """The file or folder that its runtime is given, within a run's model folder."""
    is_traced: ClassVar[bool] = True
    """Whether it is written from a trace of the model, and not from its tensors alone."""
    runs_in_torch: ClassVar[bool] = False
    """Whether its runtime is the original's own, so that the module is what it is timed against."""
    only_holds: ClassVar[Collection[str] | None] = None
    """If it has no graph of its own: all that it can hold of what methods make (`Method.makes`)."""

    def adapt(self, job: Job, task: Task) -> Job:
        """The job with the settings that this format decides, where the job leaves them open."""
        return job

    def fit(self, job: Job, task: Task, space: Space) -> None:
        """Learns what its other methods need of the model. It is then sent to the workers."""

    def write(self, source: ExportSource, folder: Path) -> None:
        """Writes the model into an empty folder. The files keep their paths in the run."""
        raise NotImplementedError

    def path_among(self, files: Collection[str]) -> str:
        """`path`, for a format whose layout depends on the model."""
        return self.path

    def holds(self, slot: Slot) -> NDArray[np.bool_]:
        """For each of the slot's values, whether this format can store it."""
        return np.ones(len(slot.values), dtype=bool)

    def why_whole(self, slot: Slot) -> str | None:
        """Why it can store the slot's layers only as they are, whatever the job allows."""
        return None

    def ties(self, slots: Sequence[Slot]) -> Iterable[Sequence[int]]:
        """Sets of slots, by index, that must take one value, as layers that a runtime fuses do."""
        return ()

    def offered(self, slot: Slot) -> Slot:
        """The slot with the values that its runtime is best at. A given policy may have others."""
        return slot

    def loosen(self) -> bool:
        """Offers more from now on, as the budget needs it. False if it has no more to offer."""
        return False

    def cost(self, plan: Plan, cost: Cost) -> Cost:
        """The measures whose amounts in this format differ from the plan's `cost`."""
        return {}

    def warnings(self, plan: Plan) -> Iterable[str]:
        """For the report: where its runtime will not do what a user would expect of this model."""
        return ()

    def notes(self, plan: Plan) -> Iterable[str]:
        """For the report: what else to know about this model in this format."""
        return ()

    def snippet(self, usage: Usage) -> str | None:
        """Code for the report, which loads the files and runs them after `usage.preparation`."""
        return None

    def why_not_run(self) -> str | None:
        """Why its files cannot be scored or timed here; None if `open` works."""
        return "automl has no runner for it"

    def open(self, folder: Path, device: torch.device, threads: int) -> Runner:
        """Loads what `write` left in the folder, which may be deleted once this returns."""
        raise NotImplementedError
