"""Refits each layer in turn, so that it makes up for the errors of all the layers before it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.calls import LayerCall, output_rows, sample_positions
from automl.analysis.layers import Layer
from automl.analysis.norms import norm_affine
from automl.analysis.statistics import rows_wanted
from automl.space.constraints import Imposed
from automl.space.least_squares import norm_scale, shift_outputs
from automl.space.method import Draft
from automl.space.regression import Regression
from automl.space.walk import LayerWalk
from automl.task.batch import Batch, run_model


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

    @staticmethod
    def reaches(layer: Layer) -> bool:
        return layer.refittable and layer.calls == 1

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
            layer = call.layer
            changed = layer.name in draft.constraints or draft.kept_inputs(layer) is not None
            disturbed = disturbed or changed
            if disturbed:
                positions, values = targets[layer.name]
                outputs = draft.kept_outputs(layer)
                wanted = values if outputs is None else values.index_select(1, outputs)
                _refit(draft, call, _Target(positions, wanted), shortcut, self._care.rounds)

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
    draft: Draft, call: LayerCall, target: _Target, shortcut: Tensor | None, rounds: int
) -> None:
    model, layer, weight = draft.model, call.layer, call.arguments["weight"]
    patches = call.patches(target.positions)
    actual = _outputs(model, call, patches, target.positions, shortcut)
    regression = Regression(patches, layer.kernel, intercept=layer.has_intercept)
    actual, wanted = (
        each.unflatten(1, (call.groups, -1)).transpose(0, 1) for each in (actual, target.values)
    )
    change, offsets = regression.solve(actual, wanted, rounds, rectified=layer.rectified)
    scale = norm_scale(model, layer)
    scale = weight.new_ones(len(weight)) if scale is None else scale
    # A channel that its norm all but silences would need enormous weights, so it is left alone.
    inverse = torch.where(scale.abs() > 1e-3 * scale.abs().max(), 1 / scale, 0)
    weight += (change.flatten(0, 1) * inverse.unsqueeze(1)).view(weight.shape)
    shift_outputs(model, layer, offsets.flatten() * inverse)
    if layer.name in draft.constraints:
        moments = regression.blocks(), regression.mean[:, 0]
        Imposed.on(draft, layer, *moments, thorough=rounds > 1).write(draft, layer)
