"""The one call of `nn.MultiheadAttention`, spelt out so that its attention can be intercepted."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_RARE = ("bias_k", "static_k", "static_v", "q_proj_weight")


def multi_head_call(func: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The arguments by keyword, if this is such a call with a batch and no keys of its own."""
    if func is not functional.multi_head_attention_forward:
        return None
    call = signature(func).bind(*args, **(kwargs or {})).arguments
    is_rare = call["add_zero_attn"] or any(call.get(each) is not None for each in _RARE)
    return None if is_rare or call["query"].ndim != 3 else call


def spelt_out(call: dict[str, Any], attend: Callable[..., Tensor]) -> Tensor:
    """The call's first result. `attend` is called as `scaled_dot_product_attention` would be."""
    given = [call[each] for each in ("query", "key", "value")]
    weight, bias = call["in_proj_weight"], call["in_proj_bias"]
    if given[0] is given[1] is given[2]:
        parts = functional.linear(given[0].transpose(0, 1), weight, bias).chunk(3, -1)
    else:
        biases = [None] * 3 if bias is None else bias.chunk(3)
        inputs = (each.transpose(0, 1) for each in given)
        parts = tuple(map(functional.linear, inputs, weight.chunk(3), biases))
    heads = [each.unflatten(2, (call["num_heads"], -1)).transpose(1, 2) for each in parts]
    dropout = call["dropout_p"] if call.get("training", True) else 0.0
    mixed = attend(*heads, attn_mask=_mask(call, heads[0]), dropout_p=dropout)
    mixed = mixed.transpose(1, 2).flatten(2)
    return functional.linear(mixed, call["out_proj_weight"], call["out_proj_bias"]).transpose(0, 1)


def _mask(call: dict[str, Any], queries: Tensor) -> Tensor | None:
    """Both of its masks as one, which is added to scores of [sample, head, query, key]."""
    masks = []
    if (pairs := call.get("attn_mask")) is not None:
        is_shared = pairs.ndim == 2
        masks.append(pairs[None, None] if is_shared else pairs.unflatten(0, queries.shape[:2]))
    if (padding := call.get("key_padding_mask")) is not None:
        masks.append(padding[:, None, None])
    masks = [torch.where(e, -torch.inf, 0.0) if e.dtype == torch.bool else e for e in masks]
    return sum(masks[1:], masks[0]).to(queries.dtype) if masks else None
