"""What each of Ray Train's workers runs."""

import os
import socket
import traceback
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import ray
import torch
from ray.train.torch import TorchConfig, get_device
from torch import distributed

from automl.errors import AutomlError, is_out_of_memory
from automl.ray_private import torch_backend
from automl.workers.distributed.coordinator import LackOfMemory
from automl.workers.distributed.pickling import unpack
from automl.workers.evaluator import Evaluator
from automl.workers.smaller_batches import with_smaller_batches
from automl.workers.work import perform


def serve(config: dict[str, Any]) -> None:
    """Runs each interval that the coordinator posts. After a restart, it gets the open one."""
    rank, size, number = distributed.get_rank(), distributed.get_world_size(), 0
    coordinator, evaluator = config["coordinator"], None
    while (posted := ray.get(coordinator.work_after.remote(number))) is not None:
        number, work = posted
        if work is None:
            continue
        try:
            evaluator = evaluator or _evaluator(config, rank, size)
            outcome = perform(work, evaluator)
        except AutomlError as error:  # Trying again would not help.
            ray.get(coordinator.deliver.remote(number, error))
            continue
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Ray Train would start the group again with the same batches.
            ray.get(coordinator.deliver.remote(number, LackOfMemory(traceback.format_exc())))
            continue
        if rank == 0:
            ray.get(coordinator.deliver.remote(number, outcome))


def _evaluator(config: dict[str, Any], rank: int, size: int) -> Evaluator:
    coordinator, packed = config["coordinator"], ray.get(config["workload"])
    workload = with_smaller_batches(unpack(packed, "model"), config["divisor"])
    torch.set_num_threads(workload.job.workers.threads_each)
    return Evaluator(
        workload,
        lambda shard: partial(ray.get, coordinator.read.remote(shard, rank, size)),
        get_device(),
    )


@dataclass
class LoopbackConfig(TorchConfig):
    """Ray Train's settings on loopback, where torch would listen on every interface."""

    meeting_folder: str = ""

    @property
    def backend_cls(self) -> type:
        return torch_backend(_meet)


def _meet(worker_group: Any, config: LoopbackConfig) -> None:
    # A new file each time, as a restarted group must not read the lost one's addresses.
    meeting = f"{config.meeting_folder}/{os.urandom(8).hex()}"
    group = (config.backend, meeting, len(worker_group), config.timeout_s)
    ranks = range(len(worker_group))
    ray.get([worker_group.execute_single_async(rank, _join, *group, rank) for rank in ranks])


def _join(backend: str, meeting: str, size: int, seconds: int, rank: int) -> None:
    loopback = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(a.family == socket.AF_INET and a.address.startswith("127.") for a in addresses)
    )
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    distributed.init_process_group(
        backend,
        store=distributed.FileStore(meeting, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=seconds),
    )
