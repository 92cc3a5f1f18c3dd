"""What each trial is given by its sweep: inputs, workers and time. It is never stored."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from automl.config.schema import Job
from automl.config.sweep import options_of
from automl.workers.distributed.demand import Demand, Node
from automl.workers.distributed.pickling import Packed

_MOST_AT_ONCE = 4
"""Each running trial keeps an agent and the data in the memory of the driver's node."""
_SHORTEST_TIME_LIMIT = 1.0
_SET_BY_RAY = ("RAY_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class TrialResources:
    """How a sweep's workers are split: the trials that run at once, and what each gets."""

    concurrent: int
    workers: int
    """Of each trial."""
    gpus_per_worker: float

    def restrict(self, job: Job) -> Job:
        """The job with one trial's share of the workers."""
        share = {"count": self.workers, "gpus_per_worker": self.gpus_per_worker}
        return job.model_copy(update={"workers": job.workers.model_copy(update=share)})

    def seconds_each(self, seconds_left: float, trials_left: int) -> float:
        """The time limit of a trial that starts now."""
        return max(seconds_left / math.ceil(trials_left / self.concurrent), _SHORTEST_TIME_LIMIT)


def share_resources(job: Job, demand: Demand, nodes: Sequence[Node], trials: int) -> TrialResources:
    """Splits the workers that the job asks for, or that the nodes can hold, among the trials."""
    stated = options_of(job.sweep).concurrent
    if job.workers.count == 0:  # Each trial works in its own process, on the sweep's node.
        concurrent = 1 if stated == "auto" else min(stated, trials)
        return TrialResources(concurrent, 0, demand.resources.get("GPU", 0))
    room = max(demand.capacity(nodes), 1)
    is_auto = job.workers.count == "auto"
    total = room if is_auto else demand.count(nodes)
    most = min(_MOST_AT_ONCE if stated == "auto" else stated, trials, total)
    if stated == "auto":
        # Five trials run as three and two, which leaves fewer workers idle than four and one.
        most = math.ceil(trials / math.ceil(trials / most))
    # Even if no node ever joins, the other trials must leave room for one worker of the last.
    concurrent = max(n for n in range(1, most + 1) if (n - 1) * (total // n) < room)
    workers = min(total // concurrent, demand.most)
    return TrialResources(concurrent, workers, demand.resources.get("GPU", 0))


@dataclass(frozen=True)
class DriverEnvironment:
    """The sweep process's variables, import paths and working folder, for its trials to adopt.

    On a cluster a trial starts in Ray's environment, without the user's paths or credentials.
    """

    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    import_paths: list[str] = field(default_factory=lambda: list(sys.path))
    folder: Path = field(default_factory=Path.cwd)

    def adopt(self) -> None:
        os.environ.update(
            {
                name: text
                for name, text in self.variables.items()
                if not name.startswith(_SET_BY_RAY)
            }
        )
        sys.path[:] = dict.fromkeys([*self.import_paths, *sys.path])
        os.chdir(self.folder)


@dataclass(frozen=True)
class TrialContext:
    """What every trial needs from its sweep, sent to the trial's process."""

    inputs: Packed
    """The sweep's `Inputs`, pickled."""
    location: str
    trial_resources: TrialResources
    deadline: float | None
    """By `time.time`, as trials run on the sweep's own node."""
    environment: DriverEnvironment = field(default_factory=DriverEnvironment)
