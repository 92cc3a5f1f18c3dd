"""Refits each layer in turn, so that it makes up for the errors of all the layers before it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.calls import LayerCall, output_rows, sample_positions
from automl.analysis.layers import Layer
from automl.analysis.norms import norm_affine
from automl.analysis.statistics import column_blocks, rows_wanted
from automl.space.least_squares import DAMPING, cholesky, gram, has_intercept, ridge, shift_outputs
from automl.space.method import Draft
from automl.space.walk import LayerWalk
from automl.task.batch import Batch, run_model

_MOMENTUM = 0.6
_SCARCITY_DAMPING = 0.3
"""Extra pull towards the starting weights for each column per row, against overfitting."""


class Thoroughness(NamedTuple):
    rows_per_column: int
    rounds: int
    """Of the fit before a ReLU, or over blocks of columns."""


QUICK = Thoroughness(rows_per_column=12, rounds=1)
THOROUGH = Thoroughness(rows_per_column=48, rounds=4)


class _Target(NamedTuple):
    positions: Tensor
    values: Tensor
    """[position, output]: the original's output after its norm and shortcut."""


class SequentialRepair:
    """The whole calibration set goes through as one batch, so a repair is one forward pass."""

    def __init__(
        self, original: nn.Module, layers: Sequence[Layer], samples: Batch, care: Thoroughness
    ) -> None:
        self._original, self._layers, self._samples, self._care = original, layers, samples, care

    @cached_property
    def _targets(self) -> dict[str, _Target]:
        targets: dict[str, _Target] = {}

        def record(call: LayerCall, shortcut: Tensor | None) -> None:
            wanted = rows_wanted(call.layer, self._care.rows_per_column)
            positions = sample_positions(call, wanted, seed=len(targets))
            values = _outputs(self._original, call, call.patches(positions), positions, shortcut)
            targets[call.layer.name] = _Target(positions, values)

        with LayerWalk(self._original, self._layers, record):
            run_model(self._original, self._samples.inputs)
        return targets

    @torch.no_grad()
    def repair(self, draft: Draft) -> None:
        targets, disturbed = self._targets, False

        def refit(call: LayerCall, shortcut: Tensor | None) -> None:
            nonlocal disturbed
            disturbed = disturbed or draft.kept_inputs(call.layer) is not None
            if disturbed:
                positions, values = targets[call.layer.name]
                outputs = draft.kept_outputs(call.layer)
                wanted = values if outputs is None else values.index_select(1, outputs)
                _refit(draft.model, call, _Target(positions, wanted), shortcut, self._care.rounds)

        with LayerWalk(draft.model, self._layers, refit):
            run_model(draft.model, self._samples.inputs)


def _outputs(
    model: nn.Module, call: LayerCall, patches: Tensor, positions: Tensor, shortcut: Tensor | None
) -> Tensor:
    layer, weight = call.layer, call.arguments["weight"].flatten(1).unflatten(0, (call.groups, -1))
    values = (patches @ weight.mT).transpose(0, 1).flatten(1)
    if (bias := call.arguments.get("bias")) is not None:
        values += bias
    if layer.norm is not None:
        scale, shift = norm_affine(model.get_submodule(layer.norm))
        values = torch.addcmul(shift, values, scale)
    return values if shortcut is None else values + output_rows(layer, shortcut, positions)


def _refit(
    model: nn.Module, call: LayerCall, target: _Target, shortcut: Tensor | None, rounds: int
) -> None:
    layer, weight = call.layer, call.arguments["weight"]
    patches = call.patches(target.positions)
    actual = _outputs(model, call, patches, target.positions, shortcut)
    by_group = [v.unflatten(1, (call.groups, -1)).transpose(0, 1) for v in (actual, target.values)]
    change, offsets = _solve(
        layer, patches, *by_group, intercept=has_intercept(model, layer), rounds=rounds
    )
    scale = weight.new_ones(len(weight))
    if layer.norm is not None:
        scale, _ = norm_affine(model.get_submodule(layer.norm))
    # A channel that its norm all but silences would need enormous weights, so it is left alone.
    inverse = torch.where(scale.abs() > 1e-3 * scale.abs().max(), 1 / scale, 0)
    weight += (change.flatten(0, 1) * inverse.unsqueeze(1)).view(weight.shape)
    shift_outputs(model, layer, offsets.flatten() * inverse)


def _solve(
    layer: Layer, patches: Tensor, actual: Tensor, wanted: Tensor, *, intercept: bool, rounds: int
) -> tuple[Tensor, Tensor]:
    """The change of weights [group, output, column] and of offsets that best turns the actual
    outputs into the wanted ones. Before a ReLU, any negative value will do for a negative one.
    """
    groups, rows, columns = patches.shape
    mean = patches.mean(1, keepdim=True) * intercept
    patches -= mean
    strength = DAMPING + _SCARCITY_DAMPING * columns / rows
    blocks = []
    for block in column_blocks(columns, layer.kernel):
        second = gram(patches[..., block])
        blocks.append((block, cholesky(second, strength), ridge(second, strength)))
    change = patches.new_zeros(groups, columns, wanted.shape[-1])
    offsets = torch.zeros_like(wanted[:, :1])
    previous = (change, offsets, actual)
    free = (wanted <= 0) if layer.rectified else None
    for _ in range(rounds if layer.rectified or len(blocks) > 1 else 1):
        current = (change, offsets, actual)
        change, offsets, actual = (
            old.lerp(new, 1 + _MOMENTUM) for old, new in zip(previous, current, strict=True)
        )
        previous = current
        goal = wanted if free is None else torch.where(free, actual.clamp_max(0), wanted)
        drift = (goal - actual).mean(1, keepdim=True) * intercept
        offsets += drift
        actual += drift
        for block, factor, damping in blocks:
            pull = patches[..., block].mT @ (goal - actual) - damping * change[:, block]
            step = torch.cholesky_solve(pull, factor).to(change.dtype)
            change[:, block] += step
            actual += patches[..., block] @ step
    return change.mT, offsets - mean @ change
