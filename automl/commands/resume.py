"""`resume`: the inputs of a stored run, and how to get back to one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from automl.commands.finish import Finished, require_delivered
from automl.commands.inputs import Inputs
from automl.commands.remote_inputs import local_model_folder
from automl.commands.resume_checks import fixed_settings, require_same_settings
from automl.config.inputs import IN_MEMORY
from automl.config.reading import read_job
from automl.config.task import split_task_code
from automl.errors import BudgetError, InputError
from automl.export.model_folder import load_model_folder
from automl.runs.folder import close_run, read_result, resume_command
from automl.runs.result import JOB_FILE, RESULT_FILE
from automl.runs.storage.lease import LeaseLost
from automl.runs.storage.locations import download
from automl.runs.storage.store import MemoryStore, StorageError, Store
from automl.searching.progress import ProgressTracker


def stored_inputs(
    store: Store,
    model: nn.Module | None,
    data: Any,
    overrides: Sequence[str],
    task: Mapping[str, Any] | None = None,
) -> Inputs:
    path = download(store.locate(JOB_FILE))
    job = read_job(path, overrides)
    require_same_settings(fixed_settings(read_job(path)), job, store, {})
    for name, given in (("model", model), ("data", data)):
        if given is None and getattr(job, name).source == IN_MEMORY:
            raise InputError(
                f"The {name} of the run in {store.location} was passed from Python. "
                f"Pass it again: automl.resume(run, {name}=...)."
            )
    if model is not None and not isinstance(model, nn.Module):
        raise InputError("`model` takes an nn.Module. For moved files, override model.source.")
    if isinstance(data, str):
        raise InputError("`data` takes datasets or loaders. For moved files, override data.source.")
    return Inputs(job, model, data, task_code=split_task_code(task)[1])


def reopen(inputs: Inputs, store: Store, tracker: ProgressTracker) -> Finished:
    """A run that has its result, though it may have been killed while it tidied up."""
    close_run(store)
    original = replace(inputs, purpose="measure").load_model()
    model = load_model_folder(local_model_folder(store.location), original, False)
    require_delivered(read_result(store), store, lambda: model)
    tracker.finish()
    return Finished(store, lambda: model)


@contextmanager
def saying_how_to_resume(store: Store, inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except (InputError, BudgetError, LeaseLost):
        raise  # Resuming would only give the same error.
    except BaseException as error:
        if not isinstance(store, MemoryStore) and _may_hold_run(store):
            error.add_note(f"Finished work is kept. To carry on: {_how(store, inputs)}")
        raise


def _may_hold_run(store: Store) -> bool:
    try:
        return store.exists(JOB_FILE) and not store.exists(RESULT_FILE)
    except StorageError:
        return True


def _how(store: Store, inputs: Inputs) -> str:
    if not inputs.in_memory:
        return resume_command(store)
    given = [f"{name}={name}" for name in ("model", "data") if getattr(inputs, name) is not None]
    given += ["task=task"] if inputs.task_code else []
    return f"automl.resume({store.location!r}, {', '.join(given)})"
