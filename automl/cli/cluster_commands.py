"""The commands that put a job on a cluster, and `automl jobs`, which follows it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Exit, Option

import automl
from automl.cli.options import (
    DashboardAddress,
    Data,
    Effort,
    JobFile,
    JobId,
    Json,
    Overrides,
    Size,
    Speedup,
    To,
    Within,
)
from automl.cli.output import Output, command_output
from automl.config.goals import goal_sections

if TYPE_CHECKING:
    from automl.cluster.state import JobStatus

_OUT_HELP = "Storage, or a path on the cluster. A run that is already there is carried on."


def list_jobs(address: DashboardAddress = None, as_json: Json = False) -> None:
    """List the cluster's searches and sweeps."""
    from automl.cli.job_text import list_lines

    with command_output(as_json) as output:
        jobs = automl.Client(address).jobs()
        if as_json:
            output.json({"jobs": [asdict(job) for job in jobs]})
        else:
            output.line("\n".join(list_lines(jobs)))


def status(job_id: JobId, address: DashboardAddress = None, as_json: Json = False) -> None:
    """Show a job's stage, episodes, best so far and time left."""
    with command_output(as_json) as output:
        _print_status(output, automl.Client(address).status(job_id))


def logs(
    job_id: JobId,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    address: DashboardAddress = None,
    as_json: Json = False,
) -> None:
    """Print a job's log."""
    with command_output(as_json) as output:
        client, printed, log = automl.Client(address), 0, ""
        for _ in client.watch(job_id) if follow else [None]:
            log = client.logs(job_id)
            if not as_json:
                output.console.file.write(log[printed:])
                output.console.file.flush()
            printed = len(log)
        if as_json:
            output.json({"id": job_id, "logs": log})


def stop(job_id: JobId, address: DashboardAddress = None, as_json: Json = False) -> None:
    """Stop a job. Its finished work is kept, and can be fetched or resumed."""
    with command_output(as_json) as output:
        _print_status(output, automl.Client(address).stop(job_id))


def fetch(
    job_id: JobId,
    out: Annotated[
        str | None, Option(metavar="DIR", help="A new folder. Default: one named as the job's id.")
    ] = None,
    address: DashboardAddress = None,
    as_json: Json = False,
) -> None:
    """Copy a run to this machine, or the best so far of one that is still running."""
    from automl.runs.result import REPORT_FILE

    with command_output(as_json) as output:
        folder = automl.Client(address).fetch(job_id, out or job_id)
        # A search and a sweep both write their report only at the end.
        finished = (folder / REPORT_FILE).exists()
        if as_json:
            output.json({"id": job_id, "location": str(folder), "finished": finished})
        elif finished:
            output.run(str(folder))
        else:
            output.line(
                f"{job_id} has not finished. What it has so far is in {folder}; `automl apply` "
                "builds a model from a job.yaml there and the policy.json beside it."
            )


def _print_status(output: Output, job: "JobStatus") -> None:
    from automl.cli.job_text import status_lines

    if output.as_json:
        output.json(asdict(job))
    else:
        output.line("\n".join(status_lines(job)))


def submit(
    job: Annotated[
        str,
        Argument(
            metavar="JOB",
            help="The job file, the URI of a run to carry on, or with --data a model.",
        ),
    ],
    overrides: Overrides = None,
    data: Data = None,
    within: Within = None,
    speedup: Speedup = None,
    size: Size = None,
    to: To = None,
    effort: Effort = None,
    address: DashboardAddress = None,
    out: Annotated[str | None, Option(metavar="URI", help=_OUT_HELP)] = None,
    wait: Annotated[bool, Option("--wait", help="Follow the job, and exit as it does.")] = False,
    check: Annotated[bool, Option(help="Try the model and data here first.")] = True,
    as_json: Json = False,
) -> None:
    """Send a search or a sweep to a Ray cluster."""
    from automl.cli.job_text import jobs_command
    from automl.config.inputs import names_a_model

    with command_output(as_json) as output:
        client, given = automl.Client(address), cast(Any, job)
        if data is not None or names_a_model(job):
            goals = goal_sections(within=within, speedup=speedup, size=size, to=to, effort=effort)
            given = {"model": {"source": job}, "data": {"source": data}, **goals}
        elif within or speedup or size or to or effort:
            raise automl.InputError(
                "--within, --speedup, --size, --to and --effort go with a model. For a "
                "job file, write them as settings, such as budget.within=1%."
            )
        job_id = client.submit(given, out=out, overrides=overrides or (), check=check)
        hint = jobs_command("status", job_id, address)
        print(f"Submitted {job_id}. It goes on without this machine: {hint}", file=sys.stderr)
        if wait:
            _report_ending(output, _follow(client, job_id, hint), address)
        elif as_json:
            output.json({"id": job_id})
        else:
            output.line(job_id)


def _follow(client: "automl.Client", job_id: str, hint: str) -> "JobStatus":
    from automl.api.progress import tracking
    from automl.cli.job_text import progress_of

    try:
        with tracking(shown=True) as tracker:
            for status in client.watch(job_id):
                for show in tracker.listeners:
                    show(progress_of(status))
    except KeyboardInterrupt as interruption:
        interruption.add_note(f"The job goes on: {hint}")
        raise
    return status


def _report_ending(output: Output, status: "JobStatus", address: str | None) -> None:
    from automl.cli.job_text import jobs_command
    from automl.cluster.state import failure_of

    if status.state == "succeeded":
        _print_status(output, status)
        print(f"Bring the run here: {jobs_command('fetch', status.id, address)}", file=sys.stderr)
        return
    failure = failure_of(status)
    print(f"Error: {failure}", file=sys.stderr)
    if output.as_json:  # Unlike other errors, it comes with the job's id.
        output.json({**asdict(status), "error": str(failure)})
    raise Exit(failure.exit_status)


def run(
    job: JobFile,
    out: Annotated[str, Option(metavar="URI", help=_OUT_HELP)],
    overrides: Overrides = None,
    stop_on_bad_input: Annotated[
        bool,
        Option("--stop-on-bad-input", help="End the Ray job as stopped, which is not retried."),
    ] = False,
    as_json: Json = False,
) -> None:
    """On a cluster's node, start or carry on a search or a sweep; for a KubeRay RayJob."""
    from automl.api.progress import tracking
    from automl.commands.remote_inputs import read_job_at
    from automl.config.inputs import is_uri
    from automl.config.reading import read_job

    with _unretried() if stop_on_bad_input else nullcontext(), command_output(as_json) as output:
        settings = (read_job_at if is_uri(job) else read_job)(job, overrides or ())
        with tracking(shown=True) as tracker:
            from automl.cluster.driver import run_here  # It loads torch.

            run_here(settings, out, tracker)
        output.run(out)


@contextmanager
def _unretried() -> Iterator[None]:
    """KubeRay retries a failed job whatever its exit status, so a hopeless one stops itself."""
    from automl.cluster.manifest import submission_id

    try:
        yield
    except Exit as ending:
        hopeless = (automl.InputError.exit_status, automl.BudgetError.exit_status)
        if ending.exit_code in hopeless and (job_id := submission_id()):
            # Ray answers with SIGTERM.
            with command_output(as_json=False), suppress(KeyboardInterrupt):
                automl.Client().stop(job_id)
        raise


def run_bundle(bundle: Path) -> None:
    """Run the job in an unpacked bundle; a submitted job's entrypoint calls this."""
    from automl.api.progress import tracking
    from automl.cluster import driver

    with command_output(as_json=False), tracking(shown=True) as tracker:
        driver.run_bundle(bundle, tracker)
