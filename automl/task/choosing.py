"""Choosing the objective from the job's `task` section, the model's outputs and the labels."""

from collections.abc import Mapping
from typing import Any

from automl.config.inputs import IN_MEMORY
from automl.config.task import CODE_KEYS, SCORES, TaskSettings
from automl.data.batch import tensors_in
from automl.errors import InputError
from automl.models.user_code import blamed_on_input, import_callable
from automl.runs.result import MetricInfo
from automl.task import registry
from automl.task.kind import Trial
from automl.task.objective import Objective
from automl.task.user_objective import Unscored, UserObjective


def choose_objective(trial: Trial, passed: Mapping[str, Any]) -> Objective:
    """The objective that the job names, or else the one that fits the outputs and labels.

    `passed` is code given from Python.
    """
    outputs, settings = trial.outputs, trial.settings
    if not tensors_in(outputs):
        raise InputError(f"The model returns {type(outputs).__name__}; it must return tensors.")
    code = {key: _users_code(key, getattr(settings, key), passed) for key in CODE_KEYS}
    score = code["score"]
    try:
        base = next(filter(None, (each.objective(trial) for each in registry.TASKS)))
    except InputError:
        if score is None:
            raise
        base = Unscored()
    if all(each is None for each in code.values()):
        return base
    metric = base.metric if score is None else _described(score, settings)
    return UserObjective(base, metric, score, code["loss"], code["divergence"])


def _users_code(key: str, written: str | None, passed: Mapping[str, Any]) -> Any:
    if written is None or written in SCORES:
        return None
    if written == IN_MEMORY and key not in passed:
        raise InputError(
            f"This job's task.{key} was passed from Python. Pass it again as "
            f"task={{{key!r}: ...}}, or set task.{key} to a file.py:callable."
        )
    code = passed[key] if written == IN_MEMORY else import_callable(written)
    if isinstance(code, type) and not hasattr(code, "compute"):
        with blamed_on_input(f"Making task.{key}", "A class must need no arguments."):
            return code()
    return code


def _described(score: Any, settings: TaskSettings) -> MetricInfo:
    name = str(getattr(score, "__name__", type(score).__name__))
    name = name if name.isidentifier() and name != "partial" else "score"
    known = {each.name: dict(each) for task in registry.TASKS for each in task.scores}
    own = {"higher_is_better": _direction(score, settings), "is_share": settings.is_share}
    return MetricInfo.model_validate(known.get(name, {"name": name}) | own)


def _direction(score: Any, settings: TaskSettings) -> bool:
    for stated in (settings.higher_is_better, getattr(score, "higher_is_better", None)):
        if isinstance(stated, bool):
            return stated
    raise InputError("Say which way task.score improves: task.higher_is_better=true or false.")
