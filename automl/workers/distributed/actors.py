"""The processes that a job runs on Ray: workers, and the reader that feeds them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import torch
from cachetools import LRUCache

from automl.data.batch import Batch
from automl.data.loading import Data
from automl.memory import cache_bytes
from automl.models.torch_state import keep_freed_memory
from automl.runs.artifacts import Artifact
from automl.training.batches import Shard, local_feed, read_shard
from automl.workers.devices import gpu_or_cpu
from automl.workers.distributed.pickling import Packed, unpack
from automl.workers.evaluator import Evaluator
from automl.workers.smaller_batches import with_smaller_batches
from automl.workers.work import R, Work, perform


class DataReader:
    """The Ray actor that reads batches for workers. It runs on the driver's node, by the data."""

    def __init__(self) -> None:
        # It is not given the data here: Ray would warn that a restart might not find it.
        torch.set_num_threads(1)
        self._data: Data | None = None
        self._recent = LRUCache[Shard, list[Batch]](cache_bytes("shards"), _size_of)

    def read(self, stored: list[Any], shard: Shard) -> list[Batch]:
        """A shard's batches. The data's reference comes in a list, so Ray does not fetch it."""
        if self._data is None:
            self._data = unpack(ray.get(stored)[0], "data")
        batches = self._recent.get(shard) or read_shard(self._data, shard)
        if _size_of(batches) <= self._recent.maxsize:
            self._recent[shard] = batches
        return batches


def _size_of(batches: list[Batch]) -> int:
    return sum(batch.nbytes for batch in batches)


class Worker:
    """The Ray actor that runs work on one device."""

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def prepare(
        self, packed_workload: Packed, reader: Any, stored: list[Any], divisor: int = 1
    ) -> tuple[str, str | None]:
        """Tries the imports and one batch. Returns the device's type, and any warning about it.

        Without a `reader` it reads the data itself. It is called again to change the
        `divisor` of the batches.
        """
        keep_freed_memory()
        vars(self).clear()
        workload = with_smaller_batches(unpack(packed_workload, "model"), divisor)
        torch.set_num_threads(workload.job.workers.threads_each)
        device, warning = gpu_or_cpu() if ray.get_gpu_ids() else (torch.device("cpu"), None)
        if reader is None:
            feed = local_feed(unpack(ray.get(stored)[0], "data"))
        else:
            feed = partial(_request, reader, stored)
        self._evaluator = Evaluator(workload, feed, device)
        with self._evaluator.fetching():
            self._evaluator.reward_scores(self._evaluator.original, 2)
        return device.type, warning

    def adopt(self, stats: tuple[str, int, Any]) -> None:
        """Takes the statistics' digest, size and reference. They stay in the object store."""
        digest, size, stored = stats
        self._evaluator.adopt(Artifact(digest, size, lambda: ray.get([stored])[0].data))

    def run(self, work: Work[R]) -> R:
        return perform(work, self._evaluator)


def _request(reader: Any, stored: list[Any], shard: Shard) -> Callable[[], list[Batch]]:
    return partial(ray.get, reader.read.remote(stored, shard))
