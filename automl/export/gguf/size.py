"""What a policy's model takes as a GGUF file."""

from collections import Counter

import numpy as np
from torch import nn

from automl.config.methods import FLOAT_BITS
from automl.export.gguf.file import Layout
from automl.methods.cost import ModuleRows, Plan
from automl.methods.space import Space
from automl.models.precision import dtypes_of

_SETTINGS_BYTES = 1024
_TENSOR_BYTES = 112
"""At most, for a tensor's entry in the header and its line in the list of types, or its padding."""


class FileSize:
    """Prices plans. Weights are counted exactly, and the header generously."""

    def __init__(self, model: nn.Module, space: Space, layout: Layout, vocabulary: int) -> None:
        modules, dtypes = ModuleRows(model), dtypes_of(model)
        # What each module adds to a file in which every parameter but the layers' takes 4 bytes.
        self._extras = np.zeros(len(modules))
        # How often the file holds a parameter: a vision tower's never, and a tied one maybe twice.
        copies, wide = Counter[int](), set[int]()
        for source in layout.sources:
            self._extras[modules.row(source.pieces[0].parameter)] += _TENSOR_BYTES
            for name, rows in source.pieces:
                tensor = model.get_parameter(name)
                columns = tensor.shape[-1] if tensor.ndim > 1 else 1
                copies[id(tensor)] += tensor.numel() if rows is None else len(rows) * columns
                wide |= {id(tensor)} if source.is_float32 or tensor.ndim < 2 else set()

        def float_bits(name: str) -> int:
            is_wide = id(model.get_parameter(name)) in wide
            return FLOAT_BITS if is_wide else min(8 * dtypes.of(name).itemsize, FLOAT_BITS)

        keys = {each.name: id(model.get_parameter(each.weight_name)) for each in space.weights}
        self._shares = np.array([copies[keys[each.name]] / each.size for each in space.layers])
        self._float_bits = np.array([float_bits(each.weight_name) for each in space.layers])
        self._matrices = {
            each.name: (copies[keys[each.name]], float_bits(each.weight_name))
            for each in space.matrices
        }
        of_layers = {keys[each.name] for each in space.layers}
        for name, tensor in model.named_parameters():
            if id(tensor) not in of_layers:
                stored = copies[id(tensor)] * float_bits(name) / 8
                self._extras[modules.row(name)] += stored - 4 * tensor.numel()
        copied = sum(each.rows.nbytes + _TENSOR_BYTES for each in layout.copied.values())
        self._fixed = vocabulary + copied + _SETTINGS_BYTES

    def __call__(self, plan: Plan) -> float:
        weights = plan.weights
        widths = np.where(plan.bits < FLOAT_BITS, plan.bits, self._float_bits)
        bits = weights.counts @ (widths * self._shares)[weights.rows]
        for name, (size, float_bits) in self._matrices.items():
            bits -= size * max(float_bits - plan.matrix_bits.get(name, FLOAT_BITS), 0)
        others = 4 * plan.other_params + self._extras @ plan.module_stays
        return float(bits / 8 + others + self._fixed)
