"""The general task: classes or values, told apart by the shapes of the outputs and the labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from automl.data.batch import Batch, tensors_in
from automl.errors import InputError
from automl.task.objective import NO_LABEL, Binary, Classification, Objective, Regression, Trial
from automl.task.outputs import main_output

_VOID_PIXEL = 255
_OWN_SCORE = "For another kind of task, set task.score to your own file.py:callable."


def prediction(trial: Trial) -> Objective:
    """Classification or regression. Other tasks start from what it finds."""
    outputs, target, name = main_output(trial.outputs), trial.labelled.target, trial.score
    if target is not None and not isinstance(target, Tensor):
        kind = type(target).__name__
        raise InputError(f"A batch's labels are a {kind}, and not one tensor. {_OWN_SCORE}")
    fits = target is None or target.shape[1:].numel() == outputs.shape[1:].numel()
    if name in ("mse", "psnr"):
        if target is not None and not fits:
            raise _mismatch(outputs, target, f"{name} needs targets of the outputs' shape.")
        return Regression()
    ignored = trial.settings.ignore_label
    if target is None:
        found = _without_labels(outputs, name)
    elif fits:
        found = _for_a_target_per_output(outputs, target, ignored)
    else:
        found = _for_indices(outputs, trial.labelled, name)
    if not isinstance(found, Classification):
        if name != "auto":
            raise InputError(f"task.score is {name}, and this model and data have no classes.")
        return found
    if name == "top5" and found.classes <= 5:
        raise InputError(f"With {found.classes} classes, top5 is always 100%. Use top1.")
    if ignored is None:
        is_mask = target is not None and target.ndim > 2 and found.classes <= _VOID_PIXEL
        ignored = _VOID_PIXEL if is_mask else NO_LABEL
    return replace(found, ignored=ignored, top=5 if name == "top5" else 1)


def labels_are_the_inputs(labelled: Batch) -> bool:
    target = labelled.target
    if not isinstance(target, Tensor) or target.ndim != 2 or target.is_floating_point():
        return False
    return any(
        each.shape == target.shape and bool(((each == target) | (target == NO_LABEL)).all())
        for each in tensors_in(labelled.inputs)
    )


def _without_labels(outputs: Tensor, name: str) -> Objective:
    if outputs.ndim < 2 or (outputs.ndim > 2 and name == "auto"):
        return Regression()
    axis = 2 if outputs.ndim == 3 and name != "miou" else 1
    return _classification(outputs, axis, "none") if outputs.shape[axis] > 1 else Regression()


def _for_indices(outputs: Tensor, labelled: Batch, name: str) -> Classification:
    target = labelled.target
    axes = [
        axis
        for axis in sorted({1, outputs.ndim - 1} - {0})
        if outputs.ndim > 1 and outputs.select(axis, 0).shape[1:] == target.shape[1:]
    ]
    if len(axes) == 2 and (name in ("miou", "perplexity") or labels_are_the_inputs(labelled)):
        axes = axes[:1] if name == "miou" else axes[1:]
    if len(axes) == 1:
        found = _classification(outputs, axes[0], "indices")
        return replace(found, shifts=labels_are_the_inputs(labelled))
    fix = (
        "Either of two axes could be the classes: return [samples, classes] from the model."
        if axes
        else "Give a class index for each set of logits, or targets of the outputs' shape."
    )
    raise _mismatch(outputs, target, f"{fix} {_OWN_SCORE}")


def _mismatch(outputs: Tensor, target: Tensor, fix: str) -> InputError:
    return InputError(
        f"One output of the model has shape {list(outputs.shape[1:])} and one label has shape "
        f"{list(target.shape[1:])}. {fix}"
    )


def _for_a_target_per_output(outputs: Tensor, target: Tensor, ignored: int | None) -> Objective:
    is_map = target.ndim > 2
    void = _VOID_PIXEL if is_map and ignored is None else ignored or 0
    values = target.float()  # Bytes cannot be compared with a negative label.
    if not ((values == 0) | (values == 1) | (values == void) | (values == NO_LABEL)).all():
        if is_map and not target.is_floating_point():
            raise InputError(
                "The labels are maps of whole numbers, and the model has one output for each "
                "pixel. For images, set task.score to psnr or mse. Masks must hold 0 and 1, and "
                f"task.ignore_label where unknown. {_OWN_SCORE}"
            )
        return Regression()
    if is_map and ignored is None and (values == void).any() and not (values == 1).any():
        raise InputError(
            "The masks hold only 0 and 255, and 255 means 'unknown'. If it marks the object, save "
            "them as 0 and 1; if not, set task.ignore_label=255. For images, set task.score to "
            "psnr or mse."
        )
    if target.ndim == 2 and target.shape[1] > 1 and (target.sum(1) == 1).all():
        return _classification(outputs, 1, "one-hot")
    return Binary(gives_probabilities=_are_probabilities(outputs))


def _classification(outputs: Tensor, axis: int, labels: Any) -> Classification:
    sums_to_one = torch.allclose(outputs.sum(axis), outputs.new_ones(()), atol=1e-3)
    gives_probabilities = sums_to_one and _are_probabilities(outputs)
    return Classification(outputs.shape[axis], axis, labels, gives_probabilities)


def _are_probabilities(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())
