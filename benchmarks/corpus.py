"""Takes every architecture through `apply` with the structural methods, export and `load`.

A model passes if the loaded one has the predicted FLOPs and parameters, and if it and each exported
file give the outputs of the model that was built. It exits with 1 if any fails. With `--results`,
a second run repeats only those that have not passed.
"""

import argparse
import json
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from architectures import CORPUS, build_small
from harness import print_table
from torch import nn

import automl
from automl.analysis.counting import count_flops, count_params
from automl.config.methods import FLOAT_BITS
from automl.data.batch import Batch, run_model
from automl.export.registry import format_named
from automl.methods.depth.branches import find_branches
from automl.methods.depth.proof import prove_branches
from automl.task.outputs import main_output

METHODS = ("resolution", "channels", "depth", "rank")
FORMATS = ("pt2", "onnx")
_TOLERANCE = 1e-3
_SETTINGS = {
    # With no budget, `uniform` takes the most that these leave to each slot.
    "resolution": {"min": 0.75, "max": 0.9, "multiple": 8},
    "channels": {"max": 0.75},
    "rank": {"max": 0.5},
    "samples": {"calibration": 16, "reward": 8, "test": 4},
}


@torch.no_grad()
def check(
    source: str, repair: str = "sequential", formats: Sequence[str] = FORMATS
) -> dict[str, Any]:
    """Compresses one architecture, and raises if anything about the result is wrong."""
    torch.manual_seed(0)
    original, samples = build_small(source)
    example = samples.slice(0, 2)
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        result = automl.apply(
            original,
            "uniform",
            data=_as_dataset(samples),
            out=folder,
            compress=list(METHODS),
            depth={"pins": dict.fromkeys(_removable(original, example)[::3], 0)},
            repair={"final": repair},
            export={"formats": list(formats)},
            progress=False,
            **_SETTINGS,
        )
        loaded, summary = automl.load(folder, original), result.summary
        runners = {"automl.load": lambda inputs: run_model(loaded, inputs)}
        for each in map(format_named, formats):
            if not Path(folder, "model", each.path).exists():
                raise AssertionError(f"{each.path} was not written: {summary['warnings']}")
            runners[each.path] = each.open(Path(folder, "model"), torch.device("cpu"), 1)
        _compare_outputs(result.model, runners, samples.slice(0, 3))
    best = summary["best"]
    # The report's FLOPs are counted. Its bit operations are predicted, and here all in float.
    predicted = best["bitops"] / FLOAT_BITS**2, best["params"]
    counted = count_flops(loaded, example), count_params(loaded)
    if abs(predicted[0] - counted[0]) > 1 or predicted[1] != counted[1]:
        raise AssertionError(f"its FLOPs and parameters are {counted}, not {predicted}")
    slots = list(zip(summary["slots"], best["values"], strict=True))
    offered = Counter(slot["method"] for slot, _ in slots if not slot["frozen"])
    used = Counter(slot["method"] for slot, value in slots if value != slot["full"])
    shares = {method: f"{used[method]}/{offered[method]}" for method in METHODS}
    return shares | {"FLOPs left": f"{counted[0] / summary['original']['flops']:.0%}"}


def _removable(model: nn.Module, example: Batch) -> list[str]:
    branches = prove_branches(model, example, find_branches(model, example, whole_blocks=False))
    return [branch.name for branch in branches if not branch.frozen]


def _as_dataset(samples: Batch) -> Any:
    if isinstance(samples.inputs, dict):
        return [{k: v[row] for k, v in samples.inputs.items()} for row in range(len(samples))]
    return torch.utils.data.TensorDataset(samples.inputs)


@torch.no_grad()
def _compare_outputs(built: nn.Module, runners: dict[str, Any], batch: Batch) -> None:
    expected = main_output(run_model(built, batch.inputs))
    # Relative to how samples differ, so that a model that ignores its input cannot pass.
    spread = (expected - expected.mean(0)).norm()
    for name, run in runners.items():
        if not (error := (main_output(run(batch.inputs)) - expected).norm()) < _TOLERANCE * spread:
            raise AssertionError(f"{name} is off by {error / spread:.2g} of the outputs' spread")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("models", nargs="*", default=CORPUS, help="such as timm:resnet18")
    options.add_argument("--results", type=Path, help="a JSON file of the models that passed")
    options.add_argument("--repair", default="sequential", choices=("cached", "sequential"))
    options.add_argument("--formats", nargs="*", default=FORMATS, choices=FORMATS)
    arguments = options.parse_args()
    stored = arguments.results
    passed = json.loads(stored.read_text()) if stored and stored.exists() else {}
    for source in (each for each in arguments.models if each not in passed):
        started = time.process_time()
        try:
            row = check(source, arguments.repair, arguments.formats)
        except Exception:  # The others are still worth checking.
            print(f"{source} FAILED\n{traceback.format_exc(limit=-6)}", file=sys.stderr, flush=True)
            continue
        passed[source] = row | {"CPU seconds": round(time.process_time() - started)}
        print(source, *passed[source].values(), file=sys.stderr, flush=True)
        if stored:
            stored.write_text(json.dumps(passed, indent=1))
    rows = [[f"`{each}`", *passed[each].values()] for each in arguments.models if each in passed]
    print_table(["model", *METHODS, "FLOPs left", "CPU seconds"], rows)
    print(f"\n{len(arguments.models)} models, {len(arguments.models) - len(rows)} failed.")
    sys.exit(len(rows) < len(arguments.models))


if __name__ == "__main__":
    main()
