"""The default search at half the FLOPs: its accuracy, its time, and `apply` of what it wrote."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import cifar_job, parser, percent, print_table, read_episodes, run_automl, workspace
from plain_recipe import plain_recipe_seconds
from torch.utils.flop_counter import FlopCounterMode

WEIGHTS = "model/weights.safetensors"
STEPS = 300

Rows = Iterator[tuple[str, object]]


def exported_flops(run: Path) -> int:
    module = torch.export.load(run / "model" / "model.pt2").module()
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, 3, 32, 32))
    return counter.get_total_flops() // 2


def searched(job: Path, run: Path, given: argparse.Namespace) -> Rows:
    search = run_automl("search", job, "budget.flops=0.5", *given.set, "--out", run)
    result, limit = search.result, search.result["original"]["flops"] / 2
    for name in ("original", "prior", "agent", "best"):
        yield name, percent(result[name])
    yield "best came from", result["best_from"]
    yield "time to the chosen policy", f"{search.stages['exporting']:.0f} s"
    yield "time with exports and tests", f"{search.seconds:.0f} s"
    yield "peak memory", f"{search.peak_bytes / 1e9:.2f} GB"
    yield "budget used", f"{exported_flops(run) / limit:.2%}"
    yield "episodes over budget", sum(each["cost"]["flops"] > limit for each in read_episodes(run))
    if "recipe" in given.also:
        plain = plain_recipe_seconds(job)
        yield (
            "the plain recipe",
            f"{plain:.0f} s, {plain / search.stages['exporting']:.1f} times as long",
        )


def applied(job: Path, run: Path) -> Rows:
    quick = ("export.formats=[]", "samples.test=64")
    again = run_automl("apply", job, run / "policy.json", *quick, "--out", run / "from-policy")
    same = (run / WEIGHTS).read_bytes() == (run / "from-policy" / WEIGHTS).read_bytes()
    yield "policy.json gives identical weights", same
    listed = run_automl(
        "apply", job, run / "ratios.txt", *quick, "repair.final=none", "--out", run / "from-list"
    )
    same = listed.result["best"]["values"] == again.result["best"]["values"]
    yield "ratios.txt gives the same widths", same


def tuned(job: Path, run: Path) -> Rows:
    settings = (f"finetune.steps={STEPS}", "export.formats=[]")
    result = run_automl("apply", job, run / "policy.json", *settings, "--out", run / "tuned").result
    yield f"best, after {STEPS} steps", percent(result["best"])


def main() -> None:
    options, extras = parser(__doc__, cifar=True), ["recipe", "applied", "tuned"]
    options.add_argument("--model", default="resnet20", choices=["resnet20", "resnet56"])
    options.add_argument("--also", nargs="*", choices=extras, default=extras)
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    given = options.parse_args()
    with workspace(given.keep) as folder:
        job, run = cifar_job(given.data, given.model, folder), folder / given.model
        print_table(["", given.model], list(searched(job, run, given)))
        for part in (applied, tuned):
            if part.__name__ in given.also:
                print_table(["", given.model], list(part(job, run)))


if __name__ == "__main__":
    main()
