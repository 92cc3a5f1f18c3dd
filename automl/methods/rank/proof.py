"""Finds the layers that can be factorised, by factorising them and running the model."""

from collections.abc import Sequence

import torch
from torch import nn

from automl.analysis.counting import count_flops
from automl.analysis.layers import Layer, layers_of
from automl.data.batch import Batch
from automl.methods.culprits import culprits
from automl.models.attachments import remove_attachments
from automl.models.cloning import share_model
from automl.models.edits import Factorise, apply_edit, why_not_editable

_TOLERANCE = 1e-6


def frozen_layers(
    model: nn.Module, layers: Sequence[Layer], example: Batch, flops: int
) -> dict[str, str]:
    """Why each layer that cannot be factorised cannot. `flops` are the whole model's."""
    model = share_model(model)
    remove_attachments(model)  # As a builder does.
    reasons = {layer.name: reason for layer in layers if (reason := _unfit(model, layer))}
    fit = [layer for layer in layers if layer.name not in reasons]
    failing = culprits(lambda some: _failure(model, some, example, flops), fit)
    return reasons | {layer.name: reason for layer, reason in failing}


def _unfit(model: nn.Module, layer: Layer) -> str | None:
    if not layer.name:
        return "it is the whole model"
    if not layer.exclusive:
        return "its weight is also read elsewhere"
    return why_not_editable(model, Factorise(target=layer.name, rank=1))


@torch.no_grad()
def _failure(model: nn.Module, layers: Sequence[Layer], example: Batch, flops: int) -> str | None:
    trial = share_model(model)
    for layer in layers:
        apply_edit(trial, Factorise(target=layer.name, rank=1), blank=True)
    try:
        counted = count_flops(trial, example)
    except Exception as error:  # The model's own code may raise anything.
        return f"the model fails with factors in its place ({type(error).__name__})"
    expected = flops - _flops(layers) + _flops(layers_of(trial, layers))
    if abs(counted - expected) > 1 + _TOLERANCE * expected:
        return "the model reads its weight directly, so factors would save nothing"
    return None


def _flops(layers: Sequence[Layer]) -> float:
    return sum(layer.weight_shape[0] * layer.columns * layer.positions for layer in layers)
