"""The default search at half the FLOPs with no gradient step, and `apply` of what it wrote."""

from pathlib import Path

import torch
from harness import cifar_job, parser, print_table, read_episodes, run_automl, workspace
from torch.utils.flop_counter import FlopCounterMode

WEIGHTS = "model/weights.safetensors"


def exported_flops(run: Path) -> int:
    module = torch.export.load(run / "model" / "model.pt2").module()
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, 3, 32, 32))
    return counter.get_total_flops() // 2


def measure(job: Path, run: Path) -> dict[str, object]:
    search = run_automl("search", job, "budget.flops=0.5", "--out", run)
    result, limit = search.result, search.result["original"]["flops"] / 2
    quick = ("export.formats=[]", "samples.test=64")
    run_automl("apply", job, run / "policy.json", *quick, "--out", run / "from-policy")
    listed = run_automl(
        "apply", job, run / "ratios.txt", *quick, "repair.final=none", "--out", run / "from-list"
    )
    columns = ("original", "uniform", "prior", "agent", "best")
    return {
        **{name: f"{result[name]['score']:.2%}" for name in columns},
        "best came from": result["best_from"],
        "time": f"{search.seconds:.0f} s",
        "peak memory": f"{search.peak_bytes / 1e9:.2f} GB",
        "budget used": f"{exported_flops(run) / limit:.2%}",
        "episodes over budget": sum(each["cost"]["flops"] > limit for each in read_episodes(run)),
        "policy.json gives identical weights": (run / WEIGHTS).read_bytes()
        == (run / "from-policy" / WEIGHTS).read_bytes(),
        "ratios.txt gives the same widths": listed.result["best"]["values"]
        == result["best"]["values"],
    }


def main() -> None:
    options = parser(__doc__, cifar=True)
    options.add_argument("--models", nargs="+", default=["resnet20", "resnet56"])
    given = options.parse_args()
    with workspace(given.keep) as folder:
        columns = [measure(cifar_job(given.data, m, folder), folder / m) for m in given.models]
    print_table(["", *given.models], [[key, *(c[key] for c in columns)] for key in columns[0]])


if __name__ == "__main__":
    main()
