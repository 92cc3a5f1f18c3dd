"""The state of an unfinished run: its identity, status, clock and time decisions."""

import math
from collections.abc import Sequence

from automl.config.schema import Repair
from automl.runs.migrations import StoredSettings
from automl.runs.record import Part, Record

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
DECISIONS_FILE = f"{WORK_FOLDER}/decisions.json"


class Effort(Part):
    """How much work a run does: the job's own numbers, and the planned ones in place of `auto`.

    Fewer samples are used where the data holds fewer.
    """

    calibration: int
    screening: int
    reward: int
    test: int | None
    screening_repair: Repair
    probes: int
    """The most that measure the slots' sensitivity."""
    episodes: int
    shortlist: int
    finalists: int
    gives_up: bool = True
    """Whether a clearly poor episode is scored on fewer samples."""
    temperature: float = 1.0
    """Softens class probabilities in the divergence by which episodes are ranked."""
    patience: int | None = None
    """How many episodes without a gain end the search."""
    confirms: bool = False
    """Whether half the reward samples or more are kept from the search, to confirm its winner."""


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

    architecture: str
    weights: str
    data: str
    outputs: tuple[float, ...]
    """A few of the model's outputs, which show a change of code that the weights do not."""
    slots: tuple[str, ...]
    settings: StoredSettings
    """Those that the result depends on, by `key.path`."""
    effort: Effort | None = None
    """Kept for a resume, as a time limit or a later release may plan another."""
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
    """A worker's measured seconds per unit of effort, by kind of work."""


class Decisions(Record):
    """work/decisions.json: what a search cut to fit its time limit."""

    time_limit: float | None = None
    amounts: dict[str, int] = {}
    """How much of each piece of optional work is done, by `stage/piece`."""
