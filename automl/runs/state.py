"""The state of an unfinished run: its identity, status and clock."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from automl.runs.migrations import FORMAT, StoredSettings
from automl.runs.record import Record

WORK_FOLDER = "work"
IDENTITY_FILE = f"{WORK_FOLDER}/identity.json"
LEDGER_JOURNAL = f"{WORK_FOLDER}/ledger"
FILES_FOLDER = f"{WORK_FOLDER}/files"


STATUS_FILE = "status.json"
ERRORS_FILE = "errors.log"
"""Each failed try of a piece of work, with its traceback, for people to read."""
BEST_FOLDER = f"{WORK_FOLDER}/best"
"""Holds policy.json and ratios.txt of the best policy so far, until the run has finished."""


CLOCK_FILE = f"{WORK_FOLDER}/clock.json"


Numbers = tuple[float | None, ...]


def are_close(mine: Sequence[float | None], theirs: Sequence[float | None]) -> bool:
    """Whether two series of results differ only as those of two processors do."""
    scale = max((abs(each) for each in mine if each is not None), default=0.0)
    return len(mine) == len(theirs) and all(
        a == b if a is None or b is None else math.isclose(a, b, abs_tol=1e-3 * scale)
        for a, b in zip(mine, theirs, strict=True)
    )


class Identity(Record):
    """work/identity.json: which model, data and settings a run belongs to."""

    NEWEST_FORMAT: ClassVar[int] = FORMAT

    format: int = FORMAT
    architecture: str
    weights: str
    data: str
    outputs: tuple[float, ...]
    """A few of the model's outputs, which show a change of code that the weights do not."""
    slots: tuple[str, ...]
    settings: StoredSettings
    """Those that the result depends on, by `key.path`."""
    resolved: dict[str, Any] = {}
    """What its `auto` settings became, as a resume on other workers would plan others."""
    results: dict[str, Numbers] = {}
    """A few results of the user's score, loss, divergence and teacher, by their settings."""

    def difference(self, other: "Identity") -> str | None:
        sameness = {
            "the model's architecture": self.architecture == other.architecture,
            "the model's weights": self.weights == other.weights,
            "the data": self.data == other.data,
            "what the model computes": are_close(self.outputs, other.outputs)
            and self.slots == other.slots,
        }
        return next((name for name, same in sameness.items() if not same), None)


class Status(Record):
    """status.json: how far a run has come."""

    stage: str = "loading"
    done: int = 0
    total: int = 0
    """The pieces of work in this stage."""
    episodes: int = 0
    best_reward: float | None = None
    best_score: float | None = None
    """Of the best episode so far, on the screening samples."""
    fraction: float = 0.0
    seconds_left: float | None = None
    error: str | None = None
    """Why the run stopped, if it had the chance to say."""

    def stopped_by(self, error: str | None) -> "Status":
        """The status of a run that has stopped with this error, if there is one."""
        stopped = {"error": error, "seconds_left": None}
        return self if error is None else self.model_copy(update=stopped)

    def finished(self) -> "Status":
        ending = {"done": 0, "total": 0, "fraction": 1.0, "seconds_left": 0.0, "error": None}
        return self.model_copy(update={"stage": "done", **ending})


class Clock(Record):
    """work/clock.json: the time that a run has taken, and how fast its work goes."""

    seconds: float = 0.0
    """Summed over every process that has worked on the run."""
    rates: dict[str, float] = {}
    """The measured seconds for a piece of each kind of work, times its threads."""
    decisions: dict[str, int] = {}
    """How much was done of what a time limit may cut, where later work rests on that."""
