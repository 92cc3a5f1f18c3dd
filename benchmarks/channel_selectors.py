"""Every channel selector on ResNet-20, uniformly at half the FLOPs, before and after 300 steps."""

from functools import partial
from pathlib import Path

from harness import cifar_job, parser, percent, print_table, run_automl, run_parts

SETTINGS = ("budget.flops=0.5", "finetune.steps=300", "finetune.keep=last", "export.formats=[]")
SELECTORS = ("magnitude", "greedy", "lasso", "proximal", "discriminative")


def measure(selector: str, data: Path, folder: Path) -> None:
    job, chosen = cifar_job(data, "resnet20", folder), f"channels.selector={selector}"
    run = run_automl("apply", job, "uniform", *SETTINGS, chosen, "--out", folder / selector)
    scores = (percent(run.result["best"], key) for key in ("score_before_finetuning", "score"))
    print_table(
        ["selector", "before", "after", "time"], [[selector, *scores, f"{run.seconds:.0f} s"]]
    )


if __name__ == "__main__":
    run_parts(parser(__doc__, cifar=True), {name: partial(measure, name) for name in SELECTORS})
