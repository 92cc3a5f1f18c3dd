"""How outputs are trained, scored and compared with the original model's."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from automl.errors import InputError
from automl.task.batch import tensors_in


class Objective(Protocol):
    """Every method gives the mean over a batch, as a tensor left on its device."""

    @property
    def metric(self) -> str: ...

    @property
    def higher_is_better(self) -> bool: ...

    @property
    def is_share(self) -> bool:
        """Whether the score lies between 0 and 1."""

    def stand_in_target(self, reference: Any) -> Any:
        """What takes the place of a label in unlabelled data."""

    def loss(self, outputs: Any, target: Any) -> Tensor: ...

    def score(self, outputs: Any, target: Any) -> Tensor: ...

    def smooth_score(self, outputs: Any, target: Any) -> Tensor:
        """An estimate of the score that moves with every small change of the outputs."""

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor: ...

    def noisy_gradient(self, outputs: Any) -> Tensor:
        """A random direction whose covariance is the curvature of the divergence."""


def main_output(outputs: Any) -> Tensor:
    """The prediction among a model's outputs: its logits, or else its first tensor."""
    if isinstance(outputs, dict) and "logits" in outputs:
        outputs = outputs["logits"]
    return tensors_in(outputs)[0].float()


class Classification:
    """Logits with the classes on the second axis."""

    higher_is_better = is_share = True
    _MARGIN_SCALE = 0.5

    def __init__(self, labelled: bool) -> None:
        self.metric = "top1" if labelled else "agreement"

    def stand_in_target(self, reference: Any) -> Tensor:
        return main_output(reference).argmax(1)

    def loss(self, outputs: Any, target: Tensor) -> Tensor:
        return functional.cross_entropy(main_output(outputs), target.long())

    def score(self, outputs: Any, target: Tensor) -> Tensor:
        return (main_output(outputs).argmax(1) == target).double().mean()

    def smooth_score(self, outputs: Any, target: Tensor) -> Tensor:
        logits, index = main_output(outputs), target.long().unsqueeze(1)
        rival = logits.scatter(1, index, -torch.inf).amax(1, keepdim=True)
        return torch.sigmoid((logits.gather(1, index) - rival) / self._MARGIN_SCALE).mean()

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        mine = functional.log_softmax(main_output(outputs) / temperature, 1)
        theirs = functional.log_softmax(main_output(reference) / temperature, 1)
        return (theirs.exp() * (theirs - mine)).sum(1).mean() * temperature**2

    def noisy_gradient(self, outputs: Any) -> Tensor:
        # Softened, or the few samples that the model is unsure of would decide everything.
        chances = functional.softmax(main_output(outputs).detach() / 2, 1)
        noise = chances.sqrt() * torch.randn_like(chances)
        return noise - chances * noise.sum(1, keepdim=True)


class Regression:
    """Real-valued outputs, scored by their mean squared error."""

    metric = "mse"
    higher_is_better = is_share = False

    def stand_in_target(self, reference: Any) -> Tensor:
        return main_output(reference)

    def loss(self, outputs: Any, target: Tensor) -> Tensor:
        prediction = main_output(outputs)
        return functional.mse_loss(prediction, target.float().reshape(prediction.shape))

    score = smooth_score = loss

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        return self.loss(outputs, main_output(reference))

    def noisy_gradient(self, outputs: Any) -> Tensor:
        return torch.randn_like(main_output(outputs))


def choose_objective(outputs: Any, target: Any) -> Objective:
    """The objective that a batch's outputs and labels call for."""
    if not tensors_in(outputs):
        raise InputError(f"The model returns {type(outputs).__name__}; it must return tensors.")
    prediction = main_output(outputs)
    if target is None:
        has_classes = prediction.ndim == 2 and prediction.shape[1] > 1
        return Classification(labelled=False) if has_classes else Regression()
    if not isinstance(target, Tensor):
        raise InputError(f"The labels are {type(target).__name__}; they must be numbers.")
    if target.is_floating_point() and target.numel() == prediction.numel():
        return Regression()
    per_class = prediction.ndim > 1 and prediction.shape[1] > 1
    if per_class and target.shape == prediction[:, 0].shape:
        check_labels(target, prediction.shape[1])
        return Classification(labelled=True)
    raise InputError(
        f"The model's outputs have shape {list(prediction.shape)} but the labels have shape "
        f"{list(target.shape)}. Give a class index for each row of logits, or floating-point "
        "targets of the outputs' shape."
    )


def check_labels(target: Tensor, classes: int) -> None:
    lowest, highest = int(target.min()), int(target.max())
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"The data has labels from {lowest} to {highest} but the model has {classes} outputs. "
            "Check that the data belongs to this model and that labels start at 0."
        )
