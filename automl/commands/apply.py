"""`apply`: a policy becomes a model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from automl.commands.finish import Finished, Run, conclude
from automl.commands.inputs import Inputs
from automl.commands.preflight import require_sound_samples
from automl.commands.prepare import local_device, local_training, plan_recipe, prepare
from automl.commands.profile import timed_space
from automl.commands.rehearsal import rehearse
from automl.commands.resume_checks import as_started, stopped_command
from automl.config.reading import dump_job
from automl.config.schema import Job
from automl.errors import AutomlError, InputError
from automl.export.shaping import require_held, shaped_space
from automl.methods.space import Space
from automl.models.cloning import share_model
from automl.models.constants import constant_modules, mark_constants
from automl.policies.ratio_list import RatioList
from automl.policies.reading import GivenPolicy
from automl.policies.resolving import (
    is_for_unfolded,
    job_for_policy,
    leaves_out_matrices,
    resolve_policy,
    without_constants,
    without_folding,
    without_matrices,
)
from automl.runs.folder import require_unused
from automl.runs.policy import DIALECTS_FOLDER
from automl.runs.result import JOB_FILE, MODEL_FOLDER, Origin
from automl.runs.storage.store import StorageError, Store
from automl.searching.finalists import build_finalists
from automl.searching.progress import ProgressTracker
from automl.searching.search import trained_alone
from automl.searching.sensitivity import calibrate
from automl.searching.stages import BUILDING
from automl.searching.timing import timed
from automl.task.task import Task
from automl.training.state import Checkpoint, TrainState
from automl.workers.workload import make_workload

_HOW_TO_FINISH = "To finish it, run the same `apply` again."


def run_apply(
    inputs: Inputs, given: GivenPolicy, store: Store, tracker: ProgressTracker
) -> Finished:
    """Builds, fine-tunes and exports the model of a policy, in this process."""
    started = time.monotonic()
    _require_ours(store)
    inputs = replace(inputs, job=as_started(job_for_policy(inputs.job, given), store))
    job, task, space = prepare(inputs, tracker)
    if is_for_unfolded(given, task.model):
        inputs = replace(inputs, job=without_folding(inputs.job))
        job, task, space = prepare(inputs, tracker)
    if isinstance(given, RatioList) and constant_modules(task.model):
        given = _for_the_open_layers(given, job, task, space)
    if leaves_out_matrices(given, space):
        job, inputs = without_matrices(job), replace(inputs, job=without_matrices(inputs.job))
        space = shaped_space(job, task)
    # A given policy needs no table, so none is measured for it.
    wants_table = job.budget.latency is not None and (given == "uniform" or job.latency.table)
    basis = timed_space(job, task, space, None, tracker) if wants_table else None
    space = basis.space if basis else space
    chosen, notes = resolve_policy(given, space, task.model, job)
    require_held(space, space.formats, chosen)
    job_text = dump_job(inputs.job)
    workload = make_workload(job, task, space, plan_recipe(job, task, space, store))
    require_sound_samples(workload, task)
    rehearse(workload, chosen)
    with store.exclusive(), local_training(workload, task, tracker, store, chosen) as context:
        _require_ours(store)
        calibrate(context, only_to_build=True)
        context.begin(BUILDING, 1)
        origin: Origin = "uniform" if given == "uniform" else "policy"
        built = build_finalists(context, [(origin, chosen)])
        if not built:
            raise AutomlError("The model that this policy gives outputs NaN. Keep more of it.")
        winner = trained_alone(context, built[0])
        if basis and basis.is_local:
            [winner] = timed(context, [winner])
        result, delivery = conclude(context, winner, {}, "apply")
        facts: dict[str, object] = {"notes": notes, "device": local_device(job).type}
        if isinstance(given, RatioList) and given.is_on_front:
            facts["budget"] = {}  # It only picked the methods.
        result = result.model_copy(
            update={**facts, "latency_basis": basis and basis.basis(winner.timing is not None)}
        )
        with _delivering(store, context.checkpoint, job_text):
            return Run(inputs, task, store, started).finish(context, winner, result, delivery)


def require_no_stopped_apply(store: Store) -> None:
    """For `resume`, which has the job of such a run but not its policy."""
    if stopped_command(store) == "apply":
        raise InputError(f"{store.location} holds a stopped `apply`. {_HOW_TO_FINISH}")


def _require_ours(store: Store) -> None:
    if not (stopped_command(store) == "apply" and store.exists(JOB_FILE)):
        require_unused(store)


@contextmanager
def _delivering(store: Store, checkpoint: Checkpoint | None, job_text: str) -> Iterator[None]:
    """Marks the folder as an `apply`'s, and clears what one that was stopped here left behind."""
    assert checkpoint is not None
    try:
        if checkpoint.state is None:
            checkpoint.save(TrainState())
        for name in (*store.names(MODEL_FOLDER), *store.names(DIALECTS_FOLDER)):
            store.delete(name)
        store.write(JOB_FILE, job_text.encode())
        yield
    except StorageError as error:
        error.add_note(_HOW_TO_FINISH)
        raise


def _for_the_open_layers(given: RatioList, job: Job, task: Task, space: Space) -> RatioList:
    """A list that was made with `model.keep=[]`, or by format 1, has entries for constants."""
    if len(given.values) == len(space.slots) and given.names in (None, space.labels):
        return given
    model = share_model(task.model)
    mark_constants(model, [])
    return without_constants(given, space, shaped_space(job, replace(task, model=model)))
