"""How far a run has come, and how long the rest will take."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from automl.records.status import Status

Listener = Callable[[Status], None]


class Stage(NamedTuple):
    pieces: int
    effort: float
    """Of each piece, in forward passes of one sample."""


class Tracker:
    def __init__(self, listeners: Sequence[Listener] = ()) -> None:
        self.listeners = list(listeners)
        self.status = Status()
        self._stages: Mapping[str, Stage] = {}
        self._start: tuple[float, float] | None = None

    def expect(self, stages: Mapping[str, Stage]) -> None:
        self._stages = stages

    def begin(self, stage: str, pieces: int | None = None) -> None:
        planned = self._stages.get(stage, Stage(0, 0))
        if pieces is not None and stage in self._stages:
            self._stages = {**self._stages, stage: planned._replace(pieces=pieces)}
        self._update(stage=stage, done=0, total=planned.pieces if pieces is None else pieces)

    def advance(self, pieces: int = 1, **changes: Any) -> None:
        self._update(done=min(self.status.done + pieces, self.status.total), **changes)

    def finish(self) -> None:
        self._update(stage="done", done=0, total=0, fraction=1.0, seconds_left=0.0)

    def _update(self, **changes: Any) -> None:
        status = self.status.model_copy(update=changes)
        if status.stage in self._stages:
            efforts = [stage.pieces * stage.effort for stage in self._stages.values()]
            spent = sum(efforts[: list(self._stages).index(status.stage)])
            spent += status.done * self._stages[status.stage].effort
            left = self._seconds_for(sum(efforts) - spent, spent)
            fraction = spent / max(sum(efforts), 1)
            status = status.model_copy(update={"fraction": fraction, "seconds_left": left})
        self.status = status
        for listener in self.listeners:
            listener(status)

    def _seconds_for(self, effort: float, spent: float) -> float | None:
        # The clock starts after the first piece, whose time is mostly the workers' start.
        if self._start is None or spent <= self._start[1]:
            self._start = (time.monotonic(), spent) if spent > 0 else None
            return None
        return effort * (time.monotonic() - self._start[0]) / (spent - self._start[1])
