"""Low-rank factorisation as a method: a slot is a layer, and its value the rank of its factors."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.analysis.survey import survey_of
from automl.config.methods import RankSettings
from automl.config.schema import Job
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.cost import Amounts, Layout, Plan
from automl.methods.method import COMPUTE, Aim, Method, MethodStats, Pick, Slot
from automl.methods.patterns import match_patterns
from automl.methods.rank.proof import frozen_layers
from automl.models.edits import Factorise, full_rank
from automl.repair.candidate import Candidate
from automl.repair.low_rank import WeightedLayer
from automl.runs.policy import Choice
from automl.task.task import Task

_MOST_LEVELS = 64
_DEAREST = 0.95
"""Of a layer's FLOPs. Factors that save less are not worth a second layer."""


class Rank(Method):
    """Low-rank factorisation (Denton et al., 2014; Tai et al., 2016), with searched ranks.

    A slot's full rank means that the layer is not factorised. Neither is a layer whose factors
    would take no fewer FLOPs than it does, as may happen once its channels are cut.
    """

    name = "rank"
    makes = "factorised layers"
    lowers = (*COMPUTE, "params")
    unit = "rank"
    measure = "flops"
    builds_by_importance = True
    speed_advice = (
        "Two thin layers have twice the overhead of one, so factors pay only where they are much "
        "cheaper: try rank.multiple=16, or a latency budget."
    )

    @classmethod
    def pick(cls, aim: Aim) -> Pick:
        return Pick(cls.name, settings={"rank.multiple": aim.job.latency.multiple})

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        self._layers, layout = layers, Layout(task.model, layers)
        self._kernels, taps = layout.kernels, layout.second_kernels
        widening = np.where(taps > 1, [layer.last_axis_ratio for layer in layers], 1.0)
        self._taps = np.stack([taps, self._kernels / taps * widening], 1)
        """What a unit of rank costs for each output and each input, at one position."""
        self._full = np.array([full_rank(layer.weight_shape) for layer in layers])
        self._even = self._break_even(np.array([layer.weight_shape[:2] for layer in layers]))
        frozen = frozen_layers(task.model, layers, task.example, survey_of(task).flops)
        self.slots = self._slots(job.rank, frozen)

    def _break_even(self, sizes: Amounts) -> Amounts:
        """For layers of these sizes, the ranks at which factors cost as much as they do."""
        return np.asarray(sizes.prod(1) * self._kernels / (sizes * self._taps).sum(1))

    def _slots(self, settings: RankSettings, frozen: dict[str, str]) -> list[Slot]:
        names = {layer.name: () for layer in self._layers}
        bounds = match_patterns("rank.bounds", settings.bounds, names)
        pins = match_patterns("rank.pins", settings.pins, names)
        slots = []
        for name, full, even in zip(names, self._full.tolist(), self._even, strict=True):
            reason = frozen.get(name) or (None if even > 1 else "it is too small to gain")
            if reason and settings.pins.get(name, 1) < 1:
                raise InputError(
                    f"rank.pins: {name} cannot be factorised, as {reason}. Remove the pin."
                )
            if reason:
                ranks = [full]
            elif name in pins:
                pinned = max(round(pins[name] * full), 1)
                ranks = [pinned if pinned < even else full]
            else:
                own = bounds[name].model_dump(exclude_none=True) if name in bounds else {}
                ranks = _between(name, full, even, settings.model_copy(update=own))
            values = np.array(ranks)
            positions = np.minimum(values / even, 1.0)  # The share of the layer's FLOPs.
            slots.append(
                Slot(self.name, name, (name,), full, values, positions, reason, factorises=True)
            )
        return slots

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        plan.ranks = self._ranks(values, plan.sizes)

    def _ranks(self, values: NDArray[np.int64], sizes: Amounts) -> Amounts:
        return np.where((values < self._full) & (values < self._break_even(sizes)), values, 0.0)

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        method_stats = {}
        for layer, slot in zip(self._layers, self.slots, strict=True):
            if not slot.frozen and (measured := statistics.get(layer.name)):
                weight = model.get_parameter(layer.weight_name).detach()
                blocks = [second for _, second in measured.moments.blocks(layer.has_intercept)]
                weighted = WeightedLayer(weight, blocks, measured.importance)
                method_stats[f"{layer.name}/errors"] = weighted.errors()
        return method_stats

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        return np.asarray(method_stats[f"{slot.name}/errors"].cpu(), dtype=float)[slot.values]

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        values, sizes = self._full.copy(), np.ones((len(choices), 2))
        for row, (layer, choice) in enumerate(zip(self._layers, choices, strict=True)):
            if choice.value < choice.full and candidate.parts_of(layer):
                values[row] = choice.value
                sizes[row] = candidate.model.get_parameter(layer.weight_name).shape[:2]
        for layer, rank in zip(self._layers, self._ranks(values, sizes), strict=True):
            if rank:
                candidate.edit(Factorise(target=layer.name, rank=int(rank)))
        return list(choices)

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        if any(choice.value < choice.full for choice in choices):
            yield (
                "A factorised layer NAME is now NAME.first and NAME.second. A layer stays whole at "
                "its full rank, and at any rank at which factors would save no FLOPs."
            )

    def check(self, choice: Choice) -> None:
        slot = next(slot for slot in self.slots if slot.name == choice.slot)
        if not 1 <= choice.value <= slot.full:
            raise InputError(f"{slot.name} has a rank of 1 to {slot.full}, not {choice.value}.")
        if slot.frozen and choice.value < slot.full:
            raise InputError(
                f"{slot.name} cannot be factorised, as {slot.frozen}. Keep its full rank (1)."
            )

    def to_ratio(self, choice: Choice) -> str:
        return choice.share_as_text()

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        if not 0 < ratio <= 1:
            raise InputError(
                f"The ratio of {slot.name} is {ratio:g}. Give the share of its full rank to keep: "
                "above 0 and at most 1, where 1 leaves the layer whole."
            )
        return max(round(ratio * slot.full), 1)


def _between(name: str, full: int, even: float, settings: RankSettings) -> list[int]:
    """The ranks that the settings allow and that save FLOPs, and the full one if allowed."""
    step = settings.multiple
    while even > _MOST_LEVELS * step:
        step *= 2
    lowest = max(math.ceil(settings.min * full - 1e-9), 1)
    highest = math.floor(min(settings.max * full + 1e-9, _DEAREST * even))
    ranks = [rank for rank in range(step, highest + 1, step) if rank >= lowest]
    if settings.max == 1 or _DEAREST * even < step:  # No rank would save anything.
        return [*ranks, full]
    if not ranks:
        raise InputError(
            f"No rank of {name} (at most {full}) lies between the shares {settings.min} and "
            f"{settings.max}, is a multiple of {step} and saves FLOPs. Widen its bounds, pin it "
            "at 1, or lower rank.multiple."
        )
    return ranks
