"""The work of calibrating, and of building and scoring candidates."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from automl.analysis.layers import Layer, predicts_tokens
from automl.analysis.matrices import matrix_statistics
from automl.analysis.padding import trimmed
from automl.analysis.statistics import collect_statistics
from automl.config.schema import Repair
from automl.export.weights_file import weights_artifact
from automl.methods.builder import calibration_stats
from automl.methods.space import Space
from automl.models.seq2seq import CachedSteps
from automl.models.tensors import to_file
from automl.repair.candidate import TrainingHooks
from automl.runs.artifacts import Artifact
from automl.runs.policy import Policy, canonical_text
from automl.runs.work_results import Built, Scores, WorkResult
from automl.training.initialisation import reinitialise
from automl.workers.evaluator import Evaluator
from automl.workers.work import Work

_CLEARLY_WORSE = 1.2
STATS_FILE = "statistics"
"""The calibration statistics among a result's files."""


@dataclass(frozen=True)
class Calibrate(Work[WorkResult]):
    """Measures the original's layers on the calibration samples. Its file is `STATS_FILE`."""

    kind = "calibrate"
    result_type = WorkResult
    only_to_build: bool = False
    """Leaves out the backward passes where only a search's prior would use them."""

    def run(self, evaluator: Evaluator) -> WorkResult:
        workload, model = evaluator.workload, evaluator.original
        is_needed = any(method.builds_by_importance for method in workload.space.methods)
        is_needed |= predicts_tokens(model, workload.space.layers)
        objective = workload.objective if is_needed or not self.only_to_build else None
        batches = evaluator.calibration.chunks(workload.batch_size)
        batches = list(map(trimmed, batches)) if evaluator.trims_padding else batches
        with torch.no_grad():
            statistics = collect_statistics(model, workload.space.layers, objective, batches)
            statistics = {
                **statistics,
                **matrix_statistics(
                    model,
                    _measured_matrices(workload.space),
                    workload.objective,
                    evaluator.calibration,
                ),
            }
            stats = calibration_stats(workload.space, model, statistics, evaluator.repair_samples)
        return WorkResult(files={STATS_FILE: Artifact.written_by(partial(to_file, stats, None))})


def _measured_matrices(space: Space) -> list[Layer]:
    """A table's statistics only guide the choice of its bits, and its gradients take long."""
    decided = (each for each in space.slots if not each.on_grid or len(each.values) > 1)
    wanted = {name for slot in decided for name in slot.layers}
    return [each for each in space.matrices if each.kind != "embedding" or each.name in wanted]


@dataclass(frozen=True)
class Screen(Work[Scores]):
    """Scores a candidate that gets only the cheap repair, and any steps of fine-tuning."""

    kind = "screen"
    result_type = Scores
    caches_failure = True  # The agent has learnt from it.
    values: tuple[int, ...]
    samples: int | None
    """None is all the reward samples, which are then also scored batch by batch."""
    steps: int = 0

    def run(self, evaluator: Evaluator) -> Scores:
        policy = evaluator.workload.space.policy(self.values)
        repair: Repair = "none" if evaluator.workload.job.repair.final == "none" else "cached"
        if self.steps:
            model = _start_of_training(evaluator, policy, repair)
            _train(evaluator, model, self.steps)
        else:
            model, _ = evaluator.builder.build(policy, repair)
        return evaluator.reward_scores(evaluator.folded(model), self.samples)


@dataclass(frozen=True)
class Round(Work[WorkResult]):
    """Rounds the layers of some slots, for builds on any worker. Each layer is a file."""

    kind = "round"
    result_type = WorkResult
    slots: tuple[int, ...]
    value: int

    def run(self, evaluator: Evaluator) -> WorkResult:
        space = evaluator.workload.space
        values = [
            self.value if n in self.slots else full for n, full in enumerate(space.full_values)
        ]
        layers = evaluator.builder.solve(space.policy(values))
        return WorkResult(
            files={str(n): Artifact.of(each) for n, each in enumerate(layers) if each}
        )


@dataclass(frozen=True)
class Build(Work[Built]):
    """Builds a candidate as it would be delivered, before any fine-tuning.

    After cuts, the sequential repair has to beat the cached one. It fits all positions alike, which
    can harm the few that the outputs read, such as a vision transformer's class token.
    """

    kind = "build"
    result_type = Built
    policy: Policy
    repair: Repair | None = None
    """None is the job's."""
    rounded: tuple[Artifact, ...] = ()
    """Layers that `Round` has made, which only save time."""

    def key_parts(self) -> list[Any]:
        return [canonical_text(self.policy).encode(), self.repair]

    def run(self, evaluator: Evaluator) -> Built:
        job, space = evaluator.workload.job, evaluator.workload.space
        if self.rounded:
            evaluator.builder.adopt(each.read() for each in self.rounded)
        policy = space.settle(self.policy, _training_hooks(evaluator))
        repair, pairs = self.repair or job.repair.final, zip(space.slots, policy, strict=True)
        has_cuts = any(c.value != s.full and s.is_repaired and not s.rounds for s, c in pairs)
        plain = _built(evaluator, policy, "cached") if has_cuts and repair == "sequential" else None
        built = _built(evaluator, policy, repair)
        if plain is not None and (least := _divergence(plain)) < _divergence(built):
            harms = _divergence(built) > _CLEARLY_WORSE * least
            built, repair = plain.model_copy(update={"refit_harms": harms}), "cached"
        if job.delivery_steps and (space.has_own_start or evaluator.workload.recipe.from_scratch):
            start = _start_of_training(evaluator, built.policy, repair)
            built.files["start"] = weights_artifact(start, resumable=True)
        return built


def _built(evaluator: Evaluator, policy: Policy, repair: Repair) -> Built:
    model, policy = evaluator.builder.build(policy, repair)
    evaluator.align(model)
    weights = weights_artifact(model, resumable=evaluator.workload.job.delivery_steps > 0)
    scores = evaluator.reward_scores(evaluator.folded(model))
    return Built(policy=policy, scores=scores, files={"weights": weights})


def _divergence(built: Built) -> float:
    return math.inf if built.scores.divergence is None else built.scores.divergence


@dataclass(frozen=True)
class Draft(Build):
    """A build with only the screen's repair. It shows a size, and may be delivered too."""

    kind = "draft"
    repair: Repair | None = "cached"


def _training_hooks(evaluator: Evaluator) -> TrainingHooks:
    def train(model: nn.Module, steps: int) -> None:
        evaluator.align(model)
        _train(evaluator, model, steps)

    return TrainingHooks(evaluator.original, evaluator.calibration, train)


def _train(evaluator: Evaluator, model: nn.Module, steps: int) -> None:
    evaluator.trainer(model, steps).train(evaluator.training_batches.steps(0, steps), 0)


def _start_of_training(evaluator: Evaluator, policy: Policy, repair: Repair) -> nn.Module:
    model, _ = evaluator.builder.build(policy, repair, _training_hooks(evaluator))
    if evaluator.workload.recipe.from_scratch:
        reinitialise(model, evaluator.workload.job.finetune.seed)
    else:
        evaluator.align(model)
    return model


@dataclass(frozen=True)
class Score(Work[Scores]):
    """Scores the original on all the reward samples."""

    kind = "score"
    result_type = Scores

    def run(self, evaluator: Evaluator) -> Scores:
        return evaluator.original_scores()


@dataclass(frozen=True)
class ScoreOnTest(Work[Scores]):
    """Scores weights, or the original, on the test split."""

    kind = "scoreontest"
    result_type = Scores
    weights: Artifact | None = None

    def run(self, evaluator: Evaluator) -> Scores:
        if self.weights is None:
            return evaluator.test_scores(None)
        model = evaluator.folded(evaluator.restore(self.weights))
        run, steps = partial(evaluator.run, model), partial(CachedSteps, model)
        return evaluator.test_scores(run, steps=steps)
