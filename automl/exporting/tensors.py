"""Tensors as safetensors bytes: the form in which they are stored and sent between processes."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from automl.analysis.resizing import replace_tensors
from automl.errors import InputError
from automl.task.cloning import named_tensors


def to_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
    )


def from_bytes(content: bytes) -> dict[str, Tensor]:
    return dict(sorted(safetensors.torch.load(content).items()))


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, with each tied tensor under its first name only."""
    state = model.state_dict(keep_vars=True)
    names = {id(value): name for name, value in reversed(state.items())}
    return {
        name: value
        for name, value in state.items()
        if isinstance(value, Tensor) and names[id(value)] == name
    }


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in weights_of(model).values())


def restore_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Loads weights that may be narrower than the model's, resizing it to fit."""
    own, tensors = weights_of(model), named_tensors(model)
    different = sorted(own.keys() ^ weights.keys())
    different += [name for name in own if name in weights and own[name].ndim != weights[name].ndim]
    if different:
        raise InputError(
            f"The stored weights are for another architecture: they differ at {different[0]}. "
            "Pass the model that was compressed."
        )
    resized = {
        name: weights[name].to(own[name].device)
        for name in own
        if name in tensors and own[name].shape != weights[name].shape
    }
    replace_tensors(model, resized)
    model.load_state_dict(weights, strict=False)
