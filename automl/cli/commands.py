"""The commands that run on this machine."""

import shlex
from itertools import count
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import automl
from automl.cli.options import (
    ClusterAddress,
    Data,
    Effort,
    JobFile,
    Json,
    Out,
    Overrides,
    Size,
    Speedup,
    To,
    Within,
)
from automl.cli.output import command_output


def compress(
    model: Annotated[
        str, Argument(metavar="MODEL", help="Such as hf:NAME, timm:NAME or nets.py:Net.")
    ],
    overrides: Overrides = None,
    data: Data = None,
    within: Within = None,
    speedup: Speedup = None,
    size: Size = None,
    to: To = None,
    effort: Effort = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Default: a new folder called compressed.")
    ] = None,
    address: ClusterAddress = None,
    as_json: Json = False,
) -> None:
    """Make a model faster or smaller, to a goal. Needs no job file."""
    out = out or _new_folder("compressed")
    with command_output(as_json) as output:
        automl.compress(
            model,
            data,
            within=within,
            speedup=speedup,
            size=size,
            to=to,
            effort=effort,
            out=out,
            address=address,
            overrides=overrides or (),
        )
        output.run(out)


def _new_folder(stem: str) -> str:
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if not Path(name).exists())


def demo(
    overrides: Overrides = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Default: a new folder called automl-demo.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a whole search on the packaged model and data."""
    out = out or _new_folder("automl-demo")
    with command_output(as_json) as output:
        automl.demo(out, overrides=overrides or ())
        output.run(out)


def inspect(
    job: JobFile,
    overrides: Overrides = None,
    as_json: Json = False,
    every_slot: Annotated[
        bool, typer.Option("--all", help="List each slot, also of repeated blocks.")
    ] = False,
) -> None:
    """Check a job, list its slots and costs, and estimate a search's time and memory."""
    from automl.reporting.inspection import print_inspection

    with command_output(as_json) as output:
        facts = automl.inspect(job, overrides=overrides or ())
        if as_json:
            output.json(facts)
        else:
            print_inspection(output.console, facts, every_slot=every_slot)
    if facts["unreachable"]:
        with command_output(as_json=False):
            raise automl.BudgetError(facts["unreachable"])


def search(
    job: JobFile,
    out: Out,
    overrides: Overrides = None,
    address: ClusterAddress = None,
    as_json: Json = False,
) -> None:
    """Search for the best policy, then fine-tune, export and report its model."""
    with command_output(as_json) as output:
        automl.search(job, out=out, address=address, overrides=overrides or ())
        output.run(out)


def resume(
    run: Annotated[str, Argument(metavar="RUN", help="The folder or URI that --out named.")],
    overrides: Overrides = None,
    address: ClusterAddress = None,
    as_json: Json = False,
) -> None:
    """Carry on a stopped search, sweep or training."""
    with command_output(as_json) as output:
        automl.resume(run, address=address, overrides=overrides or ())
        output.run(run)


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Finished runs.")],
    as_json: Json = False,
) -> None:
    """Print a run's best policy, or compare several runs."""
    from automl.reporting.terminal import print_comparison
    from automl.runs.folder import read_result
    from automl.runs.storage.locations import open_store

    with command_output(as_json) as output:
        if len(runs) == 1:
            output.run(runs[0])
            return
        results = [(run, read_result(open_store(run))) for run in runs]
        if as_json:
            rows = [{**result.model_dump(mode="json"), "location": run} for run, result in results]
            output.json({"runs": rows})
        else:
            print_comparison(output.console, results)


def apply(
    job: JobFile,
    policy: Annotated[
        str, Argument(metavar="POLICY", help="A policy.json, a ratio list, a run, or `uniform`.")
    ],
    out: Out,
    overrides: Overrides = None,
    dialect: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The tool that wrote POLICY: pocketflow, pocketflow-gpu, amc, haq or tf-pruning.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Turn a policy into a model. Needs no Ray."""
    with command_output(as_json) as output:
        automl.apply(job, policy, dialect=dialect, out=out, overrides=overrides or ())
        output.run(out)


def train(job: JobFile, out: Out, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train or fine-tune the job's model, by its finetune section."""
    with command_output(as_json) as output:
        automl.train(job, out=out, overrides=overrides or ())
        output.run(out)


def evaluate(job: JobFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Score the job's model on the test split."""
    from automl.reporting.inspection import print_evaluation

    with command_output(as_json) as output:
        facts = automl.evaluate(job, overrides=overrides or ())
        if as_json:
            output.json(facts)
        else:
            print_evaluation(output.console, facts)


def profile(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[
        str | None, Option(metavar="PATH", help="Default: latency.json, or latency-kit.")
    ] = None,
    bundle: Annotated[
        bool, Option("--bundle", help="Write a kit for a device with only numpy and ONNX Runtime.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure a latency table on this machine, for searches with budget.latency."""
    with command_output(as_json) as output:
        path = automl.profile(job, out=out, bundle=bundle, overrides=overrides or ())
        table = path / "latency.json" if bundle else path
        first = f"Run `python measure.py` in {path} on the device.\n" if bundle else ""
        if as_json:
            output.json({"path": str(path)})
        else:
            text = f"{first}Give a search {shlex.quote(f'latency.table={table}')}"
            output.console.print(text, markup=False, highlight=False, soft_wrap=True)


def sweep(
    job: JobFile,
    out: Out,
    overrides: Overrides = None,
    address: ClusterAddress = None,
    as_json: Json = False,
) -> None:
    """Run a search for each combination in the job's sweep section, and draw the trade-off."""
    with command_output(as_json) as output:
        automl.sweep(job, out=out, address=address, overrides=overrides or ())
        output.run(out)
