"""How outputs are trained, scored and compared with the original model's."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from automl.errors import InputError
from automl.task.outputs import main_output, side_divergence, spread

_MARGIN_SCALE = 0.5
_LEAST_CHANCE = 1e-30


class Objective(Protocol):
    """Every method gives the mean over a batch, as a tensor left on its device."""

    @property
    def metric(self) -> str: ...

    @property
    def higher_is_better(self) -> bool: ...

    @property
    def is_share(self) -> bool:
        """Whether the score lies between 0 and 1."""

    def check_target(self, target: Tensor) -> None:
        """Raises InputError for labels that the model cannot give."""

    def stand_in_target(self, reference: Any) -> Any:
        """What takes the place of a label in unlabelled data."""

    def loss(self, outputs: Any, target: Any) -> Tensor: ...

    def score(self, outputs: Any, target: Any) -> Tensor: ...

    def smooth_score(self, outputs: Any, target: Any) -> Tensor:
        """An estimate of the score that moves with every small change of the outputs."""

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor: ...

    def noisy_loss(self, outputs: Any) -> Tensor:
        """A sum whose gradient is random, with the divergence's curvature as its covariance."""


@dataclass(frozen=True)
class Classification:
    classes: int
    axis: int = 1
    labels: Literal["indices", "one-hot", "none"] = "indices"
    gives_chances: bool = False
    """Whether the model ends in a softmax or a sigmoid."""

    higher_is_better = is_share = True

    @property
    def metric(self) -> str:
        return "agreement" if self.labels == "none" else "top1"

    def check_target(self, target: Tensor) -> None:
        lowest, highest = int(target.min()), int(target.max())
        if lowest < 0 or highest >= self.classes:
            raise InputError(
                f"The data has labels from {lowest} to {highest} but the model has {self.classes} "
                "outputs. Check that the data belongs to this model and that labels start at 0."
            )

    def stand_in_target(self, reference: Any) -> Tensor:
        return self._logits(reference).argmax(1)

    def loss(self, outputs: Any, target: Tensor) -> Tensor:
        return functional.cross_entropy(self._logits(outputs), self._indices(target))

    def score(self, outputs: Any, target: Tensor) -> Tensor:
        return (self._logits(outputs).argmax(1) == self._indices(target)).double().mean()

    def smooth_score(self, outputs: Any, target: Tensor) -> Tensor:
        logits, index = self._logits(outputs), self._indices(target).unsqueeze(1)
        rival = logits.scatter(1, index, -torch.inf).amax(1, keepdim=True)
        return torch.sigmoid((logits.gather(1, index) - rival) / _MARGIN_SCALE).mean()

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        main = _kl(self._logits(outputs), self._logits(reference), temperature)
        return main + side_divergence(outputs, reference)

    def noisy_loss(self, outputs: Any) -> Tensor:
        return _noisy_kl(self._logits(outputs))

    def _logits(self, outputs: Any) -> Tensor:
        values = main_output(outputs).movedim(self.axis, 1)
        return values.clamp_min(_LEAST_CHANCE).log() if self.gives_chances else values

    def _indices(self, target: Tensor) -> Tensor:
        return target.float().argmax(1) if self.labels == "one-hot" else target.long()


@dataclass(frozen=True)
class Binary(Classification):
    """A yes or no for each output, scored by the share that are right."""

    classes: int = 2

    @property
    def metric(self) -> str:
        return "accuracy"

    def _logits(self, outputs: Any) -> Tensor:
        values = main_output(outputs).reshape(-1, 1)
        return functional.pad(values.logit(1e-7) if self.gives_chances else values, (1, 0))

    def _indices(self, target: Tensor) -> Tensor:
        return target.long().flatten()


class Regression:
    """Real-valued outputs, scored by their mean squared error."""

    metric = "mse"
    higher_is_better = is_share = False

    def check_target(self, target: Tensor) -> None:
        """Any number will do."""

    def stand_in_target(self, reference: Any) -> Tensor:
        return main_output(reference)

    def loss(self, outputs: Any, target: Tensor) -> Tensor:
        prediction = main_output(outputs)
        return functional.mse_loss(prediction, target.float().reshape(prediction.shape))

    score = smooth_score = loss

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        wanted = main_output(reference)
        return self.loss(outputs, wanted) + spread(wanted) * side_divergence(outputs, reference)

    def noisy_loss(self, outputs: Any) -> Tensor:
        return noisy_squared_error(main_output(outputs))


def noisy_squared_error(output: Tensor) -> Tensor:
    scale = (spread(output) * output[0].numel()).rsqrt()
    return (output * torch.randn_like(output)).sum() * scale


def _kl(logits: Tensor, reference: Tensor, temperature: float) -> Tensor:
    mine, theirs = (functional.log_softmax(each / temperature, 1) for each in (logits, reference))
    return (theirs.exp() * (theirs - mine)).sum(1).mean() * temperature**2


def _noisy_kl(logits: Tensor) -> Tensor:
    # Softened, or the few samples that the model is unsure of would decide everything.
    chances = functional.softmax(logits.detach() / 2, 1)
    noise = chances.sqrt() * torch.randn_like(chances)
    return (logits * (noise - chances * noise.sum(1, keepdim=True))).sum()
