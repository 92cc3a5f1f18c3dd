"""What has to stay the same for a stopped search or training to go on."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from automl.commands.behaviour import some_outputs, task_results
from automl.config.inputs import IN_MEMORY
from automl.config.normalising import plain
from automl.config.paths import PATH_KEYS
from automl.config.reading import job_from_mapping
from automl.config.schema import Job
from automl.config.section import with_settings
from automl.config.task import CODE_KEYS, SCORES
from automl.errors import InputError
from automl.methods.space import Space
from automl.models.tensors import architecture_fingerprint, to_bytes, weights_fingerprint
from automl.runs.episodes import SavedAgent
from automl.runs.migrations import job_for_stopped_run
from automl.runs.policy import Policy, canonical_text
from automl.runs.result import JOB_FILE, RESULT_FILE
from automl.runs.state import IDENTITY_FILE, Identity, Numbers, are_close
from automl.runs.storage.store import Store
from automl.task.task import Task
from automl.training.recipe import Teacher
from automl.training.state import read_checkpoint
from automl.workers.workload import Workload

_TEACHER = "finetune.teacher.fingerprint"
_AGENT = "search.start_from.fingerprint"
_FREE = ("name", "time_limit", "cluster", "workers", *PATH_KEYS)
"""May change on resume. What the paths hold is compared instead."""
_DECISIVE = ("workers.threads",)
"""Threads change the order of floating-point sums."""
_AFTER_CALIBRATION = (
    *("budget", "effort", "search", "finetune", "export", "sweep"),
    *("samples.test", "samples.screening"),  # A probe's own key has its number of samples.
)
_COMMAND = "the command"
_FREE_IN_TRAINING = (
    "search.lag",
    "search.episodes",
    "search.patience",
    "export.",
    "finetune.time_limit",
    "finetune.workers",
    "finetune.log_every",
)
_ONLY_COMPRESSING = ("budget.", "search.", "repair.", "sweep")


def identity_of(job: Job, task: Task, space: Space) -> Identity:
    """Identifies a search by its model, data, slots and settings."""
    return Identity(
        architecture=architecture_fingerprint(task.model),
        weights=weights_fingerprint(task.model),
        data=task.data.fingerprint,
        outputs=some_outputs(task.model, task.example),
        results=task_results(task),
        slots=tuple(f"{s.method}/{s.name}/{s.full}/{len(s.values)}" for s in space.slots),
        # Two files may have callables of one name, and their searches must share no probes.
        settings=fixed_settings(job) | {"task.files": list(_task_code(job, r"[/\\]").values())},
    )


def with_teacher(identity: Identity, teacher: Teacher | None, task: Task) -> Identity:
    known = {_TEACHER: weights_fingerprint(teacher.model)} if teacher else {}
    results = identity.results | _teacher_results(teacher, task)
    return identity.model_copy(update={"settings": identity.settings | known, "results": results})


def _teacher_results(teacher: Teacher | None, task: Task) -> dict[str, Numbers]:
    example = task.example.map(torch.clone)
    return {"finetune.teacher": some_outputs(teacher.model, example)} if teacher else {}


def with_saved_agent(identity: Identity, saved: SavedAgent | None) -> Identity:
    digest = saved and saved.fingerprint()
    return identity.model_copy(update={"settings": identity.settings | {_AGENT: digest}})


def fixed_settings(job: Job) -> dict[str, Any]:
    """The settings that the result depends on, by `key.path`, as JSON gives them back."""
    settings = {k: v for k, v in _leaves(job, "") if k in _DECISIVE or not _among(k, _FREE)}
    return dict(json.loads(json.dumps(plain(settings | _task_code(job, ": ?")), default=str)))


def _task_code(job: Job, separator: str) -> dict[str, str | None]:
    """The score, loss and divergence, from their last separator on."""
    written = {f"task.{key}": getattr(job.task, key) for key in CODE_KEYS}
    return {key: each and re.split(separator, each)[-1] for key, each in written.items()}


def read_identity(store: Store) -> Identity | None:
    content = store.read(IDENTITY_FILE)
    return None if content is None else Identity.parse(content, store.locate(IDENTITY_FILE))


def require_same_settings(
    started_with: Mapping[str, Any], job: Job, store: Store, resolved: Mapping[str, Any]
) -> None:
    """`resolved` is what the run made of the settings that were at `auto`."""
    # A setting that a later release added is at its default, and is not compared.
    for key, value in fixed_settings(job).items():
        # Code that was passed from Python may be named by its file instead.
        is_named_now = started_with.get(key) == IN_MEMORY and value not in (None, *SCORES)
        is_left_open = value == "auto" or (key in resolved and resolved[key] == value)
        if started_with.get(key, value) != value and not (is_named_now or is_left_open):
            raise InputError(
                f"The run in {store.location} started with {key}={json.dumps(started_with[key])}, "
                f"and going on with {json.dumps(value)} would mix two searches. Undo that override "
                f"or edit of {JOB_FILE}, or start a new search. A resume may change workers "
                "(but not workers.threads), time_limit, name, cluster and moved paths."
            )


def as_started(job: Job, store: Store) -> Job:
    """The job with the values of a stopped search or training in place of its own `auto`."""
    if (identity := read_identity(store)) is not None:
        started_with = identity.settings
    elif (header := read_checkpoint(store)) is not None and header.state.intervals:
        started_with = header.facts
        own = job_for_stopped_run(job.model_dump(exclude_unset=True), started_with)
        job = job_from_mapping(own, Path.cwd())
    else:
        return job
    left = (key for key, value in fixed_settings(job).items() if value == "auto")
    return with_settings(job, {key: started_with[key] for key in left if key in started_with})


def require_same_inputs(started_with: Identity, now: Identity, store: Store) -> None:
    if changed := started_with.difference(now):
        raise InputError(
            f"The run in {store.location} cannot go on: there is a change in {changed} since it "
            "started. Point model.source, model.weights and data.source at what it started with, "
            "or start a new search."
        )
    if _AGENT in now.settings and started_with.settings.get(_AGENT) != now.settings[_AGENT]:
        raise InputError(
            f"The run in {store.location} cannot go on: the agent in search.start_from has "
            "changed since it started. Point it at what it started with, or start a new search."
        )
    teachers = [each.settings.get(_TEACHER) for each in (started_with, now)]
    if all(teachers) and teachers[0] != teachers[1]:
        raise InputError(
            f"The run in {store.location} cannot go on: the weights of finetune.teacher have "
            "changed since it started. Point it at what it started with, or start a new search."
        )
    for name, results in now.results.items():
        if not are_close(started_with.results.get(name, results), results):
            raise InputError(
                f"The run in {store.location} cannot go on: there is a change in what {name} "
                "computes since it started, so its results could not be compared with earlier "
                "ones. Undo that edit, or start a new search."
            )


def calibration_digest(identity: Identity) -> str:
    """A digest that is equal for searches whose calibration and probes are the same."""
    settings = {k: v for k, v in identity.settings.items() if not _among(k, _AFTER_CALIBRATION)}
    sampled = ("samples.calibration", "samples.reward")
    settings |= {key: identity.resolved.get(key) or settings[key] for key in sampled}
    # Rounded, as another processor's last digits differ.
    scale = max(map(abs, identity.outputs), default=0.0) or 1.0
    outputs = [f"{scale:.2g}", *(round(100 * each / scale) for each in identity.outputs)]
    described = identity.model_dump(exclude={"resolved", "results"}) | {
        "settings": settings,
        "outputs": outputs,
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]


def _leaves(section: BaseModel, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, dumped in section.model_dump().items():
        if isinstance(value := getattr(section, name), BaseModel) and isinstance(dumped, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, dumped


def _among(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def training_facts(workload: Workload, task: Task, policy: Policy | None) -> Mapping[str, Any]:
    """Identifies a training, so that only the same one resumes. `policy` is None for `train`."""
    recipe, free = (
        workload.recipe,
        _FREE_IN_TRAINING + (_ONLY_COMPRESSING if policy is None else ()),
    )
    settings = fixed_settings(workload.job) | dict.fromkeys(workload.open_samples, "auto")
    outputs = some_outputs(task.model, task.example)
    results = {"the model": outputs, **task_results(task), **_teacher_results(recipe.teacher, task)}
    policy_text = "None" if policy is None else canonical_text(policy)
    return {
        _COMMAND: "train" if policy is None else "apply",
        **{key: value for key, value in settings.items() if not key.startswith(free)},
        "the model's weights": weights_fingerprint(task.model),
        "the data": task.data.fingerprint,
        "the policy": hashlib.sha256(policy_text.encode()).hexdigest(),
        "the teacher": recipe.teacher and weights_fingerprint(recipe.teacher.model),
        "the warm start": hashlib.sha256(to_bytes(recipe.warm_start)).hexdigest(),
        **{f"what {name} computes": numbers for name, numbers in results.items()},
    }


def stopped_command(store: Store) -> str | None:
    """`train` or `apply`, if the store holds an unfinished run of one."""
    header = None if store.exists(RESULT_FILE) else read_checkpoint(store)
    return None if header is None else header.facts.get(_COMMAND)


def holds_stopped_train(store: Store) -> bool:
    """Whether the store holds an unfinished run of `automl train`."""
    return stopped_command(store) == "train"
