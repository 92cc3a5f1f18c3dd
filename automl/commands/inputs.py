"""A job together with the model, data and task code that it names or was given."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import nn

from automl.commands.own_text import Writer
from automl.commands.remote_inputs import with_downloads
from automl.config.inputs import ModelSettings, split_callable, split_library
from automl.config.schema import Job
from automl.data.loading import Data, data_from_objects, load_data
from automl.data.tokens import TOKENIZER_FILE
from automl.errors import InputError
from automl.export.model_folder import find_model_folder, load_model_folder, read_card
from automl.models.cloning import clone_model
from automl.models.constants import mark_constants
from automl.models.conventions import Conventions, conventions_of, stored_conventions
from automl.models.folding import fold_weights
from automl.models.huggingface import (
    computed_buffer_dtypes,
    hf_location,
    is_language_model,
    stored_config,
)
from automl.models.loading import load_model, unwrap, with_weights
from automl.models.pooling import pooled_for_job, pooling_of
from automl.models.precision import DTYPES, Dtypes, make_working
from automl.models.pretraining import has_weights, require_weights, with_library_weights
from automl.runs.model_card import ModelCard
from automl.runs.storage.store import Store
from automl.searching.progress import ProgressTracker
from automl.task import language
from automl.task.classification import labels_are_the_inputs
from automl.task.kind import TaskKind
from automl.task.registry import kind_of
from automl.task.task import Task, make_task
from automl.workers.effort import Hardware, effort_of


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
    run: Store | None = None
    """The stopped run that is carried on, which has the text that its model wrote."""

    @property
    def in_memory(self) -> bool:
        return self.model is not None or self.data is not None or bool(self.task_code)

    @property
    def has_weights(self) -> bool:
        """False where the model may never have been trained."""
        return bool(self.model is not None or self._folder or has_weights(self._local.model))

    def load(self, effort: str | None = None, tracker: ProgressTracker | None = None) -> Task:
        """Loads the model and the data, and checks them against each other.

        `effort` is what the job's comes to on its workers, which sets how much text a model writes.
        """
        job = self._local
        model = self.load_model()
        mark_constants(model, job.model.keep)
        if job.model.dtype != "auto":
            make_working(model, Dtypes(DTYPES[job.model.dtype], computed_buffer_dtypes(model)))
        kind = kind_of(model, job.task.score)
        effort = effort or effort_of(job, Hardware())
        writer = Writer(job, model, effort, self.run, tracker or ProgressTracker())
        can_write = is_language_model(model) and self.purpose != "train"
        if can_write and self.data is None and job.data.source is None:
            data = writer.alone(self._conventions(model))
        else:
            data = self._given_data(model, kind)
            if self._adds_own_text(data, can_write and kind is language.TASK):
                data = writer.mixed_with(data)
        data = kind.collated(data, model)
        if data.label_problem and job.search.reward == "fidelity" and not job.budget.holds_score:
            logging.getLogger(__name__).warning(
                note := f"Labels are not used. {data.label_problem}"
            )
            data = replace(data, label_problem=None, notes=(*data.notes, note))
        return make_task(model, data, job.task, self.task_code)

    def _given_data(self, model: nn.Module, kind: TaskKind) -> Data:
        job = self._local
        if self.data is not None:
            return data_from_objects(self.data, job.data, job.samples, model)
        source = job.data.source or ""
        is_code = split_callable(source) and not split_library(source)
        conventions = None if is_code else self._conventions(model)
        is_training = self.purpose == "train"
        is_random = job.model.random_weights and not self.has_weights
        conventions = conventions and replace(
            conventions,
            targets=kind.targets,
            may_guess=is_training or job.task.allow_chance or is_random,
            is_untrained=is_training and not self.has_weights,
        )
        return load_data(job.data, job.samples, conventions, model, kind.read)

    def _adds_own_text(self, data: Data, can_write: bool) -> bool:
        share = self.job.data.own_text
        is_text = can_write and data.tokenizer is not None
        can_mix = is_text and labels_are_the_inputs(data.train.batch([0]))
        if share not in ("auto", 0) and not can_mix and self.purpose != "train":
            raise InputError(
                "data.own_text is for a language model that is scored by its perplexity, on text "
                "in files. Remove it."
            )
        return can_mix and share != 0 and self.has_weights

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
