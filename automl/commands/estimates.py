"""A search's time and memory on this machine, and the effort that fits a time limit."""

import time
from typing import NamedTuple

from automl.analysis.statistics import BLOCK_COLUMNS
from automl.config.schema import Job
from automl.errors import InputError
from automl.export.weights_file import weight_bytes
from automl.runs.state import Clock
from automl.searching.estimator import ThroughputEstimator
from automl.searching.schedule import least_seconds
from automl.searching.stages import search_stages
from automl.task.task import Task
from automl.units import minutes_and_seconds
from automl.workers.distributed.demand import this_machine, worker_demand
from automl.workers.effort import plan_effort
from automl.workers.workload import Workload, plan_workload

_SHARES = (1, 1 / 2, 1 / 4, 1 / 8)
_MOST_UNCUT = 0.75
"""The share of a time limit that may go to what cannot be cut, while there are samples to spare."""
_LOADING_SECONDS = 10.0

# Measured sizes of processes that hold no model yet, and of a repair's working memory.
_DRIVER_AND_RAY_BYTES, _WORKER_BYTES = 1.5e9, 0.45e9
_ACTIVATION_COPIES, _MOST_REPAIR_BYTES = 12, 0.9e9


class Estimate(NamedTuple):
    """What a search is expected to take on this machine's processors."""

    seconds: float
    least_seconds: float
    """Of the stages that a time limit cannot cut."""
    bytes: float
    """The peak of all its processes together."""
    workers: int


def local_workers(job: Job) -> int | None:
    """How many CPU workers this machine gives a job; None if they would run on GPUs."""
    machine = this_machine()
    demand = worker_demand(job, [machine])
    if "GPU" in demand.resources:
        return None
    return max(min(demand.most, demand.capacity([machine])), 1)


def estimate_search(workload: Workload, rate: float) -> Estimate:
    """`rate` is the seconds of a forward pass."""
    job, stages = workload.job, search_stages(workload)
    workers = local_workers(job) or 1
    estimator = ThroughputEstimator(workload, stages, Clock(), time.monotonic(), rate)
    estimator.workers = lambda: workers
    least = _LOADING_SECONDS + sum(least_seconds(estimator, name) for name in stages)
    whole = _LOADING_SECONDS + sum(map(estimator.seconds, stages))
    whole = min(whole, max(job.time_limit or float("inf"), least))
    return Estimate(whole, least, _peak_bytes(workload, workers), workers)


def _peak_bytes(workload: Workload, workers: int) -> float:
    layers, weights = workload.space.layers, weight_bytes(workload.model)
    moments = 4 * sum(e.groups * e.columns * min(e.columns, BLOCK_COLUMNS) for e in layers)
    counts = len(workload.calibration) + len(workload.reward)
    samples = counts * workload.example.nbytes / len(workload.example)
    activations = len(workload.calibration) * workload.activation_bytes
    repairing = min(_ACTIVATION_COPIES * activations, _MOST_REPAIR_BYTES)
    worker = _WORKER_BYTES + 3 * weights + moments + samples + repairing
    return _DRIVER_AND_RAY_BYTES + 2 * weights + moments + samples + workers * worker


def fitted_to_limit(
    workload: Workload,
    task: Task,
    rate: float,
    spent: float = _LOADING_SECONDS,
    *,
    may_refuse: bool,
) -> Workload:
    """The planned workload, with fewer samples if the job's time limit would leave no search.

    `spent` is the time that the command has taken so far. If it `may_refuse`, a limit that is too
    short even for the fewest samples raises `InputError`.
    """
    job, space = workload.job, workload.space
    if (limit := job.time_limit) is None:
        return workload
    for share in _SHARES:
        planned = plan_workload(job, task, space, workload.recipe, plan_effort(job, space, share))
        least = spent - _LOADING_SECONDS + estimate_search(planned, rate).least_seconds
        if least <= _MOST_UNCUT * limit:
            break
    if least > limit and may_refuse:
        raise InputError(
            f"A time_limit of {minutes_and_seconds(limit)} is too short for any result: starting, "
            f"calibrating, building and exporting take about {minutes_and_seconds(least)} here. "
            f"Give time_limit={round(1.1 * least + 5, -1):.0f}s or more, or fewer export.formats."
        )
    return planned
