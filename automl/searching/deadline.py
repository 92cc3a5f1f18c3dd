"""The deadline: whether more work fits before the time that the ending needs, at measured rates."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from statistics import median_low
from typing import Any

from automl.runs.state import Clock
from automl.workers.candidates import Calibrate
from automl.workers.finetune import Finetune
from automl.workers.work import Work

Pieces = Mapping[str, float]
"""An amount of work: how many pieces of each `Work.kind`, and for training how many steps."""

_RECENT = 15
_MARGIN = 1.1
_ALLOWANCE, _TIMES_THE_FIRST = 450, 2
_WITHOUT_TRAINING = 2 / 3
"""Of the allowance. Episodes and builds alone gain little from more time."""


def allowance(first: float, *, trains: bool = True) -> int:
    """The seconds of a search that sets its own length, if its first model takes so many."""
    return round(max(_ALLOWANCE * (1 if trains else _WITHOUT_TRAINING), _TIMES_THE_FIRST * first))


class Deadline:
    """A run's clock. It learns how long each kind of work takes, and so what still fits.

    Args:
        limit: The seconds that the run may take, over all its processes.
        guesses: The seconds that a piece of each kind is expected to take on one thread. Once
            calibration has been timed, they are scaled by how far off its own guess was.
        ending: The work that follows the last decision, whose time is kept in reserve.
        earlier: What other processes spent and measured.
        started: When this command began, by `time.monotonic`.
    """

    def __init__(
        self,
        limit: float | None,
        guesses: Mapping[str, float],
        ending: Pieces,
        earlier: Clock,
        started: float,
    ) -> None:
        self.limit, self.origin = limit, started - earlier.seconds
        self._guesses, self._ending = guesses, ending
        self._rates, self._decisions = dict(earlier.rates), dict(earlier.decisions)
        self._recent = defaultdict[str, deque[float]](lambda: deque(maxlen=_RECENT))
        self._done = Counter[str]()
        self.workers, self.threads = 1, 1
        """How many pieces run at once, and on how many threads each."""
        self.cuts: dict[str, None] = {}
        """What there was no time for, in order."""
        self.has_allowance = False
        """Whether the run has no limit, and its effort is to give it one."""
        self._first = 0

    def begin_allowance(self) -> None:
        """Sets the limit that the effort gives, if any, once the first model's time is known."""
        if self.has_allowance:
            self._first = self.decide("the first model's time", lambda: round(self.elapsed))
            self.limit = allowance(self._first)

    def leave_out_training(self) -> None:
        """Shortens that limit, once it is known that no model will be trained."""
        if self.has_allowance:
            self.limit = allowance(self._first, trains=False)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.origin

    def clock(self) -> Clock:
        return Clock(seconds=round(self.elapsed, 1), rates=self._rates, decisions=self._decisions)

    def observe(self, work: Work[Any], seconds: float) -> None:
        """Learns from a finished piece of work. It may be called from any thread."""
        pieces = work.stop - work.start if isinstance(work, Finetune) else 1
        recent = self._recent[work.kind]
        recent.append(seconds * self.threads / max(pieces, 1))
        self._done[work.kind] += pieces
        # A median, as each worker's first piece of any kind is slow.
        self._rates = {**self._rates, work.kind: median_low(recent.copy())}

    def correct(self, kind: str, seconds: float) -> None:
        """Takes this for a piece's time, in place of what was observed so far."""
        self._recent[kind] = deque([rate := seconds * self.threads], maxlen=_RECENT)
        self._rates = {**self._rates, kind: rate}

    def seconds(self, pieces: Pieces) -> float:
        """How long the workers take for this work. A training's steps follow one another."""
        rounds = (
            count if kind == Finetune.kind else math.ceil(count / self.workers)
            for kind, count in pieces.items()
        )
        return sum(n * self._rate(kind) for n, kind in zip(rounds, pieces, strict=True))

    def _rate(self, kind: str) -> float:
        first = self._guesses[Calibrate.kind]
        guess = self._guesses[kind] * self._rates.get(Calibrate.kind, first) / first
        return self._rates.get(kind, guess) / self.threads

    def spare(self) -> float:
        """The seconds that are left beyond the reserve for the ending."""
        if self.limit is None:
            return math.inf
        return (self.limit - self.elapsed) / _MARGIN - self.seconds(self._ending)

    def allows(self, what: str, pieces: Pieces, seconds: float = 0.0) -> bool:
        """Whether this work, and so many seconds more, fit. If not, the report names `what`."""
        if not (fits := self.seconds(pieces) + seconds <= self.spare()):
            self.cuts[what] = None
        return fits

    def decide(self, what: str, choose: Callable[[], int]) -> int:
        """An amount that is chosen once, as a resumed run needs the same to find its work."""
        if (key := f"{what} within {self.limit}") not in self._decisions:
            self._decisions = {**self._decisions, key: choose()}
        return self._decisions[key]

    def ever_chose(self, what: str) -> bool:
        """Whether any of it was chosen, under this limit or an earlier one."""
        return any(n for key, n in self._decisions.items() if key.startswith(f"{what} within "))

    def seconds_left(self, planned: Pieces) -> float:
        """The time to the end, if the run does the `planned` work before its ending."""
        left = {kind: max(count - self._done[kind], 0) for kind, count in planned.items()}
        return min(self.seconds(left), max(self.spare(), 0.0)) + self.seconds(self._ending)

    def notes(self) -> list[str]:
        notes = []
        if self.has_allowance:
            more = "A time_limit, or effort=thorough, allows more."
            return [f"The effort left no time for {', '.join(self.cuts)}. {more}"] * bool(self.cuts)
        if self.cuts:
            notes.append(
                f"The time limit left no time for {', '.join(self.cuts)}. "
                "The model is the best that was found in that time."
            )
        if self.limit is not None and self.elapsed > self.limit:
            notes.append(
                f"The run went over its time limit of {self.limit:g} s: loading, calibrating, "
                "building one model and exporting it cannot be cut."
            )
        return notes
