"""`resume`: the inputs of a stored run."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from automl.errors import InputError
from automl.job.inputs import IN_MEMORY
from automl.job.reading import read_job
from automl.records.result import JOB_FILE
from automl.storage.downloads import download
from automl.storage.store import Store
from automl.workflows.continuity import fixed_settings, require_same_settings
from automl.workflows.inputs import Inputs


def stored_inputs(
    store: Store, model: nn.Module | None, data: Any, overrides: Sequence[str]
) -> Inputs:
    path = download(store.locate(JOB_FILE))
    job = read_job(path, overrides)
    require_same_settings(fixed_settings(read_job(path)), job, store)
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
    return Inputs(job, model, data)
