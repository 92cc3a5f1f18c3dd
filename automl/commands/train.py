"""`train`: trains or fine-tunes a model as it is."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor, nn

from automl.commands.finish import Finished, Run, conclude
from automl.commands.inputs import Inputs
from automl.commands.preflight import require_sound_samples
from automl.commands.prepare import local_device, local_training, plan_recipe, prepare
from automl.commands.rehearsal import rehearse
from automl.commands.resume import saying_how_to_resume
from automl.commands.resume_checks import as_started, holds_stopped_train
from automl.config.reading import dump_job
from automl.config.schema import Job
from automl.config.section import number
from automl.errors import InputError
from automl.export.weights_file import dump_weights
from automl.models.cloning import share_model
from automl.models.state_matching import first_few
from automl.runs.artifacts import Artifact
from automl.runs.folder import require_unused
from automl.runs.result import JOB_FILE
from automl.runs.storage.store import Store
from automl.searching.finalists import Finalist, fine_tune
from automl.searching.progress import ProgressTracker
from automl.searching.stages import TRAINING
from automl.training.initialisation import left_cold
from automl.training.state import Checkpoint, TrainState
from automl.workers.candidates import Score
from automl.workers.workload import make_workload


def run_train(inputs: Inputs, store: Store, tracker: ProgressTracker) -> Finished:
    """Trains the model, or goes on from the checkpoint of a stopped training in the store."""
    started, job_text = time.monotonic(), dump_job(inputs.job)
    inputs = replace(inputs, purpose="train")
    _require_ours(store)
    if not number(inputs.job.finetune.steps) and not inputs.job.finetune.epochs:
        raise InputError("finetune.steps is 0, so there is nothing to do. Set finetune.steps=1000.")
    job, task, space = prepare(
        replace(inputs, job=_for_training(as_started(inputs.job, store))), tracker
    )
    if task.example.target is None:
        raise InputError(
            task.data.label_problem or "The data has no labels to train on. Give labelled data."
        )
    recipe = plan_recipe(job, task, space, store)
    is_new = not inputs.has_weights and not recipe.warm_start
    recipe = replace(recipe, from_scratch=is_new, compressed=False)
    workload = make_workload(job, task, space, recipe)
    require_sound_samples(workload, task)
    rehearse(workload)
    with store.exclusive(), local_training(workload, task, tracker, store, None) as context:
        _require_ours(store)
        assert context.checkpoint is not None
        with (
            saying_how_to_resume(store, inputs),
            _resumable(store, context.checkpoint, job_text),
        ):
            start = share_model(task.model)
            if not is_new:
                space.inherited.zeros.attach(start)
            weights, scores = (
                Artifact.of(dump_weights(start)),
                context.pool.submit(Score()).result(),
            )
            untrained = Finalist("training", (), weights, weights, scores)
            [trained] = fine_tune(context, [untrained], job.delivery_steps, TRAINING)
            if trained.diverged and trained.steps == 0:
                raise InputError(
                    f"The loss became NaN at a learning rate of {recipe.peak_lr:g}. "
                    "Lower finetune.lr, and check data.mean and data.std."
                )
            result, delivery = conclude(context, trained, {}, "train")
            notes = (*result.notes, *_warm_start_note(task.model, recipe.warm_start))
            result = result.model_copy(update={"device": local_device(job).type, "notes": notes})
            return Run(inputs, task, store, started).finish(context, trained, result, delivery)


def _warm_start_note(model: nn.Module, saved: Mapping[str, Tensor]) -> Iterator[str]:
    if saved and (cold := left_cold(model, saved)):
        yield f"finetune.warm_start had nothing that fits {first_few(cold)}."


def _require_ours(store: Store) -> None:
    if not holds_stopped_train(store):
        require_unused(store)


def _for_training(job: Job) -> Job:
    # A search's reward may favour the untrained model's outputs; training goes by the score.
    search = job.search.model_copy(update={"reward": "accuracy", "candidate_steps": 0})
    limits = [each for each in (job.time_limit, job.finetune.time_limit) if each is not None]
    finetune = job.finetune.model_copy(update={"time_limit": min(limits, default=None)})
    return job.model_copy(
        update={"compress": [], "effort": "standard", "search": search, "finetune": finetune}
    )


@contextmanager
def _resumable(store: Store, checkpoint: Checkpoint, job_text: str) -> Iterator[None]:
    """Marks the folder as a training's. Bad input before any weights are kept frees it."""
    if checkpoint.state is None:
        checkpoint.save(TrainState())
    store.write(JOB_FILE, job_text.encode())
    try:
        yield
    except InputError:
        if checkpoint.state is None or checkpoint.state.kept is None:
            store.delete(JOB_FILE)
            checkpoint.delete()
        raise
