"""ImageNet ResNet-18 at half the FLOPs: a default search against its estimate, and time limits."""

import argparse
import json
from pathlib import Path

from harness import parser, percent, print_table, run_automl, workspace

import automl

JOB = {
    "model": {"source": "timm:resnet18.a1_in1k", "args": {"pretrained": True}},
    "compress": ["channels"],
    "budget": {"flops": 0.5},
}
HEADINGS = [
    "limit",
    "estimate",
    "time",
    "memory",
    "calibration",
    "episodes",
    "uniform",
    "delivered",
]


def searched(job: Path, limit: str, given: argparse.Namespace) -> list[object]:
    overrides = [f"time_limit={limit}", *given.set]
    estimate = automl.inspect(job, overrides=overrides)["estimate"]
    measured = run_automl("search", job, *overrides, "--out", job.with_name(f"limit-{limit}"))
    result = measured.result
    print({stage: round(began) for stage, began in measured.stages.items()}, flush=True)
    return [
        limit,
        f"{estimate['seconds']} s, {estimate['bytes'] / 1e9:.1f} GB",
        f"{measured.seconds:.0f} s",
        f"{measured.peak_bytes / 1e9:.2f} GB",
        result["samples"]["calibration"],
        result["search"]["episodes"],
        percent(result["uniform"]) if result["uniform"] else "not built",
        f"{percent(result['best'])} ({result['best_from']}) of {percent(result['original'])}",
    ]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path, help="holds train/ and test/, with a folder a WNID")
    options.add_argument("--limits", nargs="+", default=["null", "3m", "7m", "15m"])
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    given = options.parse_args()
    with workspace(given.keep) as folder:
        job = folder / "resnet18.yaml"
        job.write_text(json.dumps(JOB | {"data": {"source": str(given.data.absolute())}}))
        print_table(HEADINGS, [searched(job, limit, given) for limit in given.limits])


if __name__ == "__main__":
    main()
