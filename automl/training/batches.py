"""Training batches: read in seeded shards, and paired with the teacher's outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from automl.config.training import AugmentSettings, FinetuneSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.data.loading import Data
from automl.memory import cache_bytes
from automl.models.torch_state import autocast
from automl.task.objective import Objective
from automl.training.augmentation import augmented

_SHARD_BYTES = 32 * 2**20
_SHARD_BATCHES = 16


@dataclass(frozen=True)
class Shard:
    """Consecutive batches: training steps, or a stretch of the test split."""

    split: Literal["train", "test"]
    first: int
    count: int
    batch_size: int
    seed: int = 0
    augment: AugmentSettings | None = None


Feed = Callable[[Shard], Callable[[], list[Batch]]]
"""Starts to fetch a shard, and returns a function that waits for it."""


def batches_per_shard(example: Batch, batch_size: int) -> int:
    batch_bytes = example.nbytes * batch_size / len(example)
    return min(max(int(_SHARD_BYTES // batch_bytes), 1), _SHARD_BATCHES)


def steps_per_epoch(data: Data, batch_size: int) -> int:
    """The samples that do not fill a last batch wait for another epoch."""
    return max(len(data.train) // batch_size, 1)


def read_shard(data: Data, shard: Shard) -> list[Batch]:
    numbers, size = range(shard.first, shard.first + shard.count), shard.batch_size
    if shard.split == "test":
        total = len(data.test)
        return [
            data.test.batch(range(number * size, min((number + 1) * size, total)))
            for number in numbers
            if number < math.ceil(total / size)
        ]
    per_epoch = steps_per_epoch(data, size)
    orders = {
        epoch: np.random.default_rng([shard.seed, epoch]).permutation(len(data.train))
        for epoch in {step // per_epoch for step in numbers}
    }
    batches = []
    for step in numbers:
        epoch, place = divmod(step, per_epoch)
        indices = orders[epoch][place * size : (place + 1) * size].tolist()
        seed = int(np.random.default_rng([shard.seed, step]).integers(2**31))
        batch = data.train.batch(indices, seed)
        # Another seed, or the draws would repeat those of the data's own transforms.
        batches.append(augmented(batch, shard.augment, seed + 1) if shard.augment else batch)
    return batches


def local_feed(data: Data) -> Feed:
    return lambda shard: lambda: read_shard(data, shard)


class DistillationBatch(NamedTuple):
    """A training batch with the teacher's outputs on it."""

    batch: Batch
    reference: Any
    """What `Objective.reference` keeps of the teacher's outputs, or None without a teacher.

    For training in micro-batches it is a list, with that of each.
    """

    def parts(self, count: int) -> list["DistillationBatch"]:
        """Its micro-batches, of which there are up to `count`."""
        if count == 1:
            return [self]
        batches = _micro_batches(self.batch, count)
        return list(map(DistillationBatch, batches, self.reference or [None] * len(batches)))


def _micro_batches(batch: Batch, count: int) -> list[Batch]:
    return batch.chunks(math.ceil(len(batch) / count))


class DistillationBatches:
    """The batches of a training, by step. All candidates get the same, so the first are kept."""

    def __init__(
        self,
        feed: Feed,
        settings: FinetuneSettings,
        shard_length: int,
        teacher: Callable[..., Any] | None,
        place: Callable[[Batch], Batch],
        device: torch.device,
        objective: Objective,
        is_mixed: bool = True,
    ) -> None:
        self._objective, self._is_mixed = objective, is_mixed
        self._feed, self._settings, self._length = feed, settings, shard_length
        self._teacher, self._place, self._device = teacher, place, device
        self._resident: dict[int, list[DistillationBatch]] = {}
        self._room = cache_bytes("batches")
        if device.type == "cuda":
            self._room = torch.cuda.mem_get_info(device)[0] // 16

    def steps(self, start: int, stop: int) -> Iterator[DistillationBatch]:
        firsts = range(start - start % self._length, stop, self._length)
        missing = (first for first in firsts if first not in self._resident)
        coming = self._fetch(next(missing, None))
        for first in firsts:
            training_batches = self._resident.get(first)
            if training_batches is None:
                arrived, coming = coming, self._fetch(next(missing, None))
                training_batches = [self._prepare(batch) for batch in arrived()]
                self._keep(first, training_batches)
            yield from training_batches[max(start - first, 0) : stop - first]

    def _fetch(self, first: int | None) -> Callable[[], list[Batch]]:
        if first is None:
            return list
        size, seed, augment = self._settings.batch_size, self._settings.seed, self._settings.augment
        shard = Shard("train", first, self._length, size, seed, augment if augment.is_on else None)
        return self._feed(shard)

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> DistillationBatch:
        batch = self._place(batch)
        if self._teacher is None:
            return DistillationBatch(batch, None)
        count = self._settings.micro_batches
        references = [self._reference(self._teacher, part) for part in _micro_batches(batch, count)]
        return DistillationBatch(batch, references if count > 1 else references[0])

    def _reference(self, teacher: Callable[..., Any], batch: Batch) -> Any:
        with autocast(self._device, self._is_mixed):
            outputs = run_model(teacher, batch.inputs)
        return self._objective.reference(outputs, batch, self._settings.temperature)

    def _keep(self, first: int, training_batches: list[DistillationBatch]) -> None:
        size = sum(
            batch.nbytes + sum(t.nbytes for t in tensors_in(ref)) for batch, ref in training_batches
        )
        if size <= self._room:
            self._resident[first] = training_batches
            self._room -= size
