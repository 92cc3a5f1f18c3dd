"""How many workers a job takes, and what each of them holds."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from automl.config.execution import WorkerSettings
from automl.config.schema import LAG, Job
from automl.config.section import number
from automl.errors import InputError
from automl.ray_private import usable_cpus
from automl.workers.effort import Hardware

Node = Mapping[str, float]
"""A machine's resources, under Ray's names."""


@dataclass(frozen=True)
class Demand:
    """How many workers a job asks Ray for, and the resources of each."""

    most: int
    resources: Mapping[str, float]
    """Of each worker."""
    elastic: bool
    """Whether to take only as many as the nodes can hold, and not to ask for more nodes."""

    def count(self, nodes: Sequence[Node]) -> int:
        return min(self.most, max(self.capacity(nodes), 1)) if self.elastic else self.most

    def capacity(self, nodes: Sequence[Node]) -> int:
        return sum(
            min(int(node.get(name, 0) / amount + 1e-6) for name, amount in self.resources.items())
            for node in nodes
        )

    def describe(self) -> str:
        return ", ".join(f"{amount:g} {name}" for name, amount in self.resources.items())


def worker_demand(job: Job, nodes: Sequence[Node]) -> Demand:
    workers = job.workers
    # No more than `lag` episodes are ever in flight.
    most = (number(job.search.lag) or LAG) if workers.count == "auto" else max(workers.count, 1)
    gpus, share = sum(node.get("GPU", 0) for node in nodes), workers.gpus_per_worker
    if share == "auto":
        sharers = 1 if workers.count == "auto" else math.ceil(most / max(gpus, 1))
        share = math.floor(1e4 / sharers) / 1e4 if gpus else 0
    resources = {
        "CPU": workers.threads_each,
        **({"GPU": share} if share else {}),
        **workers.resources,
    }
    return Demand(most, resources, elastic=workers.count == "auto")


def hardware_of(job: Job, nodes: Sequence[Node]) -> Hardware:
    """The workers that the job asks for, or else that the nodes can hold."""
    demand = worker_demand(job, nodes)
    count = max(demand.capacity(nodes), 1) if demand.elastic else demand.most
    return Hardware(count, "GPU" in demand.resources)


def group_demand(count: int, workers: WorkerSettings, nodes: Sequence[Node]) -> Demand:
    """The demand of data-parallel workers. They cannot share a GPU, and each uses only one."""
    has_gpus = any(node.get("GPU") for node in nodes)
    on_gpus = has_gpus if workers.gpus_per_worker == "auto" else workers.gpus_per_worker > 0
    resources = {
        "CPU": workers.threads_each,
        **({"GPU": 1} if on_gpus else {}),
        **workers.resources,
    }
    return Demand(count, resources, elastic=False)


def this_machine() -> Node:
    cpus = usable_cpus()
    if hasattr(os, "sched_getaffinity"):
        cpus = min(cpus, len(os.sched_getaffinity(0)))
    return {"CPU": max(cpus, 1), "GPU": torch.cuda.device_count()}


def local_demand(job: Job, machine: Node) -> Demand:
    """The demand on an embedded Ray, which no node will join: only as many workers as fit."""
    demand = worker_demand(job, [machine])
    for name, amount in demand.resources.items():
        if machine.get(name, 0) < amount:
            key = {"CPU": "threads", "GPU": "gpus_per_worker"}.get(name, "resources")
            raise InputError(
                f"A worker needs {amount:g} {name} but this machine has "
                f"{machine.get(name, 0):g}. Lower workers.{key}, or run on a cluster."
            )
    group = group_demand(job.finetune.workers, job.workers, [machine])
    if group.most > max(group.capacity([machine]), 1):
        raise InputError(
            f"finetune.workers is {group.most} and each needs {group.describe()}, but this machine "
            f"holds only {group.capacity([machine])}. Lower it, or run on a cluster."
        )
    return Demand(demand.most, demand.resources, elastic=True)
