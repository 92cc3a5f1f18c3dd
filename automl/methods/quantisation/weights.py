"""Quantised weights on a model, on a grid or from a codebook: stored, trained and exported.

Between trainings the layer's own weight holds the quantised values, so the model is an ordinary
one. While it trains, the weight holds the latent float values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from automl.analysis.norms import norm_affine
from automl.methods.packing import pack_bits, unpack_bits
from automl.methods.quantisation.activations import QuantisedActivation
from automl.methods.quantisation.levels import (
    INT8_LIMIT,
    Codebook,
    Grid,
    Levels,
    from_ranges,
    in_ranges,
)
from automl.methods.quantisation.onnx_ops import (
    PackedCodebook,
    PackedGrid,
    integer_bias,
    integer_rows,
    stand_in,
)
from automl.methods.quantisation.smoothing import SCALES_DTYPE
from automl.models.attachments import (
    Attachment,
    TrainingStep,
    attachments_of,
    mask_among,
    weight_name,
    weight_of,
)

_BIAS_REACH = 2**30


@dataclass(eq=False)
class QuantisedWeights(Attachment):
    """Quantised weights, trained with a straight-through gradient (Bengio et al., 2013)."""

    target: str
    levels: Levels
    range_size: int
    norm: str | None = None
    row_scale: Tensor | None = None
    """The scale of `norm`, if it is the weights folded with it that lie on the levels."""
    delay: int = 0
    trains: str = "weights"
    latent: Tensor | None = None
    column_scale: Tensor | None = None
    """If the layer's inputs are smoothed: it is the weights times this that lie on the levels."""

    @property
    def weight_bits(self) -> int:
        return self.levels.bits

    def install(self, model: nn.Module) -> None:
        super().install(model)
        self._follow(model)

    def replaces(self, model: nn.Module) -> Sequence[Tensor]:
        return [self._weight(model)]

    def store(
        self, model: nn.Module, *, resumable: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        weight, levels = self._weight(model), self.levels
        facts = {"shape": list(weight.shape), "bits": levels.bits, "range": self.range_size}
        options = {"norm": self.norm, "delay": self.delay, "trains": self.trains}
        facts |= {key: value for key, value in options.items() if value != getattr(type(self), key)}
        if isinstance(levels, Grid) and levels.limit != INT8_LIMIT:
            facts["limit"] = levels.limit
        indices, mask = from_ranges(self._indices(model), weight.shape), self._mask(model)
        tensors = {
            "packed": pack_bits(indices if mask is None else indices[mask], levels.bits),
            **self._stored_levels(),
            "row_scale": self.row_scale,
            "latent": self.latent if resumable else None,
        }
        if self.column_scale is not None:
            tensors["column_scale"] = self.column_scale.to(SCALES_DTYPE)
        return facts, {name: tensor for name, tensor in tensors.items() if tensor is not None}

    @classmethod
    def restore(
        cls,
        target: str,
        facts: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        earlier: Sequence[Attachment] = (),
    ) -> tuple[Self, dict[str, Tensor]]:
        restored = cls(
            target,
            cls._restored_levels(facts, tensors),
            facts["range"],
            row_scale=tensors.get("row_scale"),
            latent=tensors.get("latent"),
            column_scale=tensors["column_scale"].float() if "column_scale" in tensors else None,
            **{key: facts[key] for key in ("norm", "delay", "trains") if key in facts},
        )
        shape, mask = torch.Size(facts["shape"]), mask_among(earlier, target)
        count = shape.numel() if mask is None else int(mask.sum())
        indices = unpack_bits(tensors["packed"], facts["bits"], count)
        if mask is not None:
            mask = mask.to(indices.device)
            indices = indices.new_zeros(shape).masked_scatter_(mask, indices)
        values = restored.levels.values(in_ranges(indices, restored.range_size))
        weight = restored._unfolded(values, shape)
        return restored, {"weight": weight if mask is None else weight.where(mask, 0)}

    def nearest(self, weight: Tensor) -> Tensor:
        """A weight of the target's shape, rounded to the levels."""
        self._move(weight.device)
        return self._unfolded(self.levels.nearest(self._folded(weight.float())), weight.shape)

    def _stored_levels(self) -> dict[str, Tensor]:
        return {"levels": self.levels.table.to(self.levels.stored_as)}

    @classmethod
    def _restored_levels(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Levels:
        raise NotImplementedError

    def begin_training(self, model: nn.Module) -> None:
        self._follow(model)
        if self.latent is not None and self.trains != "codebook":
            self._weight(model).data.copy_(self.latent.view(self._weight(model).shape))

    def at_step(
        self, model: nn.Module, now: TrainingStep, earlier: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        if now.step < self.delay:
            return {}
        if self.norm is not None and self.trains != "codebook":
            scale, _ = norm_affine(model.get_submodule(self.norm))
            self.row_scale = torch.where(scale.abs() < 1e-12, 1e-12, scale)
        weight = self._weight(model)
        quantised = self._unfolded(self._training_values(model), weight.shape)
        straight_through = 0 if self.trains == "codebook" else weight - weight.detach()
        return {weight_name(model, self.target): self._masked(model, quantised + straight_through)}

    @torch.no_grad()
    def end_training(self, model: nn.Module) -> None:
        weight = self._weight(model)
        self.latent = weight.detach().clone()
        quantised = self._unfolded(self._training_values(model), weight.shape)
        weight.copy_(self._masked(model, quantised))

    def lower(
        self, target: str, model: nn.Module, unfolded: nn.Module, factors: Mapping[str, Tensor]
    ) -> None:
        if target != "onnx":
            return
        weight = self._weight(model)
        indices, by_row = self._indices(unfolded), factors.get(self.target, torch.ones(len(weight)))
        if self.row_scale is not None:
            by_row = by_row / self.row_scale
        stand_in(model, weight, self._onnx_form(model, indices, by_row))

    def _onnx_form(self, model: nn.Module, indices: Tensor, factors: Tensor) -> nn.Module:
        raise NotImplementedError

    def _training_values(self, model: nn.Module) -> Tensor:
        return self.levels.values(self._indices(model))

    def _weight(self, model: nn.Module) -> Tensor:
        return weight_of(model, self.target)

    def _mask(self, model: nn.Module) -> Tensor | None:
        """A masked weight is zero, which need not be one of the levels."""
        mask = mask_among(attachments_of(model), self.target)
        return None if mask is None else mask.to(self._weight(model).device)

    def _masked(self, model: nn.Module, values: Tensor) -> Tensor:
        mask = self._mask(model)
        return values if mask is None else values.where(mask, 0)

    def _indices(self, model: nn.Module) -> Tensor:
        self._follow(model)
        return self.levels.indices(self._folded(self._weight(model).detach().float()))

    def _folded(self, weight: Tensor) -> Tensor:
        rows = weight.flatten(1)
        rows = rows if self.column_scale is None else rows * self.column_scale
        scaled = rows if self.row_scale is None else rows * self.row_scale.unsqueeze(1)
        return in_ranges(scaled, self.range_size)

    def _unfolded(self, ranges: Tensor, shape: torch.Size) -> Tensor:
        rows = from_ranges(ranges, shape).flatten(1)
        rows = rows if self.column_scale is None else rows / self.column_scale
        return (rows if self.row_scale is None else rows / self.row_scale.unsqueeze(1)).view(shape)

    def _follow(self, model: nn.Module) -> None:
        """`Module.to` does not reach attachments, so they follow their weight when needed."""
        self._move(self._weight(model).device)

    def _move(self, device: torch.device) -> None:
        self.levels = self.levels.with_table(self.levels.table.to(device))
        self.row_scale = None if self.row_scale is None else self.row_scale.to(device)
        self.column_scale = None if self.column_scale is None else self.column_scale.to(device)


class GridWeights(QuantisedWeights):
    """Weights on an even grid, which export as integers."""

    kind = "grid"

    @classmethod
    def _restored_levels(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Levels:
        return Grid(facts["bits"], tensors["levels"].float(), facts.get("limit", INT8_LIMIT))

    @property
    def has_scales(self) -> bool:
        return True

    def scaled_parts(self, model: nn.Module) -> Sequence[Tensor]:
        return [in_ranges(self._values(model, self._indices(model)), self.range_size)]

    def rescale(self, model: nn.Module, factors: Sequence[Tensor]) -> None:
        indices, steps = self._indices(model), self.levels.table[:, 0]
        # At random, as the nearest bfloat16 would undo every small change that many steps share.
        noise = torch.randint(2**16, steps.shape, generator=torch.Generator().manual_seed(0))
        bits = ((steps * factors[0]).view(torch.int32) + noise.to(steps.device).int()) & -(2**16)
        self.levels, self.latent = self.levels.scaled(bits.view(torch.float32) / steps), None
        self._weight(model).copy_(self._values(model, indices))

    def _values(self, model: nn.Module, indices: Tensor) -> Tensor:
        values = self._unfolded(self.levels.values(indices), self._weight(model).shape)
        return self._masked(model, values)

    def _onnx_form(self, model: nn.Module, indices: Tensor, factors: Tensor) -> nn.Module:
        assert isinstance(self.levels, Grid)
        module: Any = model.get_submodule(weight_name(model, self.target).rpartition(".")[0])
        shape, steps = self._weight(model).shape, self.levels.table[:, 0]
        activations = [each for each in attachments_of(model) if type(each) is QuantisedActivation]
        is_by_row = self.range_size in (shape[1:].numel(), shape.numel())
        if not (activations and is_by_row) or isinstance(module, nn.Embedding):
            mask = self._mask(model)
            return PackedGrid(self.levels, indices, shape, factors, mask, self.column_scale)
        codes = self._masked(model, from_ranges(self.levels.codes(indices), shape))
        has_bias = isinstance(getattr(module, "bias", None), Tensor)
        has_bias = has_bias and not getattr(module, "transposed", False)
        # Only its own input's step counts: another's is next to zero if that input always is.
        inputs = [a.step for a in activations if (a.target, a.side) == (self.target, "input")]
        inputs = inputs or [a.step for a in activations if a.side != "input"]
        finest = torch.zeros(())
        if has_bias and inputs:
            finest = module.bias.detach().abs() / min(inputs) / _BIAS_REACH
        form = integer_rows(codes, steps * factors, finest)
        # ONNX Runtime quantises a convolution's bias itself, but not one before a float output.
        for own in activations if has_bias and isinstance(module, nn.Linear) else ():
            if (own.target, own.side) == (self.target, "input") and not own.symmetric:
                bias = integer_bias(module.bias, form.steps * own.step)
                parametrize.register_parametrization(module, "bias", bias, unsafe=True)
        return form


class GroupWeights(GridWeights):
    """Weights with a grid for each group of a row, stored as a step and a packed zero point."""

    kind = "groups"

    def _stored_levels(self) -> dict[str, Tensor]:
        assert isinstance(self.levels, Grid)
        steps, offsets = self.levels.table.unbind(1)
        zeros = pack_bits(offsets / self.levels.stride, self.levels.bits)
        return {"steps": steps.to(Grid.stored_as), "zeros": zeros}

    @classmethod
    def _restored_levels(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Levels:
        steps = tensors["steps"].float()
        grid = Grid(facts["bits"], steps, facts.get("limit", INT8_LIMIT), has_zero=True)
        zeros = unpack_bits(tensors["zeros"], grid.bits, len(steps))
        return grid.with_table(torch.stack([steps, zeros.float() * grid.stride], 1))


class CodebookWeights(QuantisedWeights):
    """Weights from a codebook, whose entries may be trained too."""

    kind = "codebook"
    _assigned: Tensor | None = None

    @classmethod
    def _restored_levels(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Levels:
        return Codebook(facts["bits"], tensors["levels"].float())

    def trained_tensors(self, model: nn.Module) -> Sequence[Tensor]:
        self._follow(model)
        return () if self.trains == "weights" else [self.levels.table]

    def begin_training(self, model: nn.Module) -> None:
        self._assigned = self._indices(model) if self.trains == "codebook" else None
        super().begin_training(model)
        self.levels.table.requires_grad_(self.trains != "weights")

    def end_training(self, model: nn.Module) -> None:
        super().end_training(model)
        self.levels.table.requires_grad_(False).copy_(self.levels.table.sort(1).values)
        self._assigned = None

    def _training_values(self, model: nn.Module) -> Tensor:
        table, indices = self.levels.table, self._assigned
        if indices is None:
            table.data.copy_(table.data.sort(1).values)  # A step may have crossed two entries.
            indices = self._indices(model)
        # An entry's gradient sums over all its weights; unscaled, it would race ahead of them.
        slowing = (table.shape[1] / max(self.range_size, table.shape[1])) ** 0.5
        return (table.detach() + slowing * (table - table.detach())).gather(1, indices)

    def _onnx_form(self, model: nn.Module, indices: Tensor, factors: Tensor) -> nn.Module:
        shape, mask = self._weight(model).shape, self._mask(model)
        return PackedCodebook(self.levels, indices, shape, factors, mask)
