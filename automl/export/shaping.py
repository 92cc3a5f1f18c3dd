"""How the formats that a job asks for shape its search.

Slots offer only what every format holds, those that a format cannot tell apart take one value, and
a policy costs what it takes in the dearest format. A job that they cannot satisfy is refused.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from automl.config.schema import Job
from automl.errors import InputError
from automl.export.format import Format
from automl.export.registry import formats_named
from automl.export.weights_header import WeightsHeader
from automl.methods.auto import auto_space
from automl.methods.cost import Cost, Plan
from automl.methods.method import Slot, leaders_of
from automl.methods.registry import METHODS, make_space, method_named
from automl.methods.space import Shaper, Space
from automl.runs.policy import Policy
from automl.task.task import Task


def job_and_space(job: Job, task: Task) -> tuple[Job, Space]:
    """The job with all that `compress: auto` and its formats decide, and its search space."""
    if "auto" in job.compress:
        refused = _refused(formats_named(job.export.formats))
        return auto_space(job, task, refused, partial(job_and_space, task=task))
    job = job_for_formats(job, task)
    return job, shaped_space(job, task)


def job_for_formats(job: Job, task: Task) -> Job:
    """The job with the settings that its formats decide. Raises InputError if one refuses it."""
    for each in formats_named(job.export.formats):
        _require_methods(each, job.compress)
        job = each.adapt(job, task)
    return job


def _refused(formats: Iterable[Format]) -> dict[str, str]:
    """The methods whose results one of the formats cannot hold, each with the reason."""
    return {
        method.name: f"the {each.name} format has no place for {method.makes}"
        for each in formats
        for method in METHODS
        if each.only_holds is not None and method.makes not in each.only_holds
    }


def _require_methods(export_format: Format, methods: Iterable[str]) -> None:
    if name := next(filter(_refused([export_format]).__contains__, methods), None):
        raise InputError(
            f"The {export_format.name} format cannot hold what {name} makes: "
            f"{method_named(name).makes}. Take {name} out of `compress`, or "
            f"{export_format.name} out of export.formats."
        )


def shaped_space(job: Job, task: Task) -> Space:
    """The search space of a job that `job_for_formats` gave."""
    space, formats = make_space(job, task), formats_named(job.export.formats)
    for each in formats:
        each.fit(job, task, space)
    shape = partial(space_for_formats, space, formats, are_priced=job.budget.file == "exported")
    shaped = shape()
    while not _rounding_can_meet(shaped, job) and any(each.loosen() for each in formats):
        shaped = shape()
    for given, slot in zip(space.slots, shaped.slots, strict=True):
        pins = getattr(getattr(job, slot.method, None), "pins", ())
        if slot.frozen and slot.name in pins and slot.full not in given.values:
            raise InputError(
                f"{slot.method}.pins: {slot.name} must stay as it is, as {slot.frozen}. "
                "Remove the pin, or change export.formats."
            )
    if job.budget.file != "tensors" and not sized_by(shaped, job):
        shaped = shaped.with_cost(WeightsHeader(task.model, space))
    return shaped


def _rounding_can_meet(space: Space, job: Job) -> bool:
    """Whether the limits on size are within reach of the fewest bits, with nothing removed."""
    limits = space.limits(job.budget)
    cost = space.cost([int(slot.values[0 if slot.rounds else -1]) for slot in space.slots])
    return all(cost[each] <= limits[each] for each in ("bytes", "bits") if each in limits)


def fitted_formats(space: Space, job: Job) -> list[Format]:
    """The job's formats, with all that they learnt if they shaped the space."""
    fitted = [each for each in space.formats if isinstance(each, Format)]
    return fitted or formats_named(job.export.formats)


def sized_by(space: Space, job: Job) -> list[Shaper]:
    """The formats whose files `bytes` counts. With none, it counts the weights file."""
    if job.budget.file != "exported":
        return []
    plan = space.plan(space.full_values)
    return [each for each in space.formats if "bytes" in each.cost(plan, space.original)]


def space_for_formats(space: Space, formats: Sequence[Format], *, are_priced: bool = True) -> Space:
    """The space with only the values that every format holds, at the highest of their costs."""
    slots = [_held_by_all(slot, formats) for slot in space.slots]
    for each in formats:
        _require_methods(each, (method.name for method in space.methods))
        for tie in each.ties(slots):
            _tie(slots, tie, each)
    for each in formats:
        slots = list(map(each.offered, slots))
    space = space.narrowed(slots).for_formats(formats)
    pricing = [each for each in formats if type(each).cost is not Format.cost and are_priced]
    return space.with_cost(partial(_highest_cost, pricing)) if pricing else space


def _held_by_all(slot: Slot, formats: Sequence[Format]) -> Slot:
    if reason := next(filter(None, (each.why_whole(slot) for each in formats)), None):
        return slot.whole(slot.frozen or reason)
    held = np.ones(len(slot.values), dtype=bool)
    for each in formats:
        held &= each.holds(slot)
        if not held.any():
            raise InputError(
                f"The {each.name} format can hold none of the values that the job leaves for "
                f"{slot.method}/{slot.name}. Loosen its bounds, or change export.formats."
            )
    return replace(slot, values=slot.values[held], positions=slot.positions[held])


def _tie(slots: list[Slot], tie: Sequence[int], export_format: Format) -> None:
    """Leaves these slots the values that they share, and has them follow the first."""
    leaders = {slots[index].follows or slots[index].name for index in tie}
    method = slots[tie[0]].method
    members = [
        index
        for index, slot in enumerate(slots)
        if slot.method == method and (slot.follows or slot.name) in leaders
    ]
    shared = reduce(np.intersect1d, (slots[index].values for index in members))
    first = slots[members[0]]
    if not len(shared):
        other = min((slots[index] for index in members[1:]), key=lambda slot: len(slot.values))
        raise InputError(
            f"The {export_format.name} format needs one value for {method}/{first.name} and "
            f"{other.name}, and the job leaves them none in common. Give all {len(members)} such "
            "slots the same bounds and pins, or change export.formats."
        )
    for index in members:
        slot, stays = slots[index], np.isin(slots[index].values, shared)
        follows = None if index == members[0] else first.name
        slots[index] = replace(
            slot, values=slot.values[stays], positions=slot.positions[stays], follows=follows
        )


def _highest_cost(formats: Sequence[Format], plan: Plan, cost: Cost) -> Cost:
    priced = [each.cost(plan, cost) for each in formats]
    return {
        measure: max((own[measure] for own in priced if measure in own), default=amount)
        for measure, amount in cost.items()
    }


def require_held(space: Space, formats: Sequence[Shaper], policy: Policy) -> None:
    """Raises InputError if the formats cannot hold a policy that the user gave."""
    for slot, choice, leader in zip(space.slots, policy, leaders_of(space.slots), strict=True):
        alone = replace(slot, values=np.array([choice.value]), positions=np.ones(1))
        ratio = space.method(slot.method).to_ratio
        given = f"The policy gives {slot.method}/{slot.name} {ratio(choice)}"
        for each in formats if choice.value != slot.full else ():
            if reason := each.why_whole(slot):
                raise InputError(f"{given}, and {reason}. Change the policy or export.formats.")
            if not each.holds(alone).all():
                raise InputError(
                    f"{given}, which the {each.name} format cannot hold. Change the policy or "
                    "export.formats; `automl inspect` shows each slot's range."
                )
        if choice.value != policy[leader].value:
            raise InputError(
                f"{given} and {policy[leader].slot} {ratio(policy[leader])}, and a format or a "
                "mixture of experts needs one value for both. Give them one, or search anew."
            )
