"""Refits each layer in turn, so that it makes up for the errors of all the layers before it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.calls import LayerCall, output_rows, sample_positions
from automl.analysis.layers import Layer
from automl.analysis.norms import norm_affine
from automl.analysis.padding import real_tokens
from automl.space.constraints import Imposed
from automl.space.least_squares import norm_scale, shift_outputs
from automl.space.method import Draft
from automl.space.regression import Regression
from automl.space.targets import Target, afford_targets
from automl.space.walk import LayerWalk
from automl.task.batch import Batch, run_model


class Thoroughness(NamedTuple):
    rows_per_column: int
    rounds: int
    """Of the fit before a ReLU, or over blocks of columns."""


QUICK = Thoroughness(rows_per_column=12, rounds=1)
THOROUGH = Thoroughness(rows_per_column=48, rounds=4)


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
    def _tokens(self) -> Tensor | None:
        return real_tokens(self._original, self._layers, self._samples)

    @cached_property
    def _targets(self) -> dict[str, Target]:
        targets: dict[str, Target] = {}
        filled = 1.0 if self._tokens is None else float(self._tokens.float().mean())
        rows, halved = afford_targets(
            self._layers, filled * len(self._samples), self._care.rows_per_column
        )

        def record(call: LayerCall, shortcut: Tensor | None) -> None:
            positions = sample_positions(call, rows[call.layer.name], seed=len(targets))
            values = _outputs(self._original, call, call.patches(positions), positions, shortcut)
            targets[call.layer.name] = Target.of(positions, values, halved=halved)

        with LayerWalk(self._original, self._layers, record, self._tokens):
            run_model(self._original, self._samples.inputs)
        return targets

    @torch.no_grad()
    def repair(self, draft: Draft) -> None:
        targets, disturbed = self._targets, False

        def refit(call: LayerCall, shortcut: Tensor | None) -> None:
            nonlocal disturbed
            layer, constrained = call.layer, call.layer.name in draft.constraints
            lost_inputs = (layer.weight_name, layer.input_dim) in draft.kept
            disturbed = disturbed or constrained or lost_inputs
            # A transposed convolution's constraint is already imposed, and a fit would undo it.
            if disturbed and (layer.refittable or not constrained):
                _refit(draft, call, targets[layer.name], shortcut, self._care.rounds)

        with LayerWalk(draft.model, self._layers, refit, self._tokens):
            run_model(draft.model, self._samples.inputs)


def _outputs(
    model: nn.Module, call: LayerCall, patches: Tensor, positions: Tensor, shortcut: Tensor | None
) -> Tensor:
    layer = call.layer
    weight = layer.by_output(call.arguments["weight"]).flatten(1).unflatten(0, (call.groups, -1))
    values = (patches @ weight.mT).transpose(0, 1).flatten(1)
    if (bias := call.arguments.get("bias")) is not None:
        values += bias
    if layer.norm is not None:
        scale, shift = norm_affine(model.get_submodule(layer.norm))
        values = torch.addcmul(shift, values, scale)
    return values if shortcut is None else values + output_rows(layer, shortcut, positions)


def _refit(
    draft: Draft, call: LayerCall, target: Target, shortcut: Tensor | None, rounds: int
) -> None:
    model, layer, weight = draft.model, call.layer, call.layer.by_output(call.arguments["weight"])
    wanted = target.values(draft.kept.get((layer.weight_name, layer.output_dim)))
    patches = call.patches(target.positions)
    actual = _outputs(model, call, patches, target.positions, shortcut)
    regression = Regression(patches, layer.kernel, intercept=layer.has_intercept)
    actual, wanted = (
        each.unflatten(1, (call.groups, -1)).transpose(0, 1) for each in (actual, wanted)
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
