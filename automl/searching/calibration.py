"""The stages before the first episode: calibration, and measuring each slot's sensitivity.

Calibration's backward passes give every slot an estimated error at each of its values. Probes
then turn those estimates into divergences: two for each slot where there are few, and otherwise
one for all the slots that play the same part in repeated blocks.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from automl.analysis.layers import Layer
from automl.methods.budgeted import BudgetedSpace
from automl.methods.builder import CalibrationStats, stats_of
from automl.methods.method import Slot
from automl.methods.space import Space
from automl.models.tensors import views_of
from automl.runs.work_results import Scores
from automl.searching.context import RunContext
from automl.searching.prior import Curve, probe_levels, scaled_errors
from automl.searching.stages import CALIBRATING, PROBING, probe_repair
from automl.units import without_numbers
from automl.workers.candidates import STATS_FILE, Calibrate, Screen

_LEAST_ERROR = 1e-12
_REMOVED_AT_ONCE = 0.2
_LAST_OVER_FIRST = 16.0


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


def measure_sensitivity(context: RunContext, stats: CalibrationStats) -> list[Curve]:
    """For each open slot, the divergence expected at each of its levels if it alone changed."""
    space, opened = context.space, BudgetedSpace(context.space, {})
    errors = [
        _errors(space, slot, members, stats)
        for slot, members in zip(opened.slots, opened.members, strict=True)
    ]
    probes = plan_probes(opened.slots, context.workload.effort.probes, errors)
    divergences = _run(context, [_screen(context, opened, probe) for probe in probes])
    measured = dict(zip(probes, divergences, strict=False))
    curves = sensitivity_curves(opened.slots, errors, measured)
    if (probe_repair(context.workload), context.job.repair.final) != ("cached", "sequential"):
        return curves
    pairs = zip(curves, opened.slots, strict=True)
    return [curve * _position_weight(slot, space.layers) for curve, slot in pairs]


def _position_weight(slot: Slot, layers: Sequence[Layer]) -> float:
    """How much of a cut's error the final repair leaves, relative to one halfway through the model.

    Every later layer makes up for a part of it, which a probe with cached repair cannot see. This
    has been measured for the widths of convolutions only.
    """
    own = [index for index, layer in enumerate(layers) if layer.name in slot.layers]
    if slot.method != "channels" or not own or layers[own[-1]].kind == "linear":
        return 1.0
    done = np.cumsum([layer.size * layer.positions for layer in layers])
    return float(_LAST_OVER_FIRST ** (done[own[-1]] / done[-1] - 0.5))


def _errors(space: Space, slot: Slot, members: Sequence[int], stats: CalibrationStats) -> Curve:
    """The estimated errors of slots that take one value add up."""
    method, own = space.method(slot.method), stats_of(stats, slot.method)
    alike = (replace(space.slots[index], values=slot.values) for index in members)
    return np.sum([method.errors(each, own) for each in alike], axis=0)


def plan_probes(slots: Sequence[Slot], most: int, errors: Sequence[Curve] = ()) -> list[Probe]:
    """At most so many probes. Every slot comes once before any twice, in case time runs out."""
    levels = [probe_levels(slot) for slot in slots]
    if sum(map(len, levels)) <= most:
        single = ((d, n, level) for n, own in enumerate(levels) for d, level in enumerate(own))
        return [Probe((number,), (level,)) for _, number, level in sorted(single)]
    alike = defaultdict[tuple[str, str], list[int]](list)
    for number, slot in enumerate(slots):
        # A whole block's name ends in its number.
        alike[slot.method, without_numbers(slot.name + "." * _removes(slot))].append(number)
    sizes = Counter(slot.method for slot in slots)
    ranked = sorted(alike.items(), key=lambda each: -len(each[1]) / sizes[each[0][0]])
    groups = [group for _, group in ranked[:most]]
    for group in groups:
        if errors and _removes(slots[group[0]]):
            # Without all of them the model would be noise, and the worst would take the blame.
            group.sort(key=lambda number: errors[number][0])
            del group[math.ceil(_REMOVED_AT_ONCE * len(group)) :]
    # Only the milder level: many slots at the harsher one would leave nothing to measure.
    return [Probe(tuple(group), tuple(levels[n][0] for n in group)) for group in groups]


def first_probes(slots: Sequence[Slot], most: int) -> int:
    """How many of the planned probes come before any slot's second."""
    return len({probe.slots for probe in plan_probes(slots, most)})


def _removes(slot: Slot) -> bool:
    """Whether the slot's only other value takes its layers out."""
    return slot.values.tolist() == [0, slot.full]


def sensitivity_curves(
    slots: Sequence[Slot], errors: Sequence[Curve], measured: dict[Probe, float | None]
) -> list[Curve]:
    """Each slot's estimated errors, scaled to its part of what its probes measured.

    A slot that no probe reached is scaled as the other slots of its method typically are.
    """
    errors = [np.maximum(each, _LEAST_ERROR) for each in errors]
    found = defaultdict[int, dict[int, float | None]](dict)
    factors = defaultdict[str, list[float]](list)
    for probe, divergence in measured.items():
        members = list(zip(probe.slots, probe.levels, strict=True))
        total = sum(errors[number][level] for number, level in members)
        for number, level in members:
            found[number][level] = divergence and divergence * (errors[number][level] / total)
        if divergence:
            factors[slots[probe.slots[0]].method].append(math.log(divergence / total))
    return [
        _probed(slot, errors[number], own)
        if (own := found.get(number))
        else np.minimum.accumulate(errors[number]) * math.exp(median(factors[slot.method] or [0]))
        for number, slot in enumerate(slots)
    ]


def _probed(slot: Slot, errors: Curve, measured: dict[int, float | None]) -> Curve:
    curve = scaled_errors(errors, list(measured), list(measured.values()))
    if slot.method == "rank" and 0 not in measured and curve[0] < errors[0]:
        # A layer whose weak directions proved harmless still cannot spare its strongest, so below
        # its probes the curve returns to the estimate, which for ranks is itself a divergence.
        return scaled_errors(errors, [*measured, 0], [*measured.values(), errors[0]])
    return curve


def _screen(context: RunContext, opened: BudgetedSpace, probe: Probe) -> Screen:
    values = context.space.full_values
    for number, level in zip(probe.slots, probe.levels, strict=True):
        for index in opened.members[number]:
            values[index] = int(opened.slots[number].values[level])
    return Screen(tuple(values), probe_repair(context.workload), context.workload.effort.screening)


def _run(context: RunContext, probes: Sequence[Screen]) -> list[float | None]:
    """The divergences of the first probes, as many as there is time for."""
    context.begin(PROBING, len(probes))
    schedule = context.schedule
    if schedule is None:
        results = context.gather(probes)
    elif (count := schedule.decided(PROBING)) is not None or schedule.limit is None:
        results = context.gather(probes[:count])
    else:
        began, results, in_flight = schedule.estimator.elapsed, [], deque[Future[Scores]]()
        for probe in probes:
            while len(in_flight) > schedule.estimator.workers():
                results.append(context.collect(in_flight.popleft()))
            if not schedule.allows(PROBING, len(in_flight) + 1, began):
                break
            in_flight.append(context.pool.submit(probe))
        results += [context.collect(future) for future in in_flight]
    if schedule is not None:
        schedule.report("probes", schedule.decide(PROBING, lambda: len(results)), len(probes))
    return [scores.divergence if scores else None for scores in results]
