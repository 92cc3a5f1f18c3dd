"""Quantised experts in an hf folder, where transformers would hold them fused.

It reads them only from checkpoints that have a matrix for each expert, and dequantises them as it
stacks those. All of a model's then have one scheme, without zero points.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from automl.models.experts import split_experts
from automl.models.hf_config import skeleton
from automl.models.huggingface import make_compressible

EXPERTS_TARGET = r"re:.*experts\.\d+\.\w+$"
"""By a pattern like this one, transformers and vLLM know the experts' group in the config."""
_OF_AN_EXPERT = re.compile(r".*experts\.(\d+)\.(\w+)\.weight")

Parts = dict[str, Tensor]
"""The matrices that a checkpoint makes of one of an expert's layers, each with the rows it has."""


def fused_layers(model: Any) -> set[str]:
    """The layers that the stock model has only as slices of 3-D parameters."""
    return {
        f"{name}.{number}.{role}"
        for name, experts in split_experts(model).items()
        for number in range(len(experts.members))
        for role in experts.roles
    }


def stored_parts(stock: Any) -> dict[str, Parts]:
    """For the fused layers that the family's checkpoints hold expert by expert, their parts."""
    split = split_experts(make_compressible(skeleton(stock, {})))
    return {
        f"{name}.{number}.{role}": parts
        for name, experts in split.items()
        if not (experts.is_transposed or experts.has_bias)
        for role in experts.roles
        for number, parts in _parts(stock, f"{name}.{role}")
    }


def _parts(stock: Any, name: str) -> Iterator[tuple[int, Parts]]:
    """Has the library take apart a parameter whose rows hold their own numbers."""
    from transformers.core_model_loading import revert_weight_conversion

    experts, rows, _ = stock.get_parameter(name).shape
    numbered = torch.arange(rows).view(1, rows, 1).expand(experts, rows, 2)
    found: dict[int, Parts] = {}
    for key, tensor in revert_weight_conversion(stock, {name: numbered}).items():
        if not (match := _OF_AN_EXPERT.fullmatch(key)) or tensor.shape[1:] != (2,):
            return
        found.setdefault(int(match[1]), {})[match[2]] = tensor[:, 0]
    yield from found.items()
