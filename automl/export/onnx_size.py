"""What a policy's model takes as an ONNX file."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from automl.analysis.layers import Layer
from automl.analysis.survey import Graph
from automl.config.methods import FLOAT_BITS, MAX_BITS, BitsSettings
from automl.config.schema import Job
from automl.export.onnx_kernels import ROW_BLOCK, SMALLEST_BLOCK, block_size, uses_n_bit
from automl.methods.cost import Amounts, Cost, Plan
from automl.methods.method import EVEN_GRIDS
from automl.methods.quantisation.onnx_ops import PACKED_WIDTHS
from automl.methods.space import Space
from automl.models.seq2seq import generates

# The graph is known only once it is exported. These are the most that measured ones took.
_STEP_BYTES = 300
"""For each torch operation of a forward pass."""
_KERNEL_BYTES, _UNPACKING_BYTES, _ACTIVATION_BYTES = 1300, 1000, 600
_TABLE_BYTES = 3000
_RANGE_BITS = 0.75
"""About what its scale and zero point add to a weight in a block of 64."""
_FILE_BYTES = 2048
"""With the checks of its inputs' sizes."""


class OnnxSize:
    """Prices plans. Weights are counted as the file stores them, and the graph generously."""

    def __init__(self, job: Job, model: nn.Module, graph: Graph, space: Space) -> None:
        grids = next((each for each in space.methods if each.makes == EVEN_GRIDS), None)
        tables = sum(isinstance(each, nn.Embedding) for each in model.modules())
        self._graph = _FILE_BYTES + _STEP_BYTES * graph.steps + graph.constant_bytes
        self._graph += _TABLE_BYTES * tables * bool(grids)
        self._in_both_files: list[tuple[int, Layer]] = []
        if generates(model):  # Its decoder has two graphs, and may share its encoder's embedding.
            self._graph, self._in_both_files = 2 * self._graph, _in_both_halves(model, space)
        self._matrices, n_bit = space.matrices, uses_n_bit(model, job.export)
        # Levels that the model came with may have any range.
        self._range: int | str = grids.recorded_settings["range"] if grids else SMALLEST_BLOCK
        kinds = ("linear", "embedding") if n_bit else ("embedding",)
        has_tables = any(slot.rounds and not slot.on_grid for slot in space.slots)
        self._is_n_bit = np.array([w.kind in kinds and not has_tables for w in space.weights])
        self._is_static = bool(grids) and job.bits.activations not in (FLOAT_BITS, "dynamic")
        self._meet_integers = {
            slot.name.removesuffix(":input") for slot in space.slots if slot.name.endswith(":input")
        }

    def widths(self, weight: str) -> tuple[int, ...]:
        """The bits that the file stores this weight in."""
        return (
            (MAX_BITS, FLOAT_BITS)
            if weight in self._meet_integers
            else (*PACKED_WIDTHS, FLOAT_BITS)
        )

    def __call__(self, plan: Plan, cost: Cost) -> float:
        """`cost` has the bytes of the weights file's tensors, of which only some differ here."""
        weights, dtypes = plan.weights, plan.layout.dtypes
        is_int8 = self._is_static | (plan.activation_bits[weights.rows] < FLOAT_BITS)
        size = cost["bytes"] + self._graph + _ACTIVATION_BYTES * len(plan.activation_sites)
        size += self._further(
            weights.outputs,
            weights.columns,
            plan.stored_bits[weights.rows],
            plan.density,
            is_int8,
            self._is_n_bit[weights.rows],
        )
        # The scales of smoothed inputs are widened.
        size += 2 * float(weights.columns @ (is_int8 & plan.has_dynamic_ranges))
        widths = plan.stored_bits[weights.rows]
        in_blocks = self._is_n_bit[weights.rows] & ~is_int8 & (widths <= MAX_BITS)
        size += (weights.outputs * self._block_bytes(weights.columns, widths)) @ in_blocks
        vectors = plan.other_params
        for row, matrix in enumerate(self._matrices, len(plan.bits)):
            if plan.keeps(matrix):
                given = 8 * dtypes.of(matrix.weight_name).itemsize
                bits = min(plan.matrix_bits.get(matrix.name, given), given)
                density = plan.matrix_density.get(matrix.name, 1.0)
                rows, columns = matrix.weight_shape
                is_qdq = self._is_static and matrix.kind != "embedding"
                size += self._further(rows, columns, bits, density, is_qdq, self._is_n_bit[row])
                vectors -= matrix.size
        for row, weight in self._in_both_files:
            given = 8 * dtypes.of(weight.weight_name).itemsize
            bits = min(
                plan.bits[row]
                if row < len(plan.bits)
                else plan.matrix_bits.get(weight.name, given),
                given,
            )
            size += weight.size * (bits if bits > MAX_BITS else _packed(bits) + _RANGE_BITS) / 8
        # Biases and norms are widened, and each factor has a graph of its own.
        widening = max(4 - dtypes.usual.itemsize, 0) * vectors
        return float(size + widening + _UNPACKING_BYTES * weights.is_second.sum())

    def _block_bytes(self, columns: Amounts, bits: NDArray[np.int64]) -> Amounts:
        """What a float32 scale and a zero point for each of its blocks add to a row."""
        blocks, groups = np.reshape([_blocks(self._range, int(n)) for n in columns], (-1, 2)).T
        return np.asarray(blocks * (4 + _packed(bits) / 8) - groups * (2 + bits / 8))

    @staticmethod
    def _further(
        rows: ArrayLike,
        columns: ArrayLike,
        bits: ArrayLike,
        density: ArrayLike,
        is_int8: ArrayLike,
        is_n_bit: ArrayLike,
    ) -> float:
        """What these weights take beyond their bytes in the weights file."""
        counts, is_quantised = np.multiply(rows, columns), np.less_equal(bits, MAX_BITS)
        # Zeros are stored like any weight, and packed weights have a mask too.
        packed = np.where(is_int8, MAX_BITS, _packed(bits) + np.less(density, 1))
        stored = np.where(is_quantised, packed, bits)
        filling = np.where(is_int8, 0, np.multiply(is_n_bit, rows)) * (
            np.negative(columns) % ROW_BLOCK
        )
        weights = ((counts + filling) * stored - counts * np.multiply(density, bits)) / 8
        graph = np.where(is_n_bit, _KERNEL_BYTES, _UNPACKING_BYTES)
        return float(np.sum(weights + is_quantised * (graph + np.multiply(rows, 2))))


def _in_both_halves(model: Any, space: Space) -> list[tuple[int, Layer]]:
    """The weights, with their rows, that both an encoder and its decoder read."""
    shared = set(model.get_encoder().parameters()) & set(model.get_decoder().parameters())
    weights = enumerate(space.weights)
    return [(row, each) for row, each in weights if model.get_parameter(each.weight_name) in shared]


@cache
def _blocks(setting: int | str, columns: int) -> tuple[int, int]:
    """A row's blocks in the n-bit kernel, and the groups whose levels those replace."""
    size = (
        BitsSettings(range=setting).range_size(0, columns) if isinstance(setting, int) else columns
    )
    if (block := block_size(columns, size)) is None:
        return 0, 0
    return math.ceil(columns / block), columns // size if isinstance(setting, int) else 0


def _packed(bits: ArrayLike) -> NDArray[np.int64]:
    """The next of the widths that the file has."""
    return np.asarray(np.array([*PACKED_WIDTHS, 0])[np.searchsorted(PACKED_WIDTHS, bits)])
