"""Reading a job from a file or a mapping, and writing it back."""

import io
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.representer import RepresenterError

from automl.config.grid import flatten_sweep, job_at, tidy_sweep
from automl.config.messages import describe
from automl.config.normalising import parse_override, plain, tidy, with_value
from automl.config.paths import PATH_KEYS, absolute, local_paths, with_paths
from automl.config.schema import Job
from automl.config.sweep import axes_of
from automl.config.yaml_text import parse_yaml
from automl.errors import InputError
from automl.runs.migrations import FORMAT, upgraded_job
from automl.text import read_text


def read_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Reads a job file and applies `key.path=value` overrides. Raises InputError."""
    path = Path(path).expanduser()
    mapping = parse_yaml(read_text(path), str(path))
    if not isinstance(mapping, Mapping):
        raise InputError(
            f"{path} is not a job. A job is YAML with `model: {{source: ...}}` and, but for a "
            "language model, `data: {source: ...}`."
        )
    try:
        return job_from_mapping(mapping, path.parent, overrides)
    except InputError as error:
        origin = f"{path} with its overrides" if overrides else path
        raise InputError(f"{origin}: {error}") from error


def job_from_mapping(mapping: Mapping[str, Any], base: Path, overrides: Sequence[str] = ()) -> Job:
    """Validates a job. Its paths start at `base`, and those in overrides at the working folder."""
    if isinstance(mapping.get("sweep"), Mapping):
        mapping = {**mapping, "sweep": flatten_sweep(mapping["sweep"])}
    mapping, overridden = upgraded_job(mapping), []
    for keys, value in map(parse_override, overrides):
        mapping = with_value(mapping, keys, value)
        overridden.append(".".join(keys))
    _check_format(plain(mapping.get("format")))
    if mapping.get("sweep") is not None:
        mapping = {**mapping, "sweep": tidy_sweep(mapping["sweep"])}
    try:
        job = Job.model_validate(tidy(mapping, Job))
    except ValidationError as error:
        raise InputError(describe(error)) from error

    def start_of(key: str) -> Path:
        return Path.cwd() if key in overridden or key.partition(".")[0] in overridden else base

    for key, values in axes_of(job.sweep).items():
        if key in overridden:
            raise InputError(
                f"{key} is swept, so its override would have no effect. Write "
                f"sweep.{key}=[VALUE, ...], or add sweep.{key}=null."
            )
        if any(path_key == key or path_key.startswith(f"{key}.") for path_key in PATH_KEYS):
            anchored = [_anchored(job, key, value, start_of(f"sweep.{key}")) for value in values]
            job = job.model_copy(update={"sweep": {**(job.sweep or {}), key: anchored}})
    paths = {key: absolute(path, start_of(key)) for key, path in local_paths(job).items()}
    return with_paths(job, paths)


def _anchored(job: Job, key: str, value: Any, start: Path) -> Any:
    """A swept value, with the paths in it made absolute."""
    trial = job_at(job, {key: value})
    trial = with_paths(trial, {k: absolute(path, start) for k, path in local_paths(trial).items()})
    anchored = attrgetter(key)(trial)
    return anchored.model_dump(include=set(value)) if isinstance(value, Mapping) else anchored


def dump_job(job: Job) -> str:
    """YAML with every default filled in, which reads back as an equal job."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    try:
        yaml.dump(plain(job.model_dump(by_alias=True)), text)
    except RepresenterError as error:
        raise InputError(
            f"The job cannot be saved: {error}. Keep to numbers, text, lists and dicts in args."
        ) from error
    return text.getvalue()


def _check_format(written: Any) -> None:
    """Comes first, as a newer job would otherwise be blamed for its unknown keys."""
    if isinstance(written, int | float) and written > FORMAT:
        raise InputError(
            f"This job has format {written}, and this version reads up to format {FORMAT}. "
            "Upgrade with: pip install --upgrade automl-compress"
        )
