"""Data-parallel training: a group of Ray Train workers that lasts for a whole training."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from automl.config.execution import WorkerSettings
from automl.data.loading import Data
from automl.errors import AutomlError
from automl.runs.artifacts import Artifact
from automl.runs.work_results import Finetuned
from automl.workers.distributed.coordinator import Coordinator, LackOfMemory
from automl.workers.distributed.demand import group_demand
from automl.workers.distributed.pickling import pack
from automl.workers.distributed.session import check_machine, live_nodes, ray_session
from automl.workers.finetune import Finetune
from automl.workers.smaller_batches import STEP, failed_cause, succeeded_warning
from automl.workers.work import Observer, Pool, R, Work, completed
from automl.workers.worker_log import WorkerLog, activity
from automl.workers.workload import Workload

_CLOSING_SECONDS = 30.0


class DataParallelGroup:
    """Ray Train workers that take each training step together, reached through a `Coordinator`."""

    def __init__(
        self,
        workload: Any,
        data: Any,
        count: int,
        settings: WorkerSettings,
        observer: Observer | None,
        log: WorkerLog,
    ) -> None:
        """`workload` and `data` are references to what `pickling.pack` made."""
        self._workload, self._data, self._observer, self._log = workload, data, observer, log
        self._settings, self._demand = settings, group_demand(count, settings, live_nodes())
        self._divisor = 1
        self._start()

    def _start(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        count, resources = self._demand.most, self._demand.resources
        options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 4 * count + 4}
        actor: Any = ray.remote(Coordinator)
        self._coordinator = actor.options(scheduling_strategy=here, **options).remote([self._data])
        self._folder = TemporaryDirectory(ignore_cleanup_errors=True)
        self._fitting = self._coordinator.fit.remote(
            [self._workload], self._divisor, count, resources, self._settings, self._folder.name
        )
        self._is_idle = False

    def run(self, work: Finetune) -> Finetuned:
        """Trains one checkpoint interval. A group that runs out of memory is replaced."""
        for attempt in range(self._settings.retries + 1):
            if attempt:
                self.close()
                self._divisor *= STEP
                self._start()
            if isinstance(outcome := self._try(work), Finetuned):
                if attempt:
                    self._log.warn(succeeded_warning(work.kind, self._divisor))
                return outcome
            cause = failed_cause(work.kind, self._divisor)
            self._log.record(activity(work.kind), cause, outcome.traceback)
        raise AutomlError(f"{activity(work.kind)} failed: {cause}.")

    def _try(self, work: Finetune) -> Finetuned | LackOfMemory:
        began, has_started, self._is_idle = time.monotonic(), self._is_idle, False
        try:
            ray.get(self._coordinator.post.remote(work))
            outcome = self._await_outcome()
        except RayError as error:
            raise AutomlError(f"Ray Train failed: {str(error).strip().splitlines()[-1]}") from error
        if isinstance(outcome, AutomlError):
            raise outcome
        self._is_idle = isinstance(outcome, Finetuned)
        # The first interval includes the start.
        if self._observer is not None and has_started and self._is_idle:
            self._observer(work, time.monotonic() - began)
        return outcome

    def close(self) -> None:
        if self._is_idle:
            with suppress(RayError):
                self._coordinator.close.remote()
                ray.wait([self._fitting], timeout=_CLOSING_SECONDS)
        ray.kill(self._coordinator)
        self._folder.cleanup()

    def _await_outcome(self) -> Finetuned | LackOfMemory | AutomlError:
        settings, since, was_started = self._settings, time.monotonic(), False
        while True:
            is_started, outcome = ray.get(self._coordinator.outcome.remote())
            if outcome is not None:
                return outcome
            if ray.wait([self._fitting], timeout=0)[0]:
                details = ray.get(self._fitting).strip()
                cause = details.splitlines()[-1]
                self._log.record("Fine-tuning", cause, details)
                return AutomlError(f"The training workers kept failing: {cause}")
            if is_started and not was_started:
                since, was_started = time.monotonic(), True
            waited = time.monotonic() - since
            if not is_started and waited > settings.start_timeout:
                return AutomlError(
                    f"The {self._demand.most} training workers did not start within "
                    f"{settings.start_timeout:g} s: each needs {self._demand.describe()}, all at "
                    "once. Lower finetune.workers, or raise workers.start_timeout."
                )
            if is_started and waited > settings.work_timeout:
                return AutomlError(
                    f"An interval took over workers.work_timeout ({settings.work_timeout:g} "
                    "s). Raise that, or lower finetune.checkpoint_every."
                )


class _DataParallelPool(Pool):
    def __init__(
        self,
        others: Pool,
        workload: Workload,
        data: Data,
        stack: ExitStack,
        observer: Observer,
        log: WorkerLog,
    ) -> None:
        self._observer, self._log = observer, log
        self._others, self._job, self._stack = others, workload.job, stack
        self._packed = pack(workload, "model"), pack(data, "data")
        self._group: DataParallelGroup | None = None

    def share(self, stats: Artifact) -> None:
        self._others.share(stats)

    def submit(self, work: Work[R]) -> Future[R]:
        if not isinstance(work, Finetune) or work.workers == 1:
            self._group = None
            self._stack.close()  # The group's processors are needed here.
            return self._others.submit(work)
        if self._group is None:
            self._stack.enter_context(ray_session(self._job, None))
            workload, data = self._stored = [ray.put(each) for each in self._packed]
            self._group = DataParallelGroup(
                workload, data, work.workers, self._job.workers, self._observer, self._log
            )
            self._stack.callback(self._group.close)
        return cast(Future[R], completed(self._group.run(work)))


@contextmanager
def data_parallel_pool(
    others: Pool, workload: Workload, data: Data, observer: Observer, log: WorkerLog
) -> Iterator[Pool]:
    """A pool that trains on a group and gives other work to `others`. Ray runs meanwhile."""
    check_machine(workload.job, None)
    with ExitStack() as stack:
        yield _DataParallelPool(others, workload, data, stack, observer, log)
