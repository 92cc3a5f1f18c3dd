"""sweep.json: a sweep's trials, and how each of them ended."""

from typing import Any, Literal

from automl.runs.migrations import StoredSettings
from automl.runs.record import Part, Record
from automl.runs.state import WORK_FOLDER, Identity

SWEEP_FILE = "sweep.json"
TABLE_FILE = "trials.csv"
TRIALS_FOLDER = "trials"
SHARED_FOLDER = f"{WORK_FOLDER}/shared"
"""Holds the calibration that trials share, until the sweep has ended."""

TrialState = Literal["waiting", "running", "finished", "stopped", "failed"]


class TrialRecord(Part):
    """One point of a sweep's grid, and how far its search has come."""

    number: int
    """Its place in the grid, from 1."""
    name: str
    settings: dict[str, Any]
    """This trial's value for each swept key."""
    rivals: int
    """Trials with the same number earn comparable rewards, so one may stop another early."""
    samples: int
    """Trials with the same number are scored on the same samples, so they share a front."""
    identity: Identity | None = None
    state: TrialState = "waiting"
    episodes: int = 0
    best_reward: float | None = None
    """On the screening samples."""
    rungs: dict[int, float] = {}
    """The best reward at each rung that the scheduler has judged."""
    error: str | None = None
    exit_status: int | None = None

    @property
    def folder(self) -> str:
        return f"{TRIALS_FOLDER}/{self.name}"

    @property
    def has_ended(self) -> bool:
        return self.state not in ("waiting", "running")


class SweepRecord(Record):
    """A sweep's state, which is enough to resume it."""

    name: str
    measure: str
    """The cost on the trade-off curve."""
    in_memory: bool = False
    settings: StoredSettings = {}
    """Those outside the grid that the results depend on, by `key.path`."""
    seconds: float = 0.0
    """Spent on trials, by every process that has worked on the sweep."""
    trials: tuple[TrialRecord, ...]
