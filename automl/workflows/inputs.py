"""A job together with the model and data that it names or was given."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from automl.errors import InputError
from automl.exporting.model_folder import load_model_folder, read_card
from automl.job.schema import Job
from automl.records.model_card import ModelCard
from automl.task.cloning import clone_model
from automl.task.data import data_from_objects, load_data
from automl.task.models import load_model, unwrap
from automl.task.task import Task, make_task
from automl.task.weights import load_weights
from automl.workflows.remote_inputs import with_downloads


@dataclass(frozen=True)
class Inputs:
    job: Job
    model: nn.Module | None = None
    data: Any = None
    """A model or data passed from Python takes the place of the job's."""
    recorded: Job | None = None
    """The job to write down, where the one that runs has had its paths relocated."""

    @property
    def in_memory(self) -> bool:
        return self.model is not None or self.data is not None

    @property
    def has_weights(self) -> bool:
        """False where the model may never have been trained."""
        settings = self.job.model
        pretrained = settings.args.get("pretrained") or settings.args.get("weights")
        return bool(self.model is not None or settings.weights or pretrained or self._folder)

    def load(self) -> Task:
        job = self._local
        model = self.load_model()
        if self.data is None:
            return make_task(model, load_data(job.data, job.samples))
        return make_task(model, data_from_objects(self.data, job.data, job.samples))

    def card(self, task: Task) -> ModelCard:
        origin = read_card(self._folder) if self._folder else (self.recorded or self.job).model
        return ModelCard(
            source=origin.source, args=origin.args, preprocessing=task.data.preprocessing
        )

    @cached_property
    def _local(self) -> Job:
        return with_downloads(self.job)

    @property
    def _folder(self) -> Path | None:
        path = Path(self._local.model.source)
        return path if self.model is None and path.is_absolute() and path.is_dir() else None

    def load_model(self) -> nn.Module:
        settings = self._local.model
        if self.model is not None:
            model = clone_model(unwrap(self.model)).cpu().eval()
        elif self._folder:
            if unknown := settings.args.keys() - {"trust_code"}:
                raise InputError(f"A model folder takes no model.args.{min(unknown)}. Remove it.")
            model = load_model_folder(self._folder, None, settings.args.get("trust_code") is True)
        else:
            return load_model(settings)
        if settings.weights is not None:
            load_weights(model, Path(settings.weights))
        return model
