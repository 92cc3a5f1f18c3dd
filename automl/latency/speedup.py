"""Timing models' files in turns with the original, for a latency budget and for the report."""

import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from automl.config.execution import LatencySettings
from automl.data.batch import Batch, run_model
from automl.data.typical import steps_in, tokens_in, typical_batches
from automl.export.format import Decoder, Runner
from automl.export.pt2 import Pt2
from automl.export.registry import Files, format_named, open_files
from automl.export.torch_runner import TorchRunner
from automl.latency.measure import Clock, clock_for, quartiles, time_in_turns
from automl.latency.runtimes import calls_on
from automl.models.cloning import share_model
from automl.models.huggingface import is_language_model
from automl.models.placing import moved
from automl.models.precision import as_dtype, dtypes_of, in_own_dtypes
from automl.models.seq2seq import generates
from automl.models.torch_state import torch_threads
from automl.runs.result import GenerationSpeed, Latency, Timing
from automl.runs.work_results import Timings
from automl.workers.evaluator import Evaluator
from automl.workers.work import Work

_BATCH_SIZES = (1, 16)
_SECONDS_EACH = 0.375
_SLOWEST_MS = 400
"""A larger batch is left out if it would take longer."""
_MOST_READING, _FEWEST_READ = 4e10, 16
"""A large language model reads only so many multiply-accumulates' worth of tokens, or so few."""
_DECODED = range(8)
"""The tokens on which generating is timed."""
_CPU = torch.device("cpu")


@torch.no_grad()
def timings(
    runners: Sequence[Runner],
    batches: Sequence[Batch],
    target: LatencySettings,
    clock: Clock,
    seconds: float,
) -> list[Timing]:
    """Each runner after the first, against that one. Each gets about so many seconds."""
    calls = [calls_on(each, batches, torch.device(target.device)) for each in runners]
    with torch_threads(target.threads):
        reference, *others = time_in_turns(calls, seconds, clock)
    original_ms = statistics.median(reference)
    return [
        Timing(original_ms=original_ms, share=share, low=low, high=high)
        for low, share, high in (quartiles(each, reference) for each in others)
    ]


@dataclass(frozen=True)
class Time(Work[Timings]):
    """Times a format's files and the original, in turns and on one CPU thread.

    Without files of its own, the original runs in PyTorch.
    """

    kind = "time"
    result_type = Timings
    uses_device = False
    format: str
    original: Files
    best: Files
    sizes: int = len(_BATCH_SIZES)
    """How many of the batch sizes are timed."""
    known: Timing | None = None
    """Of these files, as the job's latency budget has timed them. That is not measured again."""

    def key_parts(self) -> list[Any]:
        return [self.format, *self.original.values(), *self.best.values(), self.known]

    def run(self, evaluator: Evaluator) -> Timings:
        job, target, own = evaluator.workload.job, LatencySettings(), format_named(self.format)
        if generates(evaluator.original) and own.name == Pt2.name:
            return Timings(latency=())  # It has no cache, and one pass is not its speed.
        opened = partial(open_files, own, device=_CPU, threads=1)
        before = opened(self.original) if self.original else _eager(evaluator, self.format)
        runners, rows = (before, opened(self.best)), list[Latency]()
        # Another format's runtime may work in a process of its own.
        clock = clock_for(target.model_dump()) if own.is_traced else time.perf_counter
        fixed, is_language = job.export.batch_size, is_language_model(evaluator.original)
        samples = evaluator.calibration
        if is_language and not own.is_traced:
            samples = _shortened(samples, evaluator.workload.space.original["flops"])
        for size in (fixed,) if fixed else _BATCH_SIZES[: self.sizes]:
            timing = self.known if size == job.latency.batch_size else None
            is_slow = rows and size * max(rows[0].original_ms, rows[0].best_ms) > _SLOWEST_MS
            if timing or not is_slow:
                batches = typical_batches(samples, size)
                timing = timing or timings(runners, batches, target, clock, _SECONDS_EACH)[0]
                rows.append(self._row(timing, batches, samples is not evaluator.calibration))
        generating = self._generating(*runners) if is_language else None
        return Timings(latency=tuple(rows), generating=generating)

    @torch.no_grad()
    def _generating(self, original: Runner, best: Runner) -> GenerationSpeed | None:
        if not (isinstance(original, Decoder) and isinstance(best, Decoder)):
            return None
        try:
            with torch_threads(1):
                calls = [[partial(each.decode, _DECODED)] for each in (original, best)]
                times = time_in_turns(calls, _SECONDS_EACH)
        except Exception as error:  # Runtimes have no common error, and the other times stand.
            logging.getLogger(__name__).warning("Generating could not be timed: %s", error)
            return None
        before, after = (1000 * len(_DECODED) / statistics.median(each) for each in times)
        return GenerationSpeed(
            format=self.format, original=before, best=after, against_torch=not self.original
        )

    def _row(self, timing: Timing, batches: Sequence[Batch], is_shortened: bool) -> Latency:
        varies = is_shortened or any(each.token_mask is not None for each in batches)
        lengths = [tokens_in(each) or 0 for each in batches]
        steps = list(filter(None, map(steps_in, batches)))
        return Latency(
            format=self.format,
            batch_size=len(batches[0]),
            original_ms=timing.original_ms,
            best_ms=timing.ms,
            quartiles=(1 / timing.high, 1 / timing.low),
            against_torch=not self.original,
            tokens=round(statistics.mean(lengths)) if varies and not steps else None,
            generated=round(statistics.mean(steps)) if steps else None,
        )


def _shortened(texts: Batch, flops: float) -> Batch:
    if flops <= _MOST_READING or (tokens := tokens_in(texts)) is None:
        return texts
    length = max(int(tokens * _MOST_READING / flops), _FEWEST_READ)
    return texts.map(lambda each: each[:, :length] if each.ndim == 2 else each)


def _eager(evaluator: Evaluator, against: str) -> Runner:
    """Only a .pt2 file shares torch's slow half precision, which would flatter any other."""
    dtype = dtypes_of(evaluator.original).usual
    model = in_own_dtypes(moved(share_model(evaluator.original), _CPU))
    if against == Pt2.name:
        return lambda inputs: run_model(model, as_dtype(inputs, dtype))
    return TorchRunner(model, _CPU)
