"""SmolLM2-135M with a quarter of its blocks' FLOPs removed: by widths, by depth, and by both."""

import argparse
import time
from pathlib import Path

from harness import print_table
from in_process import Lab

from automl.methods.budgeted import BudgetedSpace
from automl.runs.storage.locations import open_store

MODEL = "hf:HuggingFaceTB/SmolLM2-135M"
POLICIES = ("original", "uniform widths", "depth alone", "channels and depth")


def uniform_widths(space: BudgetedSpace) -> list[int]:
    """Every MLP at one width. A layer has too few heads for them to be cut evenly."""
    is_mlp = [slot.method == "channels" and ".mlp." in slot.name for slot in space.slots]
    for cut in range(max(space.highest)):
        levels = [top - cut * own for top, own in zip(space.highest, is_mlp, strict=True)]
        if space.budget_fraction(levels) <= 1:
            return levels
    raise SystemExit("The MLPs alone cannot meet the budget.")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", type=Path, help="holds WikiText-2 as train.txt and test.txt")
    options.add_argument("--model", default=MODEL, help="another model of the Llama family")
    options.add_argument("--samples", type=int, default=32, help="of 128 tokens, in each split")
    options.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    options.add_argument("--cache", help="a folder that keeps the calibration and the probes")
    given = options.parse_args()
    settings = [
        *("compress=[channels, depth]", "model.dtype=float32", "data.length=128"),
        *(f"samples.{split}={given.samples}" for split in ("calibration", "test")),
        *("samples.screening=4", "samples.reward=4", "samples.batch_size=8", "workers.threads=1"),
    ]
    lab = Lab(given.model, settings, given.data, given.cache and open_store(given.cache))
    space, evaluator = lab.context.space, lab.evaluator
    blocks = space.original["flops"] - space.layers[-1].size * space.layers[-1].positions
    budgeted = lab.budgeted(1 - blocks / 4 / space.original["flops"])
    policies = (
        budgeted.highest,
        uniform_widths(budgeted),
        lab.alone(budgeted, "depth"),
        lab.planner.prior(budgeted),
    )
    print_table(["policy", "blocks' FLOPs removed", "branches removed", "perplexity", "repair"], [])
    for name in given.policies:
        values, began = budgeted.values(policies[POLICIES.index(name)]), time.process_time()
        model, _ = evaluator.builder.build(space.policy(values), "sequential")
        seconds = time.process_time() - began
        perplexity = evaluator.test_score(lambda inputs, m=model: evaluator.run(m, inputs))
        removed = (space.original["flops"] - space.cost(values)["flops"]) / blocks
        gone = sum(s.method == "depth" and v == 0 for s, v in zip(space.slots, values, strict=True))
        row = (name, f"{removed:.1%}", gone, f"{perplexity:.1f}", f"{seconds:.0f} s")
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
