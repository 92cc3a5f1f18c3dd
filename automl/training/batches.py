"""Training batches: read in seeded shards, and paired with the teacher's outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from automl.config.training import AugmentSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.data.loading import Data
from automl.data.typical import unpadded
from automl.memory import cache_bytes
from automl.models.torch_state import autocast
from automl.task.objective import Objective
from automl.training.augmentation import augmented
from automl.training.recipe import Recipe
from automl.training.recovery import recorded_states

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
    by_length: bool = False
    """Whether texts of like length share a batch, which is padded only to the longest of them."""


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
    places = [divmod(step, per_epoch) for step in numbers]
    rows = [orders[epoch][place * size : (place + 1) * size].tolist() for epoch, place in places]
    batches = []
    for step, indices in zip(
        numbers, _by_length(data, rows) if shard.by_length else rows, strict=True
    ):
        seed = int(np.random.default_rng([shard.seed, step]).integers(2**31))
        batch = data.train.batch(indices, seed)
        batch = unpadded(batch) if shard.by_length else batch
        # Another seed, or the draws would repeat those of the data's own transforms.
        batches.append(augmented(batch, shard.augment, seed + 1) if shard.augment else batch)
    return batches


def _by_length(data: Data, rows: list[list[int]]) -> list[list[int]]:
    """The same samples in batches of like length. The batches' order stays random."""
    every, size = [index for own in rows for index in own], len(rows[0])
    if (mask := data.train.batch(every).token_mask) is None:
        return rows
    ordered = [every[place] for place in mask.sum(1).argsort(stable=True).tolist()]
    batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
    return [batches[n] for n in np.random.default_rng(every[0]).permutation(len(batches))]


def local_feed(data: Data) -> Feed:
    return lambda shard: lambda: read_shard(data, shard)


class DistillationBatch(NamedTuple):
    """A training batch with the teacher's outputs on it."""

    batch: Batch
    reference: Any
    """What `Objective.reference` keeps of the teacher's outputs, or None without a teacher.

    For training in micro-batches it is a list, with that of each.
    """
    states: Any = ()
    """The teacher's hidden states, if the recipe asks for them. They are listed likewise."""

    def parts(self, count: int) -> list["DistillationBatch"]:
        """Its micro-batches, of which there are up to `count`."""
        if count == 1:
            return [self]
        batches = _micro_batches(self.batch, count)
        references, states = self.reference or repeat(None), self.states or repeat(())
        return list(map(DistillationBatch, batches, references, states))


def _micro_batches(batch: Batch, count: int) -> list[Batch]:
    return batch.chunks(math.ceil(len(batch) / count))


class DistillationBatches:
    """The batches of a training, by step. All candidates get the same, so the first are kept.

    Recovery repeats the batches of its first epoch, so the teacher sees those that are kept once.
    """

    def __init__(
        self,
        feed: Feed,
        recipe: Recipe,
        example: Batch,
        teacher: Callable[..., Any] | None,
        place: Callable[[Batch], Batch],
        device: torch.device,
        objective: Objective,
        is_mixed: bool = True,
    ) -> None:
        self._objective, self._dtype = objective, recipe.precision(device, is_mixed)
        self._feed, self._recipe, self._settings = feed, recipe, recipe.settings
        self._length = batches_per_shard(example, recipe.settings.batch_size)
        self._teacher, self._place, self._device = teacher, place, device
        self._resident: dict[int, list[DistillationBatch]] = {}
        self._room = cache_bytes("batches")
        if device.type == "cuda":
            self._room = torch.cuda.mem_get_info(device)[0] // 16

    def steps(self, start: int, stop: int) -> Iterator[DistillationBatch]:
        places = range(start - start % self._length, stop, self._length)
        shards = math.ceil((self._recipe.period or stop + 1) / self._length)
        firsts = [place % (shards * self._length) for place in places]
        coming: dict[int, Callable[[], list[Batch]]] = {}
        for index, (place, first) in enumerate(zip(places, firsts, strict=True)):
            for wanted in firsts[index : index + 2]:
                if wanted not in self._resident and wanted not in coming:
                    coming[wanted] = self._fetch(wanted)
            training_batches = self._resident.get(first)
            if training_batches is None:
                training_batches = [self._prepare(batch) for batch in coming.pop(first)()]
                self._keep(first, training_batches)
            yield from training_batches[max(start - place, 0) : stop - place]

    def _fetch(self, first: int) -> Callable[[], list[Batch]]:
        size, seed, augment = self._settings.batch_size, self._settings.seed, self._settings.augment
        varied = augment if augment.is_on else None
        return self._feed(
            Shard("train", first, self._length, size, seed, varied, self._recipe.unpads)
        )

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> DistillationBatch:
        batch = self._place(batch)
        if self._teacher is None:
            return DistillationBatch(batch, None)
        count = self._settings.micro_batches
        taught = [self._taught(self._teacher, part) for part in _micro_batches(batch, count)]
        return DistillationBatch(batch, *(zip(*taught, strict=True) if count > 1 else taught[0]))

    def _taught(self, teacher: Callable[..., Any], batch: Batch) -> tuple[Any, list[Tensor]]:
        with (
            autocast(self._device, self._dtype),
            recorded_states(teacher, self._recipe.hidden) as states,
        ):
            outputs = run_model(teacher, batch.inputs)
        reference = self._objective.reference(outputs, batch, self._settings.temperature)
        return reference, [each.bfloat16() for each in states]

    def _keep(self, first: int, training_batches: list[DistillationBatch]) -> None:
        size = sum(
            each.batch.nbytes + sum(t.nbytes for t in tensors_in((each.reference, each.states)))
            for each in training_batches
        )
        if size <= self._room:
            self._resident[first] = training_batches
            self._room -= size
