"""All that the rest of the program knows about a compression method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.records.policy import Choice
from automl.space.plan import Plan
from automl.space.slots import Slot

Findings = Mapping[str, Tensor]
"""What a method learnt from the statistics, in a form that can be stored and sent to workers."""


@dataclass
class Draft:
    """A copy of the model on its way to becoming a candidate."""

    model: nn.Module
    kept: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    """The original indices left on each cut dimension of each named tensor."""

    def kept_outputs(self, layer: Layer) -> Tensor | None:
        return self.kept.get((layer.weight_name, 0))

    def kept_inputs(self, layer: Layer) -> Tensor | None:
        return self.kept.get((layer.weight_name, 1))


class Method(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def unit(self) -> str:
        """What a slot's value counts, for reports."""

    @property
    def measure(self) -> str:
        """The cost that the method is meant to lower."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        """Enters one value for each slot into the plan. It is called for every cost estimate."""

    def study(self, model: nn.Module, statistics: Statistics) -> Findings: ...

    def errors(self, slot: Slot, findings: Findings) -> NDArray[np.float64]:
        """The estimated error at each of the slot's values, up to a factor."""

    def apply(self, choices: Sequence[Choice], draft: Draft, findings: Findings) -> list[Choice]:
        """Changes the draft, and returns the choices with all that it picked filled in."""

    def check(self, choice: Choice) -> None:
        """Raises InputError if a choice from a file cannot be applied."""

    def to_ratio(self, choice: Choice) -> str:
        """The choice as an entry of a ratio list; `from_ratio` gives the exact value back."""

    def from_ratio(self, slot: Slot, ratio: float) -> int: ...
