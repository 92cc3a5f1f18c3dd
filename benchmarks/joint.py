"""One search over channels and bits on ResNet-20, against bits alone and against chains."""

import json
from functools import partial
from pathlib import Path

from harness import Measured, cifar_job, parser, percent, print_table, run_automl, run_parts

COMMON = ("export.formats=[]", "search.episodes=40", "search.shortlist=1", "search.finalists=1")
CHAINS = (0.35, 0.45, 0.55, 0.62)
"""The shares of the parameters that a chain's channel search keeps, before its search of bits."""


def show(name: str, original_bytes: int, *runs: Measured) -> None:
    result = runs[-1].result
    best = result["best"]
    sizes = f"{original_bytes / best['bytes']:.2f}x", f"{best['params']:,}", f"{best['bits']:.2f}"
    row = [
        name,
        *sizes,
        percent(best),
        result["best_from"],
        f"{sum(r.seconds for r in runs):.0f} s",
    ]
    print_table(["search", "smaller", "parameters", "bits", "top-1", "from", "time"], [row])


def search(methods: str, times: int, data: Path, folder: Path) -> None:
    job, settings = cifar_job(data, "resnet20", folder), (f"compress=[{methods}]", *COMMON)
    out = folder / f"{methods}-{times}"
    run = run_automl("search", job, *settings, f"budget.bytes={1 / times}", "--out", out)
    show(methods, run.result["original"]["bytes"], run)


def chain(share: float, data: Path, folder: Path) -> None:
    job, narrow = cifar_job(data, "resnet20", folder), folder / f"narrow-{share}"
    untested = (f"budget.params={share}", "samples.test=64")
    first = run_automl("search", job, *COMMON, *untested, "--out", narrow)
    whole = first.result["original"]["bytes"]
    given = (f"model.source={json.dumps(str(narrow / 'model'))}", "model.weights=null")
    settings = (*given, *COMMON, "compress=[bits]", f"budget.bytes={whole // 20}B")
    second = run_automl("search", job, *settings, "--out", folder / f"chain-{share}")
    show(f"channels to {share:.0%}, then bits", whole, first, second)


if __name__ == "__main__":
    parts = {
        "bits-12": partial(search, "bits", 12),
        "joint-12": partial(search, "channels,bits", 12),
        "joint-20": partial(search, "channels,bits", 20),
        **{f"chain-{share}": partial(chain, share) for share in CHAINS},
    }
    run_parts(parser(__doc__, cifar=True), parts)
