"""Where a search's work runs: in this process for the first model, and then on Ray.

Ray takes longer to start than a small job takes in all, so it is imported only if it is needed.
"""

import gc
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack

import torch

from automl.commands.prepare import local_device, local_hardware
from automl.config.schema import Job
from automl.config.section import number
from automl.data.loading import Data
from automl.models.torch_state import release_freed_memory
from automl.runs.artifacts import Artifact
from automl.searching.deadline import Deadline, Pieces
from automl.training.batches import local_feed
from automl.workers.distributed.demand import hardware_of
from automl.workers.distributed.pickling import Packed, pack
from automl.workers.effort import Hardware
from automl.workers.evaluator import Evaluator
from automl.workers.work import LocalPool, Pool, R, Work, local_threads
from automl.workers.worker_log import WorkerLog
from automl.workers.workload import Workload

STARTING_SECONDS = 20.0
"""About what an embedded Ray, its workers and the agent's libraries take to load."""
_CUT = "the agent's search"


class SearchPool(Pool):
    """A pool that begins in this process, unless there is a cluster, and can then spread to Ray.

    Its methods are called in the order in which they stand here.
    """

    def __init__(self, address: str | None) -> None:
        ray = sys.modules.get("ray")
        self._address, self._stack = address, ExitStack()
        self._has_cluster = address is not None or bool(ray and ray.is_initialized())
        self._here: tuple[Workload, Data] | None = None
        self._for_ray: tuple[Packed, Packed] | None = None
        self._pool: Pool | None = None
        self._stats: Artifact | None = None
        self.devices: Callable[[], list[str]] = list
        """Gives the device type of each worker."""

    def hardware(self, job: Job) -> Hardware:
        """The workers that the job can have. It joins a cluster to see them."""
        if not self._has_cluster or job.workers.count == 0:
            return local_hardware(job)
        from automl.workers.distributed.session import live_nodes, ray_session

        self._stack.enter_context(ray_session(job, self._address))
        return hardware_of(job, live_nodes())

    def load(self, workload: Workload, data: Data) -> None:
        """Takes what workers need. Raises InputError if Ray will be needed and could not run it."""
        job = self._job = workload.job
        trains_together = job.finetune.workers > 1 and job.training_steps > 0
        begins_on_ray = trains_together or (self._has_cluster and job.workers.count != 0)
        self._here = None if begins_on_ray else (workload, data)
        if begins_on_ray or (job.search.episodes and job.workers.count):
            from automl.workers.distributed.session import check_machine

            check_machine(job, self._address)
            self._for_ray = pack(workload, "model"), pack(data, "data")

    def start(self, deadline: Deadline, log: WorkerLog, announce: Callable[[], None]) -> None:
        """`announce` is called before Ray starts."""
        self._deadline, self._log, self._announce = deadline, log, announce
        if self._here is None:
            self._spread()
            return
        device = local_device(self._job, log)
        self._work_here(*self._here, device)
        self.devices = lambda: [device.type]
        if device.type != "cpu" or not self._job.finetune.recovery:
            self._here = None

    def _work_here(self, workload: Workload, data: Data, device: torch.device) -> None:
        evaluator, deadline = Evaluator(workload, local_feed(data), device), self._deadline
        self._pool = LocalPool(evaluator, deadline.observe, self._log)
        deadline.workers, deadline.threads = 1, local_threads(self._job)

    def submit(self, work: Work[R]) -> Future[R]:
        assert self._pool is not None
        return self._pool.submit(work)

    def share(self, stats: Artifact) -> None:
        assert self._pool is not None
        self._stats = stats
        self._pool.share(stats)

    def spread_if_time(self, work: Pieces) -> bool:
        """Hands all later work to Ray, if that leaves time for this work. Says whether to go on.

        A resumed search that had gone on does so again, here, as its finished work takes no time.
        """
        deadline, seconds = self._deadline, STARTING_SECONDS if self._for_ray else 0.0
        if not deadline.decide(_CUT, lambda: int(deadline.allows(_CUT, work, seconds))):
            deadline.cuts[_CUT] = None
            if had_begun := deadline.ever_chose(_CUT):
                del deadline.cuts[_CUT]
            return had_begun
        self._spread()
        return True

    def _spread(self) -> None:
        if self._for_ray is None:
            return
        from automl.workers.distributed.pool import RayPool
        from automl.workers.distributed.session import live_nodes, ray_session

        self._announce()
        job, deadline, self._pool = self._job, self._deadline, None
        gc.collect()
        torch.cuda.empty_cache()
        demand = self._stack.enter_context(ray_session(job, self._address))
        pool = RayPool(*self._for_ray, demand, job.workers, deadline.observe, self._log)
        self._pool, self._for_ray = self._stack.enter_context(pool), None
        release_freed_memory(always=True)
        self.devices = lambda: pool.devices
        deadline.workers = min(demand.count(live_nodes()), number(job.search.lag))
        deadline.threads = job.workers.threads_each
        if self._stats is not None:
            pool.share(self._stats)

    def come_back(self) -> None:
        """Takes work back from Ray's workers on this machine, for a recovery on all its threads."""
        if self._here is None or isinstance(self._pool, LocalPool):
            return
        devices = self.devices()
        self.close()
        self.devices = lambda: devices
        self._work_here(*self._here, torch.device("cpu"))
        if self._stats is not None:
            self.share(self._stats)

    def close(self) -> None:
        """Stops the workers and frees their memory."""
        self._stack.close()
        self._pool = None
