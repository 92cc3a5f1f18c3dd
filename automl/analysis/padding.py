"""Padded tokens, which would otherwise fill a text model's statistics and take most of its time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from automl.analysis.calls import LayerInterceptor
from automl.analysis.layers import Layer
from automl.data.batch import Batch, run_model, tensors_in

_TRIAL_SAMPLES = 2
_TOKEN_INPUTS = frozenset({"input_ids", "attention_mask", "token_type_ids"})
_MOST_GROUPS, _FEWEST_IN_A_GROUP = 4, 8


@torch.no_grad()
def real_tokens(model: nn.Module, layers: Sequence[Layer], batch: Batch) -> Tensor | None:
    """The batch's token mask, if a trial shows that the model's outputs do not need the padding."""
    mask = batch.token_mask
    if mask is None:
        return None
    lengths = mask.sum(1)
    shortest = lengths.masked_fill(lengths == 0, mask.shape[1]).argsort(stable=True)
    shortest = shortest[:_TRIAL_SAMPLES]
    inputs, own = Batch(batch.inputs).select(shortest.tolist()).inputs, mask[shortest]
    with LayerInterceptor(model, layers):
        expected = tensors_in(run_model(model, inputs))
    with LayerInterceptor(model, layers, own):
        actual = tensors_in(run_model(model, inputs))
    for pair in zip(actual, expected, strict=True):
        mine, theirs = ((t[own] if t.shape[:2] == own.shape else t).float() for t in pair)
        if not (mine - theirs).norm() <= 1e-3 * theirs.norm():
            return None
    return mask


def run_by_length(run: Callable[[Any], Any], inputs: Any) -> Any:
    """Runs texts in groups of like length, each without the padding after its longest.

    Outputs for each token get zeros in its place.
    """
    mask = Batch(inputs).token_mask
    if mask is None or not inputs.keys() <= _TOKEN_INPUTS:
        return run(inputs)
    order, outputs = _ends(mask).argsort(stable=True), []
    for rows in order.tensor_split(max(min(len(order) // _FEWEST_IN_A_GROUP, _MOST_GROUPS), 1)):
        length = int(_ends(mask[rows]).max())
        own = run({name: each[rows, :length] for name, each in inputs.items()})
        outputs.append(tree_map_only(Tensor, partial(_padded, length, mask.shape[1]), own))

    def joined(*parts: Any) -> Any:
        return torch.cat(parts)[order.argsort()] if isinstance(parts[0], Tensor) else parts[0]

    return tree_map(joined, *outputs)


def trimmed(batch: Batch) -> Batch:
    """The texts, and any targets for each token, without the padding after the longest."""
    mask = batch.token_mask
    if mask is None or not batch.inputs.keys() <= _TOKEN_INPUTS:
        return batch
    length = int(_ends(mask).max())
    return batch.map(lambda t: t[:, :length].contiguous() if t.shape[:2] == mask.shape else t)


def _ends(mask: Tensor) -> Tensor:
    """Where each text ends, but not before 2: a traced model may take no axis of one."""
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp_min(2)


def _padded(length: int, whole: int, output: Tensor) -> Tensor:
    is_by_token = output.ndim == 3 and output.shape[1] == length
    return nn.functional.pad(output, (0, 0, 0, whole - length)) if is_by_token else output


@torch.no_grad()
def runs_by_length(model: nn.Module, batch: Batch, *, ignores_padding: bool = False) -> bool:
    """Whether a trial shows that `run_by_length` gives this model's outputs, or real tokens'."""
    if (mask := batch.token_mask) is None:
        return False
    shortest = mask.sum(1).argsort(stable=True)[: _TRIAL_SAMPLES + 1].flip(0)
    inputs = batch.select(shortest.tolist()).inputs
    try:
        actual = tensors_in(run_by_length(lambda each: run_model(model, each), inputs))
    except Exception:  # Models refuse a length in every possible way.
        return False
    expected, real = tensors_in(run_model(model, inputs)), mask[shortest]
    if ignores_padding:
        actual, expected = (
            [t[real] if t.shape[:2] == real.shape else t for t in each]
            for each in (actual, expected)
        )
    pairs = zip(actual, expected, strict=True)
    return all(
        a.shape == b.shape and (a.float() - b.float()).norm() <= 1e-3 * b.float().norm()
        for a, b in pairs
    )
