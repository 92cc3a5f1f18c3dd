"""Formats figures and progress as text, and defines the tables that all reports share.

Everything is ASCII, so that any log can show it.
"""

import math
from dataclasses import dataclass
from typing import TypeGuard

from automl.runs.result import MetricInfo
from automl.runs.state import Status
from automl.units import minutes_and_seconds, short, with_unit

MISSING = "-"


@dataclass(frozen=True)
class Cell:
    """One entry of a table."""

    text: str
    aside: str = ""
    """Shown quietly below the text."""


Row = tuple[Cell, ...]


@dataclass(frozen=True)
class Table:
    """A table for the terminal or HTML. The first column holds names and the others figures."""

    title: str
    header: tuple[str, ...]
    rows: tuple[Row, ...]
    caption: str = ""
    stressed_column: int | None = None
    is_prose: bool = False
    """Whether all its columns hold text, which is set from the left and wraps."""


def known(value: float | None) -> TypeGuard[float]:
    """Whether a figure is neither missing, NaN nor infinite."""
    return value is not None and math.isfinite(value)


def number(value: float | None) -> str:
    if not known(value):
        return MISSING
    # Adding zero turns -0.0, the reward of an exact copy, into 0.0.
    return f"{value + 0.0:#.4g}".removesuffix(".")


def score(metric: MetricInfo, value: float | None) -> str:
    return f"{value:.2%}" if metric.is_share and known(value) else number(value)


def score_change(metric: MetricInfo, before: float | None, after: float | None) -> str:
    """The signed difference of two scores; empty when either is unknown."""
    if not (known(before) and known(after)):
        return ""
    change = after - before
    return f"{100 * change:+.2f} pt" if metric.is_share else f"{change:+.3g}"


def difference(metric: MetricInfo, amount: float) -> str:
    """The size of a difference between scores."""
    return f"{100 * amount:.2f} pt" if metric.is_share else f"{amount:.3g}"


def metric_name(metric: MetricInfo) -> str:
    return metric.name if metric.higher_is_better else f"{metric.name} (lower is better)"


def share(part: float, whole: float) -> str:
    if not whole:
        return MISSING
    return "<0.1%" if 0 < part / whole < 0.0005 else f"{part / whole:.1%}"


def size(byte_count: float) -> str:
    text = short(byte_count)
    return f"{text[:-1]} {text[-1]}B" if text[-1].isalpha() else f"{text} B"


def amount(measure: str, value: float) -> str:
    """A cost in its measure's unit."""
    return {"bytes": size, "latency": milliseconds}.get(measure, short)(value)


def limit(metric: MetricInfo, measure: str, value: float) -> str:
    """One entry of a budget, in words."""
    if measure == "score_drop":
        drop = f"{100 * value:.3g} pt" if metric.is_share else f"{value:.3g}"
        return f"{metric.name} within {drop} of the original"
    return f"at most {size(value) if measure == 'bytes' else with_unit(measure, value)}"


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 100 else f"{value:#.3g}".removesuffix(".") + " ms"


def speedup(factor: float | None) -> str:
    return f"{factor:.2f}x" if known(factor) else MISSING


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def count(number_of: int, noun: str) -> str:
    return f"{number_of:,} {noun}{'' if number_of == 1 else 's'}"


def describe_stage(status: Status) -> str:
    return f"{status.stage} {status.done}/{status.total}" if status.total > 1 else status.stage


def describe_progress(status: Status) -> str:
    parts = []
    if status.best_reward is not None:
        parts.append(f"best reward {status.best_reward:.3g} (score {status.best_score:.3g})")
    if status.seconds_left:
        parts.append(f"about {minutes_and_seconds(status.seconds_left)} left")
    return ", ".join(parts)
