"""A few numbers that show what a user's code computes, so that a resume notices an edit of it.

Results are compared rather than source, which may be moved, commented or passed from Python.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automl.data.batch import Batch, run_model
from automl.errors import InputError, is_out_of_memory
from automl.models.torch_state import seeded
from automl.runs.state import Numbers
from automl.task.outputs import main_output
from automl.task.task import Task
from automl.task.user_objective import UserObjective

_OUTPUTS = 32
_SAMPLES, _OUTPUT_BYTES = 56, 64 * 2**20
_BLENDS = (0.0, 0.2, 0.45, 0.6, 1.0)
"""How much of another sample's outputs is mixed in. Mixed probabilities are still probabilities."""


@torch.no_grad()
def some_outputs(model: nn.Module, example: Batch) -> tuple[float, ...]:
    with seeded(0):
        outputs = main_output(run_model(model, example.inputs)).flatten()
    return tuple(outputs[:: max(len(outputs) // _OUTPUTS, 1)].tolist())


@torch.no_grad()
def task_results(task: Task) -> dict[str, Numbers]:
    """What the user's own score, loss and divergence give for outputs from good to poor."""
    objective = task.objective
    if not isinstance(objective, UserObjective):
        return {}
    with seeded(0):
        each = Batch(run_model(task.model, task.example.inputs)).nbytes / len(task.example)
        count = max(min(_SAMPLES, int(_OUTPUT_BYTES / max(each, 1))), 2)
        samples = task.data.calibration.batch(range(min(count, len(task.data.calibration))))
        outputs = run_model(task.model, samples.inputs)
    target = objective.stand_in_target(outputs) if samples.target is None else samples.target

    def score(given: Any) -> float:
        metric = objective.new_metric()
        metric.add(given, target, len(samples))
        return metric.result() * (1 if objective.metric.higher_is_better else -1)

    measures: dict[str, Callable[[Any], Any]] = {}
    if objective.own_score is not None:
        measures["task.score"] = score
    if objective.own_loss is not None and samples.target is not None:
        measures["task.loss"] = lambda given: objective.loss(given, target)
    if objective.own_divergence is not None:
        measures["task.divergence"] = lambda given: objective.divergence(given, outputs)
    return {
        name: tuple(_result(measure, outputs, blend) for blend in _BLENDS)
        for name, measure in measures.items()
    }


def _result(measure: Callable[[Any], Any], outputs: Any, blend: float) -> float | None:
    try:
        with seeded(0):
            result = torch.as_tensor(measure(Batch(outputs).map(partial(_blended, blend)).inputs))
    except Exception as error:
        # The code need not take outputs that no model gives, nor so many samples at once.
        if isinstance(error, InputError) or is_out_of_memory(error):
            return None
        raise
    return float(result) if result.isfinite() else None


def _blended(blend: float, output: Tensor) -> Tensor:
    if not output.is_floating_point() or not output.ndim:
        return output.clone()
    return output.lerp(output.roll(1, 0), blend)
