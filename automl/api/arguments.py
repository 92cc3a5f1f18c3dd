"""Builds a job and its in-memory inputs from the arguments of a Python call."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from automl.commands.inputs import Inputs
from automl.config.inputs import IN_MEMORY, JOB_SUFFIXES, names_a_model
from automl.config.reading import job_from_mapping, read_job
from automl.config.task import split_task_code
from automl.errors import InputError

ModelArgument = nn.Module | str | os.PathLike[str] | Mapping[str, Any]


def gather_inputs(
    model: ModelArgument, data: Any, sections: Mapping[str, Any], overrides: Sequence[str]
) -> Inputs:
    """Merges a job file, if `model` is one, with the other arguments, and then the overrides."""
    if isinstance(overrides, str):
        overrides = [overrides]
    task, task_code = split_task_code(sections.get("task"))
    sections = {**sections, "task": task}
    is_path = isinstance(model, str | os.PathLike)
    if not is_path and not isinstance(model, nn.Module | Mapping):
        raise InputError(
            f"The model is a {type(model).__name__}. Give an nn.Module, a source or a job file."
        )
    is_job_file = is_path and (
        str(model).lower().endswith(JOB_SUFFIXES)
        or (data is None and not names_a_model(str(model)))
    )
    mapping: dict[str, Any] = {}
    if is_job_file:
        if data is None and all(value is None for value in sections.values()):
            return Inputs(read_job(str(model), overrides))
        mapping = read_job(str(model)).model_dump(exclude_unset=True)
    else:
        mapping["model"] = _section(model)
    if data is not None:
        mapping["data"] = _section(data)
    for name, value in sections.items():
        if value is not None:
            mapping[name] = _merged(mapping.get(name), value)
    job = job_from_mapping(mapping, Path.cwd(), overrides)
    return Inputs(
        job,
        model=model if isinstance(model, nn.Module) else None,
        data=data if job.data.source == IN_MEMORY else None,
        task_code=task_code,
    )


def _section(given: Any) -> Mapping[str, Any]:
    if isinstance(given, str | os.PathLike):
        return {"source": os.fspath(given)}
    if isinstance(given, Mapping) and "source" in given:
        return given
    return {"source": IN_MEMORY}


def _merged(base: Any, changes: Any) -> Any:
    if not isinstance(base, Mapping) or not isinstance(changes, Mapping):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}
