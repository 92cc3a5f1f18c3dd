"""Quantises one layer: fits its levels, rounds to them, and tunes the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from automl.config.methods import MAX_BITS, BitsSettings, CodebookSettings, CodebookStart
from automl.methods.quantisation.gptq import ErrorFeedback
from automl.methods.quantisation.levels import (
    INT8_LIMIT,
    UNSATURATED_LIMIT,
    Codebook,
    Grid,
    Levels,
    Rounder,
    from_ranges,
    in_ranges,
)
from automl.methods.quantisation.row_feedback import round_in_turns
from automl.methods.quantisation.weights import (
    CodebookWeights,
    GridWeights,
    GroupWeights,
    QuantisedWeights,
)
from automl.repair.candidate import Blocks, LayerFit

_CLIPPINGS = 24
_NARROWEST_CLIPPING = 0.15
_GROUP_CLIPPINGS = 4
_LLOYD_ROUNDS = 20
_COARSE_BITS = 4
"""Above this width, more effort on rounding changes nothing that can be measured."""
_WIDENINGS = (1.0, 1.12, 1.25, 1.4)
_FURTHER_WIDENINGS = (0.9, 1.06, 1.18, 1.32)
_LARGE_WEIGHTS = 2**18
_PIECE_WEIGHTS = {"cpu": 2**21, "cuda": 2**26}
_FEWEST_PIECE_ROWS = 1024
"""With fewer, a column's kernels would take longer to start than to run."""
_TUNING_RATE = 0.02
"""Of a typical rounding error, for each step of layer-wise tuning."""

_Feedback = Sequence[tuple[slice, ErrorFeedback]]


class _Effort(NamedTuple):
    """How much is tried on one layer."""

    clippings: Sequence[float]
    """Shares of each range's extent."""
    widenings: Sequence[float]
    """Of the best levels, as error feedback pushes weights outwards. Each is rounded to in full."""
    sweeps: int
    """Of coordinate descent, after error feedback."""


def grid_for(weights: Tensor, emphasis: Tensor, kind: Grid, clippings: Sequence[float]) -> Grid:
    """The grid of this kind that gives each range the least error, clipped or not."""
    low, high = weights.amin(1).clamp_max(0), weights.amax(1).clamp_min(0)
    best = kind.spanning(low, high)
    if not clippings:
        return best
    least, reach = _errors(best, weights, emphasis), torch.maximum(-low, high)
    for share in clippings:
        # Both ends shrink alike, or only the one that an outlier has stretched.
        capped = (low.maximum(-share * reach), high.minimum(share * reach))
        for ends in ((share * low, share * high), capped):
            grid = kind.spanning(*ends)
            errors = _errors(grid, weights, emphasis)
            best = best.with_table(torch.where((errors < least)[:, None], grid.table, best.table))
            least = torch.minimum(errors, least)
    return best


def _errors(levels: Levels, weights: Tensor, emphasis: Tensor) -> Tensor:
    return levels.rounder(-1, 1)(weights).sub_(weights).square_().mul_(emphasis).sum(1)


def codebooks_for(
    weights: Tensor,
    emphasis: Tensor,
    bits: int,
    widenings: Sequence[float],
    *,
    start: CodebookStart,
) -> list[Levels]:
    """Codebooks to try: k-means (Lloyd, 1982) and wider copies, quantiles, or an even grid."""
    real, count = emphasis > 0, 2**bits
    ordered = weights.masked_fill(~real, torch.inf).sort(1).values
    sizes = real.sum(1, keepdim=True)
    shares = (torch.arange(count, device=weights.device) + 0.5) / count
    quantiles = Codebook(bits, ordered.gather(1, (shares * sizes).long().minimum(sizes - 1)))
    ends = torch.linspace(0, 1, count, device=weights.device)
    even = Codebook(bits, ordered[:, :1].lerp(ordered.gather(1, sizes - 1), ends).sort(1).values)
    if start != "kmeans":
        return [quantiles if start == "quantile" else even]
    # Quantiles starve the tails and an even grid the middle, so k-means starts from both.
    one, other = (_lloyd(each, weights, emphasis) for each in (quantiles, even))
    better = _errors(one, weights, emphasis) <= _errors(other, weights, emphasis)
    best = one.with_table(torch.where(better.unsqueeze(1), one.table, other.table))
    return [best.with_table(best.table * factor) for factor in widenings]


def _lloyd(codebook: Codebook, weights: Tensor, emphasis: Tensor) -> Codebook:
    weighted, emphasis = (weights * emphasis).double(), emphasis.double()
    for _ in range(_LLOYD_ROUNDS):
        indices, empty = codebook.indices(weights), torch.zeros_like(codebook.table).double()
        mass, moment = (
            empty.scatter_add(1, indices, emphasis),
            empty.scatter_add(1, indices, weighted),
        )
        centres = torch.where(mass > 0, (moment / mass).float(), codebook.table)
        codebook = codebook.with_table(centres.sort(1).values)
    return codebook


@dataclass(frozen=True)
class Rounding:
    """The constraint that a layer's weights lie on 2^bits levels of a grid or a codebook."""

    bits: int
    settings: BitsSettings | CodebookSettings
    unsaturated: bool = False
    """Whether the integers must be small enough for any kernel to multiply by 8-bit inputs."""
    keeps_latent: bool = False
    """Whether to keep the values before rounding, from which fine-tuning starts."""
    column_scale: Tensor | None = None
    """What the layer's inputs are divided by. The weights are rounded times this."""
    is_centred: bool = False
    """Whether the grids must do without zero points."""

    @property
    def key(self) -> tuple[int, bool, bool]:
        return self.bits, self.unsaturated, self.column_scale is None

    @property
    def is_fine(self) -> bool:
        """Whether its error is so faint that neither clipping nor refitting is worth its time."""
        has_own_steps = self.settings.range == "channel" or self.settings.has_groups
        return self.bits == MAX_BITS and has_own_steps and isinstance(self.settings, BitsSettings)

    def impose(self, fit: LayerFit) -> tuple[Tensor, QuantisedWeights]:
        settings, shape = self.settings, fit.weight.shape
        row_scale = _safe(fit.norm_scale) if settings.fold_norms else None
        size, effort = settings.range_size(shape.numel(), shape[-1]), self._effort(fit)
        columns = None if self.column_scale is None else self.column_scale.to(fit.weight.device)
        if columns is not None:
            blocks = [(p, second / columns[p] / columns[p, None]) for p, second in fit.blocks]
            fit = replace(fit, blocks=blocks)
        feedback = [(part, ErrorFeedback(m)) for part, m in fit.blocks if settings.feedback]
        bound, rounded_to = torch.empty_like(fit.weight, dtype=torch.float32), list[Levels]()
        latent = torch.empty_like(bound) if self.keeps_latent else None

        def round_rows(rows: slice | Tensor, wanted: Tensor) -> Tensor:
            scale = 1.0 if row_scale is None else row_scale.view(len(bound), -1, 1)[:, rows]
            scale = scale if columns is None else scale * columns
            weights = wanted.float().reshape(len(bound), -1, shape[-1]) * scale
            piece = replace(fit, weight=weights, mask=_part(fit.mask, rows))
            levels, moved, rounded = self._quantise(piece, size, feedback, effort)
            bound[:, rows] = rounded = rounded / scale
            rounded_to.append(levels)
            if latent is not None:
                # A delay trains in float first, which should start from the float weights.
                latent[:, rows] = fit.weight[:, rows] if settings.delay else moved / scale
            return rounded

        places, has_own_rows = None, len(bound) == 1 and shape[-1] % size == 0
        if has_own_rows and feedback and fit.couplings is not None and not self.is_fine:
            places = round_in_turns(fit.weight[0], fit.couplings, round_rows)
        else:
            for rows in _pieces(fit.weight) if has_own_rows else [slice(None)]:
                round_rows(rows, fit.weight[:, rows])
        table = torch.cat([each.table for each in rounded_to])
        if places is not None:
            table = table.unflatten(0, (len(places), -1))[places].flatten(0, 1)
        return bound, self._attachment_type(
            target=fit.layer.name,
            levels=rounded_to[0].with_table(table),
            range_size=size,
            norm=None if row_scale is None else fit.layer.norm,
            row_scale=row_scale,
            delay=settings.delay,
            trains=settings.train if isinstance(settings, CodebookSettings) else "weights",
            latent=None if latent is None else latent.flatten(0, 1),
            column_scale=columns,
        )

    @property
    def _attachment_type(self) -> type[QuantisedWeights]:
        if isinstance(self.settings, CodebookSettings):
            return CodebookWeights
        return GroupWeights if self.settings.has_groups else GridWeights

    def _effort(self, fit: LayerFit) -> _Effort:
        if self.is_fine:
            return _Effort((), (1.0,), 0)
        is_coarse = self.bits <= _COARSE_BITS
        is_thorough = is_coarse and fit.thorough
        if self.settings.has_groups:
            narrowest = 1 - 1.2 * 0.5 ** (self.bits - 1)
            shares = torch.linspace(1, narrowest, _GROUP_CLIPPINGS + 1)[1:]
            return _Effort(shares.tolist(), (1.0,), int(is_thorough))
        clippings = torch.logspace(0, 1, _CLIPPINGS, base=_NARROWEST_CLIPPING).tolist()
        widenings = _WIDENINGS if is_coarse and fit.blocks and self.settings.feedback else (1.0,)
        if is_thorough and len(widenings) > 1 and fit.weight.numel() <= _LARGE_WEIGHTS:
            return _Effort(clippings, (*widenings, *_FURTHER_WIDENINGS), 2)
        return _Effort(clippings, widenings, int(is_thorough))

    def _quantise(
        self, fit: LayerFit, size: int, feedback: _Feedback, effort: _Effort
    ) -> tuple[Levels, Tensor, Tensor]:
        """The levels, the weights as moved before rounding, and the rounded weights."""
        candidates, steps = self._candidates(fit, size, feedback, effort), self.settings.layer_steps
        levels, moved = candidates[0], fit.weight
        if feedback:
            levels, moved = _with_feedback(candidates, size, fit, feedback, effort.sweeps)
        rounder = _rounder(levels, size, fit.mask)
        if steps and fit.blocks:
            moved = _tune(fit.weight, moved, rounder, fit.blocks, steps)
        if feedback and size == moved.shape[-1] and not self.is_fine:
            return _rescale(fit.weight, moved, rounder(moved), levels, fit)
        return levels, moved, rounder(moved)

    def _candidates(
        self, fit: LayerFit, size: int, feedback: _Feedback, effort: _Effort
    ) -> list[Levels]:
        settings, weights = self.settings, fit.weight
        emphasis = torch.ones_like(weights)
        if fit.blocks:
            costs = torch.cat([second.diagonal(dim1=1, dim2=2) for _, second in fit.blocks], 1)
            if feedback and settings.has_groups:
                costs = torch.cat([each.costs for _, each in feedback], 1)
            emphasis *= (costs.clamp_min(0) / costs.mean().clamp_min(1e-30)).unsqueeze(1) + 0.01
        ranges = in_ranges(weights, size), in_ranges(emphasis, size)
        if fit.mask is not None:
            counted = in_ranges(fit.mask, size)
            ranges[1].mul_(counted | ~counted.any(1, keepdim=True))
        if isinstance(settings, CodebookSettings):
            return codebooks_for(*ranges, self.bits, effort.widenings, start=settings.start)
        # Integer kernels take one step for each row, so smaller ranges never meet them.
        is_reduced = self.unsaturated and size % weights.shape[-1] == 0
        limit = UNSATURATED_LIMIT if is_reduced else INT8_LIMIT
        kind = Grid(self.bits, weights.new_empty(0, 2), limit, settings.has_groups, self.is_centred)
        best = grid_for(*ranges, kind, effort.clippings if settings.clip else ())
        widenings = effort.widenings if settings.clip else (1.0,)
        return [best.scaled(weights.new_tensor(factor)) for factor in widenings]


def _safe(scale: Tensor | None) -> Tensor | None:
    return None if scale is None else torch.where(scale.abs() < 1e-12, 1e-12, scale).float()


def _part(mask: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    return None if mask is None else mask[:, rows]


def _pieces(weights: Tensor) -> list[slice]:
    """Runs of rows. Rounding one at a time bounds the memory."""
    _, rows, columns = weights.shape
    step = max(_PIECE_WEIGHTS["cpu" if weights.is_cpu else "cuda"] // columns, _FEWEST_PIECE_ROWS)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _rounder(levels: Levels, size: int, mask: Tensor | None) -> Rounder:
    def rounded(weights: Tensor) -> Tensor:
        nearest = from_ranges(levels.nearest(in_ranges(weights, size)), weights.shape)
        return nearest if mask is None else nearest.where(mask, 0)

    return rounded


def _with_feedback(
    candidates: Sequence[Levels], size: int, fit: LayerFit, feedback: _Feedback, sweeps: int
) -> tuple[Levels, Tensor]:
    """Rounds to several sets of levels at once, as further rows, and keeps the best."""
    weights, (groups, rows, columns) = fit.weight, fit.weight.shape
    rounders = _column_rounders(candidates, size, fit)
    repeated = weights.repeat(1, len(candidates), 1)

    def tries(parts: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.cat(parts, 2).contiguous().split(rows, 1)

    def rounded(moved: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(candidates, moved, strict=True)
        return [_rounder(levels, size, fit.mask)(each) for levels, each in pairs]

    moved = tries([each.round(repeated[..., part], rounders[part]) for part, each in feedback])
    if sweeps:
        first = torch.cat(rounded(moved), 1)
        moved = tries(
            [
                each.reconsider(repeated[..., part], first[..., part], rounders[part], sweeps)
                for part, each in feedback
            ]
        )
    if len(candidates) == 1:
        return candidates[0], moved[0]
    errors = torch.stack([_output_errors(each - weights, fit.blocks) for each in rounded(moved)])
    if columns % size:  # Rows share ranges, so they have to agree.
        best = int(errors.sum((1, 2)).argmin())
        return candidates[best], moved[best]
    chosen = errors.flatten(1).argmin(0), torch.arange(groups * rows, device=weights.device)
    tables = torch.stack([each.table for each in candidates]).unflatten(1, (groups * rows, -1))
    levels = candidates[0].with_table(tables[chosen].flatten(0, 1))
    return levels, torch.stack(moved).flatten(1, 2)[chosen].view(weights.shape)


def _column_rounders(candidates: Sequence[Levels], size: int, fit: LayerFit) -> list[Rounder]:
    """For each column, what rounds it: as [group, 1, row], with each candidate's rows in turn."""
    (groups, rows, columns), count = fit.weight.shape, len(candidates[0].table)
    table = torch.cat([each.table for each in candidates])
    starts = torch.arange(groups * rows, device=table.device).view(groups, rows) * columns
    starts = torch.cat([starts + index * count * size for index in range(len(candidates))], 1)

    def rounder_at(column: int) -> Rounder:
        own = table.index_select(0, ((starts + column) // size).flatten())
        return candidates[0].with_table(own).rounder(groups, 1, -1)

    if columns % size == 0 or size % columns == 0:
        shared = cache(rounder_at)
        rounders = [shared(column - column % size) for column in range(columns)]
    else:  # Every column has other ranges, whose levels are looked up only when it is rounded.
        rounders = [partial(_rounded_by, rounder_at, column) for column in range(columns)]
    if fit.mask is None:
        return rounders
    masks = fit.mask.mT.repeat(1, 1, len(candidates)).split(1, 1)
    return [partial(_masked, *pair) for pair in zip(rounders, masks, strict=True)]


def _rounded_by(rounder_at: Callable[[int], Rounder], column: int, weights: Tensor) -> Tensor:
    return rounder_at(column)(weights)


def _masked(rounder: Rounder, mask: Tensor, weights: Tensor) -> Tensor:
    return rounder(weights).mul_(mask)


def _products(first: Tensor, second: Tensor, blocks: Blocks) -> Tensor:
    """For each row, the mean product of the outputs that two sets of weights give."""
    parts = [((first[..., part] @ moments) * second[..., part]).sum(2) for part, moments in blocks]
    return torch.stack(parts).sum(0)


def _output_errors(difference: Tensor, blocks: Blocks) -> Tensor:
    return _products(difference, difference, blocks)


def _rescale(
    weights: Tensor, moved: Tensor, rounded: Tensor, levels: Levels, fit: LayerFit
) -> tuple[Levels, Tensor, Tensor]:
    """With its indices settled, each row takes the scale that fits its outputs best."""
    factors = _products(rounded, weights, fit.blocks) / _products(rounded, rounded, fit.blocks)
    factors = factors.nan_to_num(1.0, 1.0, 1.0).clamp(0.8, 1.25)
    scaled = levels.scaled(factors.flatten())
    rounded = scaled.values(levels.indices(rounded.flatten(0, 1))).view(weights.shape)
    rounded = rounded if fit.mask is None else rounded.where(fit.mask, 0)
    moved = moved * factors.unsqueeze(2)
    # The new step is itself rounded, which can tip a weight on a border over it.
    agrees = _rounder(scaled, weights.shape[-1], fit.mask)(moved) == rounded
    return scaled, torch.where(agrees, moved, rounded), rounded


def _tune(weights: Tensor, moved: Tensor, rounder: Rounder, blocks: Blocks, steps: int) -> Tensor:
    """Straight-through steps on the error of the layer's outputs. Each row keeps its best."""
    best, difference = moved, rounder(moved) - weights
    least = _output_errors(difference, blocks)
    rate = _TUNING_RATE * (rounder(moved) - moved).abs().mean(2, keepdim=True)
    for _ in range(steps):
        gradient = torch.cat([difference[..., part] @ second for part, second in blocks], 2)
        moved = moved - rate * gradient / gradient.abs().mean(2, keepdim=True).clamp_min(1e-30)
        difference = rounder(moved) - weights
        errors = _output_errors(difference, blocks)
        best = torch.where((errors < least).unsqueeze(2), moved, best)
        least = torch.minimum(errors, least)
    return best
