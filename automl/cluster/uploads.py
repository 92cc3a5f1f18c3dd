"""Which of the submitter's files a job needs on the cluster."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from automl.cluster.user_files import CodeFiles, files_under, named_by
from automl.config.grid import job_at
from automl.config.inputs import is_uri, split_callable, split_library
from automl.config.paths import (
    CODE_PATH_KEYS,
    PATH_KEYS,
    SAVED_AGENT_KEY,
    absolute,
    local_paths,
    value_at,
)
from automl.config.schema import Job
from automl.config.sweep import axes_of
from automl.errors import InputError, did_you_mean
from automl.models.user_modules import FolderFinder
from automl.runs.episodes import AGENT_FILES

_PATH_LIKE_KEY = re.compile("path|root|dir|folder|file", re.IGNORECASE)


@dataclass
class UploadManifest:
    """The local files that go into a job's bundle, and the inputs that only the cluster has."""

    named: dict[Path, str] = field(default_factory=dict)
    """Files and folders that must go, each with the setting that names it."""
    moved: dict[str, Path] = field(default_factory=dict)
    """Absolute paths, as the job has them, that will lie elsewhere on the cluster."""
    code: CodeFiles = field(default_factory=CodeFiles)
    code_folders: list[Path] = field(default_factory=list)
    elsewhere: set[str] = field(default_factory=set)
    """The settings whose files only the cluster will open."""
    warnings: set[str] = field(default_factory=set)
    on_cluster: Sequence[str] = ()
    """`cluster.paths`, under which nothing is sent."""

    def sent(self) -> dict[Path, str]:
        """Each file or folder that goes, with the reason."""
        read = [each for each in sorted(self.code.read) if not self._stays(each)]
        code = dict.fromkeys(sorted(self.code.modules), "the job's code")
        return code | dict.fromkeys(read, "read by the job") | self.named

    def withheld(self) -> list[Path]:
        """What the code mentions and does not go, whole or in part."""
        sent = self.sent()

        def is_missing(file: Path) -> bool:
            return sent.keys().isdisjoint([file, *file.parents])

        mentioned = [each for each in sorted(self.code.mentioned) if not self._stays(each)]
        return [p for p in mentioned if is_missing(p) and any(map(is_missing, files_under(p)))]

    def _stays(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.on_cluster))


def with_absolute_files(job: Job, base: Path) -> Job:
    """Expands `cluster.files` to absolute paths, so the stored job works from any folder."""
    files = []
    for written in job.cluster.files:
        patterns = (absolute(Path(written), start) for start in (base, Path.cwd()))
        found = next(filter(None, map(_matches, patterns)), None)
        if found is None:
            raise InputError(
                f"cluster.files names {written}, and there is no such file in {base}. "
                "Paths start at the job file."
            )
        files += found
    return job.model_copy(update={"cluster": job.cluster.model_copy(update={"files": files})})


def gather_uploads(job: Job, base: Path) -> UploadManifest:
    """Finds the files that the job, and each point of its sweep, refers to."""
    uploads = UploadManifest(on_cluster=job.cluster.paths)
    swept = [
        job_at(job, {key: value})
        for key, values in axes_of(job.sweep).items()
        if key in PATH_KEYS or key.partition(".")[0] in ("model", "data", "task", "finetune")
        for value in values
    ]
    for each in (job, *swept):
        _add_inputs(uploads, each, base)
    for file in job.cluster.files:
        uploads.named[Path(file)], uploads.moved[file] = "cluster.files", Path(file)
    return uploads


def _add_inputs(uploads: UploadManifest, job: Job, base: Path) -> None:
    elsewhere = [key for key in PATH_KEYS if is_uri(value_at(job, key) or "")]
    for key, path in local_paths(job).items():
        if _is_on_cluster(path, job):
            elsewhere.append(key)
        elif path.exists():
            inside = (path / name for name in AGENT_FILES if key == SAVED_AGENT_KEY)
            sent = next((each for each in inside if each.is_file()), path)
            uploads.named[sent], uploads.moved[str(path)] = key, sent
        else:
            _require_foreign(key, path, base)
            elsewhere.append(key)
            uploads.warnings.add(
                f"There is no {path} here, so {key} is taken to be a path on the cluster. "
                "List it in cluster.paths to say so."
            )
    uploads.elsewhere.update(elsewhere)
    for key in CODE_PATH_KEYS:
        if key not in elsewhere:
            _add_code(uploads, value_at(job, key) or "")
    if job.model.args.get("trust_code") is True and "model.source" not in elsewhere:
        uploads.warnings.add(
            "The code that the model folder names is not sent. Unless the cluster has it at the "
            "same path, name it in model.original in place of model.args.trust_code."
        )
    for key, value in _texts({"model.args": job.model.args, "data.args": job.data.args}):
        _add_argument(uploads, job, key, value)


def _matches(pattern: Path) -> list[str]:
    if pattern.exists():
        return [str(pattern)]
    return sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207


def _is_on_cluster(path: Path, job: Job) -> bool:
    return any(path.is_relative_to(place) for place in job.cluster.paths)


def _require_foreign(key: str, path: Path, base: Path) -> None:
    """A missing file in the user's own project is a mistake, and not a place on the cluster."""
    projects = [each for each in (base, Path.cwd()) if each != each.parent]
    if any(path.is_relative_to(each) for each in projects):
        hint = did_you_mean(path.name, (each.name for each in path.parent.glob("*")))
        raise InputError(
            f"{key}: there is no {path}.{hint or ' Check the path.'} "
            "If only the cluster has it, list it in cluster.paths."
        )


def _add_code(uploads: UploadManifest, source: str) -> None:
    parts = None if split_library(source) else split_callable(source)
    if parts is None:
        return
    if parts[0].endswith(".py"):
        folder = Path(parts[0]).parent
        uploads.code.add_file(Path(parts[0]), folder)
    else:
        folder = Path.cwd()
        uploads.code.add_module(parts[0], folder)
    uploads.code_folders.append(folder)
    if (folder / "__init__.py").is_file():
        uploads.code_folders.append(FolderFinder(folder).top_package.parent)


def _add_argument(uploads: UploadManifest, job: Job, key: str, value: str) -> None:
    """Adds what a value in `model.args` or `data.args` names, if it is a path."""
    path = Path(os.path.normpath(os.path.expanduser(value)))  # noqa: PTH111
    if is_uri(value) or _is_on_cluster(path, job):
        uploads.elsewhere.add(key)
    elif path.is_absolute():
        # Unlike Path.exists, this takes any text.
        if os.path.exists(path) and not Path.cwd().is_relative_to(path):  # noqa: PTH110
            uploads.named[path], uploads.moved[value] = key, path
    elif _PATH_LIKE_KEY.search(key) or "/" in value or path.suffix:
        uploads.named |= dict.fromkeys(named_by(value, [Path.cwd()]), key)
    else:
        uploads.code.mentioned.update(named_by(value, [Path.cwd()]))


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, key)
