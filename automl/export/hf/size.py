"""What a policy's model takes as an hf folder."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from automl.config.methods import FLOAT_BITS, MAX_BITS, BitsSettings
from automl.export.hf.compressed_tensors import (
    packed_bytes,
    readers_of,
    scale_dtype,
    takes_a_byte,
)
from automl.export.hf.experts import fused_layers
from automl.methods.cost import ModuleRows, Plan
from automl.methods.space import Space
from automl.models.cloning import unique_state
from automl.models.folding import folded_weights
from automl.models.precision import dtypes_of

_ENTRY_BYTES = 90
"""At most, for a tensor's entry in the weights' header, without its name."""
_CONFIG_BYTES = 3072
"""At most, for the groups of a quantised model's config and the settings of generation."""


class FolderSize:
    """Prices plans. Weights are counted exactly, and headers and configs generously."""

    def __init__(
        self,
        model: Any,
        space: Space,
        bits: BitsSettings,
        files: Mapping[str, bytes],
        on_load: bool,
    ) -> None:
        modules, weights, by_weight = ModuleRows(model), space.weights, readers_of(model)
        self._fixed = sum(map(len, files.values())) + _CONFIG_BYTES
        self._fixed += len(model.config.to_json_string(use_diff=False))
        # A folded weight is stored as a direction and its lengths, under longer names.
        for name, each in unique_state(model).items():
            if name in folded_weights(model):
                self._fixed += 3 * _ENTRY_BYTES + 4 * max(each.shape)
        self._entries = np.zeros(len(modules))
        for name in unique_state(model):
            self._entries[modules.row(name)] += _ENTRY_BYTES + len(name)
        readers = [by_weight[id(model.get_parameter(each.weight_name))] for each in weights]
        # Unpacked weights have their scales and zero points under each module that reads them.
        self._readers = np.array([1 if on_load else len(each) for each in readers])
        self._scale_bytes = self._readers * scale_dtype(model, on_load=on_load).itemsize
        experts = fused_layers(model)
        self._has_zeros = np.array([each.name not in experts for each in weights], dtype=bool)
        self._scale_bytes[~self._has_zeros] = scale_dtype(model, on_load=True).itemsize
        self._is_packed = np.array([on_load or not takes_a_byte(model, each) for each in readers])
        # Three further tensors, and the name among the config's targets.
        self._further_entries = np.array([4 * (_ENTRY_BYTES + len(w.name)) for w in weights])
        self._module_rows = np.array([modules.row(each.name) for each in weights], dtype=int)
        dtypes = dtypes_of(model)
        self._float_bytes = np.array([dtypes.of(w.weight_name).itemsize for w in weights])
        self._kernels = np.array([each.kernel for each in weights])
        self._matrices = [each.name for each in space.matrices]
        self._matrix_sizes = np.array([m.weight_shape for m in space.matrices]).reshape(-1, 2)
        self._group = bits.range if isinstance(bits.range, int) else 1
        self._own_groups = np.array([bits.range_size(w.size, w.columns) for w in weights])

    def __call__(self, plan: Plan) -> float:
        rows, inputs = np.concatenate([plan.sizes, self._matrix_sizes]).T
        of_matrices = [plan.matrix_bits.get(name, FLOAT_BITS) for name in self._matrices]
        bits, columns = np.concatenate([plan.bits, of_matrices]), inputs * self._kernels
        groups = columns / np.where(columns % self._group, self._own_groups, self._group)
        zeros = groups * (self._has_zeros & (bits < MAX_BITS))
        quantised = self._further_entries + np.where(
            self._is_packed,
            packed_bytes(rows, columns, zeros, bits),
            rows * (columns + zeros * self._readers),
        )
        quantised += rows * groups * self._scale_bytes
        floats = rows * columns * self._float_bytes
        weights = np.where(bits < FLOAT_BITS, quantised, floats)
        weights[len(plan.sizes) :] -= floats[len(plan.sizes) :]  # Their modules' bytes have these.
        others = (plan.module_bytes + self._entries) @ plan.module_stays
        return float(weights @ plan.module_stays[self._module_rows] + others + self._fixed)
