"""The fused experts of transformers, as modules of plain linear layers.

The library keeps a block's experts in 3-D parameters and multiplies by its own kernels. Split, each
expert's matrices are layers like any others, for every method and format.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_DOWN = "down_proj"
_TRAITS = ("has_gate", "has_bias", "is_transposed")
"""The library gives these to all experts whose kernels it can exchange."""


class Expert(nn.Module):
    """One expert: `gate_up_proj`, or `up_proj` if it has no gate, and then `down_proj`."""

    def forward(self, rows: Tensor, activate: Callable[[Tensor], Tensor]) -> Any:
        up, down = self.children()
        return down(activate(up(rows)))


class Experts(nn.Module):
    """A block's experts, numbered from 0. Each runs only on the tokens that are routed to it.

    It takes over the stock module's settings and its other parts, such as the activation.
    """

    has_gate: bool
    has_bias: bool
    is_transposed: bool

    def __init__(self, fused: nn.Module) -> None:
        """The stock module gives up its weights."""
        super().__init__()
        vars(self).update(vars(fused))
        self.stock: Any = type(fused)
        members = [Expert() for _ in range(len(fused.get_parameter(_DOWN)))]
        for role in self.roles:
            weights: Any = self._parameters.pop(role)
            biases: Any = self._parameters.pop(f"{role}_bias") if self.has_bias else None
            for number, member in enumerate(members):
                weight = weights[number].T if self.is_transposed else weights[number]
                layer = nn.Linear(weight.shape[1], len(weight), self.has_bias, device="meta")
                layer.weight = _own(weight, weights)
                if self.has_bias:
                    layer.bias = _own(biases[number], biases)
                member.add_module(role, layer)
        for number, member in enumerate(members):
            self.add_module(str(number), member.train(self.training))

    @property
    def roles(self) -> tuple[str, str]:
        """The names of each expert's layers, and of the stock module's parameters."""
        return "gate_up_proj" if self.has_gate else "up_proj", _DOWN

    @property
    def members(self) -> list[nn.Module]:
        return [child for name, child in self.named_children() if name.isdigit()]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # A graph must hold every expert, whichever of them its example needs.
        is_traced = torch.compiler.is_compiling()
        picked = set() if is_traced else set(chain.from_iterable(top_k_index.tolist()))
        activate: Any = partial(self.stock._apply_gate, self) if self.has_gate else self.act_fn
        mixed = torch.zeros_like(hidden_states)
        for number, member in enumerate(self.members):
            if is_traced or number in picked:
                tokens, ranks = torch.nonzero(top_k_index == number, as_tuple=True)
                outputs = member(hidden_states[tokens], activate)
                if getattr(self, "has_post_expert_norm", False):
                    numbers = torch.full_like(tokens, number)
                    outputs = self.stock._apply_post_expert_norm(self, outputs, numbers)
                weighted = outputs * top_k_weights[tokens, ranks].unsqueeze(1)
                mixed.index_add_(0, tokens, weighted.to(mixed.dtype))
        return mixed


def _own(part: Tensor, whole: Tensor) -> nn.Parameter:
    copy = part.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(copy, whole.requires_grad)


def _is_fused(module: nn.Module) -> bool:
    down = module._parameters.get(_DOWN)
    return down is not None and down.ndim == 3 and all(each in vars(module) for each in _TRAITS)


def with_split_experts(model: nn.Module) -> nn.Module:
    """In place: each module of fused experts becomes `Experts`."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if _is_fused(child):
                setattr(parent, name, Experts(child))
    return model


def split_experts(model: nn.Module) -> dict[str, Experts]:
    """The modules that were fused, by name."""
    return {name: each for name, each in model.named_modules() if isinstance(each, Experts)}


def _stacks(model: nn.Module) -> Iterator[tuple[str, list[str], bool]]:
    """Each stock parameter's name, its parts' names, and whether it holds them transposed."""
    for name, experts in split_experts(model).items():
        numbers = range(len(experts.members))
        for role in experts.roles:
            weights = [f"{name}.{number}.{role}.weight" for number in numbers]
            yield f"{name}.{role}", weights, experts.is_transposed
            yield f"{name}.{role}_bias", [re.sub("weight$", "bias", e) for e in weights], False


def fused_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as the stock model has them. Experts that are not among them are left out."""
    state = dict(state)
    for name, parts, is_transposed in _stacks(model):
        if parts[0] in state:
            tensors = (state.pop(each).detach() for each in parts)
            state[name] = torch.stack([each.T if is_transposed else each for each in tensors])
    return state


def split_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `fused_state`."""
    state = dict(state)
    for name, parts, is_transposed in _stacks(model):
        if name in state and len(state[name]) == len(parts):
            stacked = state.pop(name)
            state.update(zip(parts, stacked.mT if is_transposed else stacked, strict=True))
    return state
