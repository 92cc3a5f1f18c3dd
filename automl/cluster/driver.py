"""The driver: a submitted job's main process, which runs on a node of the cluster."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from automl.cluster.manifest import (
    FILES_FOLDER,
    MANIFEST_FILE,
    JobManifest,
    enter_bundle,
    published_folder,
    read_manifest,
    submission_id,
)
from automl.cluster.mirror import RUN_FOLDER, mirroring
from automl.cluster.variables import variables_of
from automl.commands.inputs import Inputs
from automl.commands.search import run_search
from automl.config.inputs import split_callable
from automl.config.paths import local_paths, with_paths
from automl.config.reading import job_from_mapping
from automl.config.schema import Job
from automl.config.yaml_text import parse_yaml
from automl.environment import environment_variables, without_values
from automl.errors import AutomlError, InputError
from automl.ray_private import log_folder, without_signal_handlers
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import Store
from automl.searching.progress import ProgressTracker
from automl.sweeping.run import run_sweep

_RESUME_ADVICE = "Finished work is kept. To carry on, submit the job again with --out {}"


def recorded_job(manifest: JobManifest) -> Job:
    """The job as it was submitted, with the submitter's paths."""
    return job_from_mapping(parse_yaml(manifest.job, MANIFEST_FILE), Path.cwd())


def relocated(job: Job, manifest: JobManifest, bundle: Path) -> Job:
    """The job with its paths pointing into the unpacked bundle."""
    moved = {text: bundle / place for text, place in manifest.moved.items()}
    paths = {key: moved[str(path)] for key, path in local_paths(job).items() if str(path) in moved}
    job = with_paths(job, paths)
    # A resume compares these settings, and its bundle lies elsewhere, so they are relative.
    near = {
        text: os.path.relpath(to, bundle / manifest.working_folder) for text, to in moved.items()
    }
    changes = {
        name: section.model_copy(update={"args": _replaced(section.args, near)})
        for name, section in (("model", job.model), ("data", job.data))
    }
    return job.model_copy(update={**changes, "sweep": _replaced(job.sweep, near)})


def _replaced(value: Any, moved: Mapping[str, str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _replaced(item, moved) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, moved) for item in value]
    if not isinstance(value, str):
        return value
    if (parts := split_callable(value)) and parts[0] in moved:
        return f"{moved[parts[0]]}:{parts[1]}"
    return moved.get(value, value)


def run_bundle(bundle: Path, tracker: ProgressTracker) -> None:
    """Runs the job in an unpacked bundle."""
    manifest = read_manifest(bundle)
    job = recorded_job(manifest)
    variables = {name: os.environ.get(name, "") for name in job.cluster.env}
    hook = f"{enter_bundle.__module__}.{enter_bundle.__name__}"
    with _as_one_line(bundle, variables), _joined({"worker_process_setup_hook": hook}):
        os.chdir(bundle / manifest.working_folder)
        _run(Inputs(relocated(job, manifest, bundle), recorded=job), manifest.out, tracker)


def run_here(job: Job, out: str, tracker: ProgressTracker) -> None:
    """Runs a job whose inputs this node can open itself."""
    # Ray refuses a variable that the job's own runtime environment has set already.
    variables = {k: v for k, v in variables_of(job).items() if os.environ.get(k) != v}
    with environment_variables(variables), _joined({"env_vars": variables} if variables else {}):
        _run(Inputs(job), out, tracker)


def _run(inputs: Inputs, out: str | None, tracker: ProgressTracker) -> None:
    published = _published_store()
    store = published.child(RUN_FOLDER) if out is None else open_store(out)
    print(f"The run is in {store.location}", file=sys.stderr)
    run = run_sweep if inputs.job.sweep else run_search
    try:
        with mirroring(store, published):
            run(inputs, store, tracker, "auto", resume=True)
    except BaseException as error:
        # Its own advice is a command for the node that holds the run.
        if getattr(error, "__notes__", None):
            error.__notes__ = [_RESUME_ADVICE.format(store.location)]
        raise


def _published_store() -> Store:
    """This job's folder among the node's logs, which the dashboard serves."""
    job_id = submission_id() or ray.get_runtime_context().get_job_id()
    return open_store(Path(log_folder()) / published_folder(job_id))


@contextmanager
def _joined(runtime_env: dict[str, Any]) -> Iterator[None]:
    try:
        with without_signal_handlers():
            ray.init(
                "auto", runtime_env=runtime_env, log_to_driver=False, logging_level=logging.CRITICAL
            )
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f"Cannot join the Ray cluster: {cause}. This has to run on one of its nodes, with the "
            "Python and Ray that the node was started with."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _as_one_line(bundle: Path, variables: Mapping[str, str]) -> Iterator[None]:
    """Rewrites any error as one line that the submitter can read back from the log.

    The line has the submitter's own paths, and none of the values of `cluster.env`.
    """

    def cleaned(text: str) -> str:
        return without_values(text, variables).replace(str(bundle / FILES_FOLDER), "")

    try:
        yield
    except Exception as error:
        kind, message = AutomlError, f"{type(error).__name__}: {error}"
        if isinstance(error, AutomlError):
            kind, message = type(error), str(error)
        else:
            print(cleaned(traceback.format_exc()), file=sys.stderr)
        message = cleaned(" ".join([message, *getattr(error, "__notes__", [])]))
        raise kind(" ".join(message.splitlines())) from None
