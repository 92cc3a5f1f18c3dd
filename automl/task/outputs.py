"""The parts of a model's outputs: its prediction, and whatever else it returns."""

from typing import Any

import torch
from torch import Tensor

from automl.task.batch import tensors_in


def _main(outputs: Any) -> Tensor:
    has_logits = isinstance(outputs, dict) and "logits" in outputs
    return tensors_in(outputs["logits"] if has_logits else outputs)[0]


def main_output(outputs: Any) -> Tensor:
    """The prediction among a model's outputs: its logits, or else its first tensor."""
    return _main(outputs).float()


def side_outputs(outputs: Any) -> list[Tensor]:
    main = _main(outputs)
    return [
        each.float()
        for each in tensors_in(outputs)
        if each is not main and each.is_floating_point()
    ]


def spread(output: Tensor) -> Tensor:
    """The mean square by which errors in a side output are divided, as it has no known unit."""
    return output.detach().square().mean().clamp_min(1e-12)


def side_divergence(outputs: Any, reference: Any) -> Tensor:
    """Nothing scores these outputs, so without this a search would take their layers for free."""
    mine, theirs = side_outputs(outputs), side_outputs(reference)
    total = torch.zeros((), device=_main(outputs).device)
    # Auxiliary heads exist only in training, and then have nothing to be compared with.
    for own, other in zip(mine, theirs, strict=True) if len(mine) == len(theirs) else ():
        total = total + (own - other).square().mean() / spread(other)
    return total
