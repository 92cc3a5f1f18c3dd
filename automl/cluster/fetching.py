"""Copies a run from a cluster to a local folder, which appears whole and replaces nothing."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from automl.cluster.mirror import POLICY_FILES, read_progress_files
from automl.cluster.remote_job import NodeLost, RemoteJob
from automl.config.inputs import is_uri
from automl.errors import AutomlError, InputError
from automl.runs.folder import apply_command
from automl.runs.policy import POLICY_FILE
from automl.runs.result import FRONT_FOLDER, JOB_FILE, RESULT_FILE
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import Store, explained

# It fits every name that a run has, and nothing that leaves a folder on any system.
_SAFE_PART = re.compile(r"[^\x00-\x1f\\/:.][^\x00-\x1f\\/:]*")

Files = Iterable[tuple[str, bytes]]


def require_free(out: Path) -> None:
    """Raises InputError unless the path is unused or an empty folder."""
    with explained("read", str(out)):
        if out.is_symlink() or (out.exists() and not (out.is_dir() and not any(out.iterdir()))):
            raise InputError(f"{out} exists, and a fetch overwrites nothing. Give a new folder.")


def fetch_run(job: RemoteJob, out: Path) -> None:
    """Copies the job's run, or its best policy so far if it has not finished."""
    source, state = _source_of(job), job.ray_status.state
    if state == "succeeded":
        files: Files = _all_files(source)
    else:
        progress = read_progress_files(source) if source else {}
        has_policy = any(name.endswith(POLICY_FILES) for name in progress)
        if not has_policy and not job.ray_status.has_ended:
            raise AutomlError(f"{job.id} has no policy yet. Fetch it after its first episodes.")
        if JOB_FILE not in progress:
            ending = job.ray_status.error or "It was stopped."
            raise AutomlError(f"{job.id} ended before it wrote anything. {ending}")
        # What a job that has ended left behind can be resumed here.
        rest = _all_files(source) if job.ray_status.has_ended else ()
        files = (each for part in (rest, progress.items()) for each in part)
    write_folder(files, out)


def write_folder(files: Files, out: Path) -> None:
    """Writes named files to a staging folder, and then moves that to `out`."""
    with explained("write", str(out)):
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            staging = Path(scratch) / "run"
            staging.mkdir()
            for name, content in files:
                path = staging / _checked(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            for result in staging.rglob(RESULT_FILE):
                _point_command_at(result.parent, out / result.parent.relative_to(staging))
            require_free(out)
            if out.exists():
                _fill(out, staging)
            else:
                staging.rename(out)


def _fill(empty: Path, staging: Path) -> None:
    """Moves files into an existing folder, as a shell may stand in it. The result comes last."""
    for entry in sorted(staging.iterdir(), key=lambda each: each.name == RESULT_FILE):
        entry.rename(empty / entry.name)


def _source_of(job: RemoteJob) -> Store | None:
    location, succeeded = job.ray_status.location or "", job.ray_status.state == "succeeded"
    in_storage = is_uri(location) and not location.lower().startswith("file:")
    try:
        if not succeeded or (job.place is not None and job.place.is_served):
            return job.files
    except NodeLost:
        if not in_storage:
            raise
    return open_store(location) if in_storage else None


def _all_files(source: Store | None) -> Iterator[tuple[str, bytes]]:
    names = source.names() if source else []
    if source is None or JOB_FILE not in names:
        raise AutomlError(
            "The cluster's head no longer has the job's files. Give --out a URI when you submit, "
            "and they outlast it."
        )
    for name in map(_checked, names):
        content = source.read(name)
        if content is None:
            raise AutomlError(f"{name} vanished from the run during the fetch. Fetch it again.")
        yield name, content


def _checked(name: str) -> str:
    if not all(_SAFE_PART.fullmatch(part) for part in name.split("/")):
        raise AutomlError(
            f"The cluster offers a file called {name!r}, which no run holds. Nothing was written."
        )
    return name


def _point_command_at(staging: Path, final: Path) -> None:
    """Rewrites the stored `apply` commands, which have the cluster's paths, for this folder."""
    with suppress(ValueError, AttributeError):  # Reading the result says what is wrong.
        result = json.loads((staging / RESULT_FILE).read_bytes())
        files = {"apply_command": POLICY_FILE, "front_command": f"{FRONT_FOLDER}/NAME.txt"}
        for key in (key for key in files if result.get(key)):
            result[key] = apply_command(str(final / JOB_FILE), str(final / files[key]))
        (staging / RESULT_FILE).write_bytes(f"{json.dumps(result, indent=2)}\n".encode())
