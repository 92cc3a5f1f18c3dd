"""Channel pruning as a method: a slot is a group, and its value the channels that it keeps."""

import math
import posixpath
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.config.methods import ChannelSettings
from automl.config.schema import Job
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.groups import Group, Reader, readers_of
from automl.methods.channels.proof import proved_groups
from automl.methods.channels.selectors import rank_channels
from automl.methods.cost import ModuleRows, Plan
from automl.methods.method import (
    COMPUTE,
    NARROWER_LAYERS,
    Aim,
    HeaderUse,
    Method,
    MethodStats,
    Pick,
    Slot,
)
from automl.methods.patterns import match_patterns
from automl.models.attachments import remove_attachments
from automl.models.cloning import share_model, unique_state
from automl.models.precision import dtypes_of
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.task import Task


class ChannelCosts:
    """Writes widths into a plan. Every layer's sizes are linear in the groups' widths."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], groups: Sequence[Group]) -> None:
        rows = {layer.weight_name: row for row, layer in enumerate(layers)}
        parameters, stored = dict(model.named_parameters()), unique_state(model)
        # What each unit of each group adds to the weights' dimensions, and to other parameters.
        sizes = np.zeros((len(layers), 2, len(groups)))
        modules, dtypes = ModuleRows(model), dtypes_of(model)
        self._params, self._bytes = np.zeros((2, len(modules), len(groups)))
        for column, group in enumerate(groups):
            for member in group.members:
                if member.tensor in rows:
                    sizes[rows[member.tensor], member.dim, column] = member.indices.shape[1]
                elif member.tensor in stored:
                    tensor = stored[member.tensor]
                    count = member.indices.shape[1] * tensor.numel() // tensor.shape[member.dim]
                    row = modules.row(member.tensor)
                    self._params[row, column] += count * (member.tensor in parameters)
                    self._bytes[row, column] += count * dtypes.element_size(member.tensor, tensor)
        self._sizes = sizes.reshape(2 * len(layers), len(groups))
        self._heads = [
            (column, group.product_flops, modules.within(_around(group)))
            for column, group in enumerate(groups)
            if group.product_flops
        ]
        self._full = np.array([group.width for group in groups], dtype=float)

    def write(self, widths: NDArray[np.int64], plan: Plan) -> None:
        removed = self._full - widths
        plan.sizes -= (self._sizes @ removed).reshape(-1, 2)
        plan.module_params -= self._params @ removed
        plan.module_bytes -= self._bytes @ removed
        for column, each, attention in self._heads:
            if removed[column]:
                flops = plan.module_flops[attention if plan.module_flops[attention].any() else ...]
                flops -= flops * (each * removed[column]) / flops.sum()


def _around(group: Group) -> str:
    """The innermost module that holds all of a group's tensors."""
    paths = [member.tensor.replace(".", "/") for member in group.members]
    return posixpath.commonpath(paths).replace("/", ".")


def width_at(share: float, full: int) -> int:
    return max(round(share * full), 1)


def allowed_widths(
    settings: ChannelSettings, groups: Sequence[Group], producers: Mapping[str, Sequence[str]]
) -> list[NDArray[np.int64]]:
    """The widths that the job's bounds, pins and multiple leave to each group."""
    bounds = match_patterns("channels.bounds", settings.bounds, producers)
    pins = match_patterns("channels.pins", settings.pins, producers)
    widths = []
    for group in groups:
        if group.frozen:
            if settings.pins.get(group.name, 1) < 1:
                raise InputError(
                    f"channels.pins: {group.name} cannot be cut, as {group.frozen}. Remove the pin."
                )
            widths.append([group.width])
        elif group.name in pins:
            widths.append([width_at(pins[group.name], group.width)])
        else:
            own = bounds[group.name].model_dump(exclude_none=True) if group.name in bounds else {}
            widths.append(_between(group, settings.model_copy(update=own)))
    return [np.array(each, dtype=np.int64) for each in widths]


def _between(group: Group, settings: ChannelSettings) -> list[int]:
    lowest = max(math.ceil(settings.min * group.width - 1e-9), 1)
    highest = max(math.floor(settings.max * group.width + 1e-9), 1)
    # In a grouped convolution a unit is several channels.
    step = settings.multiple // math.gcd(settings.multiple, group.unit_channels)
    widths = [w for w in range(lowest, highest + 1) if w % step == 0 or w == group.width]
    if not widths:
        raise InputError(
            f"No width of {group.name} ({group.width} channels) lies between the shares "
            f"{settings.min} and {settings.max} and is a multiple of {settings.multiple}. "
            "Widen its bounds or lower channels.multiple."
        )
    return widths


class Channels(Method):
    """Structured pruning with a searched width for each group, as in AMC (He et al., 2018).

    Calibration ranks each group's channels once, and any width keeps the best of that ranking.
    """

    name = "channels"
    makes = NARROWER_LAYERS
    lowers = (*COMPUTE, "params")
    unit = "channels"
    measure = "flops"
    builds_by_importance = True
    speed_advice = (
        "Small layers are limited by overhead, and runtimes favour round widths: "
        "try channels.multiple=8 or 16."
    )

    @classmethod
    def pick(cls, aim: Aim) -> Pick:
        if "bits" in aim.costs:
            return Pick(
                cls.name, False, "budget.bits is a mean, which cutting channels would upset"
            )
        return Pick(cls.name, settings={"channels.multiple": aim.job.latency.multiple})

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        bare = share_model(task.model)
        remove_attachments(bare)  # As a candidate is when it is cut.
        groups = proved_groups(bare, layers, task.example)
        self.groups = {group.name: group for group in groups}
        self._layers, self._selector = layers, job.channels.selector
        self._costs = ChannelCosts(task.model, layers, groups)
        producers = {group.name: group.producers(layers) for group in groups}
        self.slots = [
            Slot(
                self.name,
                g.name,
                tuple(producers[g.name]),
                g.width,
                w,
                w / g.width,
                g.frozen,
                narrows=True,
            )
            for g, w in zip(groups, allowed_widths(job.channels, groups, producers), strict=True)
        ]

    @property
    def header_use(self) -> HeaderUse:
        paths = {path for group in self.groups.values() for path in group.attributes}
        return HeaderUse(attributes=paths)

    def readers(self, group: str) -> list[Reader]:
        return readers_of(self.groups[group], self._layers)

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        self._costs.write(values, plan)

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        method_stats = {}
        for name, group in self.groups.items():
            if not group.frozen:
                ranking = rank_channels(self._selector, group, model, self._layers, statistics)
                method_stats[f"{name}/order"] = ranking.order
                method_stats[f"{name}/errors"] = ranking.errors
        return method_stats

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        return np.asarray(method_stats[f"{slot.name}/errors"].cpu(), dtype=float)[slot.values - 1]

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        settled = [self._with_kept(choice, method_stats) for choice in choices]
        cuts = [(self.groups[choice.slot], choice.kept) for choice in settled if choice.kept]
        candidate.kept |= cut_channels(candidate.model, cuts)
        return settled

    def _with_kept(self, choice: Choice, method_stats: MethodStats) -> Choice:
        if choice.kept is not None or choice.value == choice.full:
            return choice
        kept = method_stats[f"{choice.slot}/order"][: choice.value].sort().values
        return choice.model_copy(update={"kept": tuple(kept.tolist())})

    def check(self, choice: Choice) -> None:
        group = self.groups[choice.slot]
        if not 1 <= choice.value <= group.width:
            raise InputError(f"{group.name} keeps 1 to {group.width} channels, not {choice.value}.")
        if group.frozen and choice.value < group.width:
            raise InputError(f"{group.name} cannot be cut, as {group.frozen}. Keep all of it (1).")
        kept = choice.kept
        if kept is not None and not (
            len(set(kept) & set(range(group.width))) == len(kept) == choice.value
        ):
            raise InputError(
                f"{group.name} must list {choice.value} different indices below {group.width} "
                'as "kept". Remove that list to have them chosen anew.'
            )

    def to_ratio(self, choice: Choice) -> str:
        return choice.share_as_text()

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        if not 0 < ratio <= 1:
            raise InputError(
                f"The ratio of {slot.name} is {ratio:g}. Give the share of its channels to keep: "
                "above 0 and at most 1, or a percentage such as 50%."
            )
        return width_at(ratio, slot.full)
