"""The progress of a run. It only listens: nothing that a run decides depends on it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from automl.runs.state import Status

Listener = Callable[[Status], None]
Forecast = Callable[[], float]
"""The time that was left when the latest piece of work ended."""


class ProgressTracker:
    """Is told what a run does, and passes each new `Status` on to its listeners."""

    def __init__(self, listeners: Sequence[Listener] = ()) -> None:
        self.listeners = list(listeners)
        self.began = self._updated = time.monotonic()
        """When the command started."""
        self.status, self._fraction = Status(), 0.0
        self.forecast: Forecast | None = None
        """Gives the time left, from which the share that is done follows."""
        self.best: tuple[int, ...] | None = None
        """The values of the policy that would be delivered now."""

    def begin(self, stage: str, pieces: int = 0) -> None:
        self._update(stage=stage, done=0, total=pieces)

    def advance(self, pieces: int = 1, **changes: Any) -> None:
        """Counts pieces of the stage as done. `changes` are other fields of the status."""
        self._update(done=min(self.status.done + pieces, self.status.total), **changes)

    def finish(self, **changes: Any) -> None:
        self.forecast = None
        self._update(**self.status.finished().model_dump() | changes)

    def current(self) -> Status:
        """The status with its time left brought up to now. It may be called from any thread."""
        status, forecast, now = self.status, self.forecast, time.monotonic()
        if forecast is None:
            return status
        # Work that takes longer than expected is given ever less time, but never none.
        expected, waited = forecast(), now - self._updated
        left = max(expected - waited, expected**2 / (5 * expected + 4 * waited + 1e-9))
        self._fraction = max(self._fraction, (now - self.began) / (now - self.began + left + 1e-9))
        return status.model_copy(update={"fraction": self._fraction, "seconds_left": left})

    def _update(self, **changes: Any) -> None:
        self.status, self._updated = self.status.model_copy(update=changes), time.monotonic()
        self.status = self.current()
        for listener in self.listeners:
            listener(self.status)
