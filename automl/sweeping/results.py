"""A stored sweep's trials with their results, as objects and as rows of plain values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from automl.config.grid import value_text
from automl.errors import InputError
from automl.pareto import pareto_front
from automl.reporting.formatting import known
from automl.runs.folder import apply_command
from automl.runs.policy import POLICY_FILE
from automl.runs.result import JOB_FILE, RESULT_FILE, RunResult
from automl.runs.spreadsheet import csv_bytes
from automl.runs.storage.store import MemoryStore, Store
from automl.runs.sweep import SWEEP_FILE, SweepRecord, TrialRecord


class _Point(NamedTuple):
    cost: float
    error: float


@dataclass(frozen=True)
class TrialOutcome:
    """A trial, its result if it has finished, and whether that is on the Pareto front."""

    trial: TrialRecord
    result: RunResult | None
    on_front: bool


@dataclass(frozen=True)
class StoredSweep:
    """A sweep as read from its storage. It may still be running."""

    record: SweepRecord
    store: Store
    trials: tuple[TrialOutcome, ...]

    @property
    def location(self) -> str | None:
        return None if isinstance(self.store, MemoryStore) else self.store.location

    @property
    def finished(self) -> list[tuple[TrialOutcome, RunResult]]:
        """The trials that have a result, the cheapest first."""
        pairs = [(each, each.result) for each in self.trials if each.result is not None]
        return sorted(pairs, key=lambda pair: getattr(pair[1].best, self.record.measure))

    def path(self, trial: TrialRecord, file: str, *, relative: bool = False) -> str:
        """Where a trial's file is. A `relative` path starts at the sweep's folder."""
        inner = f"{trial.folder}/{file}"
        return inner if relative or self.location is None else self.store.locate(inner)

    def apply_command(self, trial: TrialRecord, *, relative: bool = False) -> str:
        """The shell command, or for inputs in memory the Python call, that applies its policy."""
        if self.record.in_memory or self.location is None:
            return f"automl.apply(model, result.trial({trial.name!r}).policy, data=data)"
        files = (self.path(trial, name, relative=relative) for name in (JOB_FILE, POLICY_FILE))
        return apply_command(*files)


def read_record(store: Store) -> SweepRecord:
    content = store.read(SWEEP_FILE)
    if content is None:
        raise InputError(f"{store.location} holds no sweep. Give the folder that --out named.")
    return SweepRecord.parse(content, store.locate(SWEEP_FILE))


def read_sweep(store: Store) -> StoredSweep:
    """Reads every trial's result. Trials scored on the same samples share a front."""
    record = read_record(store)
    outcomes = [_outcome(store, trial) for trial in record.trials]
    points = [_point(result, record.measure) for _, result in outcomes]
    by_samples: dict[int, list[_Point]] = {}
    for trial, point in zip(record.trials, points, strict=True):
        by_samples.setdefault(trial.samples, []).extend([point] if point else [])
    fronts = {
        samples: pareto_front(comparable, lambda each: [each.cost], lambda each: each.error)
        for samples, comparable in by_samples.items()
    }
    # Points are compared by value, so trials with equal results are all on the front.
    trials = (
        TrialOutcome(trial, result, on_front=point in fronts[trial.samples])
        for (trial, result), point in zip(outcomes, points, strict=True)
    )
    return StoredSweep(record, store, tuple(trials))


def _outcome(store: Store, trial: TrialRecord) -> tuple[TrialRecord, RunResult | None]:
    """A trial with a result has finished, whatever sweep.json says: it may be resumed alone."""
    name = f"{trial.folder}/{RESULT_FILE}"
    content = store.read(name)
    if content is None:
        return trial, None
    result = RunResult.parse(content, store.locate(name))
    episodes = result.search.episodes if result.search else trial.episodes
    changes = {"state": "finished", "episodes": episodes, "error": None, "exit_status": None}
    if error := result.error():
        changes |= {"state": "failed", "error": str(error), "exit_status": error.exit_status}
    return trial.model_copy(update=changes), None if error else result


def _point(result: RunResult | None, measure: str) -> _Point | None:
    """The error is on the reward samples, so that the test split chooses nothing."""
    if result is None or not known(score := result.best.reward_score):
        return None
    error = -score if result.metric.higher_is_better else score
    return _Point(getattr(result.best, measure), error)


def trial_rows(stored: StoredSweep, *, relative: bool = False) -> list[dict[str, Any]]:
    """A row of plain values for each trial, for JSON, pandas and trials.csv."""
    return [_row(stored, each, relative) for each in stored.trials]


def render_csv(stored: StoredSweep) -> bytes:
    """trials.csv. Its paths start at the sweep's folder, so they hold wherever that is copied."""
    rows = trial_rows(stored, relative=True)
    return csv_bytes(rows[0], ([_cell(value) for value in row.values()] for row in rows))


def _row(stored: StoredSweep, outcome: TrialOutcome, relative: bool) -> dict[str, Any]:
    trial, result, measure = outcome.trial, outcome.result, stored.record.measure
    costs = dict.fromkeys(("flops", "params", "bytes", measure))
    whole = result and getattr(result.original, measure)
    return {
        "trial": trial.name,
        **trial.settings,
        "state": trial.state,
        "on_front": outcome.on_front,
        "score": result and result.best.score,
        "reward_score": result and result.best.reward_score,
        "uniform_score": result and result.uniform and result.uniform.score,
        "original_score": result and result.original.score,
        **{cost: result and getattr(result.best, cost) for cost in costs},
        f"{measure}_share": getattr(result.best, measure) / whole if result and whole else None,
        "best_from": result and result.best_from,
        "episodes": trial.episodes,
        "screening_reward": trial.best_reward,
        "seconds": result and result.seconds,
        "policy": result and stored.path(trial, POLICY_FILE, relative=relative),
        "apply_command": result and stored.apply_command(trial, relative=relative),
        "error": trial.error,
    }


def _cell(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else value_text(value)
