"""A plan's latency, from a table: the sum of its parts' times, corrected to fit whole models'."""

import numpy as np
from numpy.typing import NDArray

from automl.config.methods import FLOAT_BITS
from automl.methods.cost import Amounts, Plan, Weights
from automl.methods.space import Space
from automl.runs.latency import LatencyTable, LayerTimes, Precision

PRECISIONS: tuple[Precision, ...] = ("float", "integer weights", "integer", "dynamic")
_STATIC, _DYNAMIC = 2, 3
BLOCK = 16
"""The most channels that a runtime's convolutions take at a time."""
TERMS = (
    *("products", "activations", "constant", "operations", "conversions", "integer products"),
    *("integer activations", "integer operations", "weights", "uncached weights", "layers"),
    *("resizing", "padding", "integer padding", "depthwise", "integer depthwise"),
    *("uneven depthwise", "uneven integer depthwise"),
)
"""What a time is a weighted sum of. `LatencyModel._terms` says what each is."""
_MEASURED = ("products", "operations", "conversions")
_CACHED_WEIGHTS = 2**22
"""In float32, about what a core's share of the last cache holds."""


def precision_levels(plan: Plan) -> NDArray[np.int64]:
    """Each layer's place in `PRECISIONS`. Kernels do not depend on how many bits are used."""
    both = _DYNAMIC if plan.has_dynamic_ranges else _STATIC
    return np.where(plan.bits < FLOAT_BITS, np.where(plan.activation_bits < FLOAT_BITS, both, 1), 0)


class LatencyModel:
    """Predicts a plan's milliseconds from a latency table."""

    def __init__(self, table: LatencyTable, space: Space) -> None:
        layers, whole = space.layers, space.plan(space.full_values)
        self._grids, self._steps = _Grids(table, space), _Steps(table, space, whole)
        self._is_convolution = np.array([layer.kind != "linear" for layer in layers])
        self._is_depthwise = np.array([layer.kind == "depthwise" for layer in layers])
        self._whole_bits, self._original_ms = whole.bits, table.models[0].ms
        self._has_integers = any(set(each) != {"float"} for each in table.layers.values())
        self._lacks_float = any("float" not in each for each in table.layers.values())
        layers_ms = float(self._grids.ms(whole, whole.weights, precision_levels(whole)).sum())
        self._ms_per_flop = layers_ms / max(space.original["flops"] - whole.other_flops, 1)
        # Each count is scaled so that the original's would take as long as its layers.
        self._per_activation = layers_ms / (whole.sizes[:, 0] @ whole.positions)
        self._per_weight, self._layers_ms = layers_ms / whole.weights.counts.sum(), layers_ms
        self._first_positions = whole.positions[0]
        self._used = np.isin(TERMS, table.terms)

        known = table.models[1:] if self._lacks_float and len(table.models) > 1 else table.models
        terms = np.array([self._terms(space.plan(each.values)) / each.ms for each in known])
        system = np.concatenate([terms, table.pull * np.eye(len(TERMS))])
        wanted = np.concatenate([np.ones(len(known)), table.pull * np.isin(TERMS, _MEASURED)])
        self._factors = np.linalg.lstsq(system, wanted)[0]

    def __call__(self, plan: Plan) -> float:
        if self._lacks_float and (plan.bits == self._whole_bits).all():
            return self._original_ms
        merging = self._steps.merges_ms(plan) + plan.merge_flops * self._ms_per_flop
        return max(float(self._terms(plan) @ self._factors), 1e-6) + merging

    def _terms(self, plan: Plan) -> Amounts:
        """What was measured, and counts of what only a whole model has.

        Layouts change with the activations, weights no longer stay in the processor's cache, and a
        width that fills only a part of a block is padded, or leaves the fast kernel.
        """
        weights, levels = plan.weights, precision_levels(plan) * self._has_integers
        rows, ms = weights.rows, self._grids.ms(plan, weights, levels)
        is_integer, is_static = levels[rows] >= _STATIC, levels == _STATIC
        activations = plan.sizes[:, 0] * plan.positions * ~plan.removed * self._per_activation
        operations = self._steps.operations_ms(plan)
        is_depthwise = self._is_depthwise[rows]
        filled = weights._replace(outputs=_filled(weights.outputs), inputs=_filled(weights.inputs))
        padding = (self._grids.ms(plan, filled, levels) - ms) * self._is_convolution[rows]
        depthwise, by_kind = ms * is_depthwise, np.array([~is_integer, is_integer])
        stored = weights.counts @ np.where(is_integer, 0.25, 1)
        resized = plan.positions[0] / self._first_positions
        terms = (
            ms.sum() + self._steps.untimed_flops(plan) * self._ms_per_flop,
            activations.sum(),
            self._layers_ms,
            operations.sum(),
            self._steps.conversions_ms(plan, is_static),
            ms @ is_integer,
            activations @ is_static,
            operations @ is_static[self._steps.rows],
            stored * self._per_weight,
            max(stored - _CACHED_WEIGHTS, 0) * self._per_weight,
            len(rows) / len(levels) * self._layers_ms,
            self._layers_ms * resized * (resized != 1 and self._is_convolution[0]),
            *by_kind @ padding,
            *by_kind @ depthwise,
            *by_kind @ (depthwise * (weights.outputs != filled.outputs)),
        )
        return np.array(terms) * self._used


def _filled(widths: Amounts) -> Amounts:
    """Rounded up to whole blocks. Less than one block is timed as it is."""
    return np.where(widths > BLOCK, np.ceil(widths / BLOCK) * BLOCK, widths)


class _Grids:
    """The layers' times. Each precision has three entries for a layer: itself and its factors."""

    def __init__(self, table: LatencyTable, space: Space) -> None:
        # An entry that no plan of the table's job can ask for repeats another.
        entries = [
            table.layers.get(layer.name + part, table.layers[layer.name])
            for part in ("", ".first", ".second")
            for layer in space.layers
        ]
        times = [e.get(each, next(iter(e.values()))) for each in PRECISIONS for e in entries]
        size = 1 + max(max(len(each.outputs), len(each.inputs)) for each in times)
        self._axes = np.array([[_padded(e.outputs, size), _padded(e.inputs, size)] for e in times])
        self._grids = np.array([_padded_grid(each, size) for each in times])
        size = 1 + max(max(len(each.positions), 1) for each in times)
        self._shares, self._resized = np.stack([_by_share(each, size) for each in times], 1)
        self._calls = np.array([layer.calls for layer in space.layers], dtype=float)
        self._positions = np.array([layer.positions for layer in space.layers], dtype=float)

    def ms(self, plan: Plan, weights: Weights, levels: NDArray[np.int64]) -> Amounts:
        """For each weight: bilinear between the measured widths, and scaled by its positions."""
        parts = 3 * levels[weights.rows] + weights.is_first + 2 * weights.is_second
        entries = weights.rows + len(self._calls) * parts
        row, across = _located(self._axes[entries, 0], weights.outputs)
        column, along = _located(self._axes[entries, 1], weights.inputs)
        corners = [self._grids[entries, row + i, column + j] for i in (0, 1) for j in (0, 1)]
        near = corners[0] + (corners[1] - corners[0]) * along
        far = corners[2] + (corners[3] - corners[2]) * along
        shares = (plan.positions / self._positions)[weights.rows]
        step, part = _located(self._shares[entries], shares)
        low, high = (self._resized[entries, step + side] for side in (0, 1))
        times = (near + (far - near) * across) * (low + (high - low) * part)
        return np.asarray(times * self._calls[weights.rows])


class _Steps:
    """The times of all that is no layer, each in proportion to the values that it passes over."""

    def __init__(self, table: LatencyTable, space: Space, whole: Plan) -> None:
        rows = {layer.name: row for row, layer in enumerate(space.layers)}
        operations, links, modules = table.operations, table.links, whole.layout.modules
        self._whole, self._sides = whole, np.array([e.output_dim for e in space.layers])
        self.rows = np.array([rows[each.layer] for each in operations], dtype=int)
        self._modules = np.array([modules.row(each.module) for each in operations], dtype=int)
        self._is_cut = np.array([each.is_cut for each in operations], dtype=bool)
        self._powers = np.array([each.power for each in operations], dtype=float)
        self._ms = np.array([each.ms for each in operations], dtype=float)
        self._is_untimed = np.ones(len(modules), dtype=bool)
        self._is_untimed[[modules.row(e.module) for e in operations if e.is_product]] = False
        # The model's input, in float, stands after the last layer.
        self._sources = np.array([rows.get(each.source or "", -1) for each in links], dtype=int)
        self._readers = np.array([rows[each.reader] for each in links], dtype=int)
        self._link_ms = np.array([each.ms for each in links], dtype=float)
        self._merge_rows = np.array([rows[each.layer] for each in table.merges], dtype=int)
        self._merge_ms = np.array([each.ms for each in table.merges]).reshape(-1, 2).T

    def merges_ms(self, plan: Plan) -> float:
        """No stand-in merges tokens, so this is added to what is fitted."""
        fixed, whole = self._merge_ms
        shares = self._shares(plan, self._merge_rows)[1]
        return float((fixed + whole * shares) @ plan.merges[self._merge_rows])

    def operations_ms(self, plan: Plan) -> Amounts:
        widths, shares = self._shares(plan, self.rows)
        scales = np.where(self._is_cut, widths, 1) * shares**self._powers
        return np.asarray(self._ms * scales * plan.module_stays[self._modules])

    def conversions_ms(self, plan: Plan, is_static: NDArray[np.bool_]) -> float:
        """Where a layer with fixed ranges meets one without. A link's time is for both ways."""
        is_static = np.append(is_static, False)
        differs = is_static[self._sources] != is_static[self._readers]
        widths, shares = self._shares(plan, self._sources)
        scales = np.where(self._sources < 0, self._shares(plan, self._readers)[1], widths * shares)
        return float((self._link_ms * scales) @ (differs & ~plan.removed[self._readers]) / 2)

    def untimed_flops(self, plan: Plan) -> float:
        """Products that are neither a layer's nor among the table's operations."""
        flops = plan.module_flops * plan.module_flop_scales
        return max(float(flops @ (plan.module_stays & self._is_untimed)), 0.0)

    def _shares(self, plan: Plan, rows: NDArray[np.int64]) -> tuple[Amounts, Amounts]:
        """Of these layers' outputs and positions."""
        whole, sides = self._whole, self._sides[rows]
        widths = plan.sizes[rows, sides] / whole.sizes[rows, sides]
        return widths, plan.positions[rows] / whole.positions[rows]


def _located(axes: Amounts, values: Amounts) -> tuple[NDArray[np.intp], Amounts]:
    """For each value, the point of its axis below it, and the share of the way to the next."""
    values, rows = np.maximum(values, axes[:, 0]), np.arange(len(axes))
    below = np.minimum((axes <= values[:, None]).sum(1), axes.shape[1] - 1) - 1
    low, high = axes[rows, below], axes[rows, below + 1]
    return below, (values - low) / (high - low)


def _by_share(times: LayerTimes, size: int) -> Amounts:
    """A layer's positions and times at each input size, as shares of those at the original's."""
    positions, ms = times.positions or (1,), times.resized_ms or (1.0,)
    padded = np.pad(ms, (0, size - len(ms)), mode="edge")
    return np.array([np.array(_padded(positions, size)) / positions[-1], padded / ms[-1]])


def _padded(axis: tuple[int, ...], size: int) -> list[float]:
    return [*axis, *range(axis[-1] + 1, axis[-1] + 1 + size - len(axis))]


def _padded_grid(times: LayerTimes, size: int) -> NDArray[np.float64]:
    grid = np.array(times.ms)
    return np.pad(grid, [(0, size - each) for each in grid.shape], mode="edge")
