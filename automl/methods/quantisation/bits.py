"""Uniform quantisation as a method: the weights' slots, then one for each layer's input."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from automl.analysis.layers import Layer, continues_text, predicts_tokens
from automl.analysis.statistics import Statistics
from automl.analysis.survey import survey_of
from automl.config.methods import FLOAT_BITS, MAX_BITS
from automl.config.schema import Job
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.cost import Plan
from automl.methods.method import EVEN_GRIDS, Aim, MethodStats, Pick, Slot
from automl.methods.quantisation.activations import DynamicActivation, QuantisedActivation
from automl.methods.quantisation.levels import INT8_LIMIT, UNSATURATED_LIMIT
from automl.methods.quantisation.ranges import Emphasis, measure_ranges, site_emphases
from automl.methods.quantisation.sites import Outlet, Site, find_sites
from automl.methods.quantisation.smoothing import SCALES, SCALES_DTYPE, measure_smoothing
from automl.methods.quantisation.weight_method import HARM, LANGUAGE_GROUP, WeightMethod
from automl.methods.quantisation.weights import GridWeights, GroupWeights
from automl.models.edits import Factorise
from automl.models.patches import is_patchwise
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.task import Task
from automl.units import listed

_SIZES = ("bytes", "bits", "bitops")
_ACTIVATION_RANGE_BYTES = 8
_FLOAT_LAYERS_SHOWN = 40
_WIDEST_UNSATURATED = 5
"""Up to this width, a grid's integers are small enough anyway."""


class Bits(WeightMethod):
    """Uniform quantisation (Jacob et al., 2018), with a searched number of bits for each layer.

    The search follows HAQ (Wang et al., 2019), and weights are rounded as in GPTQ (Frantar et al.,
    2022).
    """

    name = "bits"
    makes = EVEN_GRIDS
    lowers = (*_SIZES, "latency")
    attachments = (GridWeights, GroupWeights, QuantisedActivation, DynamicActivation)

    @classmethod
    def pick(cls, aim: Aim) -> Pick:
        job, is_language = aim.job, continues_text(aim.task.model, aim.layers)
        is_cpu = (job.latency.runtime, job.latency.device) == ("onnxruntime", "cpu")
        has_kernels = is_cpu and set(job.export.formats) <= {"onnx", "pt2"}
        # Its groups must still divide the rows once channels are cut.
        has_groups = predicts_tokens(aim.task.model, aim.layers)
        has_groups &= is_language or "latency" not in aim.costs
        settings: dict[str, Any] = {"channels.multiple": LANGUAGE_GROUP} if has_groups else {}
        if "latency" in aim.costs and has_kernels:
            # A transformer's activations vary too much from input to input for fixed ranges.
            share = sum(
                e.size * e.positions * (1 if e.kind == "linear" else -1) for e in aim.layers
            )
            settings["bits.activations"] = "dynamic" if share > 0 else MAX_BITS
            settings["bits.max"] = FLOAT_BITS
        elif "bitops" in aim.costs:
            settings["bits.activations"] = "search"
        if not aim.costs.isdisjoint(_SIZES):
            return Pick(cls.name, settings=settings)
        if not has_kernels:
            why = "int8 is faster only in ONNX Runtime on a CPU, and needs formats that hold it"
        elif is_language:
            why = "a language model's activations have outliers that int8 cannot hold"
        else:
            why = "ONNX Runtime has fast kernels for int8 weights and activations"
        settings["bits.min"] = min(job.bits.max, MAX_BITS)  # Fewer bits would be no faster.
        return Pick(cls.name, has_kernels and not is_language, why, settings)

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        self._inputs: dict[str, Site] = {}
        self._outlets: list[Outlet] = []
        activations = job.bits.activations
        self._is_dynamic, self._is_symmetric = activations == "dynamic", activations == "symmetric"
        if activations != FLOAT_BITS:
            # An expert's inputs stay in float, as the data may show no range for them.
            called = [layer for layer in layers if not (layer.is_matrix or layer.expert)]
            called = [e for e in called if not self._is_dynamic or _is_product(job, task.model, e)]
            self._inputs, outlets = find_sites(survey_of(task).flow, called)
            self._outlets = [] if self._is_dynamic else outlets  # Its kernel gives floats.
            self.speed_advice = (
                "model.pt2 only simulates integers; ONNX is the format meant to be fast, and "
                "gains most on large layers."
            )
        self.builds_by_importance = bool(self._inputs)
        self._reduces_range = job.bits.reduce_range
        self._writes_onnx = "onnx" in job.export.formats
        if self._is_dynamic and not self._inputs:
            raise InputError(
                "bits.activations=dynamic is for linear layers, and this model calls none. Set it "
                "to 8."
            )
        width = activations if isinstance(activations, int) else MAX_BITS
        fixed = None if activations == "search" else width
        slots = {site.name: (layer, fixed) for layer, site in self._inputs.items()}
        super().__init__(job, task, layers, slots)
        self._input_rows = [row for row, layer in enumerate(layers) if layer.name in self._inputs]
        self._is_smoothed = np.array(
            [
                self._is_dynamic and e.name in self._inputs and e.exclusive and e.kind == "linear"
                for e in self._layers
            ],
            bool,
        )

    def _range_bytes(
        self, counts: NDArray[np.float64], bits: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        return 2 * counts + np.ceil(counts * bits / 8) if self._settings.has_groups else 4 * counts

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        super().write(values, plan)
        if self._inputs:
            widths = values[len(self._layers) : self._first_matrix]
            plan.activation_bits[self._input_rows] = widths
            plan.activation_sites = tuple(s.module for s, _ in self._quantised(widths.tolist()))
            if self._is_dynamic:  # It stores scales, and no ranges.
                weights = plan.weights
                has_scales = self._smoothed(plan.bits, plan.activation_bits)[weights.rows]
                columns = weights.columns @ (has_scales & ~weights.is_second)
                plan.encoding_bytes += SCALES_DTYPE.itemsize * float(columns)
                plan.has_dynamic_ranges = True
                return
            for module in plan.activation_sites:
                plan.module_bytes[plan.layout.modules.row(module)] += _ACTIVATION_RANGE_BYTES
            between_factors = (plan.ranks > 0) & ~plan.removed & (plan.activation_bits < FLOAT_BITS)
            plan.encoding_bytes += _ACTIVATION_RANGE_BYTES * np.count_nonzero(between_factors)

    def _smoothed(self, bits: ArrayLike, input_bits: ArrayLike) -> NDArray[np.bool_]:
        """Which layers store scales for their inputs. Those that gain nothing store ones."""
        is_int8 = np.equal(bits, MAX_BITS) & np.equal(input_bits, MAX_BITS)
        return np.asarray(self._is_smoothed & is_int8 & (self._settings.range == "channel"))

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        emphases = self._emphases(model, statistics)
        weights = super().calibrate(model, statistics, samples)
        if self._is_dynamic:
            layers = [each for each in self._layers if each.name in self._inputs]
            limit = UNSATURATED_LIMIT if self._reduces_range else INT8_LIMIT
            return {
                **measure_smoothing(model, layers, statistics, samples, emphases, limit),
                **weights,
            }
        sites = [*self._inputs.values(), *(outlet.site for outlet in self._outlets)]
        pooled = {each.site.name: each.pooled for each in self._outlets if each.pooled}
        named = {site.name: site for site in (*pooled.values(), *sites)}
        ranges = self._ranges(model, named.values(), samples, emphases)
        ranges |= {name: ranges[site.name] for name, site in pooled.items()}
        return {**ranges, **weights}

    def _ranges(
        self,
        model: nn.Module,
        sites: Collection[Site],
        samples: Batch,
        emphases: Mapping[str, Emphasis],
    ) -> dict[str, Tensor]:
        if not sites:
            return {}
        return measure_ranges(model, sites, samples, emphases, symmetric=self._is_symmetric)

    def _emphases(self, model: nn.Module, statistics: Statistics) -> dict[str, Emphasis]:
        layers = [each for each in self._layers if each.name in self._inputs]
        return site_emphases(model, layers, self._outlets, statistics)

    def _harms(self, model: nn.Module, statistics: Statistics) -> dict[str, float]:
        own = {name: float(e.harms.sum()) for name, e in self._emphases(model, statistics).items()}
        return super()._harms(model, statistics) | own

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        """An input's slot also answers for the results that its layer then holds in 8 bits."""
        errors, [layer] = super().errors(slot, method_stats), slot.layers
        if slot.name != layer:
            for name in (each.site.name for each in self._outlets if each.layer == layer):
                sharing = sum(each.site.name == name for each in self._outlets)
                harm = method_stats.get(HARM.format(name), 0.0) / sharing
                errors += float(harm * method_stats[name][MAX_BITS, 2])
        return errors * (slot.values < FLOAT_BITS)

    def _relative_errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        if slot.name in method_stats:
            errors = np.asarray(method_stats[slot.name][:, 2].cpu(), dtype=float)
            return errors[np.minimum(slot.values, MAX_BITS)]
        is_reduced = self._reduces_range and slot.name in self._inputs
        return np.asarray(0.25 ** np.minimum(slot.values, MAX_BITS - is_reduced), dtype=float)

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        widths = [choice.value for choice in choices[len(self._layers) : self._first_matrix]]
        present = {layer.original_name for layer in candidate.layers}
        for site, bits in self._quantised(widths):
            # A factorised layer keeps its input and output; a removed module has neither.
            if candidate.is_replaced(site.module) and site.module not in present:
                continue
            activation = self._activation(site, bits, method_stats)
            if bits == MAX_BITS:  # Its error is noise, which a refit would only chase.
                candidate.after_repair.append(activation.install)
            else:
                activation.install(candidate.model)
        bits_of = dict(zip(self._inputs, widths, strict=True))
        between_factors = {
            Site(f"{edit.target}.second", "input"): bits_of[edit.target]
            for edit in candidate.edits
            if isinstance(edit, Factorise) and bits_of.get(edit.target, FLOAT_BITS) < FLOAT_BITS
        }
        if between_factors and candidate.samples is not None:
            candidate.after_repair.append(
                partial(self._measure, between_factors, candidate.samples)
            )
        return super().apply(choices, candidate, method_stats)

    def _measure(self, widths: Mapping[Site, int], samples: Batch, model: nn.Module) -> None:
        """Quantises activations that the original does not have, on ranges measured now."""
        ranges = self._ranges(model, () if self._is_dynamic else widths, samples, {})
        for site, bits in widths.items():
            self._activation(site, bits, ranges).install(model)

    def _activation(self, site: Site, bits: int, ranges: MethodStats) -> QuantisedActivation:
        delay, symmetric = self._settings.delay, self._is_symmetric and bits == MAX_BITS
        if self._is_dynamic:
            return DynamicActivation(site.module, bits=bits, delay=delay)
        step, zero, _ = ranges[site.name][bits].tolist()
        return QuantisedActivation(site.module, site.side, bits, step, int(zero), delay, symmetric)

    def _input_scales(self, choices: Sequence[Choice], stats: MethodStats) -> Mapping[str, Tensor]:
        widths = {choice.slot: choice.value for choice in choices}
        bits = [widths[each.name] for each in self._layers]
        inputs = [widths.get(f"{each.name}:input", FLOAT_BITS) for each in self._layers]
        return {
            layer.name: stats.get(SCALES.format(layer.name), torch.ones(layer.columns))
            for layer in compress(self._layers, self._smoothed(bits, inputs))
        }

    def _unsaturated(self, choices: Sequence[Choice]) -> Container[str]:
        if not (self._inputs and self._reduces_range):
            return ()
        widths = {choice.slot: choice.value for choice in choices}
        # An input that is left in float may still come from an 8-bit result. Depthwise kernels
        # widen before they multiply, and a transposed convolution is computed in float.
        return {
            layer.name
            for layer in self._layers
            if layer.kind in ("conv", "linear")
            and widths[layer.name] > _WIDEST_UNSATURATED
            and widths.get(f"{layer.name}:input", FLOAT_BITS) >= MAX_BITS
        }

    def _quantised(self, widths: Sequence[int]) -> list[tuple[Site, int]]:
        """The sites that get a range, leaving out those that a neighbour's range serves."""
        bits: Mapping[str | None, int] = {
            layer: width
            for layer, width in zip(self._inputs, widths, strict=True)
            if width < FLOAT_BITS
        }
        outlets = [o for o in self._outlets if o.layer in bits and o.feeds_only not in bits]
        served = {layer for outlet in outlets for layer in outlet.feeds}
        return [(site, MAX_BITS) for site in dict.fromkeys(each.site for each in outlets)] + [
            (site, bits[layer])
            for layer, site in self._inputs.items()
            if layer in bits and not (layer in served and bits[layer] == MAX_BITS)
        ]

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        yield from super().report_notes(choices)
        if not self._writes_onnx:
            return
        widths = {choice.slot: choice.value for choice in choices}
        in_float = [
            layer.name
            for layer in self._layers
            if FLOAT_BITS in (widths[layer.name], widths.get(f"{layer.name}:input", FLOAT_BITS))
            or layer.kind == "transposed"
        ]
        if not self._inputs:
            yield (
                "Only weights are quantised. For ONNX Runtime's int8 kernels, set "
                "bits.activations to 8 for convolutions, or to dynamic for linear layers."
            )
        elif self._settings.range == "bucket" or self._settings.has_groups:
            yield "The int8 kernels take no buckets or groups. Set bits.range=channel for them."
        else:
            kinds = (
                "linear layers"
                if self._is_dynamic
                else "convolutions, linear layers and residual sums"
            )
            others = f"operations other than {kinds}"
            names = listed([*in_float, others], _FLOAT_LAYERS_SHOWN)
            yield f"Computed in float in ONNX: {names}."


def _is_product(job: Job, model: nn.Module, layer: Layer) -> bool:
    """Whether it is one matrix product, as the kernel with a range for each call needs.

    Cutting out patches takes time too, so they count only where the search may choose float.
    """
    is_offered = job.bits.max == FLOAT_BITS and layer.kernel > 1
    return layer.kind == "linear" or (is_offered and is_patchwise(model.get_submodule(layer.name)))
