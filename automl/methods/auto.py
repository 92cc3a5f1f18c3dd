"""`compress: auto`: picks the methods that can lower the budgeted costs, and says why."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from automl.analysis.counting import count_params
from automl.analysis.survey import survey_of
from automl.config.methods import MethodName
from automl.config.schema import Job
from automl.config.section import with_settings
from automl.errors import InputError
from automl.methods.budgeted import lowest_cost
from automl.methods.method import Aim, Pick
from automl.methods.registry import method_named
from automl.methods.space import Space
from automl.models.precision import dtypes_of
from automl.task.task import Task
from automl.units import measure_name

_FEWEST_USEFUL_BITS = 3
"""Below this many bits a weight, it does less harm to remove some of the weights."""
_LEAST_SAVING = 0.02


def auto_space(
    job: Job, task: Task, refused: Mapping[str, str], shape: Callable[[Job], tuple[Job, Space]]
) -> tuple[Job, Space]:
    """The job with the methods and settings that `auto` stands for, and their space.

    `refused` says why the job's formats cannot hold a method, and `shape` fits a job to them and
    makes its space. Nothing is timed, so the same job always gets the same methods.
    """
    aim = Aim(job, task, survey_of(task).layers, _limited(job))
    names = (name for name in get_args(MethodName) if method_named(name).lowers)
    wanted = [_wanted(name, aim, refused) for name in names]
    shaped, space = shape(_with_picks(job, wanted))
    picks = [_tried(each, shaped, space) if each.is_picked else each for each in wanted]
    lowest, limits = lowest_cost(space), space.limits(shaped.budget)
    is_stuck = any(lowest[measure] > limit for measure, limit in limits.items())
    if is_stuck or not any(each.is_picked for each in picks):
        # Round widths are faster, but a narrow model may need the others.
        finer = aim._replace(job=with_settings(job, {"latency.multiple": 1}))
        if wanted != [_wanted(each.method, finer, refused) for each in wanted]:
            return auto_space(finer.job, task, refused, shape)
    methods = _picked(picks)
    return shaped.model_copy(update={"compress": methods}), space.only(methods, picks)


def describe_picks(picks: Sequence[Pick]) -> Iterator[str]:
    """Sentences for a report: what `auto` picked, and what it left out."""
    for is_picked, start in ((True, "`compress: auto` picked"), (False, "It left out")):
        reasons = defaultdict[str, list[str]](list)
        for each in (each for each in picks if each.is_picked == is_picked):
            reasons[each.reason].append(each.method)
        if reasons:
            parts = (f"{_listed(methods, 'and')}, as {why}" for why, methods in reasons.items())
            yield f"{start} {'; '.join(parts)}."


def _picked(picks: Sequence[Pick]) -> list[str]:
    if methods := [each.method for each in picks if each.is_picked]:
        return methods
    raise InputError(
        f"`compress: auto` finds no method for this job. {next(describe_picks(picks))} "
        "Change the budget or export.formats."
    )


def _with_picks(job: Job, picks: Sequence[Pick]) -> Job:
    """The job with the picked methods, set as they ask wherever the job leaves the default."""
    methods, settings = _picked(picks), dict[str, Any]()
    for path, value in (item for each in picks if each.is_picked for item in each.settings.items()):
        name, key = path.split(".")
        section = getattr(job, name)
        if name in methods and getattr(section, key) == type(section).model_fields[key].default:
            settings[path] = value
    return with_settings(job, {"compress": methods, **settings})


def _limited(job: Job) -> frozenset[str]:
    """The costs to lower. A job that limits none is after the fewest FLOPs, or the most zeros."""
    priced = {"flops": {"flops"}, "sparsity": {"nonzeros"}}.get(job.search.reward, set())
    return frozenset(set(job.budget.limits()) | priced or {"flops"})


def _wanted(name: str, aim: Aim, refused: Mapping[str, str]) -> Pick:
    """What the budget and the formats say of a method, before it is tried on the model."""
    method = method_named(name)
    removes = "params" in method.lowers
    is_tight = "bytes" in aim.costs and _bits_allowed(aim.job, aim.task) < _FEWEST_USEFUL_BITS
    if not aim.costs.isdisjoint(method.lowers) or (removes and is_tight and aim.layers):
        pick = method.pick(aim)
        return Pick(name, False, refused[name]) if pick.is_picked and name in refused else pick
    if removes:
        enough = "zeros" if "nonzeros" in aim.costs else "fewer bits"
        return Pick(name, False, f"{enough} meet this budget better")
    lowered = _listed(map(measure_name, method.lowers), "or")
    return Pick(name, False, f"the budget does not limit {lowered}")


def _bits_allowed(job: Job, task: Task) -> float:
    """What the budget in bytes leaves for each parameter."""
    count = max(count_params(task.model), 1)
    original = count * dtypes_of(task.model).usual.itemsize
    return 8 * job.budget.limits()["bytes"].absolute(original) / count


def _tried(pick: Pick, job: Job, space: Space) -> Pick:
    """The pick with what the method can save by itself, or else why it saves nothing."""
    alone, limited = space.only([pick.method]), _limited(job)
    # Latency is not yet known, and follows the method's own measure.
    measures = {alone.measure if each == "latency" else each for each in limited}
    lowest = lowest_cost(alone)
    saving, measure = max((1 - lowest[m] / max(space.original[m], 1), m) for m in measures)
    if saving >= _LEAST_SAVING:
        reason = f"it can save up to {min(saving, 0.99):.0%} of the {measure_name(measure)}"
        return pick._replace(reason=pick.reason or reason)
    causes = Counter(slot.frozen for slot in alone.slots if slot.frozen)
    if causes.total() == len(alone.slots) > 0:
        return Pick(pick.method, False, causes.most_common(1)[0][0])
    return Pick(pick.method, False, "it finds next to nothing to remove in this model")


def _listed(words: Iterable[str], conjunction: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last
