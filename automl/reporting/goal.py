"""Whether a run met its goal, which a report opens with, and the evidence that follows."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from automl.reporting import formatting as fmt
from automl.reporting.formatting import Cell, Row, Table
from automl.reporting.verdict import (
    loss_against_goal,
    loss_amount,
    loss_of,
    ruin_of,
    score_goes,
    speedup_in_onnx,
    unseen_loss,
)
from automl.runs.result import Goal, RunResult

Status = Literal["met", "not proven", "missed"]
TIMING_NOISE = 1.01
"""What two timings of one file differ by."""
_WORST_FIRST: tuple[Status, ...] = ("missed", "not proven", "met")


class Finding(NamedTuple):
    """How the model stands to one part of its goal."""

    status: Status
    text: str


class GoalVerdict(NamedTuple):
    """A goal in words, and how the model stands to the whole of it."""

    goal: str
    status: Status
    text: str


def goal_verdict(result: RunResult) -> GoalVerdict | None:
    if result.goal is None:
        return None
    found = list(findings(result))
    if result.failures and all(each.status != "missed" for each in found):
        found.insert(0, Finding("missed", result.failures[0].message))
    found.sort(key=lambda each: _WORST_FIRST.index(each.status))
    status = found[0].status if found else "met"
    return GoalVerdict(_in_words(result, result.goal), status, " ".join(f.text for f in found))


def _in_words(result: RunResult, goal: Goal) -> str:
    limits = [f"loses at most {loss_amount(result, goal.within)}"] if goal.within else []
    limits += [f"is {goal.speedup:g} times as fast"] if goal.speedup else []
    limits += [f"has at most {fmt.size(goal.size)}"] if goal.size else []
    best = (
        "best" if goal.within is None else "fastest" if "latency" in result.budget else "smallest"
    )
    return f"the {best} model that {' and '.join(limits)}"


def findings(result: RunResult) -> Iterator[Finding]:
    """One for each part of the goal. A goal without `within` must not ruin the model."""
    if (goal := result.goal) is None:
        return
    if goal.within is not None:
        yield _within(result, goal.within)
    if goal.speedup is not None:
        yield _speedup(result, goal.speedup)
    if goal.size is not None:
        size = result.best.bytes
        text = f"{result.sized_by or 'The weights file'} has {size:,} bytes of the {goal.size:,}"
        yield Finding("met" if size <= goal.size else "missed", f"{text} allowed.")
    if goal.within is None:
        yield from _harm(result, goal)


def _within(result: RunResult, allowed: float) -> Finding:
    if (estimate := loss_against_goal(result)) is None:
        return Finding("not proven", "The model could not be scored on the test split.")
    (loss, margin), count = estimate, result.samples.get("test", 0)
    text = f"On {fmt.count(count, 'test sample')} it loses {loss_amount(result, max(loss, 0))}"
    if margin is None:
        return Finding("not proven", f"{text}, with no sampling error to judge that by.")
    text += f", give or take {loss_amount(result, margin)}"
    if loss - margin > allowed:
        return Finding("missed", f"{text}, and the goal allows {loss_amount(result, allowed)}.")
    if _changes_much(result, allowed):
        return Finding("not proven", f"{text}, but many answers changed: {score_goes(result)}.")
    if max(loss + margin, unseen_loss(result)) <= allowed:
        return Finding("met", f"{text}.")
    if loss >= allowed:
        return Finding("not proven", f"{text}. That is over the goal, though it may be by chance.")
    factor = max((margin / (allowed - loss)) ** 2, unseen_loss(result) / allowed)
    needed = _rounded_up(count * factor)
    held = result.provenance.test_split if result.provenance else 0
    how = f"set samples.test={needed}" if held >= needed else f"the test split has {held:,}"
    how = f": {how}" if held else ""
    return Finding("not proven", f"{text}. About {needed:,} samples would do{how}.")


def _changes_much(result: RunResult, allowed: float) -> bool:
    """Without labels, a large share of changed answers may be a loss that the estimate misses."""
    if result.has_labels or not result.metric.is_share or loss_of(result) != "large":
        return False
    return result.metric.drop(result.original.score or 0.0, result.best.score or 0.0) > allowed


def _rounded_up(count: float) -> int:
    step: int = 10 ** max(len(str(int(count))) - 2, 0)
    return math.ceil(round(count / step, 6)) * step


def _speedup(result: RunResult, wanted: float) -> Finding:
    if (timing := result.best.timing) is None:
        return Finding(
            "not proven", "Its speed is only predicted: time the file where it will run."
        )
    text = f"As measured it is {1 / timing.share:.2f} times as fast"
    if timing.share * wanted > TIMING_NOISE:
        return Finding("missed", f"{text}, and the goal is {wanted:g}.")
    return Finding("met", f"{text}.")


def _harm(result: RunResult, goal: Goal) -> Iterator[Finding]:
    change = score_goes(result)
    if ruin_of(result):
        nearest = [f"--speedup {goal.nearest['speedup']:g}"] if "speedup" in goal.nearest else []
        nearest += [f"--size {int(goal.nearest['size'])}"] if "size" in goal.nearest else []
        yield Finding(
            "missed",
            f"This goal ruins the model: {change}. The nearest one that is expected not to is "
            f"{' '.join(nearest) or '--within 5%'}.",
        )
    elif loss_of(result) == "possibly-large":
        yield Finding("not proven", f"The test samples are too few to rule out ruin: {change}.")
    elif estimate := loss_against_goal(result):
        yield Finding("met", f"It loses about {loss_amount(result, max(estimate[0], 0))}.")


def baseline_table(result: RunResult) -> Table | None:
    """The original, the runtime's own quantiser and the delivered model, as ONNX files."""
    if (baseline := result.baseline) is None or (file := result.exports.get("onnx")) is None:
        return None
    metric, original, best = result.metric, result.original, result.best
    has_loss, has_agreement = best.expected_loss is not None, best.agreement is not None

    def row(name: str, figures: tuple[float | None, ...], size: int, speed: float | None) -> Row:
        score, loss, margin, agreement = figures
        is_original = name == "original"
        return (
            Cell(name),
            Cell(
                fmt.score(metric, score),
                "" if is_original else fmt.score_change(metric, original.score, score),
            ),
            *[
                Cell(
                    fmt.MISSING if loss is None else loss_amount(result, loss),
                    "" if margin is None else f"+/- {loss_amount(result, margin)}",
                )
            ]
            * has_loss,
            *[Cell(fmt.MISSING if agreement is None else f"{agreement:.1%}")] * has_agreement,
            Cell(fmt.size(size)),
            Cell(fmt.speedup(speed)),
        )

    theirs, ours = (
        (each.score, each.expected_loss, each.expected_loss_margin, each.agreement)
        for each in (baseline, best)
    )
    rows = (
        row("original", (original.score, None, None, None), baseline.original_bytes, 1.0),
        row(baseline.quantiser, theirs, baseline.bytes, baseline.speedup),
        row("automl", ours, file.bytes, speedup_in_onnx(result)),
    )
    header = (
        *("", f"test {metric.name}"),
        *["expected loss"] * has_loss,
        *["agreement"] * has_agreement,
        *("size", "speed-up"),
    )
    ranges = ", with min-max ranges" if baseline.quantiser == "quantize_static" else ""
    caption = (
        f"ONNX Runtime's {baseline.quantiser} ran on the original's file, per channel{ranges}. "
        "All were scored and timed on the same samples."
    )
    return Table("Against the runtime's own quantiser", header, rows, caption)


def changes_table(result: RunResult) -> Table | None:
    """Some test samples on which the model's answer is not the original's."""
    if not result.changed:
        return None
    has_labels = any(each.label is not None for each in result.changed)
    rows = tuple(
        tuple(map(Cell, (each.sample, each.before, each.after, *[each.label or ""] * has_labels)))
        for each in result.changed
    )
    if result.best.agreement is not None:
        caption = f"The answer changed on {1 - result.best.agreement:.1%} of the test samples."
    else:
        caption = result.metric.changes
    header = ("sample", "original", "now", *["label"] * has_labels)
    return Table("Examples that changed", header, rows, caption, is_prose=True)
