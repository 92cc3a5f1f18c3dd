"""The work of training."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from automl.analysis.layers import layers_of
from automl.config.training import FinetuneSettings
from automl.export.weights_file import dump_weights
from automl.models.tensors import from_bytes, to_bytes
from automl.runs.artifacts import Artifact
from automl.runs.training import IntervalLog, Reading
from automl.runs.work_results import Finetuned, Scores
from automl.training.batches import DistillationBatch
from automl.training.monitor import ActivationMonitor
from automl.training.process_group import ProcessGroup
from automl.training.recipe import Recipe
from automl.training.state import TrainState
from automl.workers.evaluator import Evaluator
from automl.workers.work import Work


@dataclass(frozen=True)
class Finetune(Work[Finetuned]):
    """One checkpoint interval, from step `start` to `stop`, of a training of `steps` steps."""

    kind = "tune"
    result_type = Finetuned
    caches_result = False  # The training's checkpoint holds the latest.
    weights: Artifact
    optimizer: Artifact | None
    """The optimizer's and the activation monitor's state. None at the first step."""
    start: int
    stop: int
    steps: int
    lr_scale: float = 1.0
    seconds: float | None = None
    """The interval ends early, after one step at least, when it has taken so long."""
    workers: int = 1
    """More than one run it together, and only the first gives the result."""

    @classmethod
    def after(
        cls, state: TrainState, stop: int, steps: int, settings: FinetuneSettings, workers: int
    ) -> Self:
        """The interval that takes a training from its state to step `stop`."""
        left = None if settings.time_limit is None else settings.time_limit - state.seconds
        files = state.files["weights"], state.files.get("optimizer")
        return cls(*files, state.step, stop, steps, state.lr_scale, left, workers)

    def run(self, evaluator: Evaluator) -> Finetuned:
        model, process_group = evaluator.restore(self.weights), ProcessGroup.of(self.workers)
        trainer, recipe = evaluator.trainer(model, self.steps), evaluator.workload.recipe
        monitor = _monitor(evaluator, model) if process_group.rank == 0 else None
        if self.optimizer is not None:
            state = from_bytes(self.optimizer.read())
            trainer.load_state(state)
            if monitor is not None:
                monitor.load_state(state)
        began, sizes = time.monotonic(), list[int]()
        training_batches = _counted(self._batches_in_time(evaluator, process_group), sizes)
        trainer.train(
            training_batches,
            self.start,
            lr_scale=self.lr_scale,
            process_group=process_group,
            watcher=monitor,
        )
        losses = trainer.losses.cpu()
        if process_group.rank > 0 or not losses.isfinite().all():
            return Finetuned(scores=Scores())
        seconds = time.monotonic() - began
        goes_on = not recipe.recovers or self.stop < self.steps
        files = {"weights": Artifact.of(dump_weights(model, resumable=goes_on))}
        if goes_on:
            state = trainer.state() | (monitor.state() if monitor else {})
            files["optimizer"] = Artifact.of(to_bytes(state))
        scores = evaluator.reward_scores(evaluator.folded(model))
        log = IntervalLog(
            start=self.start,
            stop=self.start + len(losses),
            seconds=seconds,
            samples=sum(sizes) * process_group.size,
            readings=tuple(self._readings(losses, recipe)),
            first_loss=float(losses[0, 0]),
            activity=tuple(monitor.activity if monitor else ()),
            frames=tuple(monitor.frames if monitor else ()),
            score=scores.score,
            divergence=scores.divergence,
        )
        return Finetuned(scores=scores, log=log, files=files)

    def _batches_in_time(
        self, evaluator: Evaluator, process_group: ProcessGroup
    ) -> Iterator[DistillationBatch]:
        began = time.monotonic()
        for training_batch in evaluator.training_batches.steps(self.start, self.stop):
            yield training_batch
            if self.seconds is not None:
                has_time = time.monotonic() - began < self.seconds
                if not process_group.agree(has_time, evaluator.device):
                    return

    def _readings(self, losses: Tensor, recipe: Recipe) -> Iterator[Reading]:
        step = self.start
        for rows in losses.split(recipe.settings.log_every):
            step += len(rows)
            loss, penalty = rows.double().mean(0).tolist()
            lr = self.lr_scale * recipe.lr(step - 1, self.steps)
            yield Reading(step=step, loss=loss, penalty=penalty, lr=lr)


def _monitor(evaluator: Evaluator, model: nn.Module) -> ActivationMonitor | None:
    workload, settings = evaluator.workload, evaluator.workload.recipe.settings.monitor
    if settings.every is None:
        return None
    names = [layer.name for layer in layers_of(model, workload.space.layers)]
    return ActivationMonitor(settings, model, names, evaluator.calibration)


def _counted(
    training_batches: Iterable[DistillationBatch], sizes: list[int]
) -> Iterator[DistillationBatch]:
    for training_batch in training_batches:
        sizes.append(len(training_batch.batch))
        yield training_batch
