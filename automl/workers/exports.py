"""The work of exporting a model, and of scoring the exported files."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from automl.analysis.counting import count_flops
from automl.analysis.layers import layers_of
from automl.analysis.padding import run_by_length
from automl.config.schema import Job
from automl.data.batch import Batch, run_model, tensors_in
from automl.errors import AutomlError, InputError, is_out_of_memory
from automl.export.axes import free_axis_names
from automl.export.format import ExportSource, Format, Runner, Stepper
from automl.export.registry import Files, format_named, open_files, write_formats
from automl.export.shaping import fitted_formats
from automl.export.weights_file import weight_bytes
from automl.memory import memory_budget
from automl.models.huggingface import is_language_model
from automl.models.placing import moved
from automl.models.precision import dtypes_of
from automl.models.seq2seq import Step, Steps
from automl.models.upcasting import float32_products
from automl.runs.artifacts import Artifact
from automl.runs.work_results import Exported, FileScores
from automl.task.outputs import arranged_like
from automl.workers.devices import usable_processors
from automl.workers.evaluator import Evaluator
from automl.workers.work import Work


@dataclass(frozen=True)
class Export(Work[Exported]):
    """Exports weights, or the original. A format that fails does not take the others with it."""

    kind = "export"
    result_type = Exported
    uses_device = False
    weights: Artifact | None = None

    def run(self, evaluator: Evaluator) -> Exported:
        workload, settings = evaluator.workload, evaluator.workload.job.export
        evaluator.release()
        formats = fitted_formats(workload.space, workload.job)
        if not formats:
            return Exported(flops=None, failures={})
        model = moved(evaluator.restore(self.weights), torch.device("cpu"))
        layers, is_original = layers_of(model, workload.space.layers), self.weights is None
        source = ExportSource(model, layers, workload.example, settings, is_plain=is_original)
        if is_original:
            formats = [each for each in formats if _is_compared(each, workload.job, model)]
        written, failures = write_formats(source, formats)
        return Exported(
            flops=count_flops(model, source.example) if written else None,
            paths={name: tuple(files) for name, files in written.items()},
            files={path: file for files in written.values() for path, file in files.items()},
            failures=failures,
        )


def _is_compared(each: Format, job: Job, original: nn.Module) -> bool:
    """Whether anything is timed against the original in this format, and not against the module."""
    if job.budget.latency is not None and each.name == job.latency.format:
        return True
    if each.runs_in_torch:
        return False
    # Its users run a language model in PyTorch. Tracing one takes long, and a large one's file
    # would be held several times beside it.
    is_costly = each.is_traced or weight_bytes(original) > memory_budget()
    return not (is_costly and is_language_model(original))


@dataclass(frozen=True)
class ScoreFile(Work[FileScores]):
    """Loads a format's files afresh and scores them on the test split."""

    kind = "scorefile"
    result_type = FileScores
    format: str
    files: Files
    is_delivered: bool = True
    """A baseline's faults are no error, and its input sizes are not tried."""

    def key_parts(self) -> list[Any]:
        return [self.format, *self.files.values()]

    def run(self, evaluator: Evaluator) -> FileScores:
        if self.is_delivered:
            return self._scores(evaluator)
        try:
            return self._scores(evaluator)
        except Exception:  # Runtimes have no common error.
            return FileScores()

    def _scores(self, evaluator: Evaluator) -> FileScores:
        # A runtime may have no kernels for the GPU, which then waits for the processors.
        threads = (
            usable_processors() if evaluator.device.type == "cuda" else torch.get_num_threads()
        )
        opened = open_files(
            format_named(self.format), self.files, evaluator.weights_device, threads
        )
        dtype = dtypes_of(evaluator.original).usual

        def runner(inputs: Any) -> Any:
            with float32_products(dtype):
                return opened(inputs)

        with torch.no_grad():
            template = run_model(
                evaluator.original, evaluator.place(evaluator.workload.example).inputs
            )
        size = evaluator.workload.job.export.batch_size

        def run(inputs: Any) -> Any:
            if size:
                return arranged_like(template, _in_batches_of(size, runner, inputs))
            if evaluator.trims_padding:
                with suppress(Exception):  # A file of one length refuses others, in its own way.
                    return arranged_like(template, tensors_in(run_by_length(runner, inputs)))
            return arranged_like(template, tensors_in(runner(inputs)))

        try:
            steps = _in_size(opened.steps, size) if isinstance(opened, Stepper) else None
            scores = evaluator.test_scores(run, as_given=True, steps=steps)
        except Exception as error:  # A faulty file is reported, and the model is still kept.
            if is_out_of_memory(error) or not self.is_delivered:
                raise
            # An InputError may be the user's score refusing this file's outputs.
            if isinstance(error, AutomlError) and not isinstance(error, InputError):
                raise
            logging.getLogger(__name__).warning("The %s file has no score: %s", self.format, error)
            return FileScores()
        example = evaluator.workload.example.resized(size or 2)
        axes = free_axis_names(runner, example) if self.is_delivered else None
        return FileScores(**scores.model_dump(), free_axes=axes)


def _in_size(steps: Steps, size: int | None) -> Steps:
    """Generates for one sample, which a file of a fixed batch size gets several times."""

    def start(inputs: Any) -> Step:
        step = steps(Batch(inputs).resized(size or 1).inputs)
        return lambda tokens: Batch(step(tokens.repeat(size or 1))).slice(0, 1).inputs

    return start


def _in_batches_of(size: int, runner: Runner, inputs: Any) -> list[torch.Tensor]:
    pieces = [
        [tensor[: len(chunk)] for tensor in tensors_in(runner(chunk.resized(size).inputs))]
        for chunk in Batch(inputs).chunks(size)
    ]
    return [torch.cat(tensors) for tensors in zip(*pieces, strict=True)]
