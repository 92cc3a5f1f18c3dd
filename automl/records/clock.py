"""What a resumed run has to know about time: how much is spent, and what was cut to fit."""

from automl.records.identity import WORK_FOLDER
from automl.records.record import Record

CLOCK_FILE = f"{WORK_FOLDER}/clock.json"
DECISIONS_FILE = f"{WORK_FOLDER}/decisions.json"


class Clock(Record):
    seconds: float = 0.0
    """Summed over every process that has worked on the run."""
    rates: dict[str, float] = {}
    """A worker's measured seconds per unit of effort, by kind of work."""


class Decisions(Record):
    time_limit: float | None = None
    amounts: dict[str, int] = {}
    """How much of each piece of optional work is done, by `stage/piece`."""
