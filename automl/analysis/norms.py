"""Batch norms as affine maps: folding them away, and fitting their statistics to new inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from automl.analysis.layers import BatchNorm, Layer
from automl.task.batch import Batch, run_model

_PLAIN_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_PLAIN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


def norm_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """The scale and shift that a batch norm applies in evaluation."""
    scale = torch.rsqrt(norm.running_var + norm.eps)
    if norm.weight is not None:
        scale = scale * norm.weight.detach()
    shift = -norm.running_mean * scale
    return scale, shift if norm.bias is None else shift + norm.bias.detach()


@torch.no_grad()
def fold_norms(model: nn.Module, layers: Sequence[Layer]) -> None:
    """Merges batch norms into the layers before them. The model is then only for evaluation."""
    for layer in layers:
        if layer.norm is None:
            continue
        module: Any = model.get_submodule(layer.name)
        norm = model.get_submodule(layer.norm)
        # Subclasses may do more than their base class, such as apply an activation.
        if type(module) in _PLAIN_LAYERS and type(norm) in _PLAIN_NORMS:
            scale, shift = norm_affine(norm)
            weight = module.weight * scale.view(-1, *[1] * (module.weight.ndim - 1))
            bias = shift if module.bias is None else module.bias * scale + shift
            module.weight, module.bias = nn.Parameter(weight), nn.Parameter(bias)
            norm.forward = _unchanged


def _unchanged(value: Tensor) -> Tensor:
    return value


@torch.no_grad()
def align_norms(model: nn.Module, batch: Batch) -> None:
    """Sets running statistics to the true ones without changing what the model computes.

    Repair leaves them out of date. The first training step, which uses the batch's own
    statistics, would then undo the repair.
    """
    seen: dict[Any, list[tuple[Tensor, Tensor]]] = {}

    def measure(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].movedim(1, -1).flatten(0, -2)
        mean = rows.mean(0)
        seen.setdefault(norm, []).append(((rows - mean).square_().mean(0), mean))

    hooks = [
        norm.register_forward_pre_hook(measure)
        for norm in model.modules()
        if isinstance(norm, BatchNorm) and norm.affine and norm.track_running_stats
    ]
    run_model(model, batch.inputs)
    for hook in hooks:
        hook.remove()
    for norm, [(variance, mean), *_] in seen.items():
        scale, shift = norm_affine(norm)
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
        norm.weight.copy_(scale * torch.sqrt(variance + norm.eps))
        norm.bias.copy_(shift + scale * mean)
