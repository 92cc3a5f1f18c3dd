"""`compress: auto`: picks the methods that can lower the budgeted costs, and says why."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from automl.analysis.counting import count_params
from automl.analysis.layers import Layer, find_layers
from automl.config.methods import FLOAT_BITS, MAX_BITS
from automl.config.schema import Job
from automl.config.section import with_settings
from automl.errors import InputError
from automl.methods.budgeted import lowest_cost
from automl.methods.quantisation.weight_method import LANGUAGE_GROUP, is_language_model
from automl.methods.space import Pick, Space
from automl.models.precision import dtypes_of
from automl.task.task import Task
from automl.units import measure_name

_COMPUTING = ("flops", "latency", "bitops")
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
    layers = find_layers(task.model, task.example)
    is_language = is_language_model(task.model, layers)
    wanted = [
        Pick(each.method, False, refused[each.method])
        if each.is_picked and each.method in refused
        else each
        for each in _wanted(job, task, layers)
    ]
    methods = _picked(wanted)
    if is_language and {"channels", "bits"} <= set(methods):  # Or its groups would not divide.
        job = _with_defaults(job, "channels", multiple=LANGUAGE_GROUP)
    given = job
    job, space = shape(_with_methods(job, methods, layers))
    picks = [_tried(each, job, space) if each.is_picked else each for each in wanted]
    lowest, limits = lowest_cost(space), space.limits(job.budget)
    is_stuck = any(lowest[measure] > limit for measure, limit in limits.items())
    is_coarse = job.latency.multiple > 1 and not {"channels", "rank"}.isdisjoint(methods)
    if is_coarse and (is_stuck or not any(each.is_picked for each in picks)):
        # Round widths are faster, but a narrow model may need the others.
        return auto_space(with_settings(given, {"latency.multiple": 1}), task, refused, shape)
    return job.model_copy(update={"compress": _picked(picks)}), space.only(_picked(picks), picks)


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


def _with_methods(job: Job, methods: Sequence[str], layers: Sequence[Layer]) -> Job:
    """The job with these methods, set as `auto` sets them wherever the job leaves the default."""
    job, limited = job.model_copy(update={"compress": list(methods)}), _limited(job)
    for method in {"channels", "rank"} & set(methods):
        job = _with_defaults(job, method, multiple=job.latency.multiple)
    if "bits" in methods and "latency" in limited and _has_integer_kernels(job):
        # A transformer's activations vary too much from input to input for fixed ranges.
        flops = [(each.size * each.positions, each.kind == "linear") for each in layers]
        is_linear = 2 * sum(own for own, linear in flops if linear) > sum(own for own, _ in flops)
        job = _with_defaults(job, "bits", activations="dynamic" if is_linear else MAX_BITS)
        job = _with_defaults(job, "bits", max=FLOAT_BITS)
        if limited.isdisjoint({"bytes", "bits", "bitops"}):  # Fewer bits would be no faster.
            job = _with_defaults(job, "bits", min=min(job.bits.max, MAX_BITS))
    elif "bits" in methods and "bitops" in limited:
        job = _with_defaults(job, "bits", activations="search")
    return job


def _with_defaults(job: Job, name: str, **settings: Any) -> Job:
    """Changes only the settings that have their default."""
    section = getattr(job, name)
    fields = type(section).model_fields
    free = (key for key in settings if getattr(section, key) == fields[key].default)
    return with_settings(job, {f"{name}.{key}": settings[key] for key in free})


def _limited(job: Job) -> set[str]:
    """The costs to lower. A job that limits none is after the fewest FLOPs, or the most zeros."""
    priced = {"flops": {"flops"}, "sparsity": {"nonzeros"}}.get(job.search.reward, set())
    return set(job.budget.limits()) | priced or {"flops"}


def _has_integer_kernels(job: Job) -> bool:
    is_cpu = (job.latency.runtime, job.latency.device) == ("onnxruntime", "cpu")
    return is_cpu and set(job.export.formats) <= {"onnx", "pt2"}


def _wanted(job: Job, task: Task, layers: Sequence[Layer]) -> Iterator[Pick]:
    """What the budget and the runtime ask for, before the model and the formats have their say."""
    limited = _limited(job)
    removes = not limited.isdisjoint((*_COMPUTING, "params"))
    enough = "zeros" if "nonzeros" in limited else "fewer bits"
    if "bytes" in limited and layers and not removes:
        removes = _bits_allowed(job, task) < _FEWEST_USEFUL_BITS
    for method in ("channels", "depth", "rank"):
        if method == "channels" and "bits" in limited:
            yield Pick(method, False, "budget.bits is a mean, which cutting channels would upset")
        else:
            yield Pick(method, removes, "" if removes else f"{enough} meet this budget better")
    yield _if_limited("resolution", limited, _COMPUTING)
    yield _if_limited("sparsity", limited, ["nonzeros"])
    if "latency" not in limited or not limited.isdisjoint(("bytes", "bits", "bitops")):
        yield _if_limited("bits", limited, ["bytes", "bits", "bitops"])
    elif not _has_integer_kernels(job):
        yield Pick(
            "bits",
            False,
            "int8 is faster only in ONNX Runtime on a CPU, and needs formats that hold it",
        )
    elif is_language_model(task.model, layers):
        yield Pick(
            "bits", False, "a language model's activations have outliers that int8 cannot hold"
        )
    else:
        yield Pick("bits", True, "ONNX Runtime has fast kernels for int8 weights and activations")


def _if_limited(method: str, limited: set[str], lowered: Collection[str]) -> Pick:
    if limited.isdisjoint(lowered):
        return Pick(
            method, False, f"the budget does not limit {_listed(map(measure_name, lowered), 'or')}"
        )
    return Pick(method, True, "")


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
