"""The end of every run: gathers its figures, writes its files, and judges them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from automl.analysis.layers import layers_of
from automl.commands.evidence import changed_samples, provenance
from automl.commands.inputs import Inputs
from automl.commands.next_steps import generations, snippets
from automl.commands.report_notes import notes_about, warnings_about
from automl.config.inputs import IN_MEMORY
from automl.config.schema import Job
from automl.export.loader_files import loader_files
from automl.export.shaping import sized_by
from automl.export.weights_file import dump_weights, file_bytes, restore_weights, weight_bytes
from automl.methods.space import Space
from automl.methods.sparsity.given import count_nonzeros
from automl.models.cloning import share_model
from automl.models.precision import in_own_dtypes, stays_packed
from automl.models.tensors import architecture_fingerprint, weights_fingerprint
from automl.policies.dialects.registry import dialect_files
from automl.policies.writing import front_files, policy_files
from automl.reporting.goal import TIMING_NOISE, findings
from automl.reporting.html import render_report
from automl.reporting.verdict import counts_over_budget, excess_drop, warnings_of
from automl.runs.episodes import Episode
from automl.runs.model_card import WEIGHTS_FILE
from automl.runs.policy import POLICY_FILE
from automl.runs.result import (
    MODEL_FOLDER,
    REPORT_FILE,
    RESULT_FILE,
    ExportedFile,
    Failure,
    Figures,
    Goal,
    Origin,
    RunResult,
    SlotSummary,
)
from automl.runs.sharing import card_files, shared_files
from automl.runs.storage.store import MemoryStore, Store
from automl.searching.context import RunContext
from automl.searching.delivery import Delivery, deliver, measure_baseline
from automl.searching.finalists import Finalist
from automl.task.task import Task
from automl.units import with_unit
from automl.workers.candidates import Score


def conclude(
    context: RunContext, winner: Finalist, rivals: Mapping[Origin, Finalist], command: str
) -> tuple[RunResult, Delivery]:
    """Exports the winner and scores everything that the report shows."""
    job, workload, space = context.job, context.workload, context.space
    shown = [winner, *rivals.values()]
    compared = [None, *(weights for each in shown for weights in (each.weights, each.untuned))]
    scoring = context.pool.submit(Score())
    delivery = deliver(context, winner, compared, timed=command != "train")
    best = _figures(context, winner, delivery)
    measured = {"flops": delivery.flops or best.flops, "score_in_torch": delivery.score_in_torch}
    if sized := _sized_file(context, delivery):
        measured["bytes"] = sized.bytes
    budget = space.limits(job.budget) if command != "train" else {}
    if job.budget.score_drop is not None and command != "train":
        budget["score_drop"] = job.budget.score_drop
    goal = _goal_of(job, budget) if command == "search" else None
    baseline = measure_baseline(context, delivery.original) if goal else None
    columns: dict[str, Any] = {
        origin: best if each is winner else _figures(context, each, delivery)
        for origin, each in rivals.items()
    }
    result = RunResult.model_validate(
        {
            "command": command,
            "name": job.name or _name_of(job, type(workload.model).__name__),
            "metric": workload.objective.metric,
            "original": Figures(
                score=delivery.test_scores[None].score,
                flops=round(space.original["flops"]),
                params=round(space.original["params"]),
                bytes=round(space.original["bytes"]) if sized else _bytes(job, workload.model),
                bits=space.given_bits,
                bitops=round(space.original["bitops"]),
                nonzeros=_nonzeros(workload.model, space),
                latency=space.original.get("latency"),
                reward=context.reward(space.full_values, scoring.result(), final=True),
                reward_score=scoring.result().score,
                values=tuple(space.full_values),
            ),
            **columns,
            "best": best.model_copy(update=measured),
            "best_from": winner.origin,
            "budget": budget,
            "goal": goal,
            **({"notes": [baseline]} if isinstance(baseline, str) else {"baseline": baseline}),
            "has_labels": workload.example.target is not None,
            "sized_by": sized and sized.file,
            "slots": [
                SlotSummary(
                    method=slot.method,
                    name=slot.name,
                    unit=space.method(slot.method).unit,
                    full=slot.full,
                    frozen=slot.frozen,
                )
                for slot in space.slots
            ],
            "exports": delivery.exports,
            "latency": delivery.latency,
            "generation_speeds": delivery.generation_speeds,
            "text_kinds": delivery.test_scores[winner.weights].text_kinds,
            "samples": workload.sample_counts,
        }
    )
    return result, delivery


def _bytes(job: Job, model: nn.Module) -> int:
    return weight_bytes(model) if job.budget.file == "tensors" else file_bytes(model)


def _goal_of(job: Job, limits: Mapping[str, float]) -> Goal | None:
    budget = job.budget
    size = None if budget.size is None else int(limits["bytes"])
    goal = Goal(within=budget.within, speedup=budget.speedup, size=size)
    return None if goal == Goal() else goal


def _nonzeros(model: nn.Module, space: Space) -> int:
    others = (each for name, each in model.named_parameters() if name in space.other_weights)
    return count_nonzeros(model, layers_of(model, space.weights)) + sum(p.numel() for p in others)


def _sized_file(context: RunContext, delivery: Delivery) -> ExportedFile | None:
    """The largest of the files by whose size the search went, unless that is the weights file."""
    files = (delivery.exports.get(each.name) for each in sized_by(context.space, context.job))
    return max(filter(None, files), key=lambda file: file.bytes, default=None)


def _figures(context: RunContext, finalist: Finalist, delivery: Delivery) -> Figures:
    cost, model = context.space.cost(finalist.values), share_model(context.workload.model)
    restore_weights(model, finalist.weights.read())
    if _sized_file(context, delivery):
        size = round(cost["bytes"])
    elif context.job.budget.file != "tensors" and not (
        context.job.delivery_steps or finalist.steps
    ):
        size = finalist.weights.size  # With nothing for training in it, this is the file itself.
    else:
        size = _bytes(context.job, model)
    tested, untuned = (delivery.test_scores[each] for each in (finalist.weights, finalist.untuned))
    return Figures(
        score=tested.score,
        margin=tested.margin_from(delivery.test_scores[None]),
        divergence=tested.divergence,
        expected_loss=tested.expected_loss,
        expected_loss_margin=tested.expected_loss_margin,
        agreement=tested.agreement,
        score_before_finetuning=untuned.score if finalist.steps else None,
        finetune_steps=finalist.steps,
        flops=round(cost["flops"]),
        params=round(cost["params"]),
        bytes=size,
        bits=cost["bits"] if finalist.policy else context.space.given_bits,
        bitops=round(cost["bitops"]),
        nonzeros=_nonzeros(model, context.space),
        latency=cost.get("latency"),
        timing=finalist.timing,
        reward=finalist.reward(context),
        reward_score=finalist.scores.score,
        values=finalist.values,
    )


def _name_of(job: Job, class_name: str) -> str:
    return class_name if job.model.source == IN_MEMORY else Path(job.model.source).name


def failures_of(result: RunResult, job: Job, causes: Mapping[str, str]) -> Iterator[Failure]:
    """What the job asked for and did not get. `causes` say why a format was not written."""
    for name in job.export.formats:
        if name not in result.exports:
            cause = causes.get(name, "it was not exported").rstrip(".")
            yield Failure(kind="format", message=f"The {name} file could not be written: {cause}.")
    yield from (Failure(kind="budget", message=each) for each in _missed_limits(result, job))


def _missed_limits(result: RunResult, job: Job) -> Iterator[str]:
    best, limits, goal = result.best, result.budget, result.goal or Goal()
    yield from (each.text for each in findings(result) if each.status == "missed")
    if goal.size is None and best.bytes > limits.get("bytes", math.inf):
        yield (
            f"{result.sized_by or WEIGHTS_FILE} has {best.bytes:,} bytes, and budget.bytes "
            f"allows {int(limits['bytes']):,}."
        )
    if (timing := best.timing) and "latency" in limits and goal.speedup is None:
        allowed = job.budget.limits()["latency"].absolute(timing.original_ms)
        if timing.ms > TIMING_NOISE * allowed:
            yield (
                f"As measured, the model takes {with_unit('latency', timing.ms)}, or "
                f"{timing.share:.0%} of the original's time, and budget.latency allows "
                f"{with_unit('latency', allowed)}."
            )
    if result.best_from != "policy":  # Whoever gives the policy has chosen these counts.
        yield from counts_over_budget(result)
    if excess_drop(result) > (best.margin or 0):
        yield (
            f"On the test split, {result.metric.name} goes from {result.original.score:.4g} to "
            f"{best.score:.4g}: beyond budget.score_drop by more than the sampling error."
        )


def require_delivered(result: RunResult, store: Store, model: Callable[[], nn.Module]) -> None:
    """Raises if the stored run failed in any way. The error's `result` is the `Finished` run."""
    place = "the error's `result`" if isinstance(store, MemoryStore) else store.location
    if error := result.error(f"The model, the report and all else that was made are in {place}."):
        error.result = Finished(store, model)
        raise error


class Finished(NamedTuple):
    """A finished run: where its files are, and how to get its model."""

    store: Store
    load_model: Callable[[], nn.Module]


@dataclass(frozen=True)
class Run:
    """A command's inputs, with where and when it started."""

    inputs: Inputs
    task: Task
    store: Store
    started: float

    def finish(
        self,
        context: RunContext,
        winner: Finalist,
        result: RunResult,
        delivery: Delivery,
        episodes: Sequence[Episode] = (),
    ) -> Finished:
        """Adds the notes to the result, and writes all of the run's files.

        Only then does it raise, if a format is missing or the model misses its budget.
        """
        original, weights = self.task.model, winner.weights.read()
        if context.job.delivery_steps or winner.steps:  # Without what only more training needs.
            weights = dump_weights(_restored(share_model(original), weights))
        load_model = cache(lambda: _restored(in_own_dtypes(share_model(original)), weights))
        card = self.inputs.card(self.task)
        prints = architecture_fingerprint(self.task.model), weights_fingerprint(self.task.model)
        made = provenance(self.inputs.recorded or self.inputs.job, self.task, card, prints[1])
        result = result.model_copy(update={"provenance": made})
        for_loaders = (
            loader_files(context.job, self.task, load_model()) if "onnx" in result.exports else {}
        )
        failures = tuple(failures_of(result, context.job, delivery.failures))
        result = result.model_copy(update={"failures": failures})
        # Only a goal's report quotes the data, as other reports are known to hold none of it.
        changed = delivery.test_scores[winner.weights].changed if result.goal else ()
        remarks = {
            "warnings": (
                *warnings_of(result),
                *filter(None, [self.task.randomness_warning]),
                *self.task.data.notes,
                *warnings_about(result, context, winner),
            ),
            "notes": (*result.notes, *notes_about(result, context, winner, self.task.data)),
            "snippets": tuple(
                snippets(context.job, self.task, card, result.exports, bool(for_loaders))
            ),
            "changed": tuple(changed_samples(self.task, changed)),
            "generations": () if stays_packed(original) else generations(self.task, load_model()),
            "seconds": round(time.monotonic() - self.started, 1),
        }
        result = result.model_copy(update=remarks)
        files = shared_files(self.task.data.preprocessing_files) | for_loaders
        files[WEIGHTS_FILE] = weights
        files = {f"{MODEL_FOLDER}/{name}": content for name, content in files.items()}
        files |= card_files(card)
        if winner.policy:
            files |= policy_files(context.space, winner.policy, *prints)
            files |= dialect_files(context.job, context.space, self.task.model, winner.policy)
            files[f"{MODEL_FOLDER}/{POLICY_FILE}"] = files[POLICY_FILE]
        files |= front_files(context.space, result.front)
        files[REPORT_FILE] = render_report(result, episodes).encode()
        for path, file in delivery.files.items():
            self.store.write(f"{MODEL_FOLDER}/{path}", file.read())
        # The result goes last: it says that the run is complete.
        for name, content in {**files, RESULT_FILE: result.dump()}.items():
            self.store.write(name, content)
        require_delivered(result, self.store, load_model)
        return Finished(self.store, load_model)


def _restored(model: nn.Module, weights: bytes) -> nn.Module:
    restore_weights(model, weights)
    return model
