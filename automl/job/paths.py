"""The settings of a job that name files."""

import os
from collections.abc import Mapping
from pathlib import Path

from automl.job.inputs import IN_MEMORY
from automl.job.schema import Job
from automl.job.source import is_uri, split_callable, split_library

PATH_KEYS = ("model.source", "model.weights", "data.source")


def local_paths(job: Job) -> dict[str, Path]:
    """The file or folder of each key that has one, without any `:callable`."""
    written = {key: _split(job, key)[0] for key in PATH_KEYS}
    return {key: Path(path) for key, path in written.items() if path}


def with_paths(job: Job, paths: Mapping[str, str | Path]) -> Job:
    """The job with these files moved. A `:callable` stays."""
    for key, path in paths.items():
        section, name = key.split(".")
        suffix = "" if split_callable(str(path)) else _split(job, key)[1]
        moved = getattr(job, section).model_copy(update={name: f"{path}{suffix}"})
        job = job.model_copy(update={section: moved})
    return job


def absolute(path: Path, base: Path) -> Path:
    # Unlike Path.expanduser, this leaves a name such as `~old.pt` alone.
    joined = base.absolute() / os.path.expanduser(path)  # noqa: PTH111
    if "\\" in str(path) and os.sep == "/" and not os.path.lexists(joined):
        return absolute(Path(str(path).replace("\\", "/")), base)  # Written on Windows.
    if ".." in joined.parts:
        return joined.parent.resolve() / joined.name if joined.name != ".." else joined.resolve()
    return joined


def _split(job: Job, key: str) -> tuple[str | None, str]:
    section, name = key.split(".")
    value = getattr(getattr(job, section), name)
    if value is None or value == IN_MEMORY or is_uri(value):
        return None, ""
    if name == "source" and split_library(value):
        return None, ""
    if name == "source" and (parts := split_callable(value)):
        return (parts[0], f":{parts[1]}") if parts[0].endswith(".py") else (None, "")
    return value, ""
