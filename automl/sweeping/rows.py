"""A row of plain values for each trial: for JSON, for pandas, and for spreadsheets."""

from typing import Any

from automl.job.grid import value_text
from automl.records.policy import POLICY_FILE
from automl.records.spreadsheet import csv_bytes
from automl.sweeping.standings import Standing, Standings


def trial_rows(standings: Standings, *, relative: bool = False) -> list[dict[str, Any]]:
    return [_row(standings, each, relative) for each in standings.trials]


def render_csv(standings: Standings) -> bytes:
    """Its paths start at the sweep's folder, so they hold wherever that is copied."""
    rows = trial_rows(standings, relative=True)
    return csv_bytes(rows[0], ([_cell(value) for value in row.values()] for row in rows))


def _row(standings: Standings, standing: Standing, relative: bool) -> dict[str, Any]:
    trial, result, measure = standing.trial, standing.result, standings.record.measure
    costs = dict.fromkeys(("flops", "params", "bytes", measure))
    whole = result and getattr(result.original, measure)
    return {
        "trial": trial.name,
        **trial.settings,
        "state": trial.state,
        "on_front": standing.on_front,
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
        "policy": result and standings.path(trial, POLICY_FILE, relative=relative),
        "apply_command": result and standings.apply_command(trial, relative=relative),
        "error": trial.error,
    }


def _cell(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else value_text(value)
