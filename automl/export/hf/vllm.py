"""What a folder keeps to so that vLLM loads it, and runs it on its fast kernels.

These are the rules of vLLM 0.36, as its source has them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from automl.config.methods import FLOAT_BITS
from automl.config.schema import Job
from automl.export.hf.compressed_tensors import readers_of, takes_a_byte
from automl.methods.cost import Plan
from automl.methods.method import Slot
from automl.methods.space import Space
from automl.models.huggingface import is_language_model
from automl.models.precision import dtypes_of
from automl.units import listed

_FAST_BITS, _FAST_GROUPS = (4, 8), (32, 64, 128)
_FUSED = (
    "q_proj k_proj v_proj output_gate_proj b_proj f_a_proj g_a_proj",
    "q_a_proj kv_a_proj_with_mqa",
    "query key value",
    "wq wk wv",
    "wq_a wkv wgate",
    "wk weights_proj",
    "key_proj value_proj",
    "gate_proj up_proj dense_h_to_4h",
    "w1 w3",
    "fc1 fc3",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
)
"""It multiplies by the layers of one module that are in one of these sets as by one matrix."""
_FUSED_BY_FAMILY = {"olmo_hybrid": "q_proj g_proj"}


class Aim(Enum):
    """How well vLLM is to run the folder."""

    FAST = auto()
    LOADS = auto()
    NONE = auto()


class VllmRules:
    """The choices that a search is left for vLLM's sake, given up in turn for a tight budget."""

    def __init__(self, job: Job, model: Any, space: Space) -> None:
        bits, readers, dtypes = job.bits, readers_of(model), dtypes_of(model)
        self._tables = {
            each.name: (each.size, 8 * dtypes.of(each.weight_name).itemsize)
            for each in space.weights
            if takes_a_byte(model, readers[id(model.get_parameter(each.weight_name))])
        }
        self._odd = {
            each.name
            for each in space.weights
            if bits.range_size(each.size, each.columns) not in _FAST_GROUPS
        }
        self._layers = [each.name for each in space.layers]
        self._unlayered = {each.name: each.size for each in space.matrices}
        self._unlayered |= {name: model.get_parameter(name).numel() for name in space.other_weights}
        self._fused = [each.split() for each in _FUSED]
        self._fused.append(_FUSED_BY_FAMILY.get(model.config.model_type, "").split())
        self._has_range = bits.min < bits.max
        self._is_wanted = job.export.vllm is not False and (
            job.export.vllm != "auto" or is_language_model(model)
        )
        self._aims = self._aims_of(job, sum(each.size for each in space.weights))

    def _aims_of(self, job: Job, weights: int) -> list[Aim]:
        if not self._is_wanted:
            return [Aim.NONE]
        best = Aim.FAST if job.bits.range in _FAST_GROUPS else Aim.LOADS
        if job.export.vllm != "auto":
            return [best if job.export.vllm == "fast" else Aim.LOADS]
        # Below 4 bits, a whole bit less for every other weight is too much to pay for the tables.
        paid = sum(size * (bits - 8) for size, bits in self._tables.values())
        others = weights - sum(size for size, _ in self._tables.values())
        is_dear = "bytes" in job.budget.limits() and paid >= others
        return [best, Aim.NONE] if is_dear else [best, Aim.LOADS, Aim.NONE]

    def loosen(self) -> bool:
        if can_loosen := len(self._aims) > 1:
            del self._aims[0]
        return can_loosen

    def fused(self, slots: Sequence[Slot]) -> list[list[int]]:
        """The sets of slots, by index, whose layers must share a scheme."""
        sets = defaultdict[tuple[str, int], list[int]](list)
        for index, slot in enumerate(slots):
            parent, _, own = slot.name.rpartition(".")
            for number, names in enumerate(self._fused):
                if own in names and slot.rounds and not slot.frozen:
                    sets[parent, number].append(index)
        return list(sets.values())

    def offered(self, slot: Slot) -> Slot:
        aim, is_pinned = self._aims[0], len(slot.values) == 1 and self._has_range
        if aim is Aim.NONE or not slot.rounds or slot.frozen or is_pinned:
            return slot
        if slot.name in self._tables:
            return slot.whole("vLLM takes an embedding, and a head tied to it, only in float")
        if aim is Aim.LOADS or not np.isin(slot.values, _FAST_BITS).any():
            return slot
        if slot.name in self._odd:
            return slot.whole("vLLM's fast kernels have no group that divides its rows")
        stays = np.isin(slot.values, (*_FAST_BITS, FLOAT_BITS))
        return replace(slot, values=slot.values[stays], positions=slot.positions[stays])

    def mean_bits(self, plan: Plan, of_all: float) -> float:
        """The mean without the tables that stay in float for vLLM, as its schemes are named."""
        bits, stays, rows = self._bits(plan), plan.module_stays, plan.layout.modules
        floats = [each for name, each in self._tables.items() if bits[name] == FLOAT_BITS]
        count = plan.weights.counts.sum()
        count += sum(size * stays[rows.row(name)] for name, size in self._unlayered.items())
        others = count - sum(size for size, _ in floats)
        if self._aims[0] is Aim.NONE or others <= 0:
            return of_all
        return float((round(of_all * count) - sum(size * own for size, own in floats)) / others)

    def _bits(self, plan: Plan) -> dict[str, float]:
        layers = zip(self._layers, np.where(plan.removed, FLOAT_BITS, plan.bits), strict=True)
        return {**dict.fromkeys(self._tables, FLOAT_BITS), **plan.matrix_bits, **dict(layers)}

    def _quantised(self, plan: Plan) -> dict[str, float]:
        bits = self._bits(plan) if self._is_wanted else {}
        return {name: each for name, each in bits.items() if each < FLOAT_BITS}

    def warnings(self, plan: Plan) -> Iterator[str]:
        if tables := [name for name in self._quantised(plan) if name in self._tables]:
            yield (
                f"transformers loads the hf folder, and vLLM will not, as {listed(tables)} is "
                "quantised. For vLLM, search with export.vllm=true, which keeps that in float and "
                "needs a larger budget for the same quality."
            )

    def notes(self, plan: Plan) -> Iterator[str]:
        quantised = self._quantised(plan)
        if not quantised or not self._tables.keys().isdisjoint(quantised):
            return
        if self._tables and self._aims[0] is not Aim.NONE:
            yield (
                f"For vLLM, {listed(list(self._tables))} stays in float: it counts towards the "
                "size, but not towards the mean bits. export.vllm=false quantises it."
            )
        slow = sum(own not in _FAST_BITS or name in self._odd for name, own in quantised.items())
        if slow:
            yield (
                f"{slow} of {len(quantised)} quantised layers have bits or groups that vLLM's fast "
                "kernels do not take. It needs an NVIDIA GPU and its Humming kernels for those."
            )
        elif self._aims[0] is Aim.FAST:
            yield (
                "Every quantised layer has 4 or 8 bits, for vLLM's fast kernels. export.vllm=true "
                "allows the widths between, which lose less at this size."
            )
