"""A job together with the model, data and task code that it names or was given."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import nn

from automl.commands.remote_inputs import with_downloads
from automl.config.inputs import ModelSettings, split_callable
from automl.config.schema import Job
from automl.data.loading import data_from_objects, load_data
from automl.data.tokens import TOKENIZER_FILE
from automl.errors import InputError
from automl.export.model_folder import find_model_folder, load_model_folder, read_card
from automl.models.cloning import clone_model
from automl.models.constants import mark_constants
from automl.models.conventions import Conventions, conventions_of, stored_conventions
from automl.models.folding import fold_weights
from automl.models.huggingface import computed_buffer_dtypes, hf_location, stored_config
from automl.models.loading import load_model, unwrap, with_weights
from automl.models.pooling import pooled_for_job, pooling_of
from automl.models.precision import DTYPES, Dtypes, make_working
from automl.models.pretraining import has_weights, require_weights, with_library_weights
from automl.runs.model_card import ModelCard
from automl.task.registry import kind_of
from automl.task.task import Task, make_task


@dataclass(frozen=True)
class Inputs:
    """What a command was given: a job, and any objects from Python that stand in for its parts."""

    job: Job
    model: nn.Module | None = None
    data: Any = None
    """A model or data passed from Python takes the place of the job's."""
    recorded: Job | None = None
    """The job to write down, where the one that runs has had its paths relocated."""
    task_code: Mapping[str, Any] = field(default_factory=dict)
    """A score, loss or divergence passed from Python."""
    purpose: Literal["score", "train", "measure"] = "score"
    """Training makes weights, and costs do not depend on them. A score needs them."""

    @property
    def in_memory(self) -> bool:
        return self.model is not None or self.data is not None or bool(self.task_code)

    @property
    def has_weights(self) -> bool:
        """False where the model may never have been trained."""
        return bool(self.model is not None or self._folder or has_weights(self._local.model))

    def load(self) -> Task:
        """Loads the model and the data, and checks them against each other."""
        job = self._local
        model = self.load_model()
        mark_constants(model, job.model.keep)
        if job.model.dtype != "auto":
            make_working(model, Dtypes(DTYPES[job.model.dtype], computed_buffer_dtypes(model)))
        kind = kind_of(model, job.task.score)
        if self.data is not None:
            data = data_from_objects(self.data, job.data, job.samples, model)
        else:
            conventions = None if split_callable(job.data.source) else self._conventions(model)
            is_training = self.purpose == "train"
            is_random = job.model.random_weights and not self.has_weights
            conventions = conventions and replace(
                conventions,
                targets=kind.targets,
                may_guess=is_training or job.task.allow_chance or is_random,
                is_untrained=is_training and not self.has_weights,
            )
            data = load_data(job.data, job.samples, conventions, model, kind.read)
        data = kind.collated(data, model)
        if data.label_problem and job.search.reward == "fidelity" and not job.budget.holds_score:
            logging.getLogger(__name__).warning(
                note := f"Labels are not used. {data.label_problem}"
            )
            data = replace(data, label_problem=None, notes=(*data.notes, note))
        return make_task(model, data, job.task, self.task_code)

    def card(self, task: Task) -> ModelCard:
        """What `automl.load` needs to rebuild this model."""
        written = with_library_weights((self.recorded or self.job).model)
        pooling = pooling_of(task.model)
        own: dict[str, Any] = {
            "preprocessing": task.data.preprocessing,
            "pooling": pooling and pooling.card,
        }
        if self._folder and not written.original:
            return read_card(self._folder).model_copy(update=own)
        is_hf = self.model is None and hf_location(self._local.model.source) is not None
        return ModelCard(
            source=written.original or written.source,
            args=written.args,
            transformers=stored_config(task.model) if is_hf else None,
            **own,
        )

    @cached_property
    def _local(self) -> Job:
        job = with_downloads(self.job)
        return job.model_copy(update={"model": with_library_weights(job.model)})

    @property
    def _folder(self) -> Path | None:
        source = self._local.model.source
        is_ours = self.model is None and hf_location(source) is None
        return (
            Path(source)
            if is_ours and Path(source).is_absolute() and Path(source).is_dir()
            else None
        )

    def load_model(self) -> nn.Module:
        model, settings = self._given_model(), self._local.model
        if settings.fold:
            fold_weights(model)
        return pooled_for_job(model, settings, self.job.task)

    def _given_model(self) -> nn.Module:
        settings = self._local.model
        if self.model is not None:
            model = clone_model(unwrap(self.model)).cpu().eval()
        elif self._folder:
            model = _from_folder(self._folder, settings)
        elif settings.original:
            raise InputError("model.original goes with a run's model folder as model.source.")
        else:
            model = load_model(settings)
            require_weights(model, settings, may_be_random=self.purpose != "score")
            return model
        return with_weights(model, settings.weights)

    def _conventions(self, model: nn.Module) -> Conventions:
        if self._folder is None:
            return conventions_of(model, self._local.model)
        folder = find_model_folder(self._folder)
        tokenizer = str(folder) if (folder / TOKENIZER_FILE).is_file() else None
        return stored_conventions(model, read_card(folder).preprocessing, tokenizer)


def _from_folder(folder: Path, settings: ModelSettings) -> nn.Module:
    if settings.original:
        original = load_model(ModelSettings(source=settings.original, args=settings.args))
        return load_model_folder(folder, original, False)
    if unknown := settings.args.keys() - {"trust_code"}:
        raise InputError(f"A model folder takes no model.args.{min(unknown)}. Remove it.")
    return load_model_folder(folder, None, settings.args.get("trust_code") is True)
