"""Training batches with the teacher's outputs, kept on the device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from automl.job.training import FinetuneSettings
from automl.task.batch import Batch, run_model, tensors_in
from automl.task.devices import autocast
from automl.training.shards import Feed, Shard

_CPU_RESIDENT_BYTES = 256 * 2**20


class Lesson(NamedTuple):
    batch: Batch
    reference: Any
    """The teacher's outputs, or None without a teacher."""


class Lessons:
    """Every candidate trains on the same batches, so the first ones are prepared only once."""

    def __init__(
        self,
        feed: Feed,
        settings: FinetuneSettings,
        shard_length: int,
        teacher: nn.Module | None,
        place: Callable[[Batch], Batch],
        device: torch.device,
    ) -> None:
        self._feed, self._settings, self._length = feed, settings, shard_length
        self._teacher, self._place, self._device = teacher, place, device
        self._resident: dict[int, list[Lesson]] = {}
        self._room = _CPU_RESIDENT_BYTES
        if device.type == "cuda":
            self._room = torch.cuda.mem_get_info(device)[0] // 16

    def steps(self, start: int, stop: int) -> Iterator[Lesson]:
        firsts = range(start - start % self._length, stop, self._length)
        missing = (first for first in firsts if first not in self._resident)
        coming = self._fetch(next(missing, None))
        for first in firsts:
            lessons = self._resident.get(first)
            if lessons is None:
                arrived, coming = coming, self._fetch(next(missing, None))
                lessons = [self._prepare(batch) for batch in arrived()]
                self._keep(first, lessons)
            yield from lessons[max(start - first, 0) : stop - first]

    def _fetch(self, first: int | None) -> Callable[[], list[Batch]]:
        if first is None:
            return list
        size, seed = self._settings.batch_size, self._settings.seed
        return self._feed(Shard("train", first, self._length, size, seed))

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> Lesson:
        batch = self._place(batch)
        if self._teacher is None:
            return Lesson(batch, None)
        with autocast(self._device):
            return Lesson(batch, run_model(self._teacher, batch.inputs))

    def _keep(self, first: int, lessons: list[Lesson]) -> None:
        size = sum(batch.nbytes + sum(t.nbytes for t in tensors_in(ref)) for batch, ref in lessons)
        if size <= self._room:
            self._resident[first] = lessons
            self._room -= size
