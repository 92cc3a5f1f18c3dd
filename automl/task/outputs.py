"""The parts of a model's outputs: its prediction, and whatever else it returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from automl.data.batch import tensors_in


def stored_output(outputs: Any) -> Tensor:
    """`main_output` in its own type, and so never a copy."""
    has_logits = isinstance(outputs, dict) and "logits" in outputs
    return tensors_in(outputs["logits"] if has_logits else outputs)[0]


def main_output(outputs: Any) -> Tensor:
    """The prediction among a model's outputs: its logits, or else its first tensor."""
    return stored_output(outputs).float()


def has_nan(outputs: Any) -> Tensor:
    """Whether the prediction holds a NaN, found without a temporary of its size."""
    values = stored_output(outputs)
    return values.amax().isnan() if values.numel() else values.isnan().any()


def side_outputs(outputs: Any) -> list[Tensor]:
    """The floating-point outputs other than the prediction."""
    if isinstance(outputs, Mapping) and outputs.keys() == {"logits", "encoder_last_hidden_state"}:
        return []  # Only its own decoder reads those states.
    main = stored_output(outputs)
    return [
        each.float()
        for each in tensors_in(outputs)
        if each is not main and each.is_floating_point()
    ]


def plain_outputs(outputs: Any) -> Any:
    """The outputs in built-in containers, so that an exported file needs no library's class."""
    if isinstance(outputs, Mapping):
        return {key: plain_outputs(each) for key, each in outputs.items() if each is not None}
    if isinstance(outputs, tuple | list):
        return (list if isinstance(outputs, list) else tuple)(map(plain_outputs, outputs))
    return outputs


def arranged_like(template: Any, tensors: list[Tensor]) -> Any:
    """An exported file's outputs, in the containers that the model gives them in."""
    coming = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(coming), template)


def mean_square(output: Tensor) -> Tensor:
    """The mean square by which errors in a side output are divided, as it has no known unit."""
    return output.detach().square().mean().clamp_min(1e-12)


def side_divergence(outputs: Any, theirs: Sequence[Tensor]) -> Tensor:
    """The squared error of the side outputs, relative to the original's, which are `theirs`.

    Nothing scores them, so without this a search would prune their layers at no cost.
    """
    mine = side_outputs(outputs)
    total = torch.zeros((), device=stored_output(outputs).device)
    # Auxiliary heads exist only in training, and then have nothing to be compared with.
    for own, other in zip(mine, theirs, strict=True) if len(mine) == len(theirs) else ():
        total = total + (own - other).square().mean() / mean_square(other)
    return total
