"""What a run's work is expected to take before any of it has been measured."""

import time
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

import torch

from automl.analysis.calls import LayerInterceptor
from automl.analysis.counting import count_params
from automl.analysis.statistics import BLOCK_COLUMNS
from automl.config.schema import Job
from automl.config.section import number
from automl.data.batch import run_model
from automl.export.weights_file import weight_bytes
from automl.latency.speedup import Time
from automl.methods.space import Space
from automl.models.precision import is_large
from automl.models.torch_state import torch_threads
from automl.runs.state import Clock
from automl.searching.deadline import Deadline, Pieces, allowance
from automl.searching.finalists import finalist_steps
from automl.workers.candidates import Build, Calibrate, Draft, ScoreOnTest, Screen
from automl.workers.exports import Export, ScoreFile
from automl.workers.finetune import Finetune
from automl.workers.work import local_threads
from automl.workers.workload import Workload

_TIMED_FLOPS = 1e10
# In forward passes over the samples of each. They are right within a factor of two.
_REPAIRING, _SCREENING, _TRAINING, _TIMING = 16, 3, 3.5, 100
# What does not depend on the number of samples, in seconds.
_EXPORTING_A_FORMAT, _TIMING_A_FORMAT = 4.0, 4.0
_LONGEST_TIMING = 120.0
"""A slow model is timed on fewer calls, and a large language model on fewer tokens."""
# Measured sizes of processes that hold no model yet, and of a repair's working memory.
_DRIVER_BYTES, _RAY_BYTES, _WORKER_BYTES = 0.9e9, 0.6e9, 0.45e9
_ACTIVATION_COPIES, _MOST_REPAIR_BYTES = 12, 0.9e9
_TRAINING_COPIES = 5
"""Of the weights: their gradient, Adam's two moments, and those again in a checkpoint."""


class Estimate(NamedTuple):
    """What a search is expected to take on this machine's processors."""

    seconds: float
    bytes: float
    """The peak of all its processes together."""


def make_deadline(workload: Workload, limit: float | None, clock: Clock, began: float) -> Deadline:
    """A deadline whose first guesses come from timing the original here."""
    job, one, counts = workload.job, _seconds_per_pass(workload), workload.sample_counts
    formats = len(job.export.formats)
    step = _TRAINING * job.finetune.batch_size * one
    repairing, testing = _REPAIRING * counts["calibration"] * one, counts["test"] * one
    guesses = {
        Calibrate.kind: repairing,
        Build.kind: repairing + counts["reward"] * one,
        Draft.kind: _SCREENING * counts["reward"] * one,
        Screen.kind: _SCREENING * counts["screening"] * one
        + number(job.search.candidate_steps) * step,
        Finetune.kind: step,
        ScoreOnTest.kind: testing,
        ScoreFile.kind: testing,
        Export.kind: _EXPORTING_A_FORMAT * formats,
        Time.kind: _TIMING_A_FORMAT + min(_TIMING * one, _LONGEST_TIMING),
    }
    # A goal's report also has the runtime's own quantiser, which takes about as long as an export.
    extra = int(bool(job.budget.within or job.budget.speedup or job.budget.size))
    files = formats + extra
    ending = {Export.kind: 1 + extra, ScoreOnTest.kind: 1, ScoreFile.kind: files, Time.kind: files}
    return Deadline(limit, guesses, ending, clock, began)


def planned_work(job: Job, space: Space | None) -> Pieces:
    """A run's work before its ending, if its first round gains nothing. `space` is a search's."""
    if space is None:
        repairs = int(bool(job.compress))
        return {Calibrate.kind: repairs, Build.kind: repairs, Finetune.kind: job.training_steps}
    episodes, length = number(job.search.episodes), 4 * number(job.search.lag)
    episodes = episodes if job.search.patience is None else min(episodes, length)
    builds = 2 * (bool(episodes) + -(-episodes // length))
    steps = job.training_steps + finalist_steps(job) * (1 + builds)
    later = {Screen.kind: episodes, Build.kind: builds, Finetune.kind: steps}
    return _first_model(space) + Counter(later)


def _first_model(space: Space) -> Counter[str]:
    once = (Calibrate.kind, Export.kind, ScoreOnTest.kind, Build.kind)
    return Counter(once) + Counter(
        {Screen.kind: 0 if space.is_guided else min(len(space.slots), 48)}
    )


def estimate_search(
    workload: Workload, workers: int, starting_seconds: float, *, has_allowance: bool = False
) -> Estimate:
    """`workers` are Ray's, which only a search with episodes has."""
    job = workload.job
    deadline = make_deadline(workload, job.time_limit, Clock(), time.monotonic())
    deadline.threads = max(local_threads(job), workers * job.workers.threads_each)
    space, limit = workload.space, job.time_limit
    seconds = deadline.seconds_left(planned_work(job, space)) + bool(workers) * starting_seconds
    if has_allowance:
        limit = allowance(deadline.seconds(_first_model(space)), trains=job.training_steps > 0)
    return Estimate(min(seconds, limit or seconds), _peak_bytes(workload, workers))


@torch.no_grad()
def _seconds_per_pass(workload: Workload) -> float:
    """Times the original model's forward pass for one sample, on one thread."""
    flops = max(workload.space.original["flops"], 1)
    size = min(max(int(_TIMED_FLOPS / flops), 2), workload.batch_size)
    batch, times = workload.laid_out(workload.example.resized(size)), []
    # As all later work does, it multiplies a large half-precision model's layers in that type.
    layers = workload.space.layers if is_large(workload.model) else ()
    with torch_threads(1), LayerInterceptor(workload.model, layers) if layers else nullcontext():
        for _ in range(3 if flops < _TIMED_FLOPS else 1):
            began = time.monotonic()
            run_model(workload.model, batch.inputs)
            times.append(time.monotonic() - began)
    return min(times) / len(batch)


def _peak_bytes(workload: Workload, workers: int) -> float:
    layers, weights = workload.space.layers, weight_bytes(workload.model)
    moments = 4 * sum(e.groups * e.columns * min(e.columns, BLOCK_COLUMNS) for e in layers)
    counts = len(workload.calibration) + len(workload.reward)
    samples = counts * workload.example.nbytes / len(workload.example)
    activations = len(workload.calibration) * workload.activation_bytes
    repairing = min(_ACTIVATION_COPIES * activations, _MOST_REPAIR_BYTES)
    working = 3 * weights + moments + samples + max(repairing, _training_bytes(workload))
    if not workers:
        return _DRIVER_BYTES + working
    shared = _DRIVER_BYTES + _RAY_BYTES + 2 * weights + moments + samples
    return shared + workers * (_WORKER_BYTES + working)


def _training_bytes(workload: Workload) -> float:
    """In float32. The backward pass keeps about each layer's inputs and outputs."""
    if not workload.job.training_steps:
        return 0.0
    settings = workload.job.finetune
    at_once = settings.batch_size / (settings.micro_batches * settings.workers)
    layers = (*workload.space.layers, *workload.space.matrices)
    kept = sum(e.positions * (e.weight_shape[0] + e.weight_shape[1] * e.groups) for e in layers)
    return 4 * (_TRAINING_COPIES * count_params(workload.model) + at_once * kept)
