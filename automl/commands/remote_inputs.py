"""Jobs, models, data and policies that are given as URIs."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from automl.config.inputs import is_uri
from automl.config.paths import (
    MODEL_KEYS,
    PATH_KEYS,
    SAVED_AGENT_KEY,
    local_paths,
    value_at,
    with_paths,
)
from automl.config.reading import job_from_mapping
from automl.config.schema import Job
from automl.config.yaml_text import parse_yaml
from automl.errors import InputError
from automl.runs.model_card import CARD_FILE, SOURCE_FILE
from automl.runs.policy import POLICY_FILE
from automl.runs.result import MODEL_FOLDER
from automl.runs.storage.locations import download, local_path, open_store
from automl.runs.storage.store import StorageError
from automl.runs.storage.uris import split_uri
from automl.text import read_text

_CODE = re.compile(r"(.+\.py)(\?[^ ]*)?(:[\w.]+)")
_STAND_IN_ROOT = Path("/<storage>")


def with_downloads(job: Job) -> Job:
    """The job with local copies in place of its URIs."""
    copies: dict[str, str | Path] = {}
    for key in PATH_KEYS:
        source = value_at(job, key)
        # Only a search needs the saved agent, and only that file of its run.
        if source is not None and is_uri(source) and key != SAVED_AGENT_KEY:
            copies[key] = local_source(source, is_model=key in MODEL_KEYS)
    return with_paths(job, copies)


def local_source(uri: str, *, is_model: bool) -> str:
    if (code := _CODE.fullmatch(uri)) is None:
        return str(local_model_folder(uri) if is_model else download(uri))
    folder, name = split_uri(code[1] + (code[2] or ""))
    # The file may import the others beside it.
    return f"{download(folder, '.py') / name}{code[3]}"


def local_model_folder(location: str) -> Path:
    """A local path to a run or a model folder. Of a remote run, only the model is fetched."""
    if (path := local_path(location)) is not None:
        return path
    store = open_store(location)
    for folder in (store, store.child(MODEL_FOLDER)):
        if folder.exists(CARD_FILE):
            return _with_source(download(folder.location), folder.location)
    raise InputError(f"{location} has no {CARD_FILE}. Give a finished run or its model folder.")


def _with_source(copy: Path, uri: str) -> Path:
    """Puts the run's record of the model's code beside the copy of its model folder."""
    run, name = split_uri(uri)
    with suppress(StorageError):  # The model folder may be all that this reader is allowed.
        if name == MODEL_FOLDER and (content := open_store(run).read(SOURCE_FILE)):
            open_store(copy.parent).write(SOURCE_FILE, content)
    return copy


def local_policy(uri: str) -> Path:
    if local_path(uri) is None and (run := open_store(uri)).exists(POLICY_FILE):
        uri = run.child(POLICY_FILE).location
    return download(uri)


def read_job_at(uri: str, overrides: Sequence[str] = ()) -> Job:
    """Reads a job file at a URI. Its relative paths become URIs beside it."""
    mapping = parse_yaml(read_text(download(uri)), uri)
    if not isinstance(mapping, Mapping):
        raise InputError(f"{uri} is not a job. A job is YAML with `model` and `data` sections.")
    if (path := local_path(uri)) is not None:
        return job_from_mapping(mapping, path.parent, overrides)
    scheme, _, place = split_uri(uri)[0].partition("://")
    place, mark, options = place.partition("?")
    job = job_from_mapping(mapping, _STAND_IN_ROOT / place.lstrip("/"), overrides)
    beside = {
        key: f"{scheme}://{path.relative_to(_STAND_IN_ROOT).as_posix()}{mark}{options}"
        for key, path in local_paths(job).items()
        if path.is_relative_to(_STAND_IN_ROOT)
    }
    return with_paths(job, beside)
