"""`profile`, and the latency table of any command whose job has a latency budget."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from automl.commands.inputs import Inputs
from automl.commands.prepare import prepare
from automl.commands.remote_inputs import with_downloads
from automl.config.schema import Job
from automl.errors import InputError
from automl.latency.prediction import LatencyModel
from automl.latency.profiling import identity_fields, plan_profile, precisions, smallest_plan
from automl.latency.runtimes import is_this_machine, require_device
from automl.latency.widths import (
    only_integers,
    with_fast_integers,
    with_fast_widths,
    with_round_widths,
)
from automl.methods.space import Space
from automl.runs.latency import LATENCY_FILE, LatencyTable
from automl.runs.result import LatencyBasis
from automl.runs.storage.store import Store
from automl.searching.progress import ProgressTracker
from automl.task.task import Task
from automl.text import read_text

_MAX_TABLE_BYTES = 64 * 2**20
_DIFFERENCES = {
    "architecture": "another model",
    "input_shapes": "inputs of another size",
    "slots": "other methods in `compress`",
}


@dataclass(frozen=True)
class TimedSpace:
    """A space with latency among its costs, and the table that predicts it."""

    space: Space
    table: LatencyTable
    is_local: bool
    """Whether the table is this machine's, so that times measured here count."""

    def basis(self, was_timed: bool) -> LatencyBasis:
        return LatencyBasis(
            target=self.table.target, machine=self.table.machine, is_local=was_timed
        )


def run_profile(inputs: Inputs, out: Path, bundle: bool, tracker: ProgressTracker) -> None:
    """Writes a latency table, or with `bundle` a kit that measures one elsewhere."""
    if out.exists() and not (bundle and out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists, and would be overwritten. Give another --out.")
    if bundle and inputs.job.latency.runtime != "onnxruntime":
        raise InputError(
            "A kit times ONNX Runtime. For torch, run `automl profile` on the target itself."
        )
    job, task, space = prepare(replace(inputs, purpose="measure"), tracker)
    space = _rounded(job, space)
    if bundle:
        files = {out / name: each for name, each in plan_profile(job, task, space).kit().items()}
    else:
        files = {out: _measured(job, task, space, tracker).dump()}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error}.") from error
    tracker.finish()


def timed_space(
    job: Job, task: Task, space: Space, store: Store | None, tracker: ProgressTracker
) -> TimedSpace:
    """The space timed by a stopped run's table, or else the job's, or else one measured now."""
    space, stored = _rounded(job, space), store and store.read(LATENCY_FILE)
    if store and stored:
        table = LatencyTable.parse(stored, store.locate(LATENCY_FILE))
    elif job.latency.table is not None:
        path = Path(with_downloads(job).latency.table or "")
        path = path / LATENCY_FILE if path.is_dir() else path
        table = LatencyTable.parse(read_text(path, _MAX_TABLE_BYTES), f"The latency table {path}")
    else:
        table = _measured(job, task, space, tracker)
    _require_fitting(table, job, task, space)
    has_float = all("float" in each for each in table.layers.values())
    timed = space.timed(LatencyModel(table, space))
    timed = with_fast_widths(with_fast_integers(timed) if has_float else only_integers(timed))
    return TimedSpace(timed, table, is_this_machine(table.machine, job.latency))


def _rounded(job: Job, space: Space) -> Space:
    fixed, settings = job.export.batch_size, job.latency
    if fixed not in (None, settings.batch_size):
        raise InputError(
            f"export.batch_size is {fixed}, so the file cannot be timed at latency.batch_size "
            f"{settings.batch_size}. Make them equal."
        )
    return with_round_widths(space, settings.multiple)


def _measured(job: Job, task: Task, space: Space, tracker: ProgressTracker) -> LatencyTable:
    require_device(job.latency)
    profile = plan_profile(job, task, space)
    return profile.measured(partial(tracker.begin, "profiling"), tracker.advance)


def _require_fitting(table: LatencyTable, job: Job, task: Task, space: Space) -> None:
    wanted, advice = identity_fields(job, task, space), "Run `automl profile` with this job."
    for key, value in table.target:
        if value != getattr(job.latency, key):
            raise InputError(
                f"The latency table was measured with {key} {value}, and the job asks for "
                f"{getattr(job.latency, key)}. Set latency.{key}={value}, or profile again."
            )
    for key, difference in _DIFFERENCES.items():
        if getattr(table, key) != wanted[key]:
            raise InputError(f"The latency table was made for {difference}. {advice}")
    for layer, precision in zip(space.layers, precisions(job, smallest_plan(space)), strict=True):
        if precision not in table.layers.get(layer.name, ()):
            raise InputError(
                f"The latency table has no {precision} times of {layer.name}. {advice}"
            )
    named = {each.layer for each in table.operations} | {each.reader for each in table.links}
    if unknown := named - {layer.name for layer in space.layers}:
        raise InputError(f"The latency table names {min(unknown)}, which is no layer. {advice}")
    if any(len(model.values) != len(space.slots) for model in table.models):
        raise InputError(f"The latency table's models do not have a value for each slot. {advice}")
