"""The interface of a compression method, and the slots in which it offers its choices."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.config.schema import Job
from automl.data.batch import Batch
from automl.methods.cost import Plan
from automl.models.attachments import Attachment
from automl.repair.candidate import Candidate, TrainingHooks
from automl.runs.policy import Choice
from automl.task.task import Task

MethodStats = Mapping[str, Tensor]
"""What a method learnt from the statistics, in a form that can be stored and sent to workers."""
COMPUTE = ("flops", "latency", "bitops")
"""The costs that fall with the work of a forward pass."""
NARROWER_LAYERS, FEWER_BLOCKS = "narrower layers", "fewer blocks"
ZEROS, EVEN_GRIDS = "sparse weights", "weights on even grids"
"""What methods make that a format with a fixed architecture may hold."""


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
    narrows: bool = False
    """Whether its value is the width of its layers' outputs."""
    rounds: bool = False
    """Whether its value is the precision of a tensor."""
    on_grid: bool = False
    """Whether it rounds to integers, which a runtime may have kernels for."""
    factorises: bool = False
    """Whether its value is a rank, of which a layer that lost channels needs less."""
    is_repaired: bool = True
    """Whether sequential repair has later layers make up for its error."""
    chain: str | None = None
    """Names slots whose values also hold for the later ones, until one has a lower value."""

    def whole(self, reason: str) -> "Slot":
        """The slot, frozen at its full value for this reason."""
        values, positions = np.array([self.full]), np.ones(1)
        return replace(self, values=values, positions=positions, frozen=reason, follows=None)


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


class Aim(NamedTuple):
    """What `compress: auto` tells a method, for it to say whether and how it should take part."""

    job: Job
    task: Task
    layers: Sequence[Layer]
    costs: frozenset[str]
    """Those to lower."""


class Pick(NamedTuple):
    """What `compress: auto` decided about one method, and why."""

    method: str
    is_picked: bool = True
    reason: str = ""
    """If a picked method gives none, it is what the method can save."""
    settings: Mapping[str, Any] = {}
    """Values by `section.key`, for the keys of picked methods that have their default."""


class Method(ABC):
    """One way to compress a model, such as channel pruning or quantisation.

    It is made once for a job and sent to the workers, so it must pickle and keep nothing about any
    one candidate. `calibrate` runs once. The search then calls `write` to cost a policy and `apply`
    to build one. `check`, `to_ratio` and `from_ratio` serve policy files and ratio lists.
    """

    name: ClassVar[str]
    """Its name in a job's `compress`, and in policy files."""
    makes: ClassVar[str]
    """What it leaves in a model, such as "factorised layers". A format says which it holds."""
    lowers: ClassVar[Collection[str]] = ()
    """The costs for which `compress: auto` considers it."""
    measure: ClassVar[str]
    """The cost by which one of its models counts as smaller than another."""
    attachments: ClassVar[tuple[type[Attachment], ...]] = ()
    unit: str
    """What a slot's value counts, for reports."""
    speed_advice: str
    """What to tell a user whose model did not get faster."""
    has_own_start = False
    """Whether fine-tuning starts from another model than the one delivered without it."""
    builds_by_importance = False
    """Whether `apply` rests on the outputs' importance, and not only `errors`."""
    is_guided = False
    """Whether it rounds a language model's weights. The moments are then weighted by each token's
    harm, so `errors` are divergences that need no probes, and a refit would add little."""
    equalises = False
    """Whether a language model's channels are to be scaled before it rounds them."""
    slots: Sequence[Slot]
    """Its decisions, in the order in which an episode takes them."""

    @classmethod
    def pick(cls, aim: Aim) -> Pick:
        """Whether and how `auto` should use it. It is asked only if it lowers one of the costs."""
        return Pick(cls.name)

    @property
    def recorded_settings(self) -> dict[str, Any]:
        """The settings that a policy must carry to mean the same under another job."""
        return {}

    @property
    def header_use(self) -> HeaderUse:
        """What a budget in bytes must leave room for."""
        return HeaderUse()

    @abstractmethod
    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        """Enters one value for each slot into the plan. It is called for every cost estimate."""

    @abstractmethod
    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        """Measures on the original model whatever `errors` and `apply` will need."""

    @abstractmethod
    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        """The estimated error at each of the slot's values, up to a factor."""

    def settle(self, choices: Sequence[Choice], training_hooks: TrainingHooks) -> Sequence[Choice]:
        """Fills in, for a model that may be delivered, what takes long to pick."""
        return choices

    @abstractmethod
    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        """Changes the candidate, and returns the choices with all that it picked filled in.

        It may cut channels, make structural edits, and add constraints for repair to impose.
        """

    def report_notes(self, choices: Sequence[Choice]) -> Iterable[str]:
        """What the report should say about the model that these choices give."""
        return ()

    @abstractmethod
    def check(self, choice: Choice) -> None:
        """Raises InputError if a choice from a file cannot be applied."""

    @abstractmethod
    def to_ratio(self, choice: Choice) -> str:
        """The choice as an entry of a ratio list; `from_ratio` gives the exact value back."""

    @abstractmethod
    def from_ratio(self, slot: Slot, ratio: float) -> int:
        """The value that an entry of a ratio list means. Raises InputError if it means none."""
