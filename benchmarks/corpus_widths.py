"""The share of FLOPs that each architecture loses at minimum widths, and the time to analyse it.

Weights are random and nothing is downloaded. It exits with 1 if a model fails or takes over two
minutes, or if under nine in ten can lose half their FLOPs.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from architectures import CORPUS, build
from harness import print_table
from torch import nn

from automl.analysis.counting import count_flops, flops_by_module
from automl.analysis.layers import find_layers
from automl.data.batch import Batch, run_model, tensors_in
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.method import ChannelCosts
from automl.methods.channels.proof import proved_groups
from automl.methods.cost import CostModel

SECONDS_ALLOWED = 120


@dataclass(frozen=True)
class Row:
    name: str
    slots: int
    frozen: int
    flops: int
    removed: float
    seconds: float
    cpu_seconds: float

    def cells(self) -> list[object]:
        sizes = f"{self.flops / 1e6:,.0f}M", self.slots, self.frozen, f"{self.removed:.1%}"
        return [f"`{self.name}`", *sizes, f"{self.seconds:.1f}", f"{self.cpu_seconds:.1f}"]


@torch.no_grad()
def measure(name: str, model: nn.Module, example: Batch) -> Row:
    """Cuts the model. Raises if it then does not run, or does not cost what was predicted."""
    model.eval()
    started, cpu_started = time.monotonic(), time.process_time()
    layers = find_layers(model, example)
    groups = proved_groups(model, layers, example)
    costs, channel_costs = (
        CostModel(model, layers, flops_by_module(model, example)),
        ChannelCosts(model, layers, groups),
    )
    seconds = time.monotonic() - started, time.process_time() - cpu_started
    plan = costs.untouched()
    before = round(costs.cost(plan)["flops"])
    widths = [group.width if group.frozen else 1 for group in groups]
    channel_costs.write(torch.tensor(widths).numpy(), plan)
    cut_channels(model, zip(groups, map(range, widths), strict=True))
    after, predicted = count_flops(model, example), costs.cost(plan)["flops"]
    if not all(each.isfinite().all() for each in tensors_in(run_model(model, example.inputs))):
        raise ArithmeticError("the cut model's outputs are not finite")
    if abs(after - predicted) > 1e-4 * after:
        raise ArithmeticError(f"the cut model has {after:,} FLOPs, not {predicted:,.0f}")
    frozen = sum(group.frozen is not None for group in groups)
    return Row(name, len(groups), frozen, before, 1 - after / before, *seconds)


def _rows(sources: Sequence[str]) -> Iterator[Row]:
    for source in sources:
        torch.manual_seed(0)
        try:
            row = measure(source, *build(source))
        except Exception as error:  # The others are still worth measuring.
            print(f"{source} FAILED: {error!r}", file=sys.stderr, flush=True)
            continue
        print(*row.cells(), file=sys.stderr, flush=True)
        yield row


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("models", nargs="*", default=CORPUS, help="such as timm:resnet18")
    sources = options.parse_args().models
    rows = list(_rows(sources))
    headings = ["model", "FLOPs", "groups", "frozen", "FLOPs removed", "seconds", "CPU seconds"]
    print_table(headings, [row.cells() for row in rows])
    halved, slowest = sum(r.removed >= 0.5 for r in rows), max([0, *(r.seconds for r in rows)])
    print(
        f"\n{len(sources)} models, {len(sources) - len(rows)} failed, "
        f"{halved} can lose half their FLOPs, the slowest took {slowest:.0f} s."
    )
    sys.exit(len(rows) < len(sources) or halved < 0.9 * len(rows) or slowest > SECONDS_ALLOWED)


if __name__ == "__main__":
    main()
