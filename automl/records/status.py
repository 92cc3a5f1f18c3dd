"""status.json: how far a run has come."""

from automl.records.identity import WORK_FOLDER
from automl.records.record import Record

STATUS_FILE = "status.json"
BEST_FOLDER = f"{WORK_FOLDER}/best"
"""Holds policy.json and ratios.txt of the best policy so far, until the run has finished."""


class Status(Record):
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

    def finished(self) -> "Status":
        ending = {"done": 0, "total": 0, "fraction": 1.0, "seconds_left": 0.0, "error": None}
        return self.model_copy(update={"stage": "done", **ending})
