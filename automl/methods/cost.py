"""What a policy does to each layer, and the one function that costs it."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from automl.analysis.layers import Layer
from automl.config.methods import FLOAT_BITS
from automl.models.attachments import attachments_of
from automl.models.cloning import unique_state
from automl.models.edits import splits_kernel
from automl.models.precision import dtypes_of

Cost = dict[str, float]
"""The amount of each measure that a budget can limit."""
Amounts = NDArray[np.float64]


class ModuleRows:
    """Numbers a model's modules, for arrays that have a row for each."""

    def __init__(self, model: nn.Module) -> None:
        self.names = [name for name, _ in model.named_modules()]
        self._spans: dict[str, slice] = {}
        for row, name in enumerate(self.names):
            parts = name.split(".") if name else []
            for outer in (".".join(parts[:depth]) for depth in range(len(parts) + 1)):
                self._spans[outer] = slice(self._spans.get(outer, slice(row, row)).start, row + 1)

    def __len__(self) -> int:
        return len(self.names)

    def within(self, name: str) -> slice:
        """The rows of a module and all inside it. A tensor's name stands for its module's."""
        while name not in self._spans:
            name = name.rpartition(".")[0]
        return self._spans[name]

    def row(self, name: str) -> int:
        """The row of a module, or of the module that holds a tensor."""
        return int(self.within(name).start)


class Weights(NamedTuple):
    """The weights of a planned model: none for a removed layer, and two for a factorised one."""

    rows: NDArray[np.intp]
    """The original layer that each comes from, so `plan.bits[rows]` are their bits."""
    outputs: Amounts
    inputs: Amounts
    kernels: Amounts
    positions: Amounts
    is_first: NDArray[np.bool_]
    """Whether it is the first of two factors, which has no bias and no norm."""
    is_second: NDArray[np.bool_]

    @property
    def columns(self) -> Amounts:
        return self.inputs * self.kernels

    @property
    def counts(self) -> Amounts:
        return self.outputs * self.columns


class Layout:
    """What no policy changes about a model's layers, with a row for each layer."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        self.modules = ModuleRows(model)
        self.module_rows = np.array([self.modules.row(each.name) for each in layers], dtype=int)
        self.kernels = np.array([layer.kernel for layer in layers], dtype=float)
        shapes = [layer.weight_shape for layer in layers]
        self.second_kernels = np.array([s[-1] if splits_kernel(s[2:]) else 1.0 for s in shapes])
        """The taps that the second factor would have."""
        self.dtypes = dtypes_of(model)
        self.float_bits = np.array(
            [8 * self.dtypes.of(e.weight_name).itemsize for e in layers], int
        )
        """The bits of the dtype in which each weight is stored."""


@dataclass
class Plan:
    """A policy's effect on a model, from which its cost follows without building the model.

    Each method writes its choices into it. Those that change the structure come first, so that
    sparsity and quantisation can read `weights`. Unless it says otherwise, an array has a row for
    each of the original's layers.
    """

    layout: Layout
    sizes: Amounts
    """The first two dimensions of the weight: outputs and inputs."""
    ranks: Amounts
    """The channels between a layer's two factors, or 0 if it is not factorised."""
    positions: Amounts
    """As in `Layer`, at the planned input size."""
    last_axis_ratios: Amounts
    """As in `Layer`, at the planned input size."""
    bits: NDArray[np.int64]
    """32 means left in float, whatever the dtype."""
    activation_bits: NDArray[np.int64]
    module_flops: Amounts
    """For each module, its matrix products that are no layer's, at the original input size."""
    module_flop_scales: Amounts
    """For each module, the factor by which the planned input size changes those."""
    module_tokens: Amounts
    """For each module, the share of the tokens that still pass through its matrices."""
    module_params: Amounts
    """For each module, its biases and other parameters that are not a layer's weight."""
    module_bytes: Amounts
    """For each module, all that it stores beside a layer's weight."""
    module_stays: NDArray[np.bool_]
    merges: NDArray[np.bool_]
    """Whether the layer is the first of a block that merges tokens."""
    merge_flops: float = 0.0
    density: Amounts | float = 1.0
    """For each of `weights`, the share that is not masked."""
    encoding_bytes: float = 0.0
    """Masks, ranges and codebooks."""
    activation_sites: tuple[str, ...] = ()
    """The module of each quantised activation, but for those between a layer's factors."""
    has_dynamic_ranges: bool = False
    """Whether activations are quantised over each call's own range."""
    matrix_bits: dict[str, int] = field(default_factory=dict)
    matrix_density: dict[str, float] = field(default_factory=dict)
    """These two are by name, for those of `Space.matrices` that a method changes. Their modules'
    amounts count them as they came, and the cost takes off what is saved."""

    def keeps(self, matrix: Layer) -> bool:
        """Whether the matrix lies in no removed module."""
        return bool(self.module_stays[self.layout.modules.row(matrix.name)])

    def remove(self, module: str) -> None:
        """Takes out a module, with its layers and all else that it stores and computes."""
        self.module_stays[self.layout.modules.within(module)] = False

    @property
    def removed(self) -> NDArray[np.bool_]:
        """Whether each layer lies in a removed module."""
        return ~self.module_stays[self.layout.module_rows]

    @property
    def weights(self) -> Weights:
        """Whole layers and first factors in order, and then the second factors."""
        stays, layout = ~self.removed, self.layout
        factorised = stays & (self.ranks > 0)
        rows = np.concatenate([np.flatnonzero(stays), np.flatnonzero(factorised)])
        is_second = np.arange(len(rows)) >= np.count_nonzero(stays)
        is_first, ranks = factorised[rows] & ~is_second, self.ranks[rows]
        taps = np.where(factorised, layout.second_kernels, 1.0)[rows]
        # The first half of a split kernel has not yet taken the last axis's stride.
        widening = np.where(is_first & (taps > 1), self.last_axis_ratios[rows], 1.0)
        return Weights(
            rows,
            outputs=np.where(is_first, ranks, self.sizes[rows, 0]),
            inputs=np.where(is_second, ranks, self.sizes[rows, 1]),
            kernels=np.where(is_second, taps, layout.kernels[rows] / taps),
            positions=self.positions[rows] * widening,
            is_first=is_first,
            is_second=is_second,
        )

    @property
    def stored_bits(self) -> NDArray[np.int64]:
        """`bits`, with those of the weight's dtype where it is left in float."""
        return np.where(self.bits == FLOAT_BITS, self.layout.float_bits, self.bits)

    @property
    def other_flops(self) -> float:
        """Matrix products that are no layer's, such as attention's."""
        flops = float((self.module_flops * self.module_flop_scales) @ self.module_stays)
        return max(flops, 0.0) + self.merge_flops

    @property
    def other_params(self) -> float:
        """Biases, norms and everything else that is not a layer's weight."""
        return float(self.module_params @ self.module_stays)

    @property
    def other_bytes(self) -> float:
        """All that is stored beside the layers' weights, their ranges and codebooks included."""
        return float(self.module_bytes @ self.module_stays + self.encoding_bytes)


def other_flops_by_module(
    model: nn.Module, layers: Sequence[Layer], counted: Mapping[str, float]
) -> Amounts:
    """For each module, its own FLOPs that are no layer's. `counted` are all of them."""
    modules = ModuleRows(model)
    flops = np.zeros(len(modules))
    for name, count in counted.items():
        flops[modules.row(name)] += count
    mixtures = {each.expert.rpartition(".")[0] for each in layers if each.expert}
    for layer in layers:
        name = layer.name
        # A parent may use its child's weight without calling it.
        while name not in counted and name not in mixtures:
            name = name.rpartition(".")[0]
        flops[modules.row(name)] -= (
            layer.weight_shape[0] * layer.weight_shape[1] * (layer.kernel * layer.positions)
        )
    for mixture in mixtures:  # The experts that ran were counted, and all have a share of that.
        own = flops[modules.within(mixture)]
        own[0], own[1:] = own.sum(), 0
    return flops


class CostModel:
    """Computes a plan's FLOPs, parameters, non-zeros, bytes, mean bits and bit operations."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        module_flops: Mapping[str, float],
        matrices: Sequence[Layer] = (),
        others: Sequence[str] = (),
    ) -> None:
        """`others` name the weights that no method changes, which count as they are stored."""
        self.matrices, layout = tuple(matrices), Layout(model, layers)
        modules = layout.modules
        sizes = np.array([layer.weight_shape[:2] for layer in layers], dtype=float).reshape(-1, 2)
        params, stored = np.zeros((2, len(modules)))
        for name, parameter in model.named_parameters():
            params[modules.row(name)] += parameter.numel()
        for name, tensor in unique_state(model).items():
            stored[modules.row(name)] += tensor.numel() * layout.dtypes.element_size(name, tensor)
        self.others, self._others = tuple(others), np.zeros((2, len(modules)))
        """For each module, the number of those weights and their bits."""
        for name in others:
            size, bits = model.get_parameter(name).numel(), 8 * layout.dtypes.of(name).itemsize
            self._others[:, modules.row(name)] += size, size * bits
        counts = sizes.prod(1) * layout.kernels
        params[layout.module_rows] -= counts
        stored[layout.module_rows] -= counts * layout.float_bits / 8
        self._untouched = Plan(
            layout,
            sizes,
            ranks=np.zeros(len(layers)),
            positions=np.array([layer.positions for layer in layers], dtype=float),
            last_axis_ratios=np.array([layer.last_axis_ratio for layer in layers], dtype=float),
            bits=np.full(len(layers), FLOAT_BITS),
            activation_bits=np.full(len(layers), FLOAT_BITS),
            module_flops=other_flops_by_module(model, layers, module_flops),
            module_flop_scales=np.ones(len(modules)),
            module_tokens=np.ones(len(modules)),
            module_params=params,
            module_bytes=stored,
            module_stays=np.ones(len(modules), dtype=bool),
            merges=np.zeros(len(layers), dtype=bool),
        )
        widths = {
            each.target: each.weight_bits for each in attachments_of(model) if each.weight_bits
        }
        self._given_bits = np.array([widths.get(layer.name, FLOAT_BITS) for layer in layers])
        self._given_matrix_bits = widths

    def given_bits(self) -> float:
        """The mean bits of the model as it came. A plan starts from float, as a builder does."""
        plan = replace(self.untouched(), bits=self._given_bits, matrix_bits=self._given_matrix_bits)
        return self.cost(plan)["bits"]

    def untouched(self) -> Plan:
        """A new plan that changes nothing."""
        plan = copy.copy(self._untouched)
        arrays = ((k, v) for k, v in vars(self._untouched).items() if isinstance(v, np.ndarray))
        vars(plan).update((name, array.copy()) for name, array in arrays)
        plan.matrix_bits, plan.matrix_density = {}, {}
        return plan

    def cost(self, plan: Plan) -> Cost:
        weights, other_flops = plan.weights, plan.other_flops
        counts, bits = weights.counts, plan.stored_bits[weights.rows]
        count, flops = counts.sum(), counts * weights.positions
        others, other_bits = self._others @ plan.module_stays
        total, total_bits = count + others, float(counts @ bits + other_bits)
        nonzeros = np.rint(counts * plan.density)
        bitops = flops @ (bits * plan.activation_bits[weights.rows])
        cost = {
            "flops": float(flops.sum() + other_flops),
            "params": float(count + plan.other_params),
            "nonzeros": float(nonzeros.sum() + others),
            "bytes": float(np.ceil(nonzeros * bits / 8).sum() + plan.other_bytes),
            "bits": float(total_bits / total) if total else FLOAT_BITS,
            "bitops": float(bitops + other_flops * FLOAT_BITS**2),
        }
        return self._with_matrices(cost, plan, total, total_bits)

    def _with_matrices(self, cost: Cost, plan: Plan, count: float, total_bits: float) -> Cost:
        """Adds the matrices to the cost of a plan whose layers have so many weights and bits."""
        for matrix in filter(plan.keeps, self.matrices):
            size, given = matrix.size, 8 * plan.layout.dtypes.of(matrix.weight_name).itemsize
            bits = plan.matrix_bits.get(matrix.name, given)
            nonzeros = round(size * plan.matrix_density.get(matrix.name, 1.0))
            cost["nonzeros"] += nonzeros
            cost["bytes"] += math.ceil(nonzeros * bits / 8) - size * given / 8
            positions = matrix.positions * plan.module_tokens[plan.layout.modules.row(matrix.name)]
            cost["bitops"] -= size * positions * (FLOAT_BITS - bits) * FLOAT_BITS
            count, total_bits = count + size, total_bits + size * bits
            cost["bits"] = float(total_bits / count)
        return cost
