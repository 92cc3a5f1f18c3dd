"""The work of exporting a model, and of scoring and timing the exported files."""

from dataclasses import dataclass
from typing import Any

import torch

from automl.analysis.counting import count_flops
from automl.errors import InputError
from automl.evaluation.evaluator import Evaluator
from automl.evaluation.products import Exported, Scores, Timed
from automl.evaluation.work import Work
from automl.exporting.formats import Runner, Source, format_named
from automl.exporting.latency import median_milliseconds
from automl.job.schema import ExportFormat
from automl.records.result import Latency
from automl.task.batch import Batch
from automl.task.devices import torch_threads
from automl.task.outputs import main_output

_TIMED_BATCH_SIZES = (1, 16)


@dataclass(frozen=True)
class Export(Work[Exported]):
    """Exports weights, or the original. A format that fails does not take the others with it."""

    product = Exported
    weights: bytes | None = None

    def run(self, evaluator: Evaluator) -> Exported:
        bench, settings = evaluator.bench, evaluator.bench.job.export
        model = evaluator.restore(self.weights).cpu()
        source = Source(model, bench.space.layers, bench.example, settings)
        try:
            flops = count_flops(source.program.module(), source.blank) if settings.formats else None
        except InputError as error:
            return Exported(flops=None, failures=dict.fromkeys(settings.formats, str(error)))
        files: dict[str, bytes] = {}
        failures: dict[str, str] = {}
        for name in settings.formats:
            try:
                content = format_named(name).write(source)
                format_named(name).open(content, torch.device("cpu"), 1)
                files[name] = content
            except Exception as error:  # Exporters and runtimes have no common error.
                failures[name] = _root_cause(error)
        return Exported(flops=flops, failures=failures, files=files)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


@dataclass(frozen=True)
class ScoreFile(Work[Scores]):
    """Loads an exported file afresh and scores it on the test split."""

    product = Scores
    format: ExportFormat
    content: bytes

    def run(self, evaluator: Evaluator) -> Scores:
        threads = torch.get_num_threads()
        runner = format_named(self.format).open(self.content, evaluator.device, threads)
        if size := evaluator.bench.job.export.batch_size:
            runner = _in_batches_of(size, runner)
        return Scores(score=evaluator.test_score(runner, as_given=True))


def _in_batches_of(size: int, runner: Runner) -> Runner:
    def run(inputs: Any) -> torch.Tensor:
        chunks = Batch(inputs).chunks(size)
        return torch.cat([main_output(runner(c.resized(size).inputs))[: len(c)] for c in chunks])

    return run


@dataclass(frozen=True)
class Time(Work[Timed]):
    product = Timed
    format: ExportFormat
    original: bytes
    best: bytes

    def run(self, evaluator: Evaluator) -> Timed:
        bench, cpu = evaluator.bench, torch.device("cpu")
        runners = [format_named(self.format).open(c, cpu, 1) for c in (self.original, self.best)]
        fixed, rows = bench.job.export.batch_size, []
        for size in (fixed,) if fixed else _TIMED_BATCH_SIZES:
            with torch_threads(1):
                before, after = median_milliseconds(runners, bench.example.resized(size).inputs)
            rows.append(
                Latency(format=self.format, batch_size=size, original_ms=before, best_ms=after)
            )
        return Timed(latency=tuple(rows))
