"""The size of a weights file's header, which can be a fifth of a small model's file."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from torch import nn

from automl.analysis.layers import Layer
from automl.config.methods import FLOAT_BITS, MAX_BITS
from automl.export.weights_file import described_structure, file_bytes, weight_bytes
from automl.methods.cost import Cost, ModuleRows, Plan
from automl.methods.space import Space
from automl.models.cloning import unique_state
from automl.models.edits import Factorise, Remove
from automl.models.tensors import header_entry

_FRAME = len('12345678{"__metadata__":{"automl":""},}1234567')
"""Its length in front, and padding to a multiple of eight bytes."""
_FACTOR = len(".second")
_ANY_LEVELS = {"range": 2, "fold_norms": True, "train": "codebook"}


def _in_metadata(value: Any) -> int:
    """The length of a value and its comma in JSON that is itself a JSON string."""
    return len(json.dumps(json.dumps(value, separators=(",", ":")))) - 1


def _entry(name: str, shape: Sequence[int]) -> int:
    """A tensor's entry and its comma, without the digits of its two offsets."""
    return len(header_entry(name, "BF16", shape, 0, 0)) - 1


class WeightsHeader:
    """Adds to a plan's bytes the most that its header can take, which is a few percent too much."""

    def __init__(self, model: nn.Module, space: Space) -> None:
        modules = ModuleRows(model)
        # A budget is a share of the original's file, so that must not be counted too large.
        self._original = space.original
        self._original_header = file_bytes(model) - weight_bytes(model)
        self._tensors = np.zeros((2, len(modules)))
        """For each module, the length and the number of its entries. So are all such pairs."""
        for name, tensor in unique_state(model).items():
            self._tensors[:, modules.row(name)] += _entry(name, tensor.shape), 1
        self._parents = np.array([modules.row(name.rpartition(".")[0]) for name in modules.names])
        removal = Remove(
            target="-", leaves="identity", tuple_length=10, passes=[0], cache_layer=100
        )
        self._removals = _in_metadata(removal.model_dump()) + np.array([*map(len, modules.names)])
        self._fixed = _FRAME + _in_metadata(described_structure(model) | {"more_edits": []})
        uses = [method.header_use for method in space.methods]
        self._fixed += sum(use.fixed for use in uses)
        if sizes := [path for use in uses for path in use.attributes]:
            self._fixed += _in_metadata(dict.fromkeys(sizes, 10**4))
        # Levels that the model came with may be of any kind.
        rounding = next((use.rounding for use in uses if use.rounding is not None), _ANY_LEVELS)
        self._matrices = space.matrices
        self._levels = (
            np.array([_levels(each, rounding) for each in space.weights]).reshape(-1, 2).T
        )
        self._masks = np.array([_mask(each) for each in space.weights]).reshape(-1, 2).T
        self._factors = np.array([_factors(each) for each in space.layers]).reshape(-1, 2).T
        self._scales = np.array([_scales(each) for each in space.layers]).reshape(-1, 2).T
        self._may_inherit_scales = "activations" not in rounding
        self._between = (
            np.array([_activation(f"{each.name}.second") for each in space.layers]).reshape(-1, 2).T
        )

    def __call__(self, plan: Plan, cost: Cost) -> Cost:
        if self._original.items() <= cost.items():
            return cost | {"bytes": cost["bytes"] + self._original_header}
        weights, stays = plan.weights, plan.module_stays
        matrices = [(len(plan.bits) + n, m) for n, m in enumerate(self._matrices) if plan.keeps(m)]
        rows = np.array([*weights.rows, *(row for row, _ in matrices)], dtype=int)
        bits = [
            *plan.bits[weights.rows],
            *(plan.matrix_bits.get(m.name, FLOAT_BITS) for _, m in matrices),
        ]
        density = [
            *np.broadcast_to(plan.density, len(weights.rows)),
            *(plan.matrix_density.get(m.name, 1.0) for _, m in matrices),
        ]
        factorised = weights.rows[weights.is_second]
        is_smoothed = (plan.bits == MAX_BITS) & (plan.activation_bits == MAX_BITS) & ~plan.removed
        is_smoothed &= plan.has_dynamic_ranges or self._may_inherit_scales
        length, count = (
            self._tensors @ stays
            + self._levels[:, rows] @ np.less(bits, FLOAT_BITS)
            + self._scales @ is_smoothed
            + self._masks[:, rows] @ np.less(density, 1)
            + self._factors[:, factorised].sum(1)
            + self._between[:, factorised] @ (plan.activation_bits[factorised] < FLOAT_BITS)
            + sum(np.array(_activation(n, plan.has_dynamic_ranges)) for n in plan.activation_sites)
        )
        length += self._fixed + self._removals @ (~stays & stays[self._parents])
        offsets = 2 * count * len(str(round(cost["bytes"])))
        return cost | {"bytes": float(cost["bytes"] + length + offsets)}


def _levels(layer: Layer, settings: Mapping[str, Any]) -> tuple[int, int]:
    """What quantising adds. The packed indices take the place of the weight's own entry."""
    facts: dict[str, Any] = {"shape": layer.weight_shape, "bits": 8, "limit": 64}
    facts["range"] = layer.size if settings.get("range") != "channel" else layer.columns
    facts |= {
        key: each
        for key, each in (("delay", settings.get("delay")), ("trains", settings.get("train")))
        if each
    }
    names = ["steps", "zeros"] if isinstance(settings.get("range"), int) else ["levels"]
    if settings.get("fold_norms") and layer.norm:
        facts["norm"], names = layer.norm, [*names, "row_scale"]
    entries = sum(_entry(f"{layer.name}:{name}", [layer.size]) for name in names)
    return entries + _in_metadata(["groups", layer.name, facts]), len(names)


def _scales(layer: Layer) -> tuple[int, int]:
    entry = _entry(f"{layer.name}.first:column_scale", [layer.columns])
    return (entry, 1) if layer.kind == "linear" else (0, 0)


def _mask(layer: Layer) -> tuple[int, int]:
    facts = {"shape": layer.weight_shape, "kept": layer.size, "block": [1, 1]}
    return _entry(f"{layer.name}:mask", [layer.size]) + _in_metadata(["mask", layer.name, facts]), 1


def _factors(layer: Layer) -> tuple[int, int]:
    """A further weight, the edit, and the longer names in all entries of the two factors."""
    edit = Factorise(target=layer.name or "-", rank=layer.weight_shape[0]).model_dump()
    return _entry(layer.weight_name, layer.weight_shape) + _in_metadata(edit) + 12 * _FACTOR, 1


@cache
def _activation(module: str, is_dynamic: bool = False) -> tuple[int, int]:
    facts = {"side": "output", "bits": 8, "symmetric": True}
    described = _in_metadata(["activation", module, facts])
    return (described, 0) if is_dynamic else (described + _entry(f"{module}:output_range", [2]), 1)
