"""Submits a job: checks it on this machine, packs its bundle, and hands it to Ray."""

import math
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from automl.cluster.bundle import START_FILE, describe_bundle, make_manifest, shown, write_bundle
from automl.cluster.connection import Connection
from automl.cluster.manifest import KIND_KEY, NAME_KEY, OUT_KEY
from automl.cluster.uploads import UploadManifest, gather_uploads, with_absolute_files
from automl.cluster.variables import variables_of
from automl.cluster.watching import watching_reads
from automl.commands.remote_inputs import read_job_at
from automl.config.inputs import IN_MEMORY, JOB_SUFFIXES, is_uri, split_callable, split_library
from automl.config.reading import job_from_mapping, read_job
from automl.config.schema import Job
from automl.environment import environment_variables, without_values
from automl.errors import AutomlError, BudgetError, InputError
from automl.runs.folder import require_run
from automl.runs.result import JOB_FILE
from automl.runs.storage.locations import open_store
from automl.runs.storage.uris import refuse_credentials

JobArgument = str | os.PathLike[str] | Mapping[str, Any]

# A shell runs this, so it is the same for every job.
_ENTRYPOINT = f'exec "$(command -v python || command -v python3 || echo python)" {START_FILE}'
# Ray's three seconds are too few to hand back the storage's lease.
_OWN_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "30"}


def check_job(
    job: Job, uploads: UploadManifest, variables: Mapping[str, str], warn: Callable[[str], None]
) -> None:
    """Raises what the job would raise on the cluster, as far as this machine can tell."""
    from automl.commands.search import require_goal
    from automl.sweeping.run import check_sweep  # These load torch.

    (check_sweep if job.sweep else require_goal)(job)
    if uploads.elsewhere:
        warn(
            f"Only the cluster opens {' and '.join(sorted(uploads.elsewhere))}, so the model and "
            "data are first tried there."
        )
    try:
        with environment_variables(variables):
            if not uploads.elsewhere:
                _try_inputs(job)
            elif not any(
                key.startswith(("model.source", "model.args")) for key in uploads.elsewhere
            ):
                _build_own_model(job)
    except InputError as error:
        if not job.cluster.pip or not _is_missing_import(error):
            raise
        warn(
            "The job needs a package that is not installed here. It may be one of cluster.pip, "
            "so the model and data are first tried on the cluster."
        )


def _try_inputs(job: Job) -> None:
    from automl.commands.inputs import Inputs
    from automl.commands.inspect import inspect_job
    from automl.sweeping.planning import new_record

    if job.sweep:  # A budget that cannot be met fails only its own trial.
        new_record(Inputs(job))
    elif unreachable := inspect_job(Inputs(job))["unreachable"]:
        raise BudgetError(unreachable)


def _build_own_model(job: Job) -> None:
    """Building it shows which files the user's code reads."""
    from automl.models.user_code import call_user_code

    if split_callable(job.model.source) and not split_library(job.model.source):
        call_user_code(job.model.source, job.model.args, "model")


def _is_missing_import(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ModuleNotFoundError) or _is_missing_import(error.__cause__)
    )


@dataclass(frozen=True)
class Submission:
    """A job that is ready to send, with the folder that its paths start at and its variables."""

    job: Job
    base: Path
    out: str | None
    variables: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, given: JobArgument, overrides: Sequence[str], out: str | None) -> "Submission":
        """Reads a job file, a dict of sections, or the job of the stored run at a URI."""
        base = Path.cwd()
        if isinstance(given, Mapping):
            job = job_from_mapping(given, base, overrides)
        elif not is_uri(text := os.fspath(given)):
            job, base = read_job(text, overrides), Path(text).expanduser().absolute().parent
        elif text.partition("?")[0].lower().endswith(JOB_SUFFIXES):
            job = read_job_at(text, overrides)
        else:
            store = open_store(text)
            require_run(store)
            job, out = read_job_at(store.locate(JOB_FILE), overrides), out or text
        for source in (job.model.source, job.model.weights, job.data.source, out):
            refuse_credentials(source or "")
        if IN_MEMORY in (job.model.source, job.data.source):
            raise InputError(
                "This job's model or data was passed from Python, so it cannot be sent. "
                "Set model.source and data.source to files."
            )
        if out is not None and not is_uri(out) and not PurePosixPath(out).is_absolute():
            raise InputError(
                f"--out {out} would be a folder on the cluster. Give a URI or an absolute path "
                "there, or leave it out; `automl jobs fetch` brings the run to this machine."
            )
        return cls(with_absolute_files(job, base), base, out, variables_of(job))

    def send(
        self,
        connect: Callable[[], Connection],
        check: bool,
        warn: Callable[[str], None],
        show: Callable[[str], None] | None = None,
    ) -> str:
        """Returns the job's id. It connects only once the job has passed its checks.

        `show`, or else `warn`, is first given the list of what is sent.
        """
        with TemporaryDirectory(prefix="automl-") as folder:
            bundle = Path(folder) / "job.zip"
            (show or warn)(describe_bundle(self.pack(bundle, check, warn)))
            connection = connect()
            connection.require_same_ray()
            job_id = connection.submit_job(
                entrypoint=_ENTRYPOINT,
                submission_id=f"automl-{secrets.token_hex(4)}",
                runtime_env=self._runtime_env(bundle),
                metadata=self._metadata(),
            )
        if warning := self._durability_warning():
            warn(warning)
        return str(job_id)

    def pack(self, bundle: Path, check: bool, warn: Callable[[str], None]) -> UploadManifest:
        """Writes the bundle, and returns what is in it."""
        uploads = gather_uploads(self.job, self.base)
        for warning in sorted(uploads.warnings):
            warn(warning)
        if check:
            try:
                with watching_reads() as reads:
                    check_job(self.job, uploads, self.variables, warn)
            except AutomlError as error:
                raise type(error)(without_values(str(error), self.variables)) from None
            uploads.code.add_reads(reads, [*uploads.code_folders, self.base])
        if withheld := uploads.withheld():
            warn(
                f"The job's code names {', '.join(map(shown, withheld))}, which it was not seen "
                "to read. That is not sent: list in cluster.files whatever it needs."
            )
        write_bundle(bundle, make_manifest(self.job, uploads, self.out), uploads)
        return uploads

    def _runtime_env(self, bundle: Path) -> dict[str, Any]:
        wanted = {"working_dir": str(bundle), "env_vars": _OWN_VARIABLES | self.variables}
        if not self.job.cluster.pip:
            return wanted
        patience = {"setup_timeout_seconds": math.ceil(self.job.workers.start_timeout)}
        return wanted | {"pip": {"packages": self.job.cluster.pip}, "config": patience}

    def _metadata(self) -> dict[str, str]:
        return {
            KIND_KEY: "sweep" if self.job.sweep else "search",
            NAME_KEY: self.job.name or Path(self.job.model.source).name,
            **({OUT_KEY: self.out} if self.out else {}),
        }

    def _durability_warning(self) -> str | None:
        advice = "Fetch them in time, or give --out a URI, such as s3://bucket/run."
        if self.out is None:
            return f"The results stay on the cluster's head and are lost with it. {advice}"
        if not is_uri(self.out) or self.out.lower().startswith("file:"):
            return (
                f"The results go to {self.out} on the cluster's head, and are lost with it "
                f"unless that is a lasting disk. {advice}"
            )
        return None
