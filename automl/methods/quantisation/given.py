"""The quantisation that an earlier run left on a model, which every candidate keeps."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.config.methods import BitsSettings, CodebookSettings
from automl.methods.cost import Plan
from automl.methods.quantisation.activations import QuantisedActivation
from automl.methods.quantisation.levels import UNSATURATED_LIMIT
from automl.methods.quantisation.rounding import Rounding
from automl.methods.quantisation.smoothing import SCALES_DTYPE
from automl.methods.quantisation.weights import CodebookWeights, GroupWeights, QuantisedWeights
from automl.models.attachments import attachments_of
from automl.repair.candidate import Candidate, LayerFit

_UNCHANGED = 2.5e-3
"""Weights that are so near their earlier levels, relatively, were not moved by a repair.

Holding the levels in bfloat16 moves them by less.
"""


@dataclass(frozen=True)
class _SameLevels:
    """The constraint that a weight lies on its earlier levels, or on new ones of their kind."""

    earlier: QuantisedWeights
    shape: tuple[int, ...]
    rounding: Rounding
    bytes_per_range: float

    @classmethod
    def of(
        cls, model: nn.Module, layer: Layer, earlier: QuantisedWeights, trains: bool
    ) -> "_SameLevels":
        size, levels = earlier.range_size, earlier.levels
        kind = {layer.size: "tensor", layer.size // layer.weight_shape[0]: "channel"}.get(
            size, "bucket"
        )
        shared = {"range": size if isinstance(earlier, GroupWeights) else kind, "bucket": size}
        shared["fold_norms"] = earlier.norm is not None
        settings = (
            CodebookSettings.model_validate(shared | {"train": earlier.trains})
            if isinstance(earlier, CodebookWeights)
            else BitsSettings.model_validate(shared)
        )
        unsaturated = getattr(levels, "limit", None) == UNSATURATED_LIMIT
        stored = earlier.store(model, resumable=False)[1]
        own = sum(
            stored[name].nbytes for name in stored.keys() - {"packed", "row_scale", "column_scale"}
        )
        rounding = Rounding(levels.bits, settings, unsaturated, trains)
        return cls(
            replace(earlier, latent=None, delay=0),
            layer.weight_shape,
            rounding,
            own / len(levels.table),
        )

    @property
    def key(self) -> int:
        return self.rounding.bits

    def range_bytes(self, outputs: int, columns: int) -> int:
        settings = self.rounding.settings
        ranges = math.ceil(outputs * columns / settings.range_size(outputs * columns, columns))
        scales = SCALES_DTYPE.itemsize * columns * (self.earlier.column_scale is not None)
        return math.ceil(ranges * self.bytes_per_range) + 4 * outputs * settings.fold_norms + scales

    def impose(self, fit: LayerFit) -> tuple[Tensor, QuantisedWeights]:
        if fit.layer.name == self.earlier.target and fit.weight.numel() == math.prod(self.shape):
            earlier = copy.deepcopy(self.earlier)
            nearest = earlier.nearest(fit.weight.flatten(0, 1)).view(fit.weight.shape)
            nearest = nearest if fit.mask is None else nearest.where(fit.mask, 0)
            if (nearest - fit.weight).norm() <= _UNCHANGED * fit.weight.norm():
                return nearest, earlier
        return self.rounding.impose(fit)

    def for_part(self, part: Layer, kept: Tensor | None) -> "_SameLevels":
        """With the scales of the inputs that are left. A second factor's inputs are new."""
        if (scales := self.earlier.column_scale) is None:
            return self
        if part.inputs_of is None:
            scales = scales.new_ones(part.columns)
        elif kept is not None:
            scales = scales.to(kept.device)[kept]
        return replace(self, rounding=replace(self.rounding, column_scale=scales))


class GivenLevels:
    """Keeps each quantised weight's bits and kind of levels, and the activations' ranges."""

    def __init__(self, model: nn.Module, weights: Sequence[Layer], *, trains: bool) -> None:
        """`weights` are the layers and then the matrices. With none, nothing is kept."""
        attachments = attachments_of(model) if weights else []
        earlier = {each.target: each for each in attachments if isinstance(each, QuantisedWeights)}
        self.kept = {
            row: (each, _SameLevels.of(model, each, earlier[each.name], trains))
            for row, each in enumerate(weights)
            if each.name in earlier
        }
        self._activations = [each for each in attachments if isinstance(each, QuantisedActivation)]
        self._rows = {each.name: row for row, each in enumerate(weights)}

    def write(self, plan: Plan) -> None:
        if not (self.kept or self._activations):
            return
        weights = plan.weights
        for row, outputs, columns in zip(
            weights.rows, weights.outputs, weights.columns, strict=True
        ):
            if row in self.kept:
                levels = self.kept[row][1]
                plan.bits[row] = levels.rounding.bits
                plan.encoding_bytes += levels.range_bytes(int(outputs), int(columns))
        for each, levels in self.kept.values():
            if each.is_matrix and plan.keeps(each):
                plan.matrix_bits[each.name] = levels.rounding.bits
                plan.encoding_bytes += levels.range_bytes(*each.weight_shape)
        for activation in self._activations:
            if plan.module_stays[plan.layout.modules.row(activation.target)]:
                plan.encoding_bytes += activation.stored_bytes
                plan.activation_sites += (activation.target,)
                if activation.side == "input" and activation.target in self._rows:
                    plan.activation_bits[self._rows[activation.target]] = activation.bits

    def apply(self, candidate: Candidate) -> None:
        for layer, levels in self.kept.values():
            for part in candidate.parts_of(layer):
                candidate.constrain(part, levels.for_part(part, candidate.kept_inputs(part)))
        present = {layer.original_name for layer in candidate.layers}
        for each in self._activations:
            # Repair gives the original's activations back, so their ranges still hold.
            if each.target in present or not candidate.is_replaced(each.target):
                candidate.after_repair.append(replace(each, delay=0).install)
