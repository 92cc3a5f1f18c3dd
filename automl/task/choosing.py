"""Choosing the objective from the job's `task` section, the model's outputs and the labels."""

from collections.abc import Mapping
from typing import Any

from automl.config.inputs import IN_MEMORY
from automl.config.task import CODE_KEYS, SCORES, TaskSettings
from automl.data.batch import Batch, tensors_in
from automl.errors import InputError
from automl.models.user_code import blamed_on_input, import_callable
from automl.task.detections import detection
from automl.task.embeddings import embedding
from automl.task.language import language
from automl.task.objective import Objective, Trial
from automl.task.prediction import prediction
from automl.task.restoration import restoration
from automl.task.segmentation import segmentation
from automl.task.user_objective import Unscored, UserObjective

_TASKS = (detection, embedding, restoration, language, segmentation)
"""Each gives its objective if the job is its own, or else None. The first that does is taken."""


def choose_objective(
    outputs: Any,
    labelled: Batch,
    settings: TaskSettings,
    passed: Mapping[str, Any],
    samples: int = 0,
) -> Objective:
    """The objective that the job names, or else the one that fits the outputs and labels.

    `labelled` may cover more than the `samples` of `outputs`. `passed` is code given from Python.
    """
    if not tensors_in(outputs):
        raise InputError(f"The model returns {type(outputs).__name__}; it must return tensors.")
    code = {key: _users_code(key, getattr(settings, key), passed) for key in CODE_KEYS}
    score = code["score"]
    base: Objective
    try:
        trial = Trial(outputs, labelled, settings, samples)
        base = next(filter(None, (task(trial) for task in _TASKS)), None) or prediction(trial)
    except InputError:
        if score is None:
            raise
        base = Unscored()
    if all(each is None for each in code.values()):
        return base
    described = (base.metric, base.higher_is_better, base.is_share)
    if score is not None:
        described = (_name_of(score), _direction(score, settings), settings.is_share)
    return UserObjective(base, *described, score, code["loss"], code["divergence"])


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


def _name_of(score: Any) -> str:
    name = str(getattr(score, "__name__", type(score).__name__))
    return name if name.isidentifier() and name != "partial" else "score"


def _direction(score: Any, settings: TaskSettings) -> bool:
    for stated in (settings.higher_is_better, getattr(score, "higher_is_better", None)):
        if isinstance(stated, bool):
            return stated
    raise InputError("Say which way task.score improves: task.higher_is_better=true or false.")
