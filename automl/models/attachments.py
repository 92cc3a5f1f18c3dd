"""Attachments: the masks and quantisers that a method leaves on a compressed model.

They are not submodules, so a model keeps its class and the keys of its `state_dict`. The trainer,
the weights file and the exporters know them only by this interface.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

_FINE_BITS = 8
_ATTRIBUTE = "_automl_attachments"


class TrainingStep(NamedTuple):
    """How far a training is. A short trial is stretched over the full training's steps."""

    step: int
    steps: int


class Attachment:
    """A rule that one module's weights or activations obey in training, in files and in exports.

    A subclass implements `store` and `restore`, and whichever of the training hooks it needs. The
    trainer calls `begin_training`; then `at_step`, `penalty` and `after_step` for every step; and
    then `end_training`.
    """

    kind: ClassVar[str]
    """Its name in a weights file."""
    target: str
    """The module that it belongs to, or the parameter where that is not a module's `weight`."""

    @property
    def weight_bits(self) -> int | None:
        """The width of the target's weights, if this sets it."""
        return None

    @property
    def is_fine(self) -> bool:
        """Whether it changes so little that recovery may come before it."""
        return (self.weight_bits or 0) >= _FINE_BITS

    @property
    def weight_mask(self) -> Tensor | None:
        """Which of the target's weights may be other than zero, if this sets it."""
        return None

    def install(self, model: nn.Module) -> None:
        """Records it on the model, and registers any hooks that it needs."""
        vars(model).setdefault(_ATTRIBUTE, []).append(self)

    def uninstall(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE].remove(self)

    def replaces(self, model: nn.Module) -> Sequence[Tensor]:
        """The model's tensors that `store` takes the place of."""
        return ()

    def store(
        self, model: nn.Module, *, resumable: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON facts and tensors. A `resumable` form also has what only training needs."""
        raise NotImplementedError

    @classmethod
    def restore(
        cls,
        target: str,
        facts: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        earlier: Sequence["Attachment"] = (),
    ) -> tuple[Self, dict[str, Tensor]]:
        """The attachment, and the target's own tensors that it replaced.

        `earlier` holds the attachments that were restored before it.
        """
        raise NotImplementedError

    @classmethod
    def decoded(
        cls,
        target: str,
        facts: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        earlier: Sequence["Attachment"],
    ) -> Tensor:
        """The weight that `restore` gives."""
        return cls.restore(target, facts, tensors, earlier)[1]["weight"]

    def begin_training(self, model: nn.Module) -> None:
        pass

    def trained_tensors(self, model: nn.Module) -> Sequence[Tensor]:
        """Its own tensors for the optimiser."""
        return ()

    def gates(self, model: nn.Module) -> Sequence[Tensor]:
        """Its own tensors that Adam moves at `gate_lr`, whatever trains the weights."""
        return ()

    def gate_lr(self, steps: int) -> float:
        """The learning rate of `gates`, for a training of so many steps."""
        return 0.0

    def at_step(
        self, model: nn.Module, now: TrainingStep, earlier: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The tensors that stand in for the model's, by name, in one step's forward pass.

        `earlier` holds those of the attachments before it.
        """
        return {}

    def penalty(self, model: nn.Module, now: TrainingStep) -> Tensor | None:
        """What it adds to a step's loss."""
        return None

    def after_step(self, model: nn.Module) -> None:
        pass

    def end_training(self, model: nn.Module) -> None:
        """Leaves the model's own tensors obeying the rule again."""
        pass

    @property
    def has_scales(self) -> bool:
        """Whether it implements `scaled_parts` and `rescale`."""
        return False

    def scaled_parts(self, model: nn.Module) -> Sequence[Tensor]:
        """The target's weight as a sum of parts [run, weight], with a stored scale for each run."""
        raise NotImplementedError

    def rescale(self, model: nn.Module, factors: Sequence[Tensor]) -> None:
        """Multiplies the scales of each part, and with them the model's weight."""
        raise NotImplementedError

    def lower(
        self, target: str, model: nn.Module, unfolded: nn.Module, factors: Mapping[str, Tensor]
    ) -> None:
        """Makes `model` trace to this rule's operators in the export format named `target`.

        `model` is a copy of `unfolded` whose batch norms were merged into their layers by
        `factors`. An attachment that has nothing for the format leaves the model as it is.
        """


def attachments_of(model: nn.Module) -> list[Attachment]:
    """In the order in which they were installed."""
    return list(vars(model).get(_ATTRIBUTE, ()))


def weight_name(model: nn.Module, target: str) -> str:
    """The name of the weight that an attachment's target stands for."""
    owner, _, name = target.rpartition(".")
    is_parameter = isinstance(getattr(model.get_submodule(owner), name, None), Tensor)
    return target if is_parameter else f"{target}.weight".lstrip(".")


def weight_of(model: nn.Module, target: str) -> Tensor:
    return model.get_parameter(weight_name(model, target))


def mask_among(attachments: Sequence[Attachment], target: str) -> Tensor | None:
    """The sparsity mask that one of these puts on the target's weight, if any does."""
    masks = (each.weight_mask for each in attachments if each.target == target)
    return next((mask for mask in masks if mask is not None), None)


def remove_attachments(model: nn.Module) -> None:
    for attachment in attachments_of(model):
        attachment.uninstall(model)
