"""A piece of work as data, and the interface of the pools that run it."""

import gc
import hashlib
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch

from automl.config.schema import Job
from automl.config.section import number
from automl.errors import AutomlError, first_line, is_out_of_memory
from automl.models.products import LEAST_WORK, is_onednn_faster, onednn_products
from automl.models.torch_state import keep_freed_memory, release_freed_memory, torch_threads
from automl.runs.artifacts import Artifact
from automl.runs.work_results import WorkResult
from automl.workers.devices import cuda_arithmetic
from automl.workers.evaluator import Evaluator
from automl.workers.smaller_batches import (
    STEP,
    failed_cause,
    succeeded_warning,
    with_smaller_batches,
)
from automl.workers.worker_log import WorkerLog, activity

R = TypeVar("R", bound=WorkResult)
_HEAVY_SECONDS = 3.0


class WorkFailed(AutomlError):
    """One piece of work failed every time it was tried. Other work may still succeed."""


@dataclass(frozen=True)
class Work(Generic[R]):
    """A unit of heavy computing, such as building or scoring one candidate.

    Its result depends only on its fields and the job, so it can be retried and cached.
    """

    kind: ClassVar[str]
    """The start of its key, and the name under which its time is measured."""
    result_type: ClassVar[type[WorkResult]]
    caches_result: ClassVar[bool] = True
    caches_failure: ClassVar[bool] = False
    """Whether a resumed run skips it after a failure, where other work is tried again."""
    uses_device: ClassVar[bool] = True

    def run(self, evaluator: Evaluator) -> R:
        raise NotImplementedError

    def key_parts(self) -> list[Any]:
        """What its key is a digest of."""
        return [getattr(self, field.name) for field in fields(self)]

    def key(self) -> str:
        """The name of its result in a cache."""
        digest = hashlib.sha256()
        for part in self.key_parts():
            if isinstance(part, Artifact):
                digest.update(part.digest.encode())
            else:
                digest.update(part if isinstance(part, bytes) else repr(part).encode())
        return f"{self.kind}-{digest.hexdigest()[:20]}"


Observer = Callable[[Work[Any], float], None]
"""Is told how many seconds each piece of work took its worker."""


class Pool(Protocol):
    """Runs work, here or elsewhere."""

    def submit(self, work: Work[R]) -> Future[R]: ...

    def share(self, stats: Artifact) -> None:
        """Gives every worker the calibration statistics, before any work submitted later."""

    def has(self, work: Work[Any]) -> bool:
        """Whether the work's result is known already, so that it takes no time."""
        return False


def local_threads(job: Job) -> int:
    """The threads of work that runs in this process."""
    return number(job.workers.threads) or torch.get_num_threads()


def perform(work: Work[R], evaluator: Evaluator) -> R:
    """Runs work with the arithmetic that the job asks of a GPU, or that is fastest on a CPU."""
    started = time.monotonic()
    with ExitStack() as stack:
        if evaluator.device.type == "cuda" and work.uses_device:
            stack.enter_context(cuda_arithmetic(evaluator.workload.job.workers))
            stack.enter_context(evaluator.fetching())
        elif work.uses_device and _has_large_products(evaluator) and is_onednn_faster():
            stack.enter_context(onednn_products())
        result = work.run(evaluator)
    if time.monotonic() - started > _HEAVY_SECONDS:
        gc.collect()  # Traced graphs have cycles, which hold copies of the model.
        release_freed_memory(always=True)
    return result


def _has_large_products(evaluator: Evaluator) -> bool:
    return evaluator.workload.space.original["flops"] >= LEAST_WORK


class LocalPool(Pool):
    """A pool that runs each piece of work at once, in this process.

    Work that runs out of memory is tried again with smaller batches, which later work keeps.
    """

    def __init__(
        self, evaluator: Evaluator, observer: Observer | None = None, log: WorkerLog | None = None
    ) -> None:
        self._evaluator, self._observer, self._log = evaluator, observer, log or WorkerLog()
        self._workload, self._feed = evaluator.workload, evaluator.feed
        self._device, self._divisor = evaluator.device, 1
        self._stats: Artifact | None = None
        self._threads = local_threads(self._workload.job)
        keep_freed_memory()

    def submit(self, work: Work[R]) -> Future[R]:
        try:
            return self._with_retries(work)
        except Exception as error:  # The run goes on, as a model needs no recovery to be delivered.
            if work.kind != "tune" or not self._workload.recipe.recovers:
                raise
            name, failed = activity(work.kind), Future[R]()
            cause = first_line(error).removeprefix(f"{name} failed: ")
            self._log.record(name, cause, traceback.format_exc())
            failed.set_exception(WorkFailed(self._log.give_up(work.kind, cause)))
            return failed

    def _with_retries(self, work: Work[R]) -> Future[R]:
        first = self._divisor
        for attempt in range(self._workload.job.workers.retries + 1):
            if attempt:
                self._shrink()
            began = time.monotonic()
            if (result := self._unless_out_of_memory(work)) is not None:
                if self._divisor > first:
                    self._log.warn(succeeded_warning(work.kind, self._divisor))
                if self._observer is not None:
                    self._observer(work, time.monotonic() - began)
                return completed(result)
        cause = failed_cause(work.kind, self._divisor, "this process")
        raise WorkFailed(f"{activity(work.kind)} failed: {cause}.")

    def share(self, stats: Artifact) -> None:
        self._stats = stats
        self._evaluator.adopt(stats)

    def _unless_out_of_memory(self, work: Work[R]) -> R | None:
        try:
            with torch_threads(self._threads):
                return perform(work, self._evaluator)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._log.record(activity(work.kind), "out of memory", traceback.format_exc())
            return None

    def _shrink(self) -> None:
        del self._evaluator
        gc.collect()
        release_freed_memory()
        self._divisor *= STEP
        smaller = with_smaller_batches(self._workload, self._divisor)
        self._evaluator = Evaluator(smaller, self._feed, self._device)
        if self._stats is not None:
            self._evaluator.adopt(self._stats)


def completed(result: R) -> Future[R]:
    """A future that already has its result."""
    future = Future[R]()
    future.set_result(result)
    return future
