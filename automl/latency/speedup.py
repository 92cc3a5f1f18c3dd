"""The work of timing a delivered model's files against the original, for the report."""

import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from automl.data.batch import Batch, run_model
from automl.export.format import Runner
from automl.export.pt2 import Pt2
from automl.export.registry import Files, format_named, open_files
from automl.latency.measure import Run, quartiles, time_in_turns
from automl.models.cloning import share_model
from automl.models.placing import moved
from automl.models.precision import as_dtype, dtypes_of, in_own_dtypes
from automl.models.torch_state import torch_threads
from automl.models.upcasting import float32_products
from automl.runs.result import Latency
from automl.runs.work_results import Timings
from automl.workers.evaluator import Evaluator
from automl.workers.work import Work

_BATCH_SIZES = (1, 16)
_TEXTS = 8
"""Of differing lengths, that are timed one by one."""
_SECONDS_EACH = 0.375
_SLOWEST_MS = 400
"""A larger batch is left out if it would take longer."""
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Time(Work[Timings]):
    """Times a format's files and the original, in turns and on one CPU thread.

    Without files of its own, the original runs in PyTorch.
    """

    kind = "time"
    result_type = Timings
    format: str
    original: Files
    best: Files
    sizes: int = len(_BATCH_SIZES)
    """How many of the batch sizes are timed."""

    def key_parts(self) -> list[Any]:
        return [self.format, *self.original.values(), *self.best.values()]

    def run(self, evaluator: Evaluator) -> Timings:
        opened = partial(open_files, format_named(self.format), device=_CPU, threads=1)
        before = opened(self.original) if self.original else _eager(evaluator, self.format)
        runners = before, opened(self.best)
        fixed = evaluator.workload.job.export.batch_size
        samples = Batch(evaluator.calibration.resized(fixed or _BATCH_SIZES[-1]).inputs)
        samples, rows = samples.to(_CPU).map(Tensor.contiguous), list[Latency]()
        for size in (fixed,) if fixed else _BATCH_SIZES[: self.sizes]:
            if not rows or size * max(rows[0].original_ms, rows[0].best_ms) <= _SLOWEST_MS:
                batches = samples.chunks(size)[: 1 if samples.token_mask is None else _TEXTS]
                rows.append(self._timed(runners, batches))
        return Timings(latency=tuple(rows))

    @torch.no_grad()
    def _timed(self, runners: Sequence[Runner], batches: Sequence[Batch]) -> Latency:
        with torch_threads(1):
            before, after = time_in_turns([_run(each, batches) for each in runners], _SECONDS_EACH)
        low, factor, high = quartiles(before, after)
        original_ms = statistics.median(before) / len(batches)
        masks = [each.inputs["attention_mask"] for each in batches if each.token_mask is not None]
        return Latency(
            format=self.format,
            batch_size=len(batches[0]),
            original_ms=original_ms,
            best_ms=original_ms / factor,
            quartiles=(low, high),
            against_torch=not self.original,
            tokens=round(statistics.mean(int(m.any(0).sum()) for m in masks)) if masks else None,
        )


def _eager(evaluator: Evaluator, against: str) -> Runner:
    """Only a .pt2 file shares torch's slow half precision, which would flatter any other."""
    dtype = dtypes_of(evaluator.original).usual
    model = in_own_dtypes(moved(share_model(evaluator.original), _CPU))

    def run(inputs: Any) -> Any:
        with nullcontext() if against == Pt2.name else float32_products(dtype):
            return run_model(model, as_dtype(inputs, dtype))

    return run


def _run(runner: Runner, batches: Sequence[Batch]) -> Run:
    """Texts are padded only to the longest of their batch, unless the runner needs one length."""
    inputs = [_unpadded(each).inputs for each in batches]
    try:
        for each in inputs:
            runner(each)
    except Exception:  # Runtimes have no common error.
        inputs = [each.inputs for each in batches]
    return lambda: [runner(each) for each in inputs]


def _unpadded(batch: Batch) -> Batch:
    if (mask := batch.token_mask) is None:
        return batch
    return batch.map(lambda each: each[:, mask.any(0)] if each.shape[:2] == mask.shape else each)
