"""Pieces common to every least-squares fit of a layer."""

from typing import Any

import torch
from torch import Tensor, nn

from automl.analysis.calls import LayerCall
from automl.analysis.layers import Layer
from automl.analysis.norms import norm_affine

DAMPING = 1e-4
_PANEL = 96


def gram(patches: Tensor) -> Tensor:
    """The lower triangle of the patches' products, which is all that `cholesky` reads."""
    groups, _, columns = patches.shape
    result = patches.new_zeros(groups, columns, columns)
    for start in range(0, columns, _PANEL):
        stop = start + _PANEL
        result[:, start:stop, :stop] = patches[..., start:stop].mT @ patches[..., :stop]
    return result


def mirrored(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).mT


def ridge(second_moments: Tensor, strength: float = DAMPING) -> Tensor:
    """The damping for each group, relative to the inputs' scale and positive for dead ones."""
    scale = second_moments.diagonal(dim1=-2, dim2=-1).double().mean(-1)
    return (strength * scale.abs() + 1e-12).view(-1, 1, 1)


def damped(second_moments: Tensor, strength: float = DAMPING) -> Tensor:
    result = second_moments.to(torch.float64, copy=True)
    result.diagonal(dim1=-2, dim2=-1).add_(ridge(second_moments, strength).view(-1, 1))
    return result


def cholesky(second_moments: Tensor, strength: float = DAMPING) -> Tensor:
    """The factor of the damped moments; rounding in float32 can call for more damping."""
    for factor in (1, 1e1, 1e2, 1e3):
        lower, failures = torch.linalg.cholesky_ex(damped(second_moments, strength * factor))
        if not failures.any():
            return lower
    raise FloatingPointError("a layer's inputs are NaN or infinite")


def norm_scale(model: nn.Module, layer: Layer) -> Tensor | None:
    return None if layer.norm is None else norm_affine(model.get_submodule(layer.norm))[0]


def shift_outputs(model: nn.Module, layer: Layer, offsets: Tensor) -> None:
    """Adds to the layer's outputs, through its batch norm if it has no bias."""
    module: Any = model.get_submodule(layer.name)
    if layer.has_bias:
        module.bias += offsets
    elif layer.norm is not None:
        model.get_submodule(layer.norm).get_buffer("running_mean").sub_(offsets)


def inverse_scale(model: nn.Module, call: LayerCall) -> Tensor:
    """What undoes the batch norm's scale. Zero for a channel that it all but silences, which
    would need enormous weights."""
    weight, scale = call.layer.by_output(call.arguments["weight"]), norm_scale(model, call.layer)
    scale = weight.new_ones(len(weight)) if scale is None else scale
    return torch.where(scale.abs() > 1e-3 * scale.abs().max(), 1 / scale, 0)


def add_after_norm(model: nn.Module, call: LayerCall, change: Tensor, offsets: Tensor) -> None:
    """Changes a layer so that, seen through its batch norm, it changes by these."""
    weight, inverse = call.layer.by_output(call.arguments["weight"]), inverse_scale(model, call)
    weight += (change.reshape(len(weight), -1) * inverse.unsqueeze(1)).view(weight.shape)
    shift_outputs(model, call.layer, offsets.flatten() * inverse)


def kept_columns(layer: Layer, inputs: Tensor) -> Tensor:
    """Which of the original weight's columns belong to these input channels."""
    stays = torch.zeros(layer.weight_shape[1], dtype=torch.bool, device=inputs.device)
    return stays.index_fill_(0, inputs, True).repeat_interleave(layer.kernel)
