"""A layer's weights in a GGUF tensor type: how they are rounded, and how they stay on a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any, Self

import torch
from torch import Tensor, nn

from automl.methods.gguf.ggml import (
    TENSOR_TYPES,
    TensorType,
    dequantise,
    quantise,
    rescaled,
    types_for,
)
from automl.methods.quantisation.row_feedback import round_in_turns
from automl.models.attachments import Attachment, TrainingStep
from automl.repair.candidate import Blocks, LayerFit
from automl.repair.least_squares import block_shares, regression_factor

_DAMPING = 0.01
_LEAST_IMPORTANCE = 1e-6


@dataclass(eq=False)
class GgufWeights(Attachment):
    """The very blocks that a GGUF file will hold. Training can change only their scales."""

    kind = "gguf"
    target: str
    tensor_type: TensorType
    blocks: Tensor
    _fixed: Tensor | None = None

    @property
    def weight_bits(self) -> int:
        return self.tensor_type.bits

    def replaces(self, model: nn.Module) -> Sequence[Tensor]:
        return [model.get_parameter(f"{self.target}.weight")]

    def store(
        self, model: nn.Module, *, resumable: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"type": self.tensor_type.name}, {"blocks": self.blocks}

    @classmethod
    def restore(
        cls,
        target: str,
        facts: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        earlier: Sequence[Attachment] = (),
    ) -> tuple[Self, dict[str, Tensor]]:
        kind = {each.name: each for each in TENSOR_TYPES}[facts["type"]]
        return cls(target, kind, tensors["blocks"]), {"weight": dequantise(kind, tensors["blocks"])}

    @property
    def has_scales(self) -> bool:
        return True

    def scaled_parts(self, model: nn.Module) -> Sequence[Tensor]:
        kind, device = self.tensor_type, self.replaces(model)[0].device
        alone = torch.eye(len(kind.scales)).tolist()
        parts = (dequantise(kind, rescaled(kind, self.blocks, each)) for each in alone)
        return [each.view(-1, kind.block).to(device) for each in parts]

    def rescale(self, model: nn.Module, factors: Sequence[Tensor]) -> None:
        self.blocks = rescaled(self.tensor_type, self.blocks, factors)
        self.end_training(model)

    def begin_training(self, model: nn.Module) -> None:
        self._fixed = self.replaces(model)[0].detach()

    def at_step(
        self, model: nn.Module, now: TrainingStep, earlier: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        assert self._fixed is not None
        return {f"{self.target}.weight": self._fixed}

    @torch.no_grad()
    def end_training(self, model: nn.Module) -> None:
        self._fixed = None
        self.replaces(model)[0].copy_(dequantise(self.tensor_type, self.blocks))


@dataclass(frozen=True)
class GgufRounding:
    """The constraint that a layer's weights have the best tensor type of a size."""

    size: int
    feedback: bool

    @property
    def key(self) -> int:
        return self.size

    def impose(self, fit: LayerFit) -> tuple[Tensor, GgufWeights]:
        kind = types_for(fit.weight.shape[-1])[self.size]
        blocks = rounded_blocks(
            kind, fit.weight[0], fit.blocks, fit.couplings, feedback=self.feedback
        )
        bound = dequantise(kind, blocks).to(fit.weight.device).unsqueeze(0)
        return bound, GgufWeights(fit.layer.name, kind, blocks)


def rounded_blocks(
    kind: TensorType,
    weights: Tensor,
    moments: Blocks,
    couplings: Tensor | None = None,
    *,
    feedback: bool,
) -> Tensor:
    """Quantises by llama.cpp, with the inputs' second moments as its importance matrix."""
    if not moments:
        return quantise(kind, weights, None)
    if not feedback:
        return quantise(kind, weights, _importance(column_costs(moments, 1, feedback=False)))
    runs, made = list(_runs(moments, kind.block)), list[Tensor]()

    def round_rows(_: object, wanted: Tensor) -> Tensor:
        values = torch.empty_like(wanted)
        made.append(
            torch.cat([e.round(kind, wanted[:, run], values[:, run]) for run, e in runs], 1)
        )
        return values

    if couplings is None:
        return torch.cat([each.round(kind, weights[:, run]) for run, each in runs], 1)
    places = round_in_turns(weights, couplings, round_rows)
    return torch.cat(made)[places.cpu()]


def column_costs(moments: Blocks, block: int, *, feedback: bool) -> Tensor:
    """For each column, the output error that a unit of squared rounding error leaves."""
    if not feedback:
        return torch.cat([second[0].diag() for _, second in moments])
    return torch.cat([each.costs for _, each in _runs(moments, block)])


def expected_error(kind: TensorType, weights: Tensor, costs: Tensor) -> float:
    """About what `rounded_blocks` would leave, in a single call of llama.cpp."""
    rounded = dequantise(kind, quantise(kind, weights, _importance(costs))).to(weights.device)
    return float((rounded - weights).square().sum(0) @ costs.float())


def _runs(moments: Blocks, block: int) -> Iterator[tuple[slice, "_Feedback"]]:
    ends = sorted({0, *(part.stop // block * block for part, _ in moments)})
    return (
        (run, _Feedback(_within(moments, run), block)) for run in starmap(slice, pairwise(ends))
    )


def _importance(costs: Tensor) -> Tensor:
    return (costs / costs.mean().clamp_min(1e-30)).clamp_min(_LEAST_IMPORTANCE)


def _within(moments: Blocks, run: slice) -> Tensor:
    """The moments of a run of columns, which may straddle two that were measured apart."""
    pieces = []
    for part, second in moments:
        own = slice(max(run.start - part.start, 0), max(run.stop - part.start, 0))
        pieces.append(second[0, own, own])
    return torch.block_diag(*pieces)


class _Feedback:
    """Quantises one block of columns at a time, and moves those to come to make up for its error.

    This is block LDLQ (Tseng et al., 2024). A column's cost is then the part of its error that no
    later block can make up for.
    """

    def __init__(self, second: Tensor, size: int) -> None:
        # The inputs that vary most go first, while there are most columns left to make up for them.
        order = second.diag().view(-1, size).sum(1).argsort(descending=True, stable=True)
        columns = (order.unsqueeze(1) * size + torch.arange(size, device=order.device)).flatten()
        backwards = columns.flip(0)
        lower = regression_factor(second[backwards][:, backwards].unsqueeze(0), _DAMPING)
        self._order, self._columns, self._upper = (
            order.tolist(),
            columns,
            lower[0].flip(0, 1).float(),
        )
        pivots = self._upper.view(len(order), size, -1, size).diagonal(dim1=0, dim2=2)
        self.costs = pivots.square().sum(1).T.flatten()[columns.argsort()]

    def round(self, kind: TensorType, weights: Tensor, values: Tensor | None = None) -> Tensor:
        """The blocks. `values` gets the weights that they stand for."""
        size, costs = kind.block, self.costs.split(kind.block)
        errors, blocks = weights.index_select(1, self._columns).float(), {}
        for step, (index, shares) in enumerate(zip(self._order, self._shares, strict=True)):
            done, own = slice(step * size), slice(step * size, (step + 1) * size)
            moved = torch.addmm(errors[:, own], errors[:, done], shares)
            blocks[index] = quantise(kind, moved, _importance(costs[index]))
            errors[:, own] -= (rounded := dequantise(kind, blocks[index]).to(errors.device))
            if values is not None:
                values[:, index * size : (index + 1) * size] = rounded
        return torch.cat([blocks[index] for index in sorted(blocks)], 1)

    @cached_property
    def _shares(self) -> list[Tensor]:
        """For each block in turn, how much of the earlier ones' errors it takes."""
        upper, size = self._upper, len(self._upper) // len(self._order)
        return [block_shares(upper, slice(at, at + size)) for at in range(0, len(upper), size)]
