"""Depth pruning as a method: a slot is a residual branch or a block, kept (1) or removed (0)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.config.schema import Job
from automl.data.batch import Batch, briefly
from automl.errors import InputError
from automl.methods.cost import Plan
from automl.methods.depth.branches import Branch, find_branches
from automl.methods.depth.proof import prove_branches
from automl.methods.method import COMPUTE, FEWER_BLOCKS, Method, MethodStats, Slot
from automl.methods.patterns import match_patterns
from automl.models.constants import constants_of
from automl.models.edits import is_within
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.task import Task

_REMOVED, _KEPT = 0, 1
_WHOLE_BLOCK_FORMATS = frozenset({"hf", "gguf"})


class Depth(Method):
    """Removes residual branches (Veit et al., 2016; Men et al., 2024).

    Sequential repair then refits the later layers to stand in for them.
    """

    name = "depth"
    makes = FEWER_BLOCKS
    lowers = (*COMPUTE, "params")
    unit = "branches"
    measure = "flops"
    speed_advice = "Removing blocks saves nothing in a model's embeddings, stem and head."

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        self._unit = job.depth.unit
        if self._unit == "auto":
            self._unit = "block" if _WHOLE_BLOCK_FORMATS & set(job.export.formats) else "branch"
        self.unit = "blocks" if self._unit == "block" else "branches"
        example = task.once(briefly)
        found = find_branches(task.model, example, whole_blocks=self._unit == "block")
        proved = prove_branches(task.model, example, found)
        for index, branch in enumerate(proved):
            if constant := next(filter(branch.holds, constants_of(task.model)), None):
                proved[index] = replace(branch, frozen=f"{constant} is kept as a constant")
        self.branches = {branch.name: branch for branch in proved}
        self._layers = {b.name: [each for each in layers if b.holds(each.name)] for b in proved}
        names = {name: [each.name for each in own] for name, own in self._layers.items()}
        pins = match_patterns("depth.pins", job.depth.pins, names)
        self.slots = [
            self._slot(each, names[each.name] or _neighbours(each, layers), pins.get(each.name))
            for each in proved
        ]

    def _slot(self, branch: Branch, layers: Sequence[str], pin: int | None) -> Slot:
        if branch.frozen and pin == _REMOVED:
            raise InputError(
                f"depth.pins: {branch.name} cannot be removed, as {branch.frozen}. Pin it to 1."
            )
        fixed = _KEPT if branch.frozen else pin
        values = np.array([_REMOVED, _KEPT] if fixed is None else [fixed])
        positions = values.astype(float)
        return Slot(
            self.name,
            branch.name,
            tuple(layers),
            _KEPT,
            values,
            positions,
            branch.frozen,
            removes=True,
        )

    @property
    def recorded_settings(self) -> dict[str, Any]:
        return {"unit": self._unit}

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        for index in np.flatnonzero(values == _REMOVED).tolist():
            for edit in self.branches[self.slots[index].name].edits:
                plan.remove(edit.target)

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        harms = {
            name: sum(_harm(model, each, statistics) for each in ends)
            for name, own in self._layers.items()
            if (ends := [e for e in own if (e.residual or e is own[-1]) and e.name in statistics])
        }
        usual = median(harms.values()) if harms else 1.0
        return {name: torch.tensor(harms.get(name, usual)) for name in self.branches}

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        return float(method_stats[slot.name]) * (slot.values == _REMOVED)

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        for choice in choices:
            for edit in self.branches[choice.slot].edits if choice.value == _REMOVED else ():
                candidate.edit(edit)
        return list(choices)

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        if not choices:
            yield "The model has no residual branch of the form x + f(x), so depth removed nothing."
        elif gone := [choice.slot for choice in choices if choice.value == _REMOVED]:
            yield f"Removed {len(gone)} of {len(choices)} residual {self.unit}: {', '.join(gone)}."

    def check(self, choice: Choice) -> None:
        _require_binary(choice.slot, choice.value)
        if choice.value == _REMOVED and (reason := self.branches[choice.slot].frozen):
            raise InputError(f"{choice.slot} cannot be removed, as {reason}. Keep it (1).")

    def to_ratio(self, choice: Choice) -> str:
        return str(choice.value)

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        return _require_binary(slot.name, ratio)


def _neighbours(branch: Branch, layers: Sequence[Layer]) -> list[str]:
    """The layers that stand in for a branch with none of its own, such as torch's attention."""
    names = [each.name for each in layers]
    return [name for name in names if is_within(name, branch.block or "")] or names[-1:]


def _require_binary(name: str, value: float) -> int:
    if value not in (_REMOVED, _KEPT):
        raise InputError(f"{name} is given {value:g}. Give 1 to keep it, or 0 to remove it.")
    return int(value)


def _harm(model: nn.Module, layer: Layer, statistics: Statistics) -> float:
    """The divergence that losing all of the layer's outputs would cause, by their importance."""
    weight = model.get_parameter(layer.weight_name).flatten(1).unflatten(0, (layer.groups, -1))
    measured = statistics[layer.name]
    blocks = measured.moments.blocks(layer.has_intercept)
    squares = (((weight[..., part] @ m) * weight[..., part]).sum(2) for part, m in blocks)
    return sum(float(measured.importance @ each.flatten()) for each in squares)
