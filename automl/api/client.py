"""Submitting jobs to a Ray cluster, and following them."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from automl.cluster.address import UnreachableError, jobs_url
from automl.cluster.connection import Connection
from automl.cluster.fetching import fetch_run, require_free
from automl.cluster.remote_job import RemoteJob, list_jobs
from automl.cluster.state import JobStatus, failure_of
from automl.cluster.submitting import JobArgument, Submission
from automl.errors import AutomlError

__all__ = ["Client", "JobStatus"]

_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_OF_SILENCE = 120.0


class Client:
    """A Ray cluster, by the address of its dashboard.

    Without an `address` or a `token`, it reads the environment variables that `ray job` reads.
    """

    def __init__(self, address: str | None = None, *, token: str | None = None) -> None:
        self._url, self._token = jobs_url(address), token

    def submit(
        self,
        job: JobArgument,
        *,
        out: str | os.PathLike[str] | None = None,
        overrides: Sequence[str] = (),
        check: bool = True,
    ) -> str:
        """Checks a search or a sweep, sends it with its files, and returns its id.

        `job` is a job file, a dict of its sections, or the URI of a run to carry on. `out` is a
        URI or a path on the cluster; a run that is already there is carried on. Warnings go to
        stderr.
        """
        overrides = [overrides] if isinstance(overrides, str) else overrides
        submission = Submission.of(job, overrides, None if out is None else os.fspath(out))
        return submission.send(lambda: self._connection, check, _warn)

    def jobs(self) -> list[JobStatus]:
        """The cluster's searches and sweeps, the oldest first, without their progress."""
        return list_jobs(self._connection)

    def status(self, job_id: str) -> JobStatus:
        return self._job(job_id).status()

    def logs(self, job_id: str) -> str:
        return self._job(job_id).logs()

    def watch(self, job_id: str) -> Iterator[JobStatus]:
        """The status every few seconds until the job ends. It sits out a short loss of contact."""
        status, heard = self.status(job_id), time.monotonic()
        yield status
        while not status.has_ended:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            try:
                status, heard = self.status(job_id), time.monotonic()
            except UnreachableError as error:
                if time.monotonic() - heard > _SECONDS_OF_SILENCE:
                    raise AutomlError(f"{job_id} may still be running. {error}") from None
            else:
                yield status

    def wait(
        self,
        job_id: str,
        *,
        timeout: float | None = None,
        on_status: Callable[[JobStatus], None] | None = None,
    ) -> JobStatus:
        """Returns once the job has succeeded, and otherwise raises the job's own error.

        After `timeout` seconds it raises `TimeoutError`, and the job goes on.
        """
        started = time.monotonic()
        for status in self.watch(job_id):
            if on_status is not None:
                on_status(status)
            if (
                not status.has_ended
                and timeout is not None
                and time.monotonic() - started > timeout
            ):
                raise TimeoutError(f"{job_id} is still {status.state} after {timeout:g} s.")
        if status.state != "succeeded":
            raise failure_of(status)
        return status

    def stop(self, job_id: str) -> JobStatus:
        """Returns once the job has ended. Its finished work is kept."""
        self._job(job_id).stop()
        return list(self.watch(job_id))[-1]

    def fetch(self, job_id: str, out: str | os.PathLike[str]) -> Path:
        """Copies the run to a new folder; of a job that is still running, its best so far."""
        folder = Path(os.path.abspath(Path(out).expanduser()))  # noqa: PTH100
        require_free(folder)
        fetch_run(self._job(job_id), folder)
        return folder

    @cached_property
    def _connection(self) -> Connection:
        return Connection(self._url, self._token)

    def _job(self, job_id: str) -> RemoteJob:
        return RemoteJob(self._connection, job_id)


def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)
