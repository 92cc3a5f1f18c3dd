"""Resolution as a method: one slot, whose value is the shorter side of the inner images."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from automl.analysis.blocks import even_spans
from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.analysis.survey import survey_of
from automl.config.schema import Job
from automl.data.batch import Batch, run_model
from automl.errors import InputError
from automl.methods.cost import Plan
from automl.methods.method import COMPUTE, HeaderUse, Method, MethodStats, Slot
from automl.methods.resolution.sizes import (
    Size,
    SizeProver,
    accepted_sizes,
    cropped,
    shrunk,
    usual_step,
    whole_images,
)
from automl.methods.resolution.tables import find_patches
from automl.models.edits import Resize, resized_copy
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.objective import TEMPERATURE
from automl.task.task import Task

_SLOT = "input"
_NO_IMAGES = "the model does not take one batch of images as [sample, channel, height, width]"
_EDIT_BYTES = 160
_MEASURED_WORK, _SAMPLES, _BATCH = 1.75e11, (32, 96), 16
_MEASURED_AREAS = (0.5, 0.75, 0.25)
"""The first also decides whether to crop."""


class Resolution(Method):
    """Runs an image model at a smaller input size, as MobileNet does (Howard et al., 2017).

    The model still takes the original's images, and shrinks them itself.
    """

    name = "resolution"
    makes = "resized inputs"
    lowers = COMPUTE
    unit = "pixels"
    measure = "flops"
    speed_advice = "Layers on small maps are limited by reading their weights, which stay."

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        self._settings, self._objective = job.resolution, task.objective
        self._sizes, fault = self._find_sizes(task, layers)
        self._full = max(self._sizes, default=1)
        if (pinned := self._settings.size) is not None and pinned not in self._sizes:
            raise InputError(f"resolution.size cannot be {pinned}, as {fault}. Leave it out.")
        frozen = fault if len(self._sizes) < 2 else None
        values = np.array([pinned or self._full] if pinned or frozen else self._within_bounds())
        areas = (values / self._full) ** 2
        self.slots = [
            Slot(
                self.name,
                _SLOT,
                (layers[0].name,),
                self._full,
                values,
                areas,
                frozen,
                is_repaired=False,
            )
        ]

    def _within_bounds(self) -> list[int]:
        most = self._settings.max * self._full
        if not (sides := sorted(side for side in self._sizes if side <= most)):
            raise InputError(
                f"resolution.max leaves at most {most:g} pixels, and the smallest size on offer is "
                f"{min(self._sizes)}. Raise it, or lower resolution.min or resolution.multiple."
            )
        return sides

    def _find_sizes(
        self, task: Task, layers: Sequence[Layer]
    ) -> tuple[dict[int, Size], str | None]:
        if (whole := whole_images(task.model, task.example)) is None:
            return {}, _NO_IMAGES
        settings, full = self._settings, min(whole.size)
        if settings.size is not None and settings.size > full:
            return {}, f"the images' shorter side has only {full} pixels"
        prover = SizeProver(task.model, layers, task.example)
        patches = find_patches(survey_of(task).flow, layers)
        # Some models resample their positions themselves.
        if patches and isinstance(prover.tried(shrunk(whole, max(full - patches.size[0], 1))), str):
            whole = whole.model_copy(update={"patches": patches})
        usual = whole.patches.size[0] if whole.patches else usual_step(full)
        step = usual if settings.multiple == "auto" else settings.multiple
        sides = [side for side in range(step, full, step) if side >= settings.min * full]
        return accepted_sizes(prover, whole, [settings.size] if settings.size else sides)

    @property
    def recorded_settings(self) -> dict[str, Any]:
        return self._settings.model_dump()

    @property
    def header_use(self) -> HeaderUse:
        patches = next((each.edit.patches for each in self._sizes.values()), None)
        # The edit stands in the header as a string, in which each quote takes two bytes.
        return HeaderUse(fixed=_EDIT_BYTES + (2 * len(patches.model_dump_json()) if patches else 0))

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        if (side := int(values[0])) != self._full:
            size, whole = self._sizes[side], self._sizes[self._full].module_flops
            plan.positions[:], plan.last_axis_ratios[:] = size.positions, size.last_axis_ratios
            np.divide(size.module_flops, whole, out=plan.module_flop_scales, where=whole != 0)

    def _edit(self, side: int, crop: bool) -> Resize:
        edit = self._sizes[side].edit
        return cropped(self._sizes[self._full].edit, edit) if crop else edit

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        """Tries a crop at half the area, and measures the divergence at up to three sizes."""
        smaller = [side for side in self._sizes if side != self._full]
        if not smaller:
            return {}
        wanted_samples = np.clip(_MEASURED_WORK / self._sizes[self._full].flops, *_SAMPLES)
        objective = self._objective
        some = samples.resized(min(max(len(samples), 2), int(wanted_samples)))
        batches = [some.slice(*span) for span in even_spans(len(some), _BATCH)]
        references = [
            objective.reference(run_model(model, b.inputs), b, TEMPERATURE) for b in batches
        ]

        def divergence(side: int, crop: bool) -> float:
            resized = resized_copy(model, self._edit(side, crop))
            pairs = zip((run_model(resized, b.inputs) for b in batches), references, strict=True)
            return fmean(float(objective.divergence(*pair, TEMPERATURE)) for pair in pairs)

        wanted = (self._full * math.sqrt(area) for area in _MEASURED_AREAS)
        first, *others = dict.fromkeys(_nearest(smaller, each) for each in wanted)
        options = (False, True) if self._settings.crop == "auto" else (self._settings.crop,)
        least, crop = min((divergence(first, each), each) for each in options)
        curve = {self._full: 0.0, first: least} | {side: divergence(side, crop) for side in others}
        return {"crop": torch.tensor(crop), "curve": torch.tensor(sorted(curve.items()))}

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        sides, divergences = np.asarray(method_stats["curve"].cpu(), dtype=float).T
        # Below the smallest size that was measured, it goes on rising as the area falls.
        beyond = np.maximum(sides[0] / slot.values, 1) ** 2
        return np.asarray(np.interp(slot.values, sides, divergences) * beyond)

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        [choice] = choices
        if choice.value == self._full:
            return [choice]
        crop = bool(method_stats["crop"])
        if choice.kept and self._settings.crop == "auto":
            crop = choice.kept != _window(self._sizes[choice.value].edit)
        edit = self._edit(choice.value, crop)
        candidate.resize_inputs(edit, self._sizes[choice.value].describe(candidate.layers))
        return [choice.model_copy(update={"kept": _window(edit)})]

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        [choice], [slot] = choices, self.slots
        if slot.frozen:
            yield f"The input size stays, as {slot.frozen}."
        elif choice.value != self._full:
            edit = self._sizes[choice.value].edit
            window = choice.kept or _window(edit)
            crop = f"keeps the middle {_shown(window)}, and " * (list(window) != edit.given)
            yield (
                f"The model still takes images of {_shown(edit.given)} pixels. It {crop}shrinks "
                f"them to {_shown(edit.size)} itself."
                + " Set resolution.crop=false if their edges matter."
                * bool(crop)
            )

    def check(self, choice: Choice) -> None:
        if choice.value == self._full:
            return
        self._require_size(choice.value)
        if choice.kept and choice.kept not in (
            _window(self._edit(choice.value, crop)) for crop in (False, True)
        ):
            raise InputError(
                f'{_SLOT} cannot keep a window of {_shown(choice.kept)} pixels. Remove its "kept" '
                "to have one chosen anew."
            )

    def _require_size(self, side: float) -> int:
        if reason := self.slots[0].frozen:
            raise InputError(f"The input size cannot change, as {reason}. Keep all of it (1).")
        if side not in self._sizes:
            raise InputError(
                f"The input size cannot be {side:g} pixels. Choose one of "
                f"{', '.join(map(str, sorted(self._sizes)))}, or name it as resolution.size."
            )
        return int(side)

    def to_ratio(self, choice: Choice) -> str:
        return choice.share_as_text()

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        """A share of the side, which is taken to the nearest size on offer; or else pixels."""
        if ratio in (1, self._full):
            return self._full
        if 0 < ratio < 1 and not slot.frozen and ratio * self._full > 0.9 * min(self._sizes):
            return _nearest(list(self._sizes), ratio * self._full)
        return self._require_size(ratio if ratio > 1 else round(ratio * self._full))


def _nearest(sides: Sequence[int], wanted: float) -> int:
    return min(sides, key=lambda side: abs(side - wanted))


def _window(edit: Resize) -> tuple[int, ...]:
    """What a policy keeps of a crop: the height and width that stay."""
    return tuple(edit.window)


def _shown(size: Sequence[int]) -> str:
    return " x ".join(map(str, size))
