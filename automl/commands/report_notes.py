"""The warnings and notes of a run's report."""

import math
from collections.abc import Iterator

from automl.commands.model_notes import model_notes
from automl.commands.run_warnings import run_warnings
from automl.commands.search_notes import search_notes
from automl.data.loading import Data
from automl.export.pt2 import Pt2
from automl.export.registry import formats_named
from automl.methods.auto import describe_picks
from automl.reporting.headline import fastest_rows
from automl.reporting.verdict import (
    CLEARLY_FASTER,
    counts_over_budget,
    excess_drop,
    is_no_faster,
    is_noisy,
)
from automl.runs.model_card import WEIGHTS_FILE
from automl.runs.result import RunResult
from automl.searching.context import RunContext
from automl.searching.finalists import Finalist
from automl.units import with_unit
from automl.workers.finetune import Finetune


def warnings_about(result: RunResult, context: RunContext, winner: Finalist) -> Iterator[str]:
    if _wants_speed(result):
        yield from _no_speed_up(result, context)
    elif result.goal and "latency" in result.budget and result.latency and is_no_faster(result):
        yield "The model is not faster than the original here. Allow more loss, or keep that."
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
    yield from run_warnings(result, context, winner)


def notes_about(
    result: RunResult, context: RunContext, winner: Finalist, data: Data
) -> Iterator[str]:
    yield from search_notes(result)
    if result.latency_basis is not None and not result.latency_basis.is_local:
        yield (
            f"Latency is predicted for {result.latency_basis.machine.processor}, from its table. "
            "No time measured in this run decided anything: time the exported file there."
        )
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
    if "channels" in context.job.compress and context.job.channels.multiple == 1:
        yield from odd_width_notes(result)
    yield from winner.notes
    yield from describe_picks(context.space.picks)
    yield from model_notes(context.workload.model, context.space, winner.values)
    for method, choices in context.space.by_method(winner.policy):
        yield from method.report_notes(choices)
    if context.workload.recipe.recovers and winner.steps:
        yield f"Recovery distilled it from the original for {winner.steps:,} steps, without labels."
    elif context.workload.recipe.recovers:
        tried = " Recovery did not improve on that." * _had_time_to_train(context)
        tried = " Recovery failed." if Finetune.kind in context.worker_log.given_up else tried
        yield f"Nothing was fine-tuned: the model was only repaired, which uses no labels.{tried}"
    elif context.job.delivery_steps == 0:
        yield "Nothing was fine-tuned: the model was only repaired, which uses no labels."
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
        yield f"The model is not faster than the original here. {advice}"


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


def odd_width_notes(result: RunResult) -> Iterator[str]:
    """A note for a model that is faster, but saves under half as much time as FLOPs."""
    if not result.latency or result.latency_basis is not None or not result.original.flops:
        return
    slowest = max(fastest_rows(result), key=lambda row: row.best_ms / row.original_ms)
    time, flops = slowest.best_ms / slowest.original_ms, result.best.flops / result.original.flops
    if (1 + flops) / 2 < time <= 1 / CLEARLY_FASTER and not is_noisy(slowest):
        yield (
            f"With {flops:.0%} of the FLOPs, the {slowest.format} file still takes {time:.0%} of "
            "the time. Runtimes favour round widths: for speed, search with budget.latency, or "
            "set channels.multiple=8."
        )


def _had_time_to_train(context: RunContext) -> bool:
    return context.deadline is None or not context.deadline.cuts
