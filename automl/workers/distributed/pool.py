"""A pool of Ray actors that outlives the loss of any of them."""

import threading
import time
from concurrent.futures import Future
from typing import Any, Self, cast

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from automl.config.execution import WorkerSettings
from automl.errors import AutomlError
from automl.runs.artifacts import Artifact
from automl.runs.work_results import Finetuned
from automl.workers.distributed.actors import DataReader
from automl.workers.distributed.data_parallel import DataParallelGroup
from automl.workers.distributed.demand import Demand
from automl.workers.distributed.pickling import Packed
from automl.workers.distributed.session import live_nodes
from automl.workers.distributed.supervisor import SharedRefs, TaskQueue, WorkerSupervisor
from automl.workers.finetune import Finetune
from automl.workers.work import Observer, Pool, R, Work, completed
from automl.workers.worker_log import WorkerLog

_WATCH_SECONDS = 1.0
_SMALL_DATA_BYTES = 64 * 2**20


class RayPool(Pool):
    """A pool that runs work on Ray actors, each with a `WorkerSupervisor` thread."""

    def __init__(
        self,
        workload: Packed,
        data: Packed,
        demand: Demand,
        settings: WorkerSettings,
        observer: Observer | None = None,
        log: WorkerLog | None = None,
    ) -> None:
        self._demand, self._settings, self._observer = demand, settings, observer
        self._log = log or WorkerLog()
        self._queue = TaskQueue(settings.retries, self._log)
        self._node = ray.get_runtime_context().get_node_id()
        self._reads_itself = "GPU" not in demand.resources and data.size <= _SMALL_DATA_BYTES
        self._reader: Any = None
        self._starting_reader = threading.Lock()
        self._refs = SharedRefs(ray.put(workload), ray.put(data), self._reader_for)
        self._supervisors: list[WorkerSupervisor] = []
        self._group: DataParallelGroup | None = None
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._queue.close(AutomlError("The workers have been stopped."))
        self._close_group()
        self._watcher.join()
        for supervisor in self._supervisors:
            supervisor.join()
        if self._reader is not None:
            ray.kill(self._reader)

    @property
    def devices(self) -> list[str]:
        """The device type of each worker that has started."""
        return [supervisor.device for supervisor in self._supervisors if supervisor.device]

    def ready_workers(self) -> int:
        return sum(supervisor.ready for supervisor in self._supervisors)

    def submit(self, work: Work[R]) -> Future[R]:
        if isinstance(work, Finetune) and work.workers > 1:
            return cast(Future[R], completed(self._train_together(work)))
        self._close_group()
        return self._queue.submit(work)

    def share(self, stats: Artifact) -> None:
        self._refs.stats = stats.digest, stats.size, ray.put(np.frombuffer(stats.read(), np.uint8))

    def _reader_for(self, node: str | None) -> Any:
        """A CPU worker beside the data needs no reader's process. A GPU should not idle."""
        if self._reads_itself and node == self._node:
            return None
        with self._starting_reader:
            if self._reader is None:
                options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1}
                options["max_task_retries"] = self._settings.retries
                options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self._node, False)
                self._reader = ray.remote(DataReader).options(**options).remote()
            return self._reader

    def _train_together(self, work: Finetune) -> Finetuned:
        """Trains on a data-parallel group. The workers stop until there is other work."""
        if self._group is None:
            self._queue.set_paused(True)
            refs = self._refs
            self._group = DataParallelGroup(
                refs.workload, refs.data, work.workers, self._settings, self._observer, self._log
            )
        return self._group.run(work)

    def _close_group(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None
            self._queue.set_paused(False)

    def _watch(self) -> None:
        """Adds workers as nodes join, and gives up when there has been none for too long."""
        last_ready = time.monotonic()
        try:
            while not self._stopping.is_set():
                while len(self._supervisors) < self._demand.count(live_nodes()):
                    self._add_worker()
                if self.ready_workers() or self._queue.paused:
                    last_ready = time.monotonic()
                elif time.monotonic() - last_ready > self._settings.start_timeout:
                    raise AutomlError(self._why_no_worker())
                self._stopping.wait(_WATCH_SECONDS)
        except Exception as error:  # It is raised again in the stage that waits.
            self._queue.close(error)

    def _add_worker(self) -> None:
        resources = dict(self._demand.resources)
        options: dict[str, Any] = {"num_cpus": resources.pop("CPU")}
        options |= {"num_gpus": resources.pop("GPU", 0), "resources": resources}
        # Inside a Tune trial, its placement group would otherwise capture the workers.
        options["scheduling_strategy"] = "DEFAULT"
        supervisor = WorkerSupervisor(
            self._queue, self._refs, options, self._settings, self._observer, self._log
        )
        supervisor.start()
        self._supervisors.append(supervisor)

    def _why_no_worker(self) -> str:
        fits = self._demand.capacity(live_nodes()) > 0
        cause = "the nodes that could hold one are busy" if fits else "no node has that"
        return (
            f"No worker started within {self._settings.start_timeout:g} s: each needs "
            f"{self._demand.describe()}, and {cause}. Change the workers section, or raise "
            "workers.start_timeout if the cluster takes longer to scale up."
        )
