"""Whether a run's model is good: its change of score, and what its figures warn of.

All of it follows from `result.json`, so that a run of an earlier release gets it too.
"""

import math
from collections.abc import Iterator
from typing import Literal

from automl.reporting import formatting as fmt
from automl.runs.result import Latency, MetricInfo, RunResult
from automl.units import with_unit

Loss = Literal["unknown", "none", "unclear", "small", "possibly-large", "large"]

_LARGE_SHARE_DROP, _LARGE_RELATIVE_LOSS = 0.05, 0.25
_FILES_AGREE_WITHIN = 0.01
_ROUNDING = 1e-9
_RULE_OF_THREE = 3
"""What never happened in n samples may still happen in 3 of n, 19 times in 20."""
_NOISY_SPREAD, CLEARLY_FASTER = 1.15, 1.03
_SNIPPETS = "To use the model, run the first snippet and then another, in the run's folder."
_HEADINGS: dict[Loss, str] = {
    "unknown": "Not judged",
    "none": "No loss",
    "small": "Some loss",
    "possibly-large": "Possibly a large loss",
    "large": "Large loss",
}


def loss_of(result: RunResult) -> Loss:
    before, after = result.original.score, result.best.score
    if not (fmt.known(before) and fmt.known(after)):
        return "unknown"
    if _has_no_scale(result):
        return _lost_variance(result)
    loss, margin = _measured_loss(result, before, after), result.best.margin
    # One batch with a huge loss widens the sampling error beyond the loss itself.
    if margin is not None and abs(after - before) <= margin and not _is_exact(result):
        return "possibly-large" if loss == "large" else "unclear"
    return loss


def _is_exact(result: RunResult) -> bool:
    best = result.best
    return (
        best.score == result.original.score
        and (best.divergence or 0) < _ROUNDING
        and not best.margin
    )


def _has_no_scale(result: RunResult) -> bool:
    """Whether the score is an error against the original, which only the expected loss sizes."""
    is_error = result.original.score == 0 and not result.metric.is_share
    return is_error and result.best.expected_loss is not None


def _lost_variance(result: RunResult) -> Loss:
    loss, margin = result.best.expected_loss or 0.0, result.best.expected_loss_margin or 0.0
    if loss <= _LARGE_SHARE_DROP:
        return "small" if loss > _ROUNDING else "none"
    return "large" if loss > margin else "possibly-large"


def _measured_loss(result: RunResult, before: float, after: float) -> Loss:
    """The loss on the test samples, with no regard to their sampling error."""
    metric = result.metric
    drop = metric.drop(before, after)
    if drop <= 0:
        return "none"
    if drop <= result.budget.get("score_drop", 0):
        return "small"
    if not (before or metric.is_share):  # An error against the original has no scale.
        return "unknown"
    return "large" if is_large_loss(metric, before, after) else "small"


def is_large_loss(metric: MetricInfo, before: float, after: float) -> bool:
    if metric.decibels and before == metric.decibels[0]:
        return after < metric.decibels[1]
    return bool(before or metric.large_drop) and metric.drop(before, after) > _large_drop(
        metric, before
    )


def _large_drop(metric: MetricInfo, before: float) -> float:
    large = _LARGE_RELATIVE_LOSS * abs(before)
    large = min(large, _LARGE_SHARE_DROP) if metric.is_share else large
    return metric.large_drop or large


def ruin_of(result: RunResult) -> float:
    """How many times a large loss the model has, if a goal left it with one. Otherwise 0."""
    before, after = result.original.score, result.best.score
    if result.goal is None or loss_of(result) != "large" or before is None or after is None:
        return 0.0
    if result.goal.within is not None:  # The user has said what loss they can bear.
        return 0.0
    if _has_no_scale(result):
        return (result.best.expected_loss or 0.0) / _LARGE_SHARE_DROP
    return max(abs(after - before) / _large_drop(result.metric, before), 1.0)


def loss_against_goal(result: RunResult) -> tuple[float, float | None] | None:
    """The test loss in the units of `within`, and half its 95% interval. None if not known.

    The paired outputs give it, unless the labels show that it is clearly more.
    """
    best, before, metric = result.best, result.original.score, result.metric
    scored = None
    if fmt.known(before) and fmt.known(best.score):
        scale = 1.0 if metric.is_share else abs(before) or 1.0
        drop = metric.drop(before, best.score)
        scored = drop / scale, None if best.margin is None else best.margin / scale
    # Training is meant to move the outputs.
    if best.expected_loss is None or result.command == "train":
        return scored
    at_most = best.expected_loss + (best.expected_loss_margin or 0.0)
    if scored and result.has_labels and scored[1] is not None and scored[0] - scored[1] > at_most:
        return scored
    return best.expected_loss, best.expected_loss_margin


def unseen_loss(result: RunResult) -> float:
    """The loss that so few answers cannot rule out, even if none of them changed."""
    count = result.samples.get("test")
    counts_answers = result.metric.is_share and result.metric.counts_answers
    return _RULE_OF_THREE / count if count and counts_answers else 0.0


def loss_amount(result: RunResult, loss: float) -> str:
    """A loss in the units of `within`: points of a share, and else a share of the score."""
    metric = result.metric
    is_in_points = metric.is_share and (metric.counts_answers or not metric.higher_is_better)
    return fmt.difference(metric, loss) if is_in_points else f"{loss:.2%}"


def excess_drop(result: RunResult) -> float:
    """By how much the test score falls beyond `budget.score_drop`; 0 where that is not known."""
    before, after = result.original.score, result.best.score
    if "score_drop" not in result.budget or not (fmt.known(before) and fmt.known(after)):
        return 0.0
    return max(result.metric.drop(before, after) - result.budget["score_drop"] - _ROUNDING, 0.0)


def counts_over_budget(result: RunResult) -> Iterator[str]:
    """A sentence for each limit that the model misses, of those that follow from its policy."""
    for measure in ("flops", "params", "nonzeros", "bits", "bitops"):
        amount, limit = getattr(result.best, measure), result.budget.get(measure, math.inf)
        if amount > (limit if measure == "bits" else limit + 0.5):  # Counts are rounded.
            yield (
                f"The model has {with_unit(measure, amount)}, which is over the job's budget of "
                f"{with_unit(measure, limit)}."
            )


def heading(result: RunResult) -> str:
    """Where the change is within its sampling error, it names the loss that is still possible."""
    if result.failures:
        return "Failed"
    if (kind := loss_of(result)) != "unclear":
        return _HEADINGS[kind]
    loss, margin = loss_against_goal(result) or (0.0, None)
    return f"May lose up to {loss_amount(result, max(loss + (margin or 0), unseen_loss(result)))}"


def change_sentence(result: RunResult) -> str:
    """The change of the test score with its sampling error, in words."""
    metric, best, before = result.metric, result.best, result.original.score
    if not (fmt.known(before) and fmt.known(best.score)):
        return "Without both test scores, the model cannot be compared with the original."
    count = result.samples.get("test")
    where = f"On {fmt.count(count, 'test sample')}" if count else "On the test split"
    change = best.score - before
    moves = f"{'rises' if change > 0 else 'falls'} by {fmt.difference(metric, abs(change))}"
    text = f"{where}, {metric.name} {moves if change else 'stays the same'}"
    if best.margin is not None:
        text += f", give or take {fmt.difference(metric, best.margin)} of sampling error"
    if not metric.is_share and before and change and not metric.decibels:
        text += f". The change is {abs(change / before):.1%} of the original's score"
    if metric.closeness and best.divergence is not None:
        text += f". {metric.closeness} is {1 - best.divergence:.3f}"
    if best.agreement is not None and "agreement" not in metric.name:
        text += f". {best.agreement:.1%} of the answers are the original's"
    if best.expected_loss is not None and result.command != "train":
        text += f". The expected loss is {loss_amount(result, best.expected_loss)}"
        text += " of the outputs' variance" if _has_no_scale(result) else ""
        if best.expected_loss_margin is not None:
            text += f", give or take {loss_amount(result, best.expected_loss_margin)}"
    return f"{text}."


def advice(result: RunResult) -> str:
    """What to do about the verdict, and where the model is."""
    where = "The model is in the run's model folder. docs/reference/formats.md says how to load it."
    return f"{_remedy(result)} {_SNIPPETS if result.snippets else where}".strip()


def _remedy(result: RunResult) -> str:
    effort = result.search.effort if result.search else "thorough"
    more = "" if effort == "thorough" else ", or set --effort thorough, which fine-tunes"
    if result.goal and result.failures and all(f.kind == "budget" for f in result.failures):
        return f"Do not deploy this as it is. Ask for less{more}."
    if result.failures:
        return "This is not what the job asked for; the first warning says why."
    if result.command == "train" or result.goal:  # A goal's verdict has said what is missing.
        return ""
    if (loss := loss_of(result)) == "large":
        ways = ["loosen the budget", "raise finetune.steps"]
        ways += ["let automl search choose the policy"] if result.command == "apply" else []
        return f"Try again before you deploy this: {', or '.join(ways)}."
    if loss == "possibly-large" or (loss == "unclear" and _is_imprecise(result)):
        return "The test samples are too few to rule out a large loss. Test on more."
    return ""


def _is_imprecise(result: RunResult) -> bool:
    scale = 1 if result.metric.is_share else abs(result.original.score or 0)
    return (result.best.margin or 0) > _LARGE_SHARE_DROP * scale


def warnings_of(result: RunResult) -> list[str]:
    """The run's failures, the warnings that its figures call for, and then its others."""
    failures = (each.message for each in result.failures)
    figures = (*_large_loss(result), *_disagreements(result), *_noise(result), *_beaten(result))
    return list(dict.fromkeys([*failures, *figures, *result.warnings]))


def score_goes(result: RunResult) -> str:
    before, after = (fmt.score(result.metric, m.score) for m in (result.original, result.best))
    return f"{result.metric.name} goes from {before} to {after}"


def _large_loss(result: RunResult) -> Iterator[str]:
    if verb := {"large": "is", "possibly-large": "may be"}.get(loss_of(result)):
        yield f"The model {verb} much worse than the original: {score_goes(result)}."


def _disagreements(result: RunResult) -> Iterator[str]:
    metric, own = result.metric, result.best.score_in_torch
    if not fmt.known(own := result.best.score if own is None else own):
        return
    allowed = _FILES_AGREE_WITHIN * (1 if metric.is_share else 2 * abs(own))
    for file in result.exports.values():
        if fmt.known(file.score) and abs(file.score - own) > max(allowed, file.margin or 0):
            yield (
                f"{file.file} disagrees with the model: its {metric.name} is "
                f"{fmt.score(metric, file.score)}, and {fmt.score(metric, own)} in PyTorch. "
                "Judge that file by its own score."
            )


def speedup_in_onnx(result: RunResult) -> float | None:
    """The delivered file's, at the batch size that the baseline is timed at."""
    rows = (row for row in result.latency if row.format == "onnx")
    return next((row.original_ms / row.best_ms for row in rows), None)


def _beaten(result: RunResult) -> Iterator[str]:
    """Where the five lines would have served the goal better."""
    theirs, goal, best = result.baseline, result.goal, result.best
    ours = speedup_in_onnx(result)
    if not (theirs and theirs.speedup and goal and ours) or theirs.expected_loss is None:
        return
    at_most = theirs.expected_loss + (theirs.expected_loss_margin or 0.0)
    holds = at_most <= (goal.within or best.expected_loss or 0.0)
    is_faster = theirs.speedup > _NOISY_SPREAD * ours
    if holds and is_faster and theirs.bytes <= (goal.size or math.inf):
        yield (
            f"ONNX Runtime's own {theirs.quantiser} does better here: it is "
            f"{fmt.speedup(theirs.speedup)} as fast as the original, and loses "
            f"{loss_amount(result, theirs.expected_loss)}."
        )


def is_noisy(row: Latency) -> bool:
    return row.quartiles is not None and row.quartiles[1] > _NOISY_SPREAD * row.quartiles[0]


def is_no_faster(result: RunResult) -> bool:
    """Whether no file gains at any batch size, with a timing among them that can be trusted."""
    gains = any(row.original_ms >= CLEARLY_FASTER * row.best_ms for row in result.latency)
    return not gains and not all(map(is_noisy, result.latency))


def _noise(result: RunResult) -> Iterator[str]:
    if cases := [f"{r.format} at batch {r.batch_size}" for r in result.latency if is_noisy(r)]:
        yield (
            f"These timings are too noisy to trust: {', '.join(cases)}. Time the files on a "
            "machine that is doing nothing else."
        )
