"""A candidate model while it is built, and the constraints that methods put on its layers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from automl.analysis.layers import Layer, layers_after
from automl.data.batch import Batch
from automl.models.attachments import Attachment
from automl.models.edits import Edit, Factorise, Resize, apply_edit, is_within

Blocks = Sequence[tuple[slice, Tensor]]
"""Runs of a layer's columns, each with its inputs' second moments as [group, column, column]."""


@dataclass(frozen=True)
class LayerFit:
    """The problem that a constraint solves: a layer's free weights, and its inputs' moments."""

    layer: Layer
    weight: Tensor
    """[group, output, column]: the best weights, were there no constraint."""
    blocks: Blocks
    """Empty where the inputs are not known."""
    norm_scale: Tensor | None
    thorough: bool = False
    """Whether the model may be delivered, so that a better result is worth more time."""
    mask: Tensor | None = None
    """Shaped as `weight`: the weights that an earlier constraint left free to be non-zero."""
    couplings: Tensor | None = None
    """As in `LayerStatistics`, where they are known."""


class Scales(NamedTuple):
    """What a linear layer's columns are multiplied by, and its rows divided by."""

    columns: Tensor | None = None
    rows: Tensor | None = None

    def applied(self, weight: Tensor) -> Tensor:
        weight = weight if self.columns is None else weight * self.columns.to(weight.device)
        return weight if self.rows is None else weight / self.rows.to(weight.device).unsqueeze(1)


class Constraint(Protocol):
    """A limit on the values of one layer's weights, imposed while the layer is repaired."""

    @property
    def key(self) -> Hashable:
        """Equal for constraints of one job that give the same result."""

    def impose(self, fit: LayerFit) -> tuple[Tensor, Attachment]:
        """The weights that obey it and change the outputs least, and what keeps them so."""


@dataclass(frozen=True)
class TrainingHooks:
    """The original model, data and a trainer, for work that is too slow for every episode."""

    original: nn.Module
    samples: Batch
    train: Callable[[nn.Module, int], None]
    """Fine-tunes a model in place for so many steps."""


class Resized(NamedTuple):
    """A smaller input size, and the original's layers as they are at that size."""

    edit: Resize
    layers: Sequence[Layer]


@dataclass
class Candidate:
    """A compressed model while it is built: a copy of the original, and what was done to it.

    Methods cut, edit and constrain it in turn, and repair then refits its weights. Channels are cut
    first, as groups know the original's tensors by name. Constraints come after edits.
    """

    model: nn.Module
    layers: Sequence[Layer]
    """The model's layers as they are now; `edit` keeps the list up to date."""
    training_hooks: TrainingHooks | None = None
    """Given if the model is to be the start of a training, and not used as it is."""
    samples: Batch | None = None
    """A few calibration samples, for what can only be measured on the built model."""
    is_repaired: bool = False
    """Whether repair follows. It then finds the factors, which edits leave blank."""
    kept: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    """The original indices left on each cut dimension of each named tensor."""
    constraints: dict[str, list[Constraint]] = field(default_factory=dict)
    """By the name of the layer, in the order in which they are imposed."""
    scales: dict[str, Scales] = field(default_factory=dict)
    """Of the equalised layers, which get them when their constraints are imposed."""
    edits: list[Edit] = field(default_factory=list)
    """The structural edits made to this candidate, without any that the original came with."""
    resized: Resized | None = None
    """Set if a method shrank its images. That edit is not among `edits`."""
    after_repair: list[Callable[[nn.Module], None]] = field(default_factory=list)
    """Changes that repair should not see."""
    has_coarse_constraints: bool = False

    @property
    def needs_refit(self) -> bool:
        """Whether later layers have an error to make up for that is more than faint noise."""
        return bool(self.layers and (self.kept or self.edits or self.has_coarse_constraints))

    def edit(self, edit: Edit) -> None:
        """Changes the model's structure, and with it the list of layers and the record of cuts."""
        if any(is_within(name, edit.target) for name in self.constraints):
            raise ValueError(f"{edit.target} is already constrained; edits must come first")
        apply_edit(self.model, edit, blank=self.is_repaired)
        self.edits.append(edit)
        self.layers = layers_after(edit, self.layers)
        if isinstance(edit, Factorise):
            for factor, dim in (("second", 0), ("first", 1)):
                if (kept := self.kept.pop((f"{edit.target}.weight", dim), None)) is not None:
                    self.kept[f"{edit.target}.{factor}.weight", dim] = kept

    def resize_inputs(self, edit: Resize, layers: Sequence[Layer]) -> None:
        """Shrinks the model's images, before any other edit. `layers` are as at that size."""
        apply_edit(self.model, edit)
        self.resized, self.layers = Resized(edit, layers), layers

    def parts_of(self, original: Layer) -> list[Layer]:
        """What an original layer has become: itself, its factors in order, or nothing."""
        if not self.edits:
            return [original]
        if original.is_matrix:
            return [] if self.is_replaced(original.name) else [original]
        return [layer for layer in self.layers if layer.original_name == original.name]

    def is_replaced(self, module: str) -> bool:
        """Whether an edit replaced the original's module of this name, or one around it."""
        return any(is_within(module, edit.target) for edit in self.edits)

    def constrain(self, layer: Layer, constraint: Constraint, *, is_fine: bool = False) -> None:
        """Has repair impose the constraint on one of `layers`. A fine one is worth no refit."""
        self.has_coarse_constraints |= not is_fine
        self.constraints.setdefault(layer.name, []).append(constraint)

    def kept_outputs(self, layer: Layer) -> Tensor | None:
        """The original indices of the layer's output channels, or None if it has them all."""
        return self.kept.get((layer.weight_name, 0))

    def kept_inputs(self, layer: Layer) -> Tensor | None:
        """The same for its input channels."""
        return self.kept.get((layer.weight_name, 1))
