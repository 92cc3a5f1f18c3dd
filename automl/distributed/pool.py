"""A pool of Ray actors that outlives the loss of any of them."""

import threading
import time
from concurrent.futures import Future
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from automl.distributed.actors import Reader
from automl.distributed.demand import Demand
from automl.distributed.minder import Minder, Observer, Supplies
from automl.distributed.session import live_nodes
from automl.distributed.team import Team
from automl.distributed.tickets import TicketQueue
from automl.errors import AutomlError
from automl.evaluation.products import Tuned
from automl.evaluation.tuning import Tune
from automl.evaluation.work import P, Work
from automl.job.running import WorkerSettings

_WATCH_SECONDS = 1.0


class RayPool:
    def __init__(
        self,
        bench: bytes,
        data: bytes,
        demand: Demand,
        settings: WorkerSettings,
        observer: Observer | None = None,
    ) -> None:
        """`bench` and `data` come from `shipping.pack`."""
        self._demand, self._settings, self._observer = demand, settings, observer
        self._queue = TicketQueue(settings.retries)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        reader = ray.remote(Reader).options(
            num_cpus=0, scheduling_strategy=here, max_restarts=-1, max_task_retries=settings.retries
        )
        self._supplies = Supplies(ray.put(bench), ray.put(data), reader.remote())
        self._minders: list[Minder] = []
        self._team: Team | None = None
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._queue.close(AutomlError("The workers have been stopped."))
        self._dismiss_team()
        self._watcher.join()
        for minder in self._minders:
            minder.join()
        ray.kill(self._supplies.reader)

    @property
    def devices(self) -> list[str]:
        """The device type of each worker that has started."""
        return [minder.device for minder in self._minders if minder.device]

    def ready_workers(self) -> int:
        return sum(minder.ready for minder in self._minders)

    def submit(self, work: Work[P]) -> Future[P]:
        if isinstance(work, Tune) and work.workers > 1:
            future: Future[Any] = Future()
            future.set_result(self._train_together(work))
            return future
        self._dismiss_team()
        return self._queue.submit(work)

    def share(self, study: bytes) -> None:
        self._supplies.study = ray.put(study)

    def _train_together(self, work: Tune) -> Tuned:
        """The workers make way for a team, and come back for the next piece of other work."""
        began, has_started = time.monotonic(), self._team is not None
        if self._team is None:
            self._queue.rest(True)
            supplies = self._supplies
            self._team = Team(supplies.bench, supplies.data, work.workers, self._settings)
        tuned = self._team.run(work)
        if self._observer is not None and has_started:
            self._observer(work, time.monotonic() - began)
        return tuned

    def _dismiss_team(self) -> None:
        if self._team is not None:
            self._team.close()
            self._team = None
            self._queue.rest(False)

    def _watch(self) -> None:
        """Hires workers as nodes join, and gives up when there has been none for too long."""
        last_staffed = time.monotonic()
        try:
            while not self._stopping.is_set():
                while len(self._minders) < self._demand.count(live_nodes()):
                    self._hire()
                if self.ready_workers() or self._queue.resting:
                    last_staffed = time.monotonic()
                elif time.monotonic() - last_staffed > self._settings.start_timeout:
                    raise AutomlError(self._why_no_worker())
                self._stopping.wait(_WATCH_SECONDS)
        except Exception as error:  # It is raised again in the stage that waits.
            self._queue.close(error)

    def _hire(self) -> None:
        resources = dict(self._demand.resources)
        options: dict[str, Any] = {"num_cpus": resources.pop("CPU")}
        options |= {"num_gpus": resources.pop("GPU", 0), "resources": resources}
        # Inside a Tune trial, its placement group would otherwise capture the workers.
        options["scheduling_strategy"] = "DEFAULT"
        minder = Minder(self._queue, self._supplies, options, self._settings, self._observer)
        minder.start()
        self._minders.append(minder)

    def _why_no_worker(self) -> str:
        fits = self._demand.capacity(live_nodes()) > 0
        cause = "the nodes that could hold one are busy" if fits else "no node has that"
        return (
            f"No worker started within {self._settings.start_timeout:g} s: each needs "
            f"{self._demand.describe()}, and {cause}. Change the workers section, or raise "
            "workers.start_timeout if the cluster takes longer to scale up."
        )
