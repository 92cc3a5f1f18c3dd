"""How outputs are trained, scored and compared with the original model's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from automl.data.batch import Batch
from automl.models.seq2seq import Steps
from automl.runs.result import MetricInfo
from automl.task.outputs import (
    mean_square,
)

NO_LABEL = -100
TEMPERATURE = 2.0
"""Of every divergence that guides a search. At 1, the few samples near a class boundary decide."""


Answer = Literal["class", "value", "neighbour"] | None
"""What a report compares with the original's for each sample. Neighbours need no labels."""


class Metric(Protocol):
    """A score that is accumulated over the batches of a split."""

    def add(self, outputs: Any, target: Any, samples: int) -> None: ...

    def result(self) -> float: ...

    def left_out(self) -> list[float]:
        """The result without each batch in turn, from which its sampling error follows."""


@dataclass
class SumMetric:
    """A metric computed from sums over the samples, which stay on the device until the end."""

    measure: Callable[[Any, Any, int], Tensor]
    conclude: Callable[[Tensor], Tensor] = lambda sums: sums[0] / sums[1]
    _sums: list[Tensor] = field(default_factory=list)

    def add(self, outputs: Any, target: Any, samples: int) -> None:
        self._sums.append(self.measure(outputs, target, samples).double())

    def result(self) -> float:
        return float(self.conclude(torch.stack(self._sums).sum(0)))

    def left_out(self) -> list[float]:
        sums = torch.stack(self._sums)
        return torch.stack([self.conclude(rest) for rest in sums.sum(0) - sums]).tolist()


class Objective(Protocol):
    """A task's loss, its score, and the divergence of outputs from the original model's.

    Losses and divergences are means over a batch, as tensors left on their device.
    """

    @property
    def metric(self) -> MetricInfo:
        """The score's name and direction, and how a report judges it."""

    @property
    def answer(self) -> Answer:
        """What kind of answer `stand_in_target` gives, if it is a tensor."""

    def check_target(self, target: Any) -> None:
        """Raises InputError for labels that the model cannot give."""

    def reference(self, outputs: Any, batch: Batch, temperature: float = 1.0) -> Any:
        """What to keep of the original's outputs, for `stand_in_target` and `divergence`.

        It is the outputs themselves, or for a language model a `TokenReference`, which holds for
        this temperature only. Both methods also take the outputs in full, padding and all.
        """

    def stand_in_target(self, reference: Any) -> Any:
        """What takes the place of a label in unlabelled data."""

    def loss(self, outputs: Any, target: Any) -> Tensor: ...

    def new_metric(self) -> Metric:
        """An empty metric, which gives the score of all the batches added to it."""

    def smooth_score(self, outputs: Any, target: Any) -> Tensor | None:
        """An estimate of the score that moves with every small change, where there is one."""

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor | None:
        """What the outputs are expected to lose against the original's, by the two alone.

        It is in points of a score that is a share, and else a share of the score. It is far
        steadier than a difference of scores. None where the task has no such estimate.
        Where a batch may have few of what the score counts, such as entities, it gives two
        numbers: how many of them are lost, and how many there are.
        """

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor: ...

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        """A sum whose gradient is random, with the divergence's curvature as its covariance.

        Given the batch, it leaves out a language model's padding.
        """


class Decoder(NamedTuple):
    """A model or a file, as a task runs it to get whole answers."""

    run: Callable[[Any], Any]
    steps: Steps
    is_original: bool = False


@runtime_checkable
class Decodes(Protocol):
    """An objective whose score is of what a model writes, which one pass only estimates."""

    def decoded(self, outputs: Any, batch: Batch, decoder: Decoder | None) -> Any:
        """What its metric takes as outputs, or as a target: from the decoder, or else estimated."""


def noisy_squared_error(output: Tensor) -> Tensor:
    """`Objective.noisy_loss` for a squared error relative to the output's mean square."""
    scale = (mean_square(output) * max(output.shape[1:].numel(), 1)).rsqrt()
    return (output * torch.randn_like(output)).sum() * scale
