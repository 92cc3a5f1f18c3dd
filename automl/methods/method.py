"""The interface of a compression method, and the slots in which it offers its choices."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.analysis.statistics import Statistics
from automl.data.batch import Batch
from automl.methods.cost import Plan
from automl.repair.candidate import Candidate, TrainingHooks
from automl.runs.policy import Choice

MethodStats = Mapping[str, Tensor]
"""What a method learnt from the statistics, in a form that can be stored and sent to workers."""


@dataclass(frozen=True)
class Slot:
    """One decision of the search, such as a group's width or a layer's bits, and its values.

    An episode has one step for each slot.
    """

    method: str
    name: str
    layers: tuple[str, ...]
    """The layers whose weights the slot changes."""
    full: int
    """The value that leaves those layers as they are."""
    values: NDArray[np.int64]
    """What the search may choose, cheapest first."""
    positions: NDArray[np.float64]
    """Where each value lies on the agent's action axis, from 0 to 1."""
    frozen: str | None = None
    """Why the slot can only take its full value."""
    follows: str | None = None
    """An earlier slot of its method whose value it takes, as a kernel or a format may demand."""
    removes: bool = False
    """Whether its lower value takes its layers out, and all their other slots' errors with them."""
    factorises: bool = False
    """Whether its value is a rank, of which a layer that lost channels needs less."""
    is_repaired: bool = True
    """Whether sequential repair has later layers make up for its error."""


def leaders_of(slots: Sequence[Slot]) -> list[int]:
    """For each slot, the index of the slot whose value it takes. Most take their own."""
    indices = {(slot.method, slot.name): index for index, slot in enumerate(slots)}
    return [indices[slot.method, slot.follows or slot.name] for slot in slots]


class HeaderUse(NamedTuple):
    """What a method may add to a weights file's header, beyond what a `Plan` shows."""

    fixed: int = 0
    """Bytes that depend on no policy."""
    attributes: Collection[str] = ()
    """The paths of the modules' sizes that it may change."""
    rounding: Mapping[str, Any] | None = None
    """If it quantises weights, the settings that are stored with their levels."""


class Method(Protocol):
    """One way to compress a model, such as channel pruning or quantisation.

    It is made once for a job and sent to the workers, so it must pickle and keep nothing about any
    one candidate. `calibrate` runs once. The search then calls `write` to cost a policy and `apply`
    to build one. `check`, `to_ratio` and `from_ratio` serve policy files and ratio lists.
    """

    @property
    def name(self) -> str:
        """Its name in a job's `compress`, and in policy files."""

    @property
    def unit(self) -> str:
        """What a slot's value counts, for reports."""

    @property
    def measure(self) -> str:
        """The cost that the method is meant to lower."""

    @property
    def speed_advice(self) -> str:
        """What to tell a user whose model did not get faster."""

    @property
    def recorded_settings(self) -> dict[str, Any]:
        """The settings that a policy must carry to mean the same under another job."""

    @property
    def header_use(self) -> HeaderUse:
        """What a budget in bytes must leave room for."""

    @property
    def has_own_start(self) -> bool:
        """Whether fine-tuning starts from another model than the one delivered without it."""

    @property
    def builds_by_importance(self) -> bool:
        """Whether `apply` rests on the outputs' importance, and not only `errors`."""

    @property
    def slots(self) -> Sequence[Slot]:
        """Its decisions, in the order in which an episode takes them."""

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        """Enters one value for each slot into the plan. It is called for every cost estimate."""

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        """Measures on the original model whatever `errors` and `apply` will need."""

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        """The estimated error at each of the slot's values, up to a factor."""

    def settle(self, choices: Sequence[Choice], training_hooks: TrainingHooks) -> Sequence[Choice]:
        """Fills in, for a model that may be delivered, what takes long to pick."""

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        """Changes the candidate, and returns the choices with all that it picked filled in.

        It may cut channels, make structural edits, and add constraints for repair to impose.
        """

    def report_notes(self, choices: Sequence[Choice]) -> Iterable[str]:
        """What the report should say about the model that these choices give."""

    def check(self, choice: Choice) -> None:
        """Raises InputError if a choice from a file cannot be applied."""

    def to_ratio(self, choice: Choice) -> str:
        """The choice as an entry of a ratio list; `from_ratio` gives the exact value back."""

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        """The value that an entry of a ratio list means. Raises InputError if it means none."""
