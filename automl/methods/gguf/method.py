"""The `bits` method of a job that writes GGUF: a slot is a tensor, and its value a tensor type."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import LayerStatistics, Statistics
from automl.config.methods import FLOAT_BITS
from automl.config.schema import Job
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.cost import Plan
from automl.methods.gguf.ggml import (
    SMALL_BLOCK,
    SUPER_BLOCK,
    TENSOR_TYPES,
    types_for,
)
from automl.methods.gguf.weights import GgufRounding, GgufWeights, column_costs, expected_error
from automl.methods.method import EVEN_GRIDS, HeaderUse, Method, MethodStats, Slot
from automl.methods.quantisation.weight_method import bit_slots, without_auto
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.task import Task

_SIZE_PER_BIT = SUPER_BLOCK // 8
_FLOAT_SIZE = FLOAT_BITS * _SIZE_PER_BIT
_SAMPLED_ROWS = 24
_CUT_READERS = ("o_proj", "down_proj")
"""The layers whose rows get shorter when channels are cut."""


class TensorTypes(Method):
    """Gives each tensor one of GGUF's types, quantised by llama.cpp.

    A value is the bytes that 256 weights take, and stands for the best type of that size that the
    tensor's rows take. A ratio is the bits that a weight takes, with its share of the scales.
    """

    name = "bits"
    makes = EVEN_GRIDS
    unit = "bytes per 256 weights"
    measure = "bytes"
    attachments = (GgufWeights,)
    is_guided = True
    header_use = HeaderUse(rounding={})
    speed_advice = "Smaller types speed up generation more than prompts. Time both by llama-bench."

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        self._tensors, self._feedback = layers, job.bits.feedback
        # A given file may have its own form of a norm, which is copied as it is.
        self.equalises = job.repair.equalises and not job.export.float_gguf
        self._is_matrix = np.array([layer.is_matrix for layer in layers])
        called = [layer for layer in layers if not layer.is_matrix]
        self._types = {
            layer.name: types_for(
                math.gcd(layer.columns, job.cut_multiple * layer.name.endswith(_CUT_READERS))
            )
            for layer in layers
        }
        settings = without_auto(job.bits, job, task.model, called)
        wanted = {layer.name: (layer.name, None) for layer in layers}
        edges = (called[0].name, called[-1].name)
        self.slots = [self._typed(each) for each in bit_slots(self, settings, wanted, edges)]

    def _typed(self, slot: Slot) -> Slot:
        """The slot with the types whose names have one of its whole numbers of bits."""
        types, frozen = self._types[slot.name], None
        sizes = [size for size, kind in types.items() if kind.bits in slot.values]
        if not types:
            frozen = f"its rows are no multiple of {SMALL_BLOCK}, which every GGUF type needs"
        if frozen or slot.values[0] == FLOAT_BITS:
            sizes = [_FLOAT_SIZE]
        if not sizes:
            raise InputError(
                f"The rows of {slot.name} take only {self._listed(slot.name)}, and the job allows "
                f"it {slot.values[0]} to {slot.values[-1]} bits. Loosen bits.max, bounds or pins."
            )
        values = np.array(sizes)
        positions = np.minimum(values / TENSOR_TYPES[-1].size, 1.0)
        return replace(slot, full=_FLOAT_SIZE, values=values, positions=positions, frozen=frozen)

    def _listed(self, name: str) -> str:
        types = self._types[name].values()
        return ", ".join(f"{each.name} ({each.size / _SIZE_PER_BIT:g} bits)" for each in types)

    @property
    def recorded_settings(self) -> dict[str, Any]:
        return {"feedback": self._feedback}

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        bits = values / _SIZE_PER_BIT
        plan.bits = bits[~self._is_matrix]
        for index in np.flatnonzero(self._is_matrix).tolist():
            plan.matrix_bits[self._tensors[index].name] = bits[index]

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        return {
            layer.name: self._divergences(model.get_parameter(layer.weight_name), layer, own)
            for layer in self._tensors
            if (own := statistics.get(layer.name) or statistics.get(f"{layer.name}:tied"))
        }

    def _divergences(self, weight: Tensor, layer: Layer, statistics: LayerStatistics) -> Tensor:
        """What each type would cause. A few rows are quantised, and stand for the rest."""
        moments = statistics.moments.blocks(layer.has_intercept)
        rows = weight[:: max(len(weight) // _SAMPLED_ROWS, 1)].detach().float().clone()
        norms = weight.detach().float().norm(dim=1).square()
        harm = float(statistics.importance @ norms / rows.square().sum().clamp_min(1e-30))
        kinds, feedback = self._types[layer.name].values(), self._feedback
        costs = {n: column_costs(moments, n, feedback=feedback) for n in {e.block for e in kinds}}
        errors = [expected_error(kind, rows, costs[kind.block]) for kind in kinds]
        tokens = max(each.positions for each in self._tensors)
        return harm / (2 * tokens) * torch.tensor(errors, dtype=torch.float64)

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        if slot.name not in method_stats:
            return np.asarray(0.25 ** (slot.values / _SIZE_PER_BIT))
        levels = np.searchsorted(list(self._types[slot.name]), slot.values)
        return np.asarray(method_stats[slot.name].cpu(), dtype=float)[levels]

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        for layer, choice in zip(self._tensors, choices, strict=True):
            for part in candidate.parts_of(layer) if choice.value < _FLOAT_SIZE else ():
                candidate.constrain(part, GgufRounding(choice.value, self._feedback), is_fine=True)
        return list(choices)

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        counts = Counter(each.value / _SIZE_PER_BIT for each in choices if each.value < _FLOAT_SIZE)
        shares = ", ".join(f"{count} at {bits:g}" for bits, count in sorted(counts.items()))
        yield (
            f"GGUF tensors by the bits that a weight takes, with its scales: {shares or 'none'}. "
            "model/tensor-types.txt names each one's type."
        )
        if narrow := sum(TENSOR_TYPES[0].size not in own for own in self._types.values()):
            yield (
                f"The rows of {narrow} of {len(choices)} tensors are no multiple of {SUPER_BLOCK}, "
                "so they take no K type, and no type of under 4.5 bits."
            )

    def check(self, choice: Choice) -> None:
        self._require_type(choice.slot, choice.value)

    def to_ratio(self, choice: Choice) -> str:
        return f"{choice.value / _SIZE_PER_BIT:g}"

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        return self._require_type(slot.name, ratio * _SIZE_PER_BIT)

    def _require_type(self, name: str, size: float) -> int:
        if size != _FLOAT_SIZE and size not in self._types[name]:
            raise InputError(
                f"The policy gives {name} no GGUF type that its rows take. Those are "
                f"{self._listed(name) or 'none'}; {FLOAT_BITS} leaves it in float. A policy of "
                "whole bits needs export.formats without gguf."
            )
        return int(size)
