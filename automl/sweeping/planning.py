"""Plans a sweep: expands the job's grid to trials, and checks them before any starts."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from automl.commands.inputs import Inputs
from automl.commands.resume_checks import (
    fixed_settings,
    identity_of,
    require_same_inputs,
    require_same_settings,
)
from automl.config.grid import SWEEP_EXAMPLE, describe_point, grid_points, job_at, value_text
from automl.config.inputs import IN_MEMORY
from automl.config.schema import Job
from automl.config.sweep import axes_of, options_of
from automl.errors import InputError
from automl.export.shaping import job_and_space
from automl.runs.result import Figures
from automl.runs.state import Identity
from automl.runs.storage.store import Store
from automl.runs.sweep import SweepRecord, TrialRecord

MOST_TRIALS = 1000
_LONGEST_NAME = 64
_AGENT_SETTINGS = {"agent", "seed", "prior", "lag", "patience", "ddpg", "random", "cem", "tpe"}
_AFTER_ANALYSIS = ("budget", "search", "finetune", "repair", "export", "time_limit", "name")


def plan_trials(job: Job) -> list[TrialRecord]:
    """A trial for each point of the grid. Raises InputError if one is invalid or a repeat."""
    count = _count_trials(job)
    points: dict[str, Mapping[str, Any]] = {}
    rivals: dict[str, int] = {}
    samples: dict[str, int] = {}
    trials = []
    for number, point in enumerate(grid_points(job), 1):
        trial = job_at(job, point)
        if (twin := points.setdefault(_canonical_text(trial), point)) is not point:
            key = next((key for key in point if repr(point[key]) != repr(twin[key])), None)
            repeated = f"sweep.{key or _key_with_repeat(job)}"
            raise InputError(
                f"{repeated} holds the same value twice, so {describe_point(point)} would run "
                "twice. Remove one."
            )
        rival_key = _canonical_text(trial, ignored={"search": _AGENT_SETTINGS})
        scored_on = repr((trial.data, trial.samples.most_reward))
        trials.append(
            TrialRecord(
                number=number,
                name=_name(f"{number:0{len(str(count))}d}", point),
                settings=point,
                rivals=rivals.setdefault(rival_key, len(rivals)),
                samples=samples.setdefault(scored_on, len(samples)),
            )
        )
    return trials


def trial_job(job: Job, trial: TrialRecord) -> Job:
    """A trial's job. It is found by number, as a submitted job's swept paths have moved."""
    return job_at(job, next(islice(grid_points(job), trial.number - 1, None)))


def curve_measure(job: Job) -> str:
    """The trade-off curve's cost: the first whose budget is swept, or else limited."""
    swept = [key.removeprefix("budget.") for key in axes_of(job.sweep)]
    limited = job_at(job, next(grid_points(job))).budget.limits()
    return next((name for name in [*swept, *limited] if name in Figures.model_fields), "flops")


def _count_trials(job: Job) -> int:
    axes = axes_of(job.sweep)
    if not axes:
        raise InputError(
            f"The job sweeps nothing. Add a section such as {SWEEP_EXAMPLE}, or use `search`."
        )
    count = math.prod(map(len, axes.values()))
    if count > MOST_TRIALS:
        raise InputError(
            f"The sweep has {count:,} trials, and the limit is {MOST_TRIALS:,}. "
            "List fewer values, or split it."
        )
    return count


def _canonical_text(job: Job, ignored: Mapping[str, Any] | None = None) -> str:
    """Equal for jobs that differ only in spelling, such as a budget of 0.5 and one of 50%."""
    budget = job.budget.model_dump() | job.budget.limits()
    return repr((budget, job.model_dump(exclude={"budget": True, **(ignored or {})})))


def _key_with_repeat(job: Job) -> str:
    axes = axes_of(job.sweep)
    return next(key for key, values in axes.items() if len(set(map(repr, values))) < len(values))


def _name(number: str, point: Mapping[str, Any]) -> str:
    """A trial's name, which is safe as a folder on any system and in a URI."""
    words = [number]
    for key, value in point.items():
        words.append(f"{key.rpartition('.')[2]}-{value_text(value).rpartition('/')[2]}")
    return re.sub(r"[^A-Za-z0-9._]+", "-", "_".join(words))[:_LONGEST_NAME].rstrip(".-_")


def new_record(inputs: Inputs) -> SweepRecord:
    """A new sweep's record. It loads each model and data once, so a bad one is refused here."""
    job, trials = inputs.recorded or inputs.job, []
    identities: dict[str, Identity] = {}
    for trial in plan_trials(job):
        own = trial_job(job, trial)
        if (
            own.budget.latency or own.budget.speedup or own.budget.within
        ) and own.latency.table is None:
            raise InputError(
                "Trials run side by side and cannot time anything. Run `automl profile` first, "
                "and give its table as latency.table."
            )
        point = {k: v for k, v in trial.settings.items() if k.split(".")[0] not in _AFTER_ANALYSIS}
        if (key := describe_point(point)) not in identities:
            identities[key] = _identity(replace(inputs, job=trial_job(inputs.job, trial)), key)
        trials.append(trial.model_copy(update={"identity": identities[key]}))
    source = job.model.source
    return SweepRecord(
        name=job.name
        or (type(inputs.model).__name__ if source == IN_MEMORY else Path(source).name),
        measure=curve_measure(job),
        in_memory=inputs.in_memory,
        settings=fixed_settings(_without_sweep(job)),
        trials=tuple(trials),
    )


def carried_on(stored: SweepRecord, planned: SweepRecord, job: Job, store: Store) -> SweepRecord:
    """The stored record, ready to resume. Raises InputError if the job or its inputs changed."""
    require_same_settings(stored.settings, _without_sweep(job), store, {})
    points = [[describe_point(each.settings) for each in r.trials] for r in (stored, planned)]
    if points[0] != points[1]:
        raise InputError(
            f"The sweep in {store.location} started with another grid than "
            f"{describe_point(axes_of(job.sweep))}. Undo that change, or start a new sweep."
        )
    for before, now in zip(stored.trials, planned.trials, strict=True):
        if before.identity and now.identity:
            require_same_inputs(before.identity, now.identity, store)
    again = ("running", "failed") if options_of(job.sweep).retry_failed else ("running",)
    waiting = {"state": "waiting", "error": None, "exit_status": None}
    trials = (t.model_copy(update=waiting) if t.state in again else t for t in stored.trials)
    return stored.model_copy(update={"trials": tuple(trials)})


def _without_sweep(job: Job) -> Job:
    return job.model_copy(update={"sweep": None})


def _identity(inputs: Inputs, point: str) -> Identity:
    try:
        task = inputs.load()
        _, space = job_and_space(inputs.job, task)
        identity = identity_of(inputs.job, task, space)
    except InputError as error:
        if not point:
            raise
        raise InputError(f"In the sweep, with {point}: {error}") from error
    # The record holds the settings once, for all trials.
    return identity.model_copy(update={"settings": {}})
