"""Which objective a model's outputs and the data's labels call for."""

from typing import Any

import torch
from torch import Tensor

from automl.errors import InputError
from automl.task.batch import tensors_in
from automl.task.objective import Binary, Classification, Objective, Regression
from automl.task.outputs import main_output


def choose_objective(outputs: Any, target: Any) -> Objective:
    """`target` may cover more samples than `outputs`."""
    if not tensors_in(outputs):
        raise InputError(f"The model returns {type(outputs).__name__}; it must return tensors.")
    prediction = main_output(outputs)
    if target is None:
        has_classes = prediction.ndim == 2 and prediction.shape[1] > 1
        return _classification(prediction, 1, "none") if has_classes else Regression()
    if not isinstance(target, Tensor):
        raise InputError(f"The labels are {type(target).__name__}; they must be numbers.")
    if target[0].numel() == prediction[0].numel():
        return _for_a_target_per_output(prediction, target)
    axes = [
        axis
        for axis in {1, prediction.ndim - 1} - {0}
        if prediction.ndim > 1 and prediction.select(axis, 0).shape[1:] == target.shape[1:]
    ]
    if len(axes) == 1:
        return _classification(prediction, axes[0], "indices")
    fix = (
        "Either of two axes could be the classes: return [samples, classes] from the model."
        if axes
        else "Give a class index for each set of logits, or targets of the outputs' shape."
    )
    raise InputError(
        f"One output of the model has shape {list(prediction.shape[1:])} and one label has shape "
        f"{list(target.shape[1:])}. {fix}"
    )


def _for_a_target_per_output(prediction: Tensor, target: Tensor) -> Objective:
    if not ((target == 0) | (target == 1)).all():
        return Regression()
    if target.ndim == 2 and target.shape[1] > 1 and (target.sum(1) == 1).all():
        return _classification(prediction, 1, "one-hot")
    return Binary(gives_chances=_are_chances(prediction))


def _classification(prediction: Tensor, axis: int, labels: Any) -> Classification:
    sums_to_one = torch.allclose(prediction.sum(axis), prediction.new_ones(()), atol=1e-3)
    gives_chances = sums_to_one and _are_chances(prediction)
    return Classification(prediction.shape[axis], axis, labels, gives_chances)


def _are_chances(prediction: Tensor) -> bool:
    return bool(((prediction >= 0) & (prediction <= 1)).all())
