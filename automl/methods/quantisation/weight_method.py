"""What `bits` and `codebook` share: a slot for each layer's weights, valued in bits."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.analysis.layers import Layer, predicts_tokens
from automl.analysis.statistics import LayerStatistics, Statistics
from automl.config.methods import (
    FLOAT_BITS,
    MAX_BITS,
    MIN_BITS,
    BitsSettings,
    CodebookSettings,
    QuantisationSettings,
)
from automl.config.schema import Job
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.cost import Plan
from automl.methods.method import EVEN_GRIDS, HeaderUse, Method, MethodStats, Slot
from automl.methods.patterns import Setting, match_patterns
from automl.methods.quantisation.gptq import ErrorFeedback
from automl.methods.quantisation.levels import in_ranges
from automl.methods.quantisation.rounding import Rounding
from automl.methods.quantisation.weights import CodebookWeights
from automl.models.huggingface import is_language_model
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.task import Task
from automl.units import listed

LANGUAGE_GROUP = 64
HARM = "{}/harm"
"""Among the method's stats: the factor that makes a slot's errors comparable with the others'."""

_Amounts = NDArray[np.float64]
_Settings = TypeVar("_Settings", bound=QuantisationSettings)


def without_auto(
    settings: _Settings, job: Job, model: nn.Module, layers: Sequence[Layer]
) -> _Settings:
    """The settings with each `auto` decided, by whether the model is a language model.

    Its rows have outliers, which groups confine, and its head is too large to keep at 8 bits at
    others' expense.
    """
    is_language = predicts_tokens(model, layers)
    # Integer kernels take no groups.
    takes_groups = job.bits.activations == FLOAT_BITS and job.cut_multiple % LANGUAGE_GROUP == 0
    searches_edges = is_language or settings.max == FLOAT_BITS
    chosen = {
        "range": LANGUAGE_GROUP if is_language and takes_groups else "channel",
        "first_and_last": "search" if searches_edges else MAX_BITS,
    }
    left = {key: value for key, value in chosen.items() if getattr(settings, key) == "auto"}
    return settings.model_copy(update=left)


def bit_slots(
    method: Method,
    settings: QuantisationSettings,
    wanted: Mapping[str, tuple[str, int | None]],
    layers: Sequence[str],
) -> list[Slot]:
    """The slots with their allowed bits.

    `wanted` gives each slot's layer or matrix, and its bits if those are not to be searched.
    """
    bounds = _matches(f"{method.name}.bounds", settings.bounds, wanted)
    pins = _matches(f"{method.name}.pins", settings.pins, wanted)
    slots, edges = dict[str, Slot](), (*layers[:1], *layers[-1:])
    for name, (layer, fixed) in wanted.items():
        own = bounds[name].model_dump(exclude_none=True) if name in bounds else {}
        low, high = own.get("min", settings.min), own.get("max", settings.max)
        if low > high:
            raise InputError(
                f"{method.name}.bounds: {name} has a min of {low} above its max of {high}."
            )
        values = list(range(low, min(high, MAX_BITS) + 1)) if fixed is None else [fixed]
        # A matrix gains no speed in float, and loses next to nothing at 8 bits.
        values += [FLOAT_BITS] * (high == FLOAT_BITS and layer in layers)
        follows, weights = None, slots[layer].values.tolist() if layer in slots else []
        if name in pins:
            values = [pins[name]]
        elif layer in edges and name not in bounds and isinstance(settings.first_and_last, int):
            values = [settings.first_and_last]
        elif values == [MAX_BITS, FLOAT_BITS] and weights and set(weights) <= set(values):
            values, follows = weights, layer  # An integer kernel needs both, or neither is of use.
        positions = np.minimum(np.array(values) / (MAX_BITS + (high == FLOAT_BITS)), 1.0)
        slots[name] = Slot(
            method.name,
            name,
            (layer,),
            FLOAT_BITS,
            np.array(values),
            positions,
            follows=follows,
            rounds=True,
            on_grid=method.makes == EVEN_GRIDS,
        )
    return list(slots.values())


def _matches(key: str, settings: Mapping[str, Setting], names: Iterable[str]) -> dict[str, Setting]:
    """Only a pattern with a colon reaches activations, or `layer3.*` would set those too."""
    matched: dict[str, Setting] = {}
    for pattern, setting in settings.items():
        own = {name: () for name in names if (":" in name) == (":" in pattern)}
        matched |= match_patterns(key, {pattern: setting}, own)
    return matched


def require_width(name: str, bits: float) -> int:
    if bits != FLOAT_BITS and bits not in range(MIN_BITS, MAX_BITS + 1):
        raise InputError(
            f"{name} is given {bits:g} bits. Give a whole number from {MIN_BITS} to {MAX_BITS}, "
            f"or {FLOAT_BITS} to leave it in float. GGUF's types need export.formats=[gguf]."
        )
    return int(bits)


class WeightMethod(Method):
    """The base of the methods that quantise weights. It leaves the rounding to repair."""

    unit = "bits"
    measure = "bytes"
    # Rounding errors are small and nearly independent, so cached repair ranks them well.
    speed_advice = "Quantised weights alone save storage, and seldom time."

    def __init__(
        self,
        job: Job,
        task: Task,
        layers: Sequence[Layer],
        other_slots: Mapping[str, tuple[str, int | None]],
    ) -> None:
        settings: BitsSettings | CodebookSettings = getattr(job, self.name)
        if job.delivery_steps and job.training_steps <= settings.delay:
            raise InputError(
                f"{self.name}.delay is {settings.delay}, so none of the {job.training_steps} "
                "fine-tuning steps would be quantised. Lower it."
            )
        if isinstance(settings.range, int) and job.cut_multiple % settings.range:
            raise InputError(
                f"Groups of {settings.range} would not divide the rows once channels are cut. "
                f"Set channels.multiple={settings.range}, or {self.name}.range=channel."
            )
        weights, layers = layers, [layer for layer in layers if not layer.is_matrix]
        self._matrices = [each for each in weights if each.is_matrix]
        settings = without_auto(settings, job, task.model, layers)
        self.is_guided = predicts_tokens(task.model, layers) and not other_slots
        self.equalises = (
            job.repair.equalises and settings.has_groups and is_language_model(task.model)
        )
        self._settings, self._layers, self._trains = settings, layers, job.delivery_steps > 0
        self._centres_experts = "hf" in job.export.formats  # Its readers need that.
        wanted = {**{layer.name: (layer.name, None) for layer in layers}, **other_slots}
        wanted |= {matrix.name: (matrix.name, None) for matrix in self._matrices}
        self.slots = bit_slots(self, settings, wanted, [layer.name for layer in layers])
        self._kernels = np.array([layer.kernel for layer in layers])
        self._folds = np.array([settings.fold_norms and bool(layer.norm) for layer in layers], bool)
        self._rows = np.array([layer.weight_shape[0] for layer in layers])
        self._columns = np.array([layer.weight_shape[1] for layer in layers]) * self._kernels
        self._groups = np.array(
            [settings.range_size(each, each) for each in self._columns.tolist()]
        )
        owners = {id(task.model.get_parameter(each.weight_name)): each for each in weights}
        matrices = {n: each for n, each in task.model.named_parameters() if each.ndim > 1}
        others = {name: each.numel() for name, each in matrices.items() if id(each) not in owners}
        self._other_matrices = list(others)
        self._other_share = sum(others.values()) / sum(each.numel() for each in matrices.values())
        self._tied = {
            name: owners[id(each)].name
            for name, each in matrices.items()
            if id(each) in owners and name != owners[id(each)].weight_name
        }

    @property
    def header_use(self) -> HeaderUse:
        return HeaderUse(rounding=self.recorded_settings)

    @property
    def recorded_settings(self) -> dict[str, Any]:
        searched = {"min", "first_and_last", "bounds", "pins"}
        # With float on offer there are further slots.
        searched |= set() if self._settings.max == FLOAT_BITS else {"max"}
        return self._settings.model_dump(exclude=searched)

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        plan.bits, weights = values[: len(self._layers)], plan.weights
        bits, folds = plan.bits[weights.rows], self._folds[weights.rows] & ~weights.is_first
        counts = self._range_counts(weights.outputs, weights.columns, weights.rows)
        extra = self._range_bytes(counts, bits) + 4 * weights.outputs * folds
        plan.encoding_bytes += extra @ (bits < FLOAT_BITS)
        for matrix, width in zip(self._matrices, values[self._first_matrix :], strict=True):
            if width < FLOAT_BITS and plan.keeps(matrix):
                plan.matrix_bits[matrix.name], size = int(width), matrix.size
                count = np.ceil(size / self._settings.range_size(size, matrix.columns))
                plan.encoding_bytes += float(self._range_bytes(count, width))

    @property
    def _first_matrix(self) -> int:
        """The matrices' slots come last."""
        return len(self.slots) - len(self._matrices)

    def _range_counts(
        self, rows: _Amounts, columns: _Amounts, layers: NDArray[np.intp] | slice = slice(None)
    ) -> _Amounts:
        settings, weights = self._settings, rows * columns
        if not settings.has_groups:
            sizes = {"tensor": weights, "channel": columns}
            return np.asarray(np.ceil(weights / sizes.get(str(settings.range), settings.bucket)))
        groups = self._groups[layers].copy()
        for cut in np.flatnonzero(columns != self._columns[layers]):
            groups[cut] = settings.range_size(int(weights[cut]), int(columns[cut]))
        return np.asarray(weights / groups)

    def _range_bytes(self, counts: _Amounts, bits: NDArray[np.int64]) -> _Amounts:
        """What each layer's ranges take."""
        raise NotImplementedError

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        harms = self._harms(model, statistics)
        mean = sum(harms.values()) / max(len(harms), 1)
        if not mean > 0:
            return {}
        if self.is_guided:
            mean = 2 * self._layers[-1].positions  # This leaves a token's divergence.
        # A slot that has no statistics is taken to be as sensitive as the worst that has.
        worst = max(harms.values())
        harms = dict.fromkeys((slot.name for slot in self.slots), worst) | harms
        return {HARM.format(name): torch.tensor(harm / mean) for name, harm in harms.items()}

    def _harms(self, model: nn.Module, statistics: Statistics) -> dict[str, float]:
        """For the slots that the statistics describe, the factor of `_relative_errors`."""
        return {
            layer.name: self._harm(model.get_parameter(layer.weight_name), layer, statistics[key])
            for layer in (*self._layers, *self._matrices)
            for key in (layer.name, f"{layer.name}:tied", f"{layer.name}:table")
            if key in statistics
        }

    def _harm(self, weight: Tensor, layer: Layer, statistics: LayerStatistics) -> float:
        """The divergence that noise of a whole range's width would cause, after error feedback."""
        costs = sum(
            (ErrorFeedback(m).costs if self._settings.feedback else m.diagonal(dim1=1, dim2=2)).sum(
                1
            )
            for _, m in statistics.moments.blocks(layer.has_intercept)
        )
        size = self._settings.range_size(weight.numel(), layer.columns)
        low, high = in_ranges(weight.detach(), size).aminmax(dim=1)
        noise = (high - low).float().square().to(statistics.importance.device) / 12
        by_row = noise.view(len(weight), -1).mean(1) if layer.columns % size == 0 else noise.mean()
        return float((statistics.importance * by_row).view(layer.groups, -1).sum(1) @ costs)

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        harm = float(method_stats.get(HARM.format(slot.name), 1.0))
        return harm * self._relative_errors(slot, method_stats)

    def _relative_errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        return np.asarray(0.25**slot.values, dtype=float)

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        unsaturated, scales = self._unsaturated(choices), self._input_scales(choices, method_stats)
        for layer, choice in self._of_weights(choices):
            rounding = Rounding(
                choice.value, self._settings, layer.name in unsaturated, self._trains
            )
            for part in candidate.parts_of(layer) if choice.value < FLOAT_BITS else ():
                own = None if part.inputs_of is None else scales.get(part.inputs_of)
                kept = candidate.kept_inputs(part)
                own = own if own is None or kept is None else own.to(kept.device)[kept]
                is_centred = self._centres_experts and part.expert is not None
                constraint = replace(rounding, column_scale=own, is_centred=is_centred)
                candidate.constrain(part, constraint, is_fine=rounding.is_fine or self.is_guided)
        return list(choices)

    def _of_weights(self, choices: Sequence[Choice]) -> list[tuple[Layer, Choice]]:
        """Each layer and matrix with the choice of its bits."""
        own = (*choices[: len(self._layers)], *choices[self._first_matrix :])
        return list(zip((*self._layers, *self._matrices), own, strict=True))

    def _input_scales(self, choices: Sequence[Choice], stats: MethodStats) -> Mapping[str, Tensor]:
        """For the layers whose inputs are smoothed, what each channel is divided by."""
        return {}

    def _unsaturated(self, choices: Sequence[Choice]) -> Container[str]:
        """The layers whose integers must stay small enough for any kernel."""
        return ()

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        weights = choices[: len(self._layers)]
        left = [
            each.name for each, choice in self._of_weights(choices) if choice.value == FLOAT_BITS
        ]
        yield f"Stored in float: {listed([*left, *self._other_matrices, 'biases', 'norms'])}."
        for name, layer in self._tied.items():
            yield f"{name} is tied to {layer}: it is stored once, with that layer's bits."
        if self._settings.has_groups:
            bits, shape = np.array([each.value for each in weights]), (self._rows, self._columns)
            stored = self._range_bytes(self._range_counts(*shape), bits) @ (bits < FLOAT_BITS)
            yield (
                f"Each group of {self._settings.range} weights has its own levels, which add about "
                f"{8 * stored / (self._rows @ self._columns):.2f} bits a weight. They count "
                "towards the size, but not towards the mean bits."
            )
        if self._other_share >= 0.01:
            yield (
                f"{self._other_share:.0%} of the weights have no slot. "
                "They count towards the size, but not towards the mean bits."
            )

    def check(self, choice: Choice) -> None:
        require_width(choice.slot, choice.value)

    def to_ratio(self, choice: Choice) -> str:
        return str(choice.value)

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        return require_width(slot.name, ratio)


class Codebooks(WeightMethod):
    """Weight sharing through k-means codebooks, as in Deep Compression (Han et al., 2016)."""

    name = "codebook"
    makes = "codebooks"
    attachments = (CodebookWeights,)

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        super().__init__(job, task, layers, {})

    def _range_bytes(self, counts: _Amounts, bits: NDArray[np.int64]) -> _Amounts:
        return counts * 4 * 2.0**bits

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        yield from super().report_notes(choices)
        yield "Codebooks save storage, not time: every layer computes in float."
