"""The few figures that a reader sees first, for one run or for several side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from automl.reporting import formatting as fmt
from automl.reporting.formatting import Cell, Row, Table
from automl.reporting.models import COST_LABELS, cost_cell
from automl.reporting.tables import speedup_of
from automl.reporting.verdict import is_noisy, warnings_of
from automl.runs.result import Figures, Latency, RunResult

_ORIGINS = {
    "agent": "The best policy came from the agent.",
    "prior": "The best policy came from the sensitivity prior.",
    "uniform": "The best policy is the uniform one.",
    "policy": "The model was built from a given policy.",
    "training": "The model came from training.",
}


@dataclass(frozen=True)
class Highlight:
    """One headline figure, such as the test score or the share of FLOPs that is left."""

    label: str
    value: str
    detail: str
    before: str = ""
    """The original's value, where the two are shown as a pair."""


def origin_sentence(result: RunResult) -> str:
    if result.command == "apply" and result.best_from == "uniform":
        return "The model was built from the uniform policy."
    return _ORIGINS[result.best_from]


def highlights(result: RunResult) -> list[Highlight]:
    """What the delivered model costs, against the original."""
    found = [_cost(result, measure) for measure in COST_LABELS]
    if timing := result.best.timing:
        detail = (
            f"measured: {fmt.milliseconds(timing.ms)} of {fmt.milliseconds(timing.original_ms)}"
        )
        found.append(Highlight("Latency", fmt.share(timing.share, 1), detail))
    elif (part := result.best.latency) and (whole := result.original.latency):
        detail = f"predicted: {fmt.milliseconds(part)} of {fmt.milliseconds(whole)}"
        found.append(Highlight("Latency", fmt.share(part, whole), detail))
    elif rows := fastest_rows(result):
        noise = ", too noisy to trust" if any(map(is_noisy, rows)) else ""
        detail = f"as {rows[0].format}, on one CPU thread{noise}"
        found.append(Highlight("Speed-up", speedup_range(rows), detail))
    return found


def fastest_rows(result: RunResult) -> list[Latency]:
    """The timings of the format that gains most where it gains least."""
    by_format: dict[str, list[Latency]] = {}
    for row in result.latency:
        by_format.setdefault(row.format, []).append(row)
    return max(
        by_format.values(), key=lambda rows: min(speedup_of(r) or 0 for r in rows), default=[]
    )


def speedup_range(rows: Sequence[Latency]) -> str:
    """The lowest and highest measured speed-up, as one format or batch size could flatter."""
    factors = [factor for factor in map(speedup_of, rows) if fmt.known(factor)]
    if not factors:
        return fmt.MISSING
    low, high = fmt.speedup(min(factors)), fmt.speedup(max(factors))
    return high if low == high else f"{low.removesuffix('x')}-{high}"


def score_highlight(result: RunResult) -> Highlight:
    metric, before, after = result.metric, result.original.score, result.best.score
    label, margin = f"Test {fmt.metric_name(metric)}", result.best.margin
    if not fmt.known(after):
        return Highlight(label, "not scored", "")
    return Highlight(
        label,
        fmt.score(metric, after),
        fmt.score_change(metric, before, after)
        + (f" +/- {fmt.difference(metric, margin)}" if margin is not None else ""),
        before=fmt.score(metric, before) if fmt.known(before) else "",
    )


def _cost(result: RunResult, measure: str) -> Highlight:
    whole, part = getattr(result.original, measure), getattr(result.best, measure)
    label = COST_LABELS[measure]
    label += f" of {result.sized_by or 'the weights'}" if measure == "bytes" else ""
    if part == whole:
        return Highlight(label, fmt.amount(measure, part), "unchanged")
    detail = f"{fmt.amount(measure, part)} of {fmt.amount(measure, whole)}"
    return Highlight(label, fmt.share(part, whole), detail)


def comparison_table(results: Sequence[tuple[str, RunResult]]) -> Table:
    """A row for each labelled run."""
    metrics = {fmt.metric_name(result.metric) for _, result in results}
    scored_by = next(iter(metrics)) if len(metrics) == 1 else "score"
    rows = tuple(_row(label, result, name_metric=len(metrics) > 1) for label, result in results)
    header = ("run", "score", "FLOPs", "params", "size", "speed-up", "from")
    caption = "Changes and shares are against each run's own original."
    return Table(f"Test {scored_by} and cost of each run", header, rows, caption)


def comparison_warnings(results: Sequence[RunResult]) -> list[str]:
    """The reasons why these runs cannot be compared, if there are any."""
    warnings = []
    metrics = dict.fromkeys(fmt.metric_name(result.metric) for result in results)
    if len(metrics) > 1:
        names = ", ".join(metrics)
        warnings.append(f"The metrics differ ({names}), so the scores cannot be compared.")
    if len({_costs(result.original) for result in results}) > 1:
        warnings.append("The original models differ, so changes and shares are not comparable.")
    elif len(metrics) == 1 and len({_original_score(result) for result in results}) > 1:
        warnings.append(
            "The originals' scores differ, so the runs had different weights or test samples."
        )
    return warnings


def _costs(figures: Figures) -> tuple[int, ...]:
    return tuple(getattr(figures, measure) for measure in COST_LABELS)


def _original_score(result: RunResult) -> str:
    """As printed, so that rounding between devices does not count as a difference."""
    return fmt.score(result.metric, result.original.score)


def _row(label: str, result: RunResult, *, name_metric: bool) -> Row:
    metric, original, best = result.metric, result.original, result.best
    asides = [metric.name] if name_metric else []
    if best.finetune_steps:
        asides.append(fmt.count(best.finetune_steps, "training step"))
    if warnings := warnings_of(result):
        asides.append(fmt.count(len(warnings), "warning"))
    return (
        Cell(label, ", ".join(asides)),
        Cell(fmt.score(metric, best.score), fmt.score_change(metric, original.score, best.score)),
        *(
            cost_cell(measure, part, whole)
            for measure, part, whole in zip(
                COST_LABELS, _costs(best), _costs(original), strict=True
            )
        ),
        Cell(speedup_range(result.latency)),
        Cell(result.best_from),
    )
