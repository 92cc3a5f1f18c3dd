"""Each slot's sensitivity: estimated by calibration, and then measured by probes.

Calibration's backward passes give every slot an estimated error at each of its values. A probe
screens the original with one slot lowered, which turns that estimate into a divergence. The first
probes put all methods on one scale. The later ones go where the prior wants to cut, as a knapsack
seeks out just the slots whose errors are underestimated.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from automl.envs.budget import nearest_level
from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace
from automl.methods.builder import CalibrationStats, stats_of
from automl.methods.method import Slot
from automl.methods.space import Space
from automl.models.tensors import views_of
from automl.runs.work_results import Scores
from automl.searching.chains import chains_of, stretches
from automl.searching.context import RunContext
from automl.searching.error_model import Curve
from automl.searching.stages import CALIBRATING, PROBING
from automl.units import without_numbers
from automl.workers.candidates import STATS_FILE, Build, Calibrate, Screen

_LEAST_ERROR, _LEAST_DIVERGENCE, _FAILED_PROBE = 1e-12, 1e-9, 1e6
_CUT = "all the probes"
_REMOVED_AT_ONCE = 0.2
_PROBED_PASSES = 8
"""One round of probes may score so many times as many samples as calibration reads."""
_MOST_SAMPLES = 256
"""A probe is compared with the original, which takes fewer than telling two policies apart."""
_NEAR = 1.5
"""A level whose estimated error is within this factor of a probed one's needs no probe."""


class Probe(NamedTuple):
    """Some slots, by their numbers among the open ones, each lowered to a level."""

    slots: tuple[int, ...]
    levels: tuple[int, ...]


def calibrate(context: RunContext, *, only_to_build: bool = False) -> CalibrationStats:
    """Measures the model's statistics on one worker, and gives them to all."""
    context.begin(CALIBRATING, 1)
    stats = context.pool.submit(Calibrate(only_to_build)).result().files[STATS_FILE]
    context.pool.share(stats)
    context.tracker.advance()
    return views_of(stats.read())


class Sensitivity:
    """For each open slot, the divergence expected at each of its levels if it alone changed."""

    def __init__(self, context: RunContext, stats: CalibrationStats) -> None:
        self._context, self._opened = context, BudgetedSpace(context.space, {})
        self._slots = self._opened.slots
        self._estimates = [
            np.maximum(_errors(context.space, slot, members, stats), _LEAST_ERROR)
            for slot, members in zip(self._slots, self._opened.members, strict=True)
        ]
        counts = context.workload.sample_counts
        self._calibration = counts["calibration"]
        self._samples = min(counts["screening"], _MOST_SAMPLES)
        self._measured: dict[Probe, float | None] = {}
        self._alone = defaultdict[int, list[int]](list)
        """For each slot, the levels at which `probe` has measured it."""

    @property
    def curves(self) -> list[Curve]:
        return sensitivity_curves(self._slots, self._estimates, self._measured)

    def survey(self) -> None:
        """Probes all slots halfway down, those that play one part in repeated blocks together.

        A chain is left out, as its first slot would hide the others.
        """
        if self._context.space.is_guided:
            return
        halfway = {
            index: min(nearest_level(slot.positions, 0.5), len(slot.values) - 2)
            for index, slot in enumerate(self._slots)
            if not slot.chain
        }
        probes = []
        for group in _alike(self._slots, halfway):
            if self._slots[group[0]].removes:
                # Without all of them the model would be noise, and the worst would take the blame.
                group.sort(key=lambda index: self._estimates[index][0])
                del group[math.ceil(_REMOVED_AT_ONCE * len(group)) :]
            probes.append(Probe(tuple(group), tuple(halfway[index] for index in group)))
        self._run(probes)
        # A probe of many slots only guesses at each one's part, so later probes overrule it.
        self._estimates, self._measured = [np.maximum(c, _LEAST_ERROR) for c in self.curves], {}

    def probe(self, levels: Levels) -> bool:
        """Probes what a policy changes and no probe has come near. False if nothing was probed."""
        if self._context.space.is_guided:
            return False
        wanted = {
            index: level
            for index, level in enumerate(levels)
            if self._slots[index].values[level] != self._slots[index].full
            and not self._is_known(index, level)
        }
        free = [index for index in wanted if not self._slots[index].chain]
        is_few = len(free) * self._samples <= _PROBED_PASSES * self._calibration
        groups = chains_of(self._slots, wanted)
        groups += [[index] for index in free] if is_few else _alike(self._slots, free)
        probes = [Probe(tuple(g), tuple(wanted[index] for index in g)) for g in groups]
        done = self._run(probes)
        for probe in probes[:done]:
            for index, level in zip(*probe, strict=True):
                self._alone[index].append(level)
        return done > 0

    def screen(self, levels: Levels) -> float | None:
        """A whole policy's divergence, as a probe would measure it. None if there is no time."""
        context, work = self._context, Screen(tuple(self._opened.values(levels)), self._samples)
        if not (context.pool.has(work) or context.has_time(_CUT, {Screen.kind: 1, Build.kind: 1})):
            return None
        [scores] = context.gather([work], 0)
        return _FAILED_PROBE if scores is None or scores.divergence is None else scores.divergence

    def _is_known(self, index: int, level: int) -> bool:
        ratios = self._estimates[index][self._alone[index]] / self._estimates[index][level]
        return bool(((ratios < _NEAR) & (ratios > 1 / _NEAR)).any())

    def _run(self, probes: Sequence[Probe]) -> int:
        """Measures the first probes, as many as leave time for a build. Returns their number."""
        context, in_flight = self._context, deque[tuple[Probe, Future[Scores]]]()
        width = context.deadline.workers if context.deadline else 1

        def collect() -> None:
            probe, future = in_flight.popleft()
            scores = context.collect(future)
            self._measured[probe] = scores.divergence if scores else None

        count = 0
        for count, probe in enumerate(probes, 1):
            if count == 1:
                context.begin(PROBING, len(probes))
            while len(in_flight) > width or (in_flight and in_flight[0][1].done()):
                collect()
            work, needed = self._screen(probe), {Screen.kind: len(in_flight) + 1, Build.kind: 1}
            if not (context.pool.has(work) or context.has_time(_CUT, needed)):
                count -= 1
                break
            in_flight.append((probe, context.pool.submit(work)))
        while in_flight:
            collect()
        return count

    def _screen(self, probe: Probe) -> Screen:
        values = self._context.space.full_values
        for index, level in zip(*probe, strict=True):
            for member in self._opened.members[index]:
                values[member] = int(self._slots[index].values[level])
        return Screen(tuple(values), self._samples)


def _errors(space: Space, slot: Slot, members: Sequence[int], stats: CalibrationStats) -> Curve:
    """The estimated errors of slots that take one value add up."""
    method, own = space.method(slot.method), stats_of(stats, slot.method)
    alike = (replace(space.slots[index], values=slot.values) for index in members)
    return np.sum([method.errors(each, own) for each in alike], axis=0)


def _alike(slots: Sequence[Slot], indices: Iterable[int]) -> list[list[int]]:
    """The slots in groups that play one part, such as `layers.*.mlp.up_proj`.

    Each method's largest group comes before any method's second, in case time runs out.
    """
    groups = defaultdict[str, dict[str, list[int]]](dict)
    for index in indices:
        slot = slots[index]
        role = without_numbers(slot.name + "." * slot.removes)  # A block's name ends in its number.
        groups[slot.method].setdefault(role, []).append(index)
    ranked = (enumerate(sorted(own.values(), key=len, reverse=True)) for own in groups.values())
    return [group for _, group in sorted(each for own in ranked for each in own)]


def sensitivity_curves(
    slots: Sequence[Slot], estimates: Sequence[Curve], measured: Mapping[Probe, float | None]
) -> list[Curve]:
    """Each slot's estimated errors, scaled to its part of what its probes measured.

    A slot that no probe reached is scaled as the other slots of its method typically are.
    """
    found = defaultdict[int, dict[int, float | None]](dict)
    factors = defaultdict[str, list[float]](list)
    for probe, divergence in measured.items():
        members = list(zip(*probe, strict=True))
        total = sum(stretches(slots, estimates, dict(members)).values())
        for index, level in members:
            found[index][level] = divergence and divergence * (estimates[index][level] / total)
        if divergence and divergence > 0:  # Rounding may leave a harmless probe below zero.
            factors[slots[probe.slots[0]].method].append(math.log(divergence / total))
    return [
        scaled_errors(estimates[index], list(own), list(own.values()))
        if (own := found.get(index))
        else _falling(estimates[index]) * math.exp(median(factors[slot.method] or [0]))
        for index, slot in enumerate(slots)
    ]


def scaled_errors(
    errors: Curve, levels: Sequence[int], divergences: Sequence[float | None]
) -> Curve:
    """A slot's estimated errors, scaled to pass through the divergences that probes measured."""
    errors = np.maximum(errors, _LEAST_ERROR)
    probed = np.log(errors[list(levels)])
    measured = np.log(
        [_FAILED_PROBE if each is None else max(each, _LEAST_DIVERGENCE) for each in divergences]
    )
    order = probed.argsort()
    scales = np.interp(np.log(errors), probed[order], (measured - probed)[order])
    return _falling(errors * np.exp(scales))


def _falling(curve: Curve) -> Curve:
    """Keeping less of a slot does at least the harm that keeping more of it does."""
    return np.maximum.accumulate(curve[::-1])[::-1]
