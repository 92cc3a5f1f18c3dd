"""The method `resolution` on ImageNet ResNet-18, beside plain resizing to the same FLOPs.

Each row is scored on the test split, which chooses nothing.
"""

import argparse
from pathlib import Path

import torch
from harness import print_table
from torch import Tensor, nn
from torch.nn import functional

from automl.api.arguments import gather_inputs
from automl.data.batch import Batch
from automl.methods.builder import Builder, calibration_stats
from automl.methods.registry import make_space

_BATCH = 20


def logits(model: nn.Module, images: Batch, side: int | None = None) -> Tensor:
    batches = (batch.inputs for batch in images.chunks(_BATCH))
    if side is not None:
        batches = (
            functional.interpolate(each, side, mode="bilinear", antialias=True) for each in batches
        )
    return torch.cat(
        [model(each.contiguous(memory_format=torch.channels_last)) for each in batches]
    )


@torch.no_grad()
def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", type=Path, help="a folder with train/WNID and test/WNID")
    options.add_argument("--size", type=int, default=156, help="156 pixels halve the FLOPs")
    arguments = options.parse_args()
    source = {"source": "timm:resnet18.a1_in1k", "args": {"pretrained": True}}
    sections = {"compress": ["resolution"], "resolution": {"size": arguments.size}}
    inputs = gather_inputs(source, arguments.data, sections, ())
    task = inputs.load()
    space, samples = make_space(inputs.job, task), task.draw(task.data.calibration, 192)
    stats = calibration_stats(space, task.model, {}, samples)
    builder = Builder(task.model, space, lambda: stats, samples)
    built, [choice] = builder.build(space.policy([arguments.size]), "sequential")
    test = task.draw(task.data.test, 500)
    original = logits(task.model, test)
    outputs = {
        "the original": original,
        "plain resizing": logits(task.model, test, arguments.size),
        f"`resolution`, which kept the middle {choice.kept}": logits(built, test),
    }
    rows = []
    for name, each in outputs.items():
        top, wanted = each.argmax(1), original.log_softmax(1)
        shares = [(top == other).float().mean() for other in (test.target, original.argmax(1))]
        kl = functional.kl_div(each.log_softmax(1), wanted, reduction="batchmean", log_target=True)
        rows.append([name, *(f"{share:.1%}" for share in shares), f"{kl:.3f}"])
    print(f"{space.cost([arguments.size])['flops'] / space.original['flops']:.1%} of the FLOPs")
    print_table(["", "top-1", "agreement", "KL"], rows)


if __name__ == "__main__":
    main()
