"""A finished search's token schedule, beside the prior's and a constant one at the same speed.

The constant schedule merges as many tokens in each block, as Token Merging does (Bolya et al.,
2023), and keeps the search's other choices. All three get the full repair and no training, and are
judged as ONNX files on the test split.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from harness import print_table
from in_process import Lab
from torch import Tensor, nn

from automl.analysis.layers import layers_of
from automl.export.format import ExportSource
from automl.export.registry import format_named, open_files, write_formats
from automl.latency.measure import open_onnx, quartiles, time_in_turns
from automl.methods.budgeted import BudgetedSpace
from automl.methods.space import Space
from automl.runs.artifacts import Artifact
from automl.runs.policy import POLICY_FILE, PolicyFile, values_of
from automl.searching.finalists import build_finalists

ONNX = format_named("onnx")
TARGET = {"device": "cpu", "threads": 1, "batch_size": 1}
HEADINGS = ["schedule", "tokens left, in %", "speed", "top-1", "agreement", "KL"]


def token_slots(space: Space) -> list[int]:
    """All but the last block's, which only leaves out what the head does not read."""
    return [index for index, slot in enumerate(space.slots) if slot.method == "tokens"][:-1]


def constant(space: Space, searched: Sequence[int]) -> list[int]:
    """The gentlest constant schedule that the latency table finds as fast as the searched one."""
    limit, values = space.cost(searched)["latency"], list(searched)
    for step in np.arange(0, 100, 0.1):
        for merges, index in enumerate(token_slots(space), 1):
            shares = space.slots[index].values
            values[index] = int(shares[np.abs(shares - (100 - step * merges)).argmin()])
        if space.cost(values)["latency"] <= limit:
            break
    return values


def exported(lab: Lab, model: nn.Module) -> bytes:
    layers, is_original = layers_of(model, lab.context.space.layers), model is lab.task.model
    source = ExportSource(model, layers, lab.task.example, lab.context.job.export, is_original)
    files, failures = write_formats(source, [ONNX])
    assert not failures, failures
    return files[ONNX.name][ONNX.path].read()


def log_probabilities(file: bytes, inputs: Tensor) -> Tensor:
    run = open_files(ONNX, {ONNX.path: Artifact.of(file)}, torch.device("cpu"), 2)
    return torch.cat([run(each)[0] for each in inputs.split(20)]).log_softmax(1)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("run", type=Path, help="of an image classifier, with --speedup")
    run = options.parse_args().run
    lab = Lab(run / "job.yaml", ["finetune.steps=0"])
    space, test = lab.context.space, lab.task.data.test.batch(range(len(lab.task.data.test)))
    searched = values_of(PolicyFile.model_validate_json((run / POLICY_FILE).read_bytes()).slots)
    as_fast = BudgetedSpace(space, {"latency": space.cost(searched)["latency"]})
    schedules = {
        "searched": searched,
        "the prior's": as_fast.values(lab.planner.prior(as_fast)),
        "constant": constant(space, searched),
    }
    original, rows = exported(lab, lab.task.model), []
    theirs = log_probabilities(original, test.inputs)
    for name, values in schedules.items():
        [built] = build_finalists(lab.context, [("prior", space.policy(values))])
        file = exported(lab, lab.evaluator.restore(built.weights))
        mine = log_probabilities(file, test.inputs)
        seconds = time_in_turns([[open_onnx(each, TARGET)] for each in (original, file)], 5)
        same = [(mine.argmax(1) == each).float().mean() for each in (test.target, theirs.argmax(1))]
        rows.append(
            [
                name,
                " ".join(map(str, np.minimum.accumulate([values[i] for i in token_slots(space)]))),
                f"{quartiles(*seconds)[1]:.2f}x",
                *(f"{share:.1%}" for share in same),
                f"{(theirs.exp() * (theirs - mine)).sum(1).mean():.3f}",
            ]
        )
    print_table(HEADINGS, rows)


if __name__ == "__main__":
    main()
