"""Predicts how long a run will take, first from the model's speed and then from its own work."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from statistics import median_low
from typing import Any

import torch

from automl.data.batch import run_model
from automl.models.torch_state import channels_last, torch_threads
from automl.runs.state import Clock, Status
from automl.searching.stages import EXPORTING, SEARCHING, STARTING, Stage, WorkKind, passes_of
from automl.workers.work import Work
from automl.workers.workload import Workload

_RECENT = 15
_NOT_PER_SAMPLE = (WorkKind.EXPORTING, WorkKind.PROPOSING)
_TIMED_FLOPS = 1e10
_WORKERS_SHARE = 0.8
"""Of the time here. Workers fold batch norms, and keep their freed memory."""

# What does not depend on the number of samples, in seconds.
_STARTING_RAY = 14.0
_PROPOSING = 0.1
_EXPORTING_A_FORMAT, _EXPORTING_A_LAYER = 2.5, 0.1
_TIMING_A_FORMAT = 2.5
_TIMED_ROUNDS, _TIMED_BATCH, _SLOWEST_BATCH_SECONDS = 2 * 9, 16, 0.4
"""Two models run at least nine times each, on one sample, and on a batch unless that is slow."""
_WRITING = 5.0


@torch.no_grad()
def seconds_per_pass(workload: Workload) -> float:
    """Times the original model here, on the threads of one worker."""
    flops = max(workload.space.original["flops"], 1)
    batch = workload.example.resized(min(max(int(_TIMED_FLOPS / flops), 2), workload.batch_size))
    batch = batch.map(channels_last) if workload.accepts_channels_last else batch
    times = []
    with torch_threads(workload.job.workers.threads):
        for _ in range(3 if flops < _TIMED_FLOPS else 1):
            began = time.monotonic()
            run_model(workload.model, batch.inputs)
            times.append(time.monotonic() - began)
    return _WORKERS_SHARE * min(times) / len(batch)


class ThroughputEstimator:
    """Measures how fast each kind of work goes, and predicts how long the stages will take."""

    def __init__(
        self,
        workload: Workload,
        stages: Mapping[str, Stage],
        earlier: Clock,
        started: float,
        first_rate: float | None = None,
    ) -> None:
        """`earlier` is what other processes spent and measured, and `started` is monotonic.

        `first_rate` is the seconds that a pass is taken to need until work has been measured.
        """
        self.stages, self._first_rate = dict(stages), first_rate
        self._workload, self.origin = workload, started - earlier.seconds
        self._rates = dict(earlier.rates)
        self._recent = {kind: deque[float](maxlen=_RECENT) for kind in WorkKind}
        self.limit = workload.job.time_limit if SEARCHING in stages else None
        self.workers: Callable[[], int] = lambda: 1

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.origin

    def clock(self) -> Clock:
        return Clock(seconds=round(self.elapsed, 1), rates=self._rates)

    def revise(self, name: str, pieces: int) -> None:
        """Sets a stage's number of pieces, once it is known."""
        if name in self.stages:
            self.stages[name] = self.stages[name]._replace(pieces=pieces)

    def observe(self, work: Work[Any], seconds: float) -> None:
        if (known := passes_of(self._workload, work)) is not None:
            self.record(known[0], seconds / max(known[1], 1))

    def record(self, kind: WorkKind, rate: float) -> None:
        # A median, as each worker's first piece of any kind is slow.
        self._recent[kind].append(rate)
        self._rates = {**self._rates, kind.value: median_low(self._recent[kind].copy())}

    def rate(self, kind: WorkKind) -> float:
        """Seconds for a pass. A kind of work that has not run yet goes as the others do."""
        others = [rate for name, rate in self._rates.items() if name not in _NOT_PER_SAMPLE]
        return self._rates.get(kind, median_low(others or [self._first_rate or 0.0]))

    def seconds(self, name: str, pieces: int | None = None) -> float:
        """What a stage, or so many of its pieces, will take."""
        stage = self.stages[name] if pieces is None else self.stages[name]._replace(pieces=pieces)
        width = max(min(self.workers(), stage.width), 1)
        seconds = math.ceil(stage.pieces / width) * stage.passes * self.rate(stage.kind)
        if name == STARTING:
            return _STARTING_RAY
        if name == SEARCHING:
            return max(seconds, stage.pieces * self._rates.get(WorkKind.PROPOSING, _PROPOSING))
        return seconds + self._exporting() if name == EXPORTING else seconds

    def _exporting(self) -> float:
        """The last stage's time beside the test: writing files, and timing them."""
        formats, layers = len(self._workload.job.export.formats), len(self._workload.space.layers)
        guess = formats * (_EXPORTING_A_FORMAT + layers * _EXPORTING_A_LAYER)
        one = self.rate(WorkKind.SCORING)
        batch = _TIMED_BATCH * one if _TIMED_BATCH * one <= _SLOWEST_BATCH_SECONDS else 0.0
        timing = max(_TIMING_A_FORMAT, _TIMED_ROUNDS * (one + batch))
        return self._rates.get(WorkKind.EXPORTING, guess) + formats * timing + _WRITING

    def after(self, name: str) -> list[str]:
        """The stages that follow one."""
        names = list(self.stages)
        return names[names.index(name) + 1 :]

    def seconds_left(self, status: Status, waited: float = 0.0) -> float | None:
        """The time to the end, `waited` seconds after a status; None without a rate to go by."""
        if status.stage not in self.stages or not (self._rates or self._first_rate):
            return None
        # The last stage still times and writes the files after its last piece.
        pieces = max(status.total, 1) + (status.stage == EXPORTING)
        expected = self.seconds(status.stage) * (1 - status.done / pieces)
        # Work that takes longer than expected is given ever less time, but never none.
        now = max(expected - waited, expected**2 / (5 * expected + 4 * waited + 1e-9))
        later = [self.seconds(name) for name in self.after(status.stage)]
        if self.limit is None or not later:
            return now + sum(later)
        return min(now + sum(later), max(self.limit - self.elapsed, later[-1]))
