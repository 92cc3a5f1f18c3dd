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

_POLL_SECONDS = 2.0
_SECONDS_OF_SILENCE = 120.0


class Client:
    """A client of a Ray cluster, which submits searches and sweeps and follows them.

    It connects on first use.

    Args:
        address: The URL of the cluster's dashboard; on a node, also `auto` or the head's
            host:port. The default is RAY_API_SERVER_ADDRESS, or else RAY_ADDRESS.
        token: The cluster's token. The default is found as `ray job` finds it.

    Raises:
        InputError: There is no address, or it is malformed or leads to no dashboard.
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
        """Checks a search or a sweep, and sends it with its files, which it lists on stderr.

        Args:
            job: A job file, a dict of its sections, or the URI of a run to carry on.
            out: A URI, or an absolute path on the cluster. A run that is already there is carried
                on. Without it the run is lost with the cluster's head.
            overrides: `key.path=value` strings, applied to the job last.
            check: Whether to try the model and data on this machine first.

        Returns:
            The job's id.

        Raises:
            InputError: The job cannot be used or is too large to send, or the cluster cannot be
                reached, refuses the token, or runs another release of Ray.
            BudgetError: The check found that the budget cannot be met.
        """
        overrides = [overrides] if isinstance(overrides, str) else overrides
        submission = Submission.of(job, overrides, None if out is None else os.fspath(out))
        return submission.send(lambda: self._connection, check, _warn, _show)

    def jobs(self) -> list[JobStatus]:
        """Lists the cluster's searches and sweeps.

        Returns:
            Their statuses, the oldest first, without their progress.

        Raises:
            InputError: The cluster cannot be reached, or refuses the token.
        """
        return list_jobs(self._connection)

    def status(self, job_id: str) -> JobStatus:
        """Looks at a job once.

        Args:
            job_id: What `submit` returned.

        Returns:
            Its state and progress.

        Raises:
            InputError: The cluster cannot be reached, refuses the token, or has no such job.
        """
        return self._job(job_id).status()

    def logs(self, job_id: str) -> str:
        """Reads the log of a job's main process.

        Args:
            job_id: What `submit` returned.

        Returns:
            The whole log so far.

        Raises:
            InputError: The cluster cannot be reached, refuses the token, or has no such job.
        """
        return self._job(job_id).logs()

    def watch(self, job_id: str) -> Iterator[JobStatus]:
        """Follows a job until it ends, through any short loss of contact.

        Args:
            job_id: What `submit` returned.

        Yields:
            Its status, every two seconds. The last one has ended.

        Raises:
            InputError: The cluster cannot be reached, refuses the token, or has no such job.
            AutomlError: The cluster has stopped answering for two minutes.
        """
        status, heard = self.status(job_id), time.monotonic()
        yield status
        while not status.has_ended:
            time.sleep(_POLL_SECONDS)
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
        """Waits until a job has succeeded.

        Args:
            job_id: What `submit` returned.
            timeout: The most seconds to wait. The default is no limit.
            on_status: Called with each status that `watch` yields.

        Returns:
            The job's last status.

        Raises:
            AutomlError: The job was stopped or failed, or as for `watch`. A job's own
                `InputError` or `BudgetError` is raised as such.
            TimeoutError: The time is up. The job goes on.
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
        """Stops a job, and waits until it has ended. Its finished work is kept.

        Args:
            job_id: What `submit` returned.

        Returns:
            The job's last status.

        Raises:
            InputError: The cluster cannot be reached, refuses the token, or has no such job.
        """
        self._job(job_id).stop()
        return list(self.watch(job_id))[-1]

    def fetch(self, job_id: str, out: str | os.PathLike[str]) -> Path:
        """Copies a job's run to this machine; of an unfinished one, its best policy so far.

        Args:
            job_id: What `submit` returned.
            out: A new or empty folder.

        Returns:
            The folder's absolute path.

        Raises:
            InputError: `out` is taken, or as for `status`.
            AutomlError: The job has nothing to fetch yet, or its files are gone.
        """
        folder = Path(os.path.abspath(Path(out).expanduser()))  # noqa: PTH100
        require_free(folder)
        fetch_run(self._job(job_id), folder)
        return folder

    @cached_property
    def _connection(self) -> Connection:
        return Connection(self._url, self._token)

    def _job(self, job_id: str) -> RemoteJob:
        return RemoteJob(self._connection, job_id)


def _show(text: str) -> None:
    print(text, file=sys.stderr)


def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)
