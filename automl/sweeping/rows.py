"""A row of plain values for each trial: for JSON, for pandas, and for spreadsheets."""

import csv
import io
import re
from typing import Any

from automl.job.grid import value_text
from automl.records.policy import POLICY_FILE
from automl.sweeping.standings import Standing, Standings

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/%eE+-]*\d[\d\s.,:/%eE+-]*|true|false", re.IGNORECASE)


def trial_rows(standings: Standings, *, relative: bool = False) -> list[dict[str, Any]]:
    return [_row(standings, each, relative) for each in standings.trials]


def render_csv(standings: Standings) -> bytes:
    """Its paths start at the sweep's folder, so they hold wherever that is copied."""
    rows, text = trial_rows(standings, relative=True), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows(map(_spreadsheet_cell, row.values()) for row in rows)
    # Without the mark, Excel reads UTF-8 in the system's code page.
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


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


def _spreadsheet_cell(value: Any) -> Any:
    """An apostrophe keeps text from being run as a formula, or turned into a number or a date."""
    if value is None or isinstance(value, int | float):
        return value
    text = value_text(value)
    is_misread = text.lstrip(" ").startswith(_FORMULA_STARTS) or _NUMBER_OR_DATE.fullmatch(text)
    return f"'{text}" if is_misread else text
