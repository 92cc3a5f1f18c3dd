"""Least squares from a layer's input patches to the outputs that it should give."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from automl.analysis.calls import LayerCall
from automl.analysis.layers import Layer
from automl.analysis.norms import norm_affine
from automl.analysis.statistics import column_blocks
from automl.repair.candidate import Blocks

DAMPING = 1e-4
_PANEL = 96
_WIDE = 768
_MOMENTUM = 0.6
_SOLVED_ELEMENTS, _FEWEST_SOLVED_OUTPUTS = 2**22, 128
_AMPLE_ROWS = 16
"""For each column. With fewer, rounds after the second only fit the rows' noise."""
_SCARCITY_DAMPING = 0.3
"""Extra pull towards the starting weights for each column per row, against overfitting."""


def gram(patches: Tensor) -> Tensor:
    """The lower triangle of the patches' products, which is all that `cholesky` reads."""
    groups, _, columns = patches.shape
    result = patches.new_zeros(groups, columns, columns)
    for start in range(0, columns, _PANEL):
        stop = start + _PANEL
        result[:, start:stop, :stop] = patches[..., start:stop].mT @ patches[..., :stop]
    return result


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle."""
    return lower.tril().add_(lower.tril(-1).mT)


def ridge(second_moments: Tensor, strength: float = DAMPING) -> Tensor:
    """The damping for each group, relative to the inputs' scale and positive for dead ones."""
    scale = second_moments.diagonal(dim1=-2, dim2=-1).double().mean(-1)
    return (strength * scale.abs() + 1e-12).view(-1, 1, 1)


def damped(
    second_moments: Tensor, strength: float = DAMPING, dtype: torch.dtype = torch.float64
) -> Tensor:
    """A copy with `ridge` added to its diagonal."""
    result = second_moments.to(dtype, copy=True)
    result.diagonal(dim1=-2, dim2=-1).add_(ridge(second_moments, strength).view(-1, 1))
    return result


def cholesky(
    second_moments: Tensor, strength: float = DAMPING, dtype: torch.dtype = torch.float64
) -> Tensor:
    """The factor of the damped moments; rounding in float32 can call for more damping."""
    for factor in (1, 1e1, 1e2, 1e3):
        lower, failures = torch.linalg.cholesky_ex(damped(second_moments, strength * factor, dtype))
        if not failures.any():
            return lower
    raise FloatingPointError("a layer's inputs are NaN or infinite")


def regression_factor(second_moments: Tensor, strength: float = DAMPING) -> Tensor:
    """`cholesky`, in float32 where it is wide. The moments are no more exact than that."""
    is_wide = second_moments.shape[-1] > _WIDE
    return cholesky(second_moments, strength, torch.float32 if is_wide else torch.float64)


def solved(factor: Tensor, right: Tensor) -> Tensor:
    """Solves with a Cholesky factor, which `torch.cholesky_solve` would copy on each call."""
    half = torch.linalg.solve_triangular(factor, right.to(factor.dtype), upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).to(right.dtype)


def block_shares(upper: Tensor, block: slice) -> Tensor:
    """How much of each earlier error a block makes up for, given the moments' upper factor."""
    pivot, earlier = upper[..., block, block], upper[..., : block.start, block]
    return torch.linalg.solve_triangular(pivot, earlier, upper=True, left=False)


def select_columns(matrices: Tensor, indices: Tensor) -> Tensor:
    """As `index_select` along the last axis, which is slow on a CPU."""
    return matrices.gather(2, indices.expand(*matrices.shape[:2], -1))


def norm_scale(model: nn.Module, layer: Layer) -> Tensor | None:
    """What the layer's batch norm multiplies each output by, if it has one."""
    return None if layer.norm is None else norm_affine(model.get_submodule(layer.norm))[0]


def shift_outputs(model: nn.Module, layer: Layer, offsets: Tensor) -> None:
    """Adds to the layer's outputs, through its batch norm if it has no bias."""
    module: Any = model.get_submodule(layer.name)
    if layer.has_bias:
        module.bias += offsets
    elif layer.norm is not None:
        model.get_submodule(layer.norm).get_buffer("running_mean").sub_(offsets)


def inverse_scale(model: nn.Module, call: LayerCall) -> Tensor:
    """What undoes the batch norm's scale. Zero for a channel that it all but silences, which
    would need enormous weights."""
    weight, scale = call.layer.by_output(call.arguments["weight"]), norm_scale(model, call.layer)
    scale = weight.new_ones(len(weight)) if scale is None else scale
    return torch.where(scale.abs() > 1e-3 * scale.abs().max(), 1 / scale, 0)


def add_after_norm(model: nn.Module, call: LayerCall, change: Tensor, offsets: Tensor) -> None:
    """Changes a layer so that, seen through its batch norm, it changes by these."""
    weight, inverse = call.layer.by_output(call.arguments["weight"]), inverse_scale(model, call)
    weight += (change.reshape(len(weight), -1) * inverse.unsqueeze(1)).view(weight.shape)
    shift_outputs(model, call.layer, offsets.flatten() * inverse)


def kept_columns(layer: Layer, inputs: Tensor) -> Tensor:
    """Which of the original weight's columns belong to these input channels."""
    stays = torch.zeros(layer.weight_shape[1], dtype=torch.bool, device=inputs.device)
    return stays.index_fill_(0, inputs, True).repeat_interleave(layer.kernel)


def acceptable(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the most that a ReLU turns into what it makes of these values."""
    return wanted.masked_fill(wanted <= 0, -torch.inf), wanted.relu()


class InputMoments:
    """The left side of a layer's normal equations, which is small enough to keep."""

    def __init__(self, centred: Tensor, mean: Tensor, kernel: int) -> None:
        _, self._rows, columns = centred.shape
        self.mean = mean
        """[group, 1, column]"""
        self._strength = DAMPING + _SCARCITY_DAMPING * columns / self._rows
        self._grams = [(part, gram(centred[..., part])) for part in column_blocks(columns, kernel)]

    @cached_property
    def blocks(self) -> Blocks:
        return [(part, mirrored(lower).div_(self._rows)) for part, lower in self._grams]

    @cached_property
    def factors(self) -> list[tuple[slice, Tensor, Tensor]]:
        """Each block's columns, the Cholesky factor of its damped sums, and that damping."""
        strength = self._strength
        factors = ((part, regression_factor(g, strength), g) for part, g in self._grams)
        return [(part, factor, ridge(g, strength).to(factor.dtype)) for part, factor, g in factors]

    def weights_for(self, products: Tensor) -> Tensor:
        """The weights that best give some outputs, from their mean products with the inputs.

        Both are [output, column], for a layer with one group.
        """
        parts = [solved(factor[0], products[:, part].T).T for part, factor, _ in self.factors]
        return torch.cat(parts, 1) * self._rows


class LeastSquares:
    """Ridge regression on a layer's input patches, damped towards its present weights.

    Wide layers are solved by block coordinate descent.
    """

    def __init__(
        self, patches: Tensor, kernel: int, *, intercept: bool, row_scales: Tensor | None = None
    ) -> None:
        """`patches` is [group, row, column], and is overwritten.

        `row_scales` is [row, 1] and multiplies each row's error. Its mean square must be one.
        """
        self._intercept, self._scales = intercept, row_scales
        mean = self._mean(patches, power=2) * intercept
        self._patches = patches.sub_(mean)
        if row_scales is not None:
            patches.mul_(row_scales)
        self.moments = InputMoments(patches, mean, kernel)

    def outputs(self, weight: Tensor) -> Tensor:
        """What weights [group, output, column] make of the patches, as [group, row, output]."""
        centred = self._patches @ weight.mT
        centred = centred if self._scales is None else centred.div_(self._scales)
        return centred.add_(self.moments.mean @ weight.mT)

    def solve(
        self, actual: Tensor, wanted: Tensor, rounds: int, *, rectified: bool
    ) -> tuple[Tensor, Tensor]:
        """The change of weights [group, output, column] and of offsets that best turns the actual
        outputs into the wanted ones. Before a ReLU, any negative value will do for a negative one.
        """
        if self._patches.shape[1] < _AMPLE_ROWS * self._patches.shape[2]:
            rounds = min(rounds, 2)
        # Outputs are independent, and the rounds hold about ten tensors of their size.
        count = max(_SOLVED_ELEMENTS // wanted[..., 0].numel(), _FEWEST_SOLVED_OUTPUTS)
        pieces = zip(actual.split(count, 2), wanted.split(count, 2), strict=True)
        solutions = [self._solve(*piece, rounds, rectified) for piece in pieces]
        changes, offsets = zip(*solutions, strict=True)
        return torch.cat(changes, 1), torch.cat(offsets, 2)

    def _solve(
        self, actual: Tensor, wanted: Tensor, rounds: int, rectified: bool
    ) -> tuple[Tensor, Tensor]:
        patches, blocks, scales = self._patches, self.moments.factors, self._scales
        if scales is not None:
            actual, wanted = actual * scales, wanted * scales
        change = patches.new_zeros(len(patches), patches.shape[2], wanted.shape[2])
        offsets = torch.zeros_like(wanted[:, :1])
        previous = (change, offsets, actual)
        bounds = acceptable(wanted) if rectified else None
        for left in reversed(range(rounds if rectified or len(blocks) > 1 else 1)):
            current = (change, offsets, actual)
            change, offsets, actual = (
                old.lerp(new, 1 + _MOMENTUM) for old, new in zip(previous, current, strict=True)
            )
            previous = current
            goal = wanted if bounds is None else actual.clamp(*bounds)
            drift = self._mean(goal - actual, power=1) * self._intercept
            offsets += drift
            actual += drift if scales is None else drift * scales
            for part, factor, damping in blocks:
                pull = patches[..., part].mT @ (goal - actual) - damping * change[:, part]
                step = solved(factor, pull).to(change.dtype)
                change[:, part] += step
                if left or part.stop < patches.shape[2]:
                    actual += patches[..., part] @ step
        return change.mT, offsets - self.moments.mean @ change

    def _mean(self, rows: Tensor, power: int) -> Tensor:
        """The weighted mean. `power` is 1 for rows that the scales already multiply, or else 2."""
        if self._scales is None:
            return rows.mean(1, keepdim=True)
        return self._scales.pow(power).T @ rows / rows.shape[1]
