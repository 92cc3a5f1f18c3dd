"""`sweep`: every trial is checked, and only then does Ray start."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from automl.commands.inputs import Inputs
from automl.commands.resume import saying_how_to_resume, stored_inputs
from automl.commands.search import require_goal
from automl.config.grid import describe_point, job_at
from automl.config.reading import dump_job, job_from_mapping
from automl.config.schema import Job
from automl.errors import AutomlError, BudgetError, InputError
from automl.runs.folder import require_run, require_unused
from automl.runs.result import JOB_FILE, REPORT_FILE
from automl.runs.state import STATUS_FILE
from automl.runs.status_writer import writing_status
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import MemoryStore, Store
from automl.runs.sweep import SHARED_FOLDER, SWEEP_FILE, TABLE_FILE
from automl.searching.progress import ProgressTracker
from automl.sweeping.html import render_sweep
from automl.sweeping.planning import carried_on, new_record, plan_trials
from automl.sweeping.results import StoredSweep, read_record, read_sweep, render_csv
from automl.sweeping.terminal import label
from automl.sweeping.trial_context import TrialContext, share_resources
from automl.workers.distributed.pickling import pack
from automl.workers.distributed.session import check_machine, live_nodes, ray_session


def _recording_status(store: Store, tracker: ProgressTracker) -> AbstractContextManager[None]:
    return writing_status(
        store, lambda error: {STATUS_FILE: tracker.status.stopped_by(error).dump()}
    )


def write_outputs(store: Store) -> StoredSweep:
    stored = read_sweep(store)
    store.write(TABLE_FILE, render_csv(stored))
    store.write(REPORT_FILE, render_sweep(stored).encode())
    return stored


def conclude(store: Store, tracker: ProgressTracker) -> None:
    """Writes the sweep's table and report. Raises if no trial gave a model."""
    stored = write_outputs(store)
    for name in store.names(SHARED_FOLDER):
        store.delete(name)
    if not stored.finished:
        failed = [each for each in stored.trials if each.trial.state == "failed"]
        statuses = {each.trial.exit_status for each in failed}
        kinds = (kind for kind in (InputError, BudgetError) if statuses == {kind.exit_status})
        causes = "".join(f" Trial {label(each)} failed: {each.trial.error}" for each in failed[:3])
        if (kind := next(kinds, None)) is not None:
            raise kind(f"No trial finished.{causes}")
        raise AutomlError(f"No trial finished.{causes} A resume needs sweep.retry_failed=true.")
    tracker.finish(episodes=sum(each.trial.episodes for each in stored.trials))


def require_no_failure(store: Store) -> None:
    """Raises if a trial failed. That its budget cannot be met is a result, and no failure."""
    trials = read_sweep(store).trials
    failed = [each for each in trials if each.trial.state == "failed"]
    if failed := [each for each in failed if each.trial.exit_status != BudgetError.exit_status]:
        raise AutomlError(
            f"{len(failed)} of {len(trials)} trials failed. Trial {label(failed[0])}: "
            f"{failed[0].trial.error} The others' results are in {store.location}. "
            "A resume with sweep.retry_failed=true runs these again."
        )


def check_sweep(job: Job) -> None:
    """Raises InputError unless every trial's job is valid. It loads no model and starts no Ray."""
    for trial in plan_trials(job):
        try:
            require_goal(job_at(job, trial.settings))
        except InputError as error:
            point = describe_point(trial.settings)
            raise InputError(f"In the sweep, with {point}: {error}") from error


def run_sweep(
    inputs: Inputs,
    store: Store,
    tracker: ProgressTracker,
    address: str | None,
    *,
    resume: bool = False,
) -> None:
    """Runs a sweep into the store, or with `resume` carries on the one that it holds."""
    check_sweep(inputs.job)
    if not isinstance(store, MemoryStore):
        with saying_how_to_resume(store, inputs):
            _sweep(inputs, store, tracker, address, resume)
        require_no_failure(store)
        return
    # Trials are other processes, which cannot write to this one's memory.
    with tempfile.TemporaryDirectory(prefix="automl-") as folder:
        files = open_store(folder)
        _sweep(inputs, files, tracker, address, resume)
        for name in files.names():
            store.write(name, files.read(name) or b"")
    write_outputs(store)


def resume_sweep(
    store: Store,
    overrides: Sequence[str],
    tracker: ProgressTracker,
    address: str | None,
    *,
    model: nn.Module | None = None,
    data: Any = None,
    task: Mapping[str, Any] | None = None,
) -> None:
    """A `model` or `data` that was passed from Python has to be passed again."""
    require_run(store)
    if not overrides and all(trial.has_ended for trial in read_record(store).trials):
        with store.exclusive(), _recording_status(store, tracker):
            conclude(store, tracker)
        require_no_failure(store)
    else:
        # A search would refuse any change under `sweep`; `carried_on` lets the options through.
        own = [each for each in overrides if each.startswith("sweep.")]
        inputs = stored_inputs(
            store, model, data, [each for each in overrides if each not in own], task
        )
        job = job_from_mapping(inputs.job.model_dump(), Path.cwd(), own)
        run_sweep(replace(inputs, job=job), store, tracker, address, resume=True)


def _require_room(store: Store, resume: bool) -> None:
    # sweep.json without job.yaml is a start that was cut off between the two.
    if not (store.exists(SWEEP_FILE) and (resume or not store.exists(JOB_FILE))):
        require_unused(store)


def _sweep(
    inputs: Inputs, store: Store, tracker: ProgressTracker, address: str | None, resume: bool
) -> None:
    started, job, recorded = time.time(), inputs.job, inputs.recorded or inputs.job
    _require_room(store, resume)
    check_machine(job, address)
    tracker.begin("analysing")
    record, job_text, packed = new_record(inputs), dump_job(recorded), pack(inputs, "model or data")
    with store.exclusive(), ExitStack() as stack:
        _require_room(store, resume)
        if store.exists(SWEEP_FILE):
            record = carried_on(read_record(store), record, recorded, store)
        trial_resources = None
        if waiting := sum(not trial.has_ended for trial in record.trials):
            tracker.begin("starting Ray")
            demand = stack.enter_context(ray_session(job, address))
            trial_resources = share_resources(job, demand, live_nodes(), waiting)
        # Only now, so that a wrong address leaves nothing behind.
        store.write(SWEEP_FILE, record.dump())
        store.write(JOB_FILE, job_text.encode())
        stack.enter_context(_recording_status(store, tracker))
        if trial_resources is not None:
            from automl.sweeping.tuning import run_trials  # Tune loads slowly.

            deadline = job.time_limit and started + job.time_limit - record.seconds
            run_trials(
                job,
                TrialContext(packed, store.location, trial_resources, deadline),
                record,
                store,
                tracker,
            )
        conclude(store, tracker)
