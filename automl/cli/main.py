"""The entry point of the command line, and its table of commands."""

import atexit
import gc
import os
from typing import Annotated

import typer

from automl.cli import cluster_commands, commands
from automl.signals import sigterm_as_interrupt


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("automl-compress"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Make a trained PyTorch model smaller and faster.

    Exit status: 0 done, 1 failed, 2 bad input, 3 budget unreachable or missed.
    """


def _jobs_app() -> typer.Typer:
    app = typer.Typer(help="Follow, stop and fetch submitted jobs.", no_args_is_help=True)
    app.command("list")(cluster_commands.list_jobs)
    for command in (
        cluster_commands.status,
        cluster_commands.logs,
        cluster_commands.stop,
        cluster_commands.fetch,
    ):
        app.command()(command)
    return app


def make_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for command in (
        commands.compress,
        commands.demo,
        commands.inspect,
        commands.search,
        commands.sweep,
        commands.resume,
        commands.report,
        commands.apply,
        commands.train,
        commands.evaluate,
        commands.profile,
        cluster_commands.submit,
        cluster_commands.run,
    ):
        app.command()(command)
    app.command("run-order", hidden=True)(cluster_commands.run_bundle)
    app.add_typer(_jobs_app(), name="jobs")
    return app


def main() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it when it loads.
    # Torch then asks for huge pages; faulting in small ones takes a third of a repair's time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # By default a thread spins for milliseconds, which on a busy machine starves the one it awaits.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    atexit.register(gc.freeze)  # Python would take seconds to collect what ends with it anyway.
    with sigterm_as_interrupt():
        make_app()(prog_name="automl")
