"""The slots' values that are worth having under a latency budget."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from automl.config.methods import FLOAT_BITS, MAX_BITS
from automl.envs.budget import with_level
from automl.methods.method import Slot, leaders_of
from automl.methods.space import Space

_STEPS_AT_MOST = 32


def step_for(full: int, multiple: int) -> int:
    """Wide layers take coarser steps, which keeps the table small and loses next to nothing."""
    step = multiple
    while full > _STEPS_AT_MOST * step:
        step *= 2
    return step


def with_round_widths(space: Space, multiple: int) -> Space:
    """Runtimes work on blocks of channels: a width in between costs as much as the next."""
    full = _widths(space, space.full_values)
    slots = []
    for index, slot in enumerate(space.slots):
        changed = _widths(space, space.alone(index, slot.values[0])) != full
        if changed.any():
            step = step_for(int(full[changed].min()), multiple)
            sizes = np.array([_widths(space, space.alone(index, v))[changed] for v in slot.values])
            is_round = (sizes % step == 0).all(1)
            if not is_round[:-1].any():  # A narrow layer, or one joined to others of odd widths.
                is_round = ((full[changed] - sizes) % step == 0).all(1)
            if is_round[:-1].any():
                slot = _only(slot, is_round)
        slots.append(slot)
    return space.narrowed(slots)


def with_fast_widths(space: Space) -> Space:
    """Drops each width, rank or input size that is predicted to be no faster than a larger one."""
    slots, start = [], _in_integers(space)
    for index, slot in enumerate(space.slots):
        if space.method(slot.method).measure == "flops":
            policies = (with_level(start, index, value) for value in slot.values)
            times = np.array([space.cost(values)["latency"] for values in policies])
            fastest_wider = np.append(np.minimum.accumulate(times[::-1])[::-1][1:], np.inf)
            slot = _only(slot, times < fastest_wider)
        slots.append(slot)
    return space.narrowed(slots)


def with_fast_integers(space: Space) -> Space:
    """Leaves in float each layer that is no faster in int8, with the conversions round it.

    Each is judged among int8 neighbours, as one alone would pay for both conversions. A layer that
    goes to float may take its neighbours' gain with it, so they are then judged again.
    """
    slots, values, leaders = list(space.slots), _in_integers(space), leaders_of(space.slots)
    undecided = [n for n, slot in enumerate(slots) if _is_int8_or_float(slot) and not slot.follows]
    ms, is_settled = space.cost(values)["latency"], False
    while not is_settled:
        is_settled = True
        for index in list(undecided):
            pairs = zip(values, leaders, strict=True)
            tried = [FLOAT_BITS if leader == index else value for value, leader in pairs]
            if (in_float := space.cost(tried)["latency"]) <= ms:
                values, ms, is_settled = tried, in_float, False
                undecided.remove(index)
    for index, slot in enumerate(slots):
        if _is_int8_or_float(slot) and values[index] == FLOAT_BITS:
            only = _only(slot, slot.values == FLOAT_BITS)
            slots[index] = replace(only, frozen="int8 would be no faster")
    return space.narrowed(slots)


def only_integers(space: Space) -> Space:
    """For a table that has no times in float, and so cannot say what that choice would cost."""
    return space.narrowed(
        [
            replace(each, values=each.values[:1], positions=each.positions[:1])
            if _is_int8_or_float(each)
            else each
            for each in space.slots
        ]
    )


def _is_int8_or_float(slot: Slot) -> bool:
    return slot.on_grid and slot.values.tolist() == [MAX_BITS, FLOAT_BITS]


def _in_integers(space: Space) -> list[int]:
    """Where a search for speed starts: nothing removed, and int8 wherever it is offered."""
    return [MAX_BITS if _is_int8_or_float(each) else int(each.values[-1]) for each in space.slots]


def _widths(space: Space, values: list[int]) -> NDArray[np.float64]:
    """Each layer's outputs, inputs and rank."""
    plan = space.plan(values)
    return np.column_stack([plan.sizes, plan.ranks])


def _only(slot: Slot, stays: NDArray[np.bool_]) -> Slot:
    stays[-1] = True
    return replace(slot, values=slot.values[stays], positions=slot.positions[stays])
