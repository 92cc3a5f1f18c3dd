"""status.json: how far a run has come."""

from automl.records.record import Record

STATUS_FILE = "status.json"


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
