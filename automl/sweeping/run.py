"""`sweep`: every trial is checked, and only then does Ray start."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from automl.distributed.session import check_machine, live_nodes, ray_session
from automl.distributed.shipping import pack
from automl.errors import InputError
from automl.job.grid import describe_point, job_at
from automl.job.reading import dump_job, job_from_mapping
from automl.job.schema import Job
from automl.records.result import JOB_FILE
from automl.records.sweep import SWEEP_FILE, SweepRecord
from automl.searching.tracker import Tracker
from automl.storage.locations import open_store
from automl.storage.runs import require_run, require_unused
from automl.storage.store import MemoryStore, Store
from automl.sweeping.allotment import allot
from automl.sweeping.cargo import Cargo
from automl.sweeping.ending import conclude, write_outputs
from automl.sweeping.progress import recording_status
from automl.sweeping.standings import read_record
from automl.sweeping.starting import carried_on, new_record
from automl.sweeping.trials import plan_trials
from automl.workflows.inputs import Inputs
from automl.workflows.resuming import stored_inputs
from automl.workflows.search_run import require_goal

if TYPE_CHECKING:
    from automl.api.sweeps import SweepResult


def check_sweep(job: Job) -> None:
    """Raises InputError unless every trial's job is valid. It loads no model and starts no Ray."""
    for trial in plan_trials(job):
        try:
            require_goal(job_at(job, trial.settings))
        except InputError as error:
            point = describe_point(trial.settings)
            raise InputError(f"In the sweep, with {point}: {error}") from error


def run_sweep(
    inputs: Inputs, store: Store, tracker: Tracker, address: str | None, *, resume: bool = False
) -> None:
    """With `resume`, carries on the sweep in `store`, or starts one if there is none."""
    if isinstance(store, MemoryStore):
        _run_through_folder(inputs, store, tracker, address)
        return
    started, job = time.time(), inputs.job
    check_sweep(job)
    _require_room(store, resume)
    check_machine(job, address)
    tracker.begin("analysing")
    record, job_text = new_record(inputs), dump_job(inputs.recorded or job)
    packed = pack(inputs, "model or data")
    with store.exclusive():
        _require_room(store, resume)
        if store.exists(SWEEP_FILE):
            record = carried_on(read_record(store), record, job, store)
        store.write(SWEEP_FILE, record.dump())
        if not store.exists(JOB_FILE):
            store.write(JOB_FILE, job_text.encode())
        with recording_status(store, tracker):
            if not all(trial.has_ended for trial in record.trials):
                deadline = job.time_limit and started + job.time_limit - record.seconds
                _run_on_ray(job, packed, record, store, tracker, address, deadline)
            conclude(store, tracker)


def resume_sweep(
    store: Store,
    overrides: Sequence[str],
    tracker: Tracker,
    address: str | None,
    *,
    model: nn.Module | None = None,
    data: Any = None,
) -> "SweepResult":
    """A `model` or `data` that was passed from Python has to be passed again."""
    from automl.api.sweeps import SweepResult

    require_run(store)
    if not overrides and all(trial.has_ended for trial in read_record(store).trials):
        with store.exclusive(), recording_status(store, tracker):
            conclude(store, tracker)
    else:
        # A search would refuse any change under `sweep`; `carried_on` lets the options through.
        own = [each for each in overrides if each.startswith("sweep.")]
        inputs = stored_inputs(store, model, data, [each for each in overrides if each not in own])
        job = job_from_mapping(inputs.job.model_dump(), Path.cwd(), own)
        run_sweep(replace(inputs, job=job), store, tracker, address, resume=True)
    return SweepResult(store, model, trust_code=True)


def _require_room(store: Store, resume: bool) -> None:
    # sweep.json without job.yaml is a start that was cut off between the two.
    if not (store.exists(SWEEP_FILE) and (resume or not store.exists(JOB_FILE))):
        require_unused(store)


def _run_on_ray(
    job: Job,
    packed: bytes,
    record: SweepRecord,
    store: Store,
    tracker: Tracker,
    address: str | None,
    deadline: float | None,
) -> None:
    from automl.sweeping.monitor import Monitor  # Tune loads slowly.
    from automl.sweeping.tuning import run_trials

    tracker.begin("starting Ray")
    waiting = sum(not trial.has_ended for trial in record.trials)
    with (
        tempfile.TemporaryDirectory(prefix="automl-", ignore_cleanup_errors=True) as scratch,
        ray_session(job, address) as demand,
    ):
        allotment = allot(job, demand, live_nodes(), waiting)
        cargo = Cargo(packed, store.location, allotment, Path(scratch, "calibrating"), deadline)
        run_trials(job, cargo, Monitor(record, store, tracker), Path(scratch))


def _run_through_folder(
    inputs: Inputs, store: MemoryStore, tracker: Tracker, address: str | None
) -> None:
    """Trials are other processes, which cannot write to this one's memory."""
    with tempfile.TemporaryDirectory(prefix="automl-") as folder:
        files = open_store(folder)
        run_sweep(inputs, files, tracker, address)
        for name in files.names():
            store.write(name, files.read(name) or b"")
    write_outputs(store)
