"""The settings of a job that name files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from automl.config.inputs import IN_MEMORY, is_uri, split_callable, split_library
from automl.config.schema import Job
from automl.config.task import CODE_KEYS, SCORES

SAVED_AGENT_KEY = "search.start_from"
MODEL_KEYS = ("model.source", "finetune.teacher.source")
CODE_PATH_KEYS = (
    *(*MODEL_KEYS, "model.original", "finetune.teacher.original", "data.source"),
    *(f"task.{key}" for key in CODE_KEYS),
)
"""The settings that may name a user's callable."""
_WEIGHTS_KEYS = (
    "model.weights",
    "finetune.teacher.weights",
    "finetune.warm_start",
    "export.float_gguf",
    SAVED_AGENT_KEY,
)
PATH_KEYS = (*CODE_PATH_KEYS, *_WEIGHTS_KEYS, "data.tokenizer", "latency.table")


def value_at(job: Job, key: str) -> Any:
    """The value of a dotted key, or None where a section on the way is not set."""
    value: Any = job
    for name in key.split("."):
        value = getattr(value, name, None)
    return value


def local_paths(job: Job) -> dict[str, Path]:
    """The file or folder of each key that has one, without any `:callable`."""
    written = {key: _split(job, key)[0] for key in PATH_KEYS}
    return {key: Path(path) for key, path in written.items() if path}


def with_paths(job: Job, paths: Mapping[str, str | Path]) -> Job:
    """The job with these files moved. A `:callable` stays."""
    for key, path in paths.items():
        suffix = "" if split_callable(str(path)) else _split(job, key)[1]
        job = _with_value(job, key, f"{path}{suffix}")
    return job


def _with_value(section: Any, key: str, value: str) -> Any:
    name, _, rest = key.partition(".")
    inner = _with_value(getattr(section, name), rest, value) if rest else value
    return section.model_copy(update={name: inner})


def absolute(path: Path, base: Path) -> Path:
    # Unlike Path.expanduser, this leaves a name such as `~old.pt` alone.
    """The path from `base`, with `~` expanded and Windows separators understood."""
    joined = base.absolute() / os.path.expanduser(path)  # noqa: PTH111
    if "\\" in str(path) and os.sep == "/" and not os.path.lexists(joined):
        return absolute(Path(str(path).replace("\\", "/")), base)  # Written on Windows.
    if ".." in joined.parts:
        return joined.parent.resolve() / joined.name if joined.name != ".." else joined.resolve()
    return joined


def _split(job: Job, key: str) -> tuple[str | None, str]:
    value = value_at(job, key)
    if value is None or value == IN_MEMORY or is_uri(value):
        return None, ""
    if (key not in _WEIGHTS_KEYS and split_library(value)) or (
        key == "task.score" and value in SCORES
    ):
        return None, ""
    if key in CODE_PATH_KEYS and (parts := split_callable(value)):
        return (parts[0], f":{parts[1]}") if parts[0].endswith(".py") else (None, "")
    return value, ""
