"""Copies of a model that leave the original untouched."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from automl.models.upcasting import Packed, Upcast

_SHARED_BYTES = 2**16


def clone_model(model: nn.Module) -> nn.Module:
    """A deep copy, with the model's edits and attachments."""
    return copy.deepcopy(model, _detached_caches(model))


def share_model(model: nn.Module) -> nn.Module:
    """A copy like `clone_model`'s, whose large weights take no memory until they are changed.

    Torch copies such a weight when either model first writes to it, by whatever means, so the two
    stay as independent as deep copies. The one exception is a NumPy view that was taken of the
    model's weight beforehand, so a model that the user still holds is cloned and not shared.
    """
    shared = {
        id(each): nn.Parameter(torch._lazy_clone(each.detach()), each.requires_grad)
        for each in model.parameters()
        if _can_share(each)
    }
    return with_parameters(model, shared)


def with_parameters(model: nn.Module, given: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A deep copy with these tensors in place of those with their ids; by default its very own."""
    given = {id(each): each for each in model.parameters()} if given is None else given
    return copy.deepcopy(model, {**_detached_caches(model), **given})


def _can_share(weight: Tensor) -> bool:
    if isinstance(weight, Packed):
        return True
    if isinstance(weight, Upcast):
        weight = weight.stored
    elif type(weight) is not nn.Parameter or weight.is_sparse or weight.nbytes < _SHARED_BYTES:
        return False
    # Torch shares whole storages, and only those that it allocated itself.
    storage = weight.untyped_storage()
    return (
        storage.resizable()
        and not (weight.is_cpu and weight.is_shared())
        and storage.nbytes() == weight.nbytes
    )


def clone_without_weights(model: nn.Module) -> nn.Module:
    """A copy whose state is on the meta device, for trying a change of structure cheaply."""
    blanks: dict[int, Any] = {}
    for tensor in unique_state(model).values():
        blank = tensor.detach().to("meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        blanks[id(tensor)] = nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank
    return with_parameters(model, blanks)


def _detached_caches(model: nn.Module) -> dict[int, Any]:
    # deepcopy refuses tensors that carry a graph, such as outputs a module kept from training.
    return {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and value.grad_fn is not None
    }


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers; one that is shared appears under each of its names."""
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def unique_state(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of the model's state, with each tied one under its first name only."""
    state = model.state_dict(keep_vars=True)
    names = {id(value): name for name, value in reversed(state.items())}
    return {
        name: value
        for name, value in state.items()
        if isinstance(value, Tensor) and names[id(value)] == name
    }
