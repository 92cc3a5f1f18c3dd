"""The warnings and notes of a report that need more than the result: the run, model and data."""

import math
from collections.abc import Iterator, Sequence

from torch import nn

from automl.data.loading import Data
from automl.export.format import Format
from automl.export.pt2 import Pt2
from automl.export.registry import formats_named
from automl.methods.auto import describe_picks
from automl.methods.cost import Plan
from automl.methods.space import Space
from automl.models.constants import constants_of
from automl.models.folding import folded_weights
from automl.reporting.notes import odd_width_notes, search_notes
from automl.reporting.verdict import (
    counts_over_budget,
    excess_drop,
    is_no_faster,
)
from automl.runs.model_card import WEIGHTS_FILE
from automl.runs.result import RunResult
from automl.searching.context import RunContext
from automl.searching.finalists import Finalist
from automl.units import listed, with_unit
from automl.workers.finetune import Finetune

_CLEAR_CHANGE = 0.05
"""Of a score that is no share, relative to its size."""
_LEAST_CLEAR_SHARE = 0.02
_ONLY_REPAIRED = "Nothing was fine-tuned: the model was only repaired, which uses no labels."
_NO_FASTER = "The model is not faster than the original here."


def warnings_about(result: RunResult, context: RunContext, winner: Finalist) -> Iterator[str]:
    if _wants_speed(result):
        yield from _no_speed_up(result, context)
    elif result.goal and "latency" in result.budget and result.latency and is_no_faster(result):
        yield f"{_NO_FASTER} Allow more loss, or keep that."
    yield from counts_over_budget(result)
    predicted, limit = result.best.latency or 0, result.budget.get("latency", math.inf)
    if result.best.timing is None and predicted > limit:
        yield (
            f"The model is predicted to take {with_unit('latency', predicted)}, which is over the "
            f"job's budget of {with_unit('latency', limit)}."
        )
    if 0 < excess_drop(result) <= (result.best.margin or 0):
        yield (
            "On the test split the score drops by more than budget.score_drop, though by less "
            "than that and the sampling error together. Test on more samples to be sure."
        )
    if result.command != "train" and context.space.inherited.dropped:
        yield (
            "The given model was already quantised or masked. Its "
            f"{context.space.inherited.dropped}, and shares in the budget are of its float size."
        )
    elif result.best.bytes > result.original.bytes:
        yield "The model is larger than the original: its ranges cost more than its weights save."
    for each, plan in _formats_written(result, context, winner):
        yield from each.warnings(plan)
    yield from _run_warnings(result, context, winner)


def notes_about(
    result: RunResult, context: RunContext, winner: Finalist, data: Data
) -> Iterator[str]:
    yield from search_notes(result)
    if result.latency_basis is not None and not result.latency_basis.is_local:
        yield (
            f"Latency is predicted for {result.latency_basis.machine.processor}, from its table. "
            "No time measured in this run decided anything: time the exported file there."
        )
    written = _formats_written(result, context, winner)
    yield from (note for each, plan in written for note in each.notes(plan))
    for each in formats_named(result.exports):
        if reason := each.why_not_run():
            yield f"The {each.name} file was neither scored nor timed, as {reason}"
    limited = result.sized_by or WEIGHTS_FILE
    if "bytes" in result.budget and "pt2" in result.exports and limited != Pt2.path:
        yield (
            f"budget.bytes limits {limited}, the file to deploy. {Pt2.path} holds the same model "
            "in floats, to check it against in PyTorch."
        )
    if not _wants_speed(result):
        yield from _no_speed_up(result, context)
    if context.job.cut_multiple == 1:
        yield from odd_width_notes(result)
    yield from winner.notes
    yield from describe_picks(context.space.picks)
    yield from _model_notes(context.workload.model, context.space, winner.values)
    for method, choices in context.space.by_method(winner.policy):
        yield from method.report_notes(choices)
    if context.workload.recipe.recovers and winner.steps:
        yield f"Recovery distilled it from the original for {winner.steps:,} steps, without labels."
    elif context.workload.recipe.recovers:
        tried = " Recovery did not improve on that." * _had_time_to_train(context)
        tried = " Recovery failed." if Finetune.kind in context.worker_log.given_up else tried
        yield _ONLY_REPAIRED + tried
    elif context.job.delivery_steps == 0:
        yield _ONLY_REPAIRED
    elif winner.steps == 0 and not winner.diverged and _had_time_to_train(context):
        yield (
            "Fine-tuning made the model worse on the reward samples, so it is delivered without. "
            "Try a lower finetune.lr or more steps."
        )
    yield from _data_notes(result, context, data)


def _wants_speed(result: RunResult) -> bool:
    return not result.budget or not result.budget.keys().isdisjoint({"flops", "bitops"})


def _no_speed_up(result: RunResult, context: RunContext) -> Iterator[str]:
    if is_no_faster(result) and result.latency_basis is None:
        advice = " ".join(dict.fromkeys(method.speed_advice for method in context.space.methods))
        yield f"{_NO_FASTER} {advice}"


def _data_notes(result: RunResult, context: RunContext, data: Data) -> Iterator[str]:
    is_labelled = context.workload.example.target is not None
    if not is_labelled:
        yield "No labels are used: scores compare outputs with the original model's."
    if is_labelled and data.rewards_from_train and result.command != "train":
        yield (
            "The reward samples were held out of the training data, as there is no val split. "
            "The model has probably seen them, so their scores run high."
        )
    if is_labelled and data.test_held_out:
        yield (
            "There is no test split, so test samples were held out of the other data. "
            "If the model was trained on them, the test scores run high."
        )


def _had_time_to_train(context: RunContext) -> bool:
    return context.deadline is None or not context.deadline.cuts


def _model_notes(model: nn.Module, space: Space, values: Sequence[int]) -> Iterator[str]:
    if constants := constants_of(model):
        names = dict.fromkeys(
            name.removesuffix(".weight").removesuffix(".bias") for name in constants
        )
        yield (
            f"Left exactly as they are, as constants: {listed(list(names))}. "
            "model.keep=[] lets them be compressed and trained too."
        )
    others = [name for name in space.other_weights if name not in constants]
    if others and any(method.measure in ("bytes", "nonzeros") for method in space.methods):
        yield f"Neither quantised nor masked, and counted as they are stored: {listed(others)}."
    if folded := folded_weights(model):
        yield (
            "Weight norm, spectral norm, pruning hooks or parametrisations were folded into plain "
            f"weights: {listed(folded)}. The model no longer has them."
        )
    if values and space.equalises:
        yield (
            "Channels may have been scaled between norms and layers, to round them better. An "
            "adapter that was trained on the original needs repair.equalise=false."
        )
    if values:
        yield from space.inherited.report_notes(space.plan(values))


def _formats_written(
    result: RunResult, context: RunContext, winner: Finalist
) -> Iterator[tuple[Format, Plan]]:
    for each in context.space.formats:
        if isinstance(each, Format) and each.name in result.exports:
            yield each, context.space.plan(winner.values)


def _run_warnings(result: RunResult, context: RunContext, winner: Finalist) -> Iterator[str]:
    log = context.worker_log
    yield from log.warnings
    yield from (text + log.pointer for text in log.failures())
    if winner.diverged and Finetune.kind in log.given_up:
        yield "Fine-tuning did not finish; the last good model was kept."
    elif winner.diverged:
        yield "Fine-tuning diverged or failed; the last good model was kept. Lower finetune.lr."
    if winner.steps:
        yield from _harm_of_training(result, context, winner)


def _harm_of_training(result: RunResult, context: RunContext, winner: Finalist) -> Iterator[str]:
    """Weights are delivered whatever they score under `keep: last`, and by luck under `best`."""
    before, after = result.best.score_before_finetuning, result.best.score
    if before is None:
        return
    gain = -math.inf if after is None else -result.metric.drop(before, after)
    clear = _CLEAR_CHANGE * abs(before)
    if result.metric.is_share:
        luck = 2 * math.sqrt(max(before * (1 - before), 0) / max(result.samples["test"], 1))
        clear = max(luck, _LEAST_CLEAR_SHARE)
    if gain < (clear if winner.exploded else -clear):
        what = "The loss exploded in fine-tuning" if winner.exploded else "Fine-tuning did harm"
        now = "NaN" if after is None else f"{after:.4g}"
        keep = ", or set finetune.keep=best" if context.job.finetune.keep == "last" else ""
        yield (
            f"{what}: {result.metric.name} went from {before:.4g} to {now} on the test split, and "
            f"those weights are the ones delivered. Lower finetune.lr{keep}."
        )
