"""Calibration statistics: each layer's input moments, and how much its outputs matter."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from automl.analysis.blocks import (
    Block,
    find_blocks,
    joined_blocks,
    run_between,
)
from automl.analysis.calls import (
    FirstReaders,
    LayerCall,
    sample_positions,
)
from automl.analysis.expert_rows import BlockRows, with_shared_importance
from automl.analysis.importance import Collector, measure_importance
from automl.analysis.layers import Layer
from automl.analysis.padding import real_tokens
from automl.analysis.triangles import ROUNDED_SAVING, Triangles
from automl.data.batch import Batch
from automl.task.objective import Objective

BLOCK_COLUMNS = 4608
"""Inputs wider than this (512 channels of a 3x3 kernel) keep block-diagonal moments."""

_STATISTICS_BYTES = 2**30
"""Larger moments are measured a block at a time and rounded, and narrowed until they fit."""
_NARROWEST_COLUMNS = 256
_ROWS_PER_WIDE_COLUMN = 4
"""With fewer rows, the widest blocks are halved: what they would add is mostly noise."""
_SHRINKAGE = 0.3
"""Of the covariances towards their diagonal, with as many rows as columns."""
_TOKEN_SHRINKAGE = 3
"""The same for a language model's. A text's tokens are alike, and other texts differ from these."""
_AMPLE_ROWS = 8
_BORROWED_ROWS = 0.1
"""Both for each column. An expert with fewer runs on its block's rows, which count as so many."""
_EXPERT_RIDGE = 2
"""In mean variances, for an expert with no rows. It halves with a row for each column."""
_EVEN_SHARE = 0.3
"""Of weighted moments, the share in which all tokens count alike, as gradients are noisy."""
_PANEL = 384


@dataclass(frozen=True)
class Moments:
    """The mean and covariance of a layer's input patches, with a column for each input tap."""

    mean: Tensor
    """[group, column]"""
    covariances: Sequence[Tensor]
    """[group, column, column] for each block of consecutive columns."""

    def blocks(self, centred: bool) -> list[tuple[slice, Tensor]]:
        """Each block's columns and second moments, about the mean or about zero."""
        blocks, start = [], 0
        for covariance in self.covariances:
            columns = slice(start, start + covariance.shape[-1])
            mean = self.mean[:, columns]
            second = covariance if centred else covariance + mean.unsqueeze(2) * mean.unsqueeze(1)
            blocks.append((columns, second))
            start = columns.stop
        return blocks


@dataclass(frozen=True)
class LayerStatistics:
    """A layer's input moments, and the diagonal of the Fisher information of its outputs."""

    moments: Moments
    importance: Tensor
    """For each output, the divergence that a unit of squared error in it causes."""
    couplings: Tensor | None = None
    """[block, output, output], in a language model's blocks: that information for pairs of
    neighbouring outputs, up to a factor."""


Statistics = Mapping[str, LayerStatistics]
"""By `Layer.statistics_key`. Layers that read the same patches hold the same `Moments`.

A linear layer whose weight is also read elsewhere, as a tied head's is, must not be refitted. It is
under `{name}:tied`, where only those who ask for it find it.
"""


def column_blocks(columns: int, kernel: int, widest: int | None = None) -> list[slice]:
    """Nearly equal blocks of whole channels."""
    channels, count = columns // kernel, math.ceil(columns / (widest or BLOCK_COLUMNS))
    step = math.ceil(channels / count) * kernel
    return [slice(start, min(start + step, columns)) for start in range(0, columns, step)]


def rows_wanted(layer: Layer, per_column: int = 48) -> int:
    """Enough patches to fit the layer's weights; more cost time and change nothing."""
    if layer.kind == "depthwise":
        return per_column * 40
    return per_column * min(max(layer.columns, 160), 680)


class _MomentSums:
    def __init__(
        self, first: Tensor, blocks: Sequence[slice], shrink: Callable[[Tensor, float], None]
    ) -> None:
        self._shrink = shrink
        # Sums are taken about the first batch's mean, which keeps them exact enough in float32.
        self._origin = first.mean(1, keepdim=True)
        self._blocks = blocks
        widths = [block.stop - block.start for block in self._blocks]
        self._products = [first.new_zeros(len(first), width, width) for width in widths]
        self._total = torch.zeros_like(self._origin[:, 0])
        self._count, self.width = 0.0, max(widths)

    @property
    def is_ample(self) -> bool:
        return self._count >= _AMPLE_ROWS * self.width

    def add(self, patches: Tensor, worth: Tensor | float = 1.0) -> None:
        """Overwrites the patches. Each counts as `worth` rows, which may be a number for each."""
        shifted = patches.sub_(self._origin)
        worths = torch.as_tensor(worth, device=patches.device).expand(shifted.shape[1])
        self._count += float(worths.sum()) if isinstance(worth, Tensor) else worth * len(worths)
        self._total += worths @ shifted if isinstance(worth, Tensor) else worth * shifted.sum(1)
        if isinstance(worth, Tensor) or worth != 1:
            shifted.mul_(worths.sqrt().unsqueeze(1))
        for block, product in zip(self._blocks, self._products, strict=True):
            columns = shifted[..., block]
            for start, stop in _panels(product.shape[-1]):
                product[:, start:stop, :stop].baddbmm_(
                    columns[..., start:stop].mT, columns[..., :stop]
                )

    def finish(self) -> Moments:
        """The sums are turned into moments in place."""
        drift = self._total / self._count
        for block, product in zip(self._blocks, self._products, strict=True):
            for start, stop in _panels(product.shape[-1]):
                product[:, :start, start:stop] = product[:, start:stop, :start].mT
            product.div_(self._count).addcmul_(
                drift[:, block, None], drift[:, None, block], value=-1
            )
            self._shrink(product, self._count)
        return Moments(self._origin[:, 0] + drift, tuple(self._products))


def _shrink(covariances: Tensor, rows: float) -> None:
    """Weakens, in place, the correlations that so few rows may show by chance.

    A classifier's head often has more inputs than there are samples. On those samples some of its
    inputs then predict the others exactly, and removing them would seem to cost nothing.
    """
    _to_diagonal(covariances, min(_SHRINKAGE * (covariances.shape[-1] / rows) ** 2, 1.0))


def _shrink_tokens(covariances: Tensor, rows: float) -> None:
    """Error feedback would move errors into what these texts happen not to vary in."""
    _to_diagonal(covariances, _TOKEN_SHRINKAGE * covariances.shape[-1] / rows)


def _to_diagonal(covariances: Tensor, strength: float) -> None:
    covariances.div_(1 + strength).diagonal(dim1=1, dim2=2).mul_(1 + strength)


def _shrink_to_sphere(covariances: Tensor, rows: float) -> None:
    """Moves covariances, in place, towards equal and independent inputs (Ledoit and Wolf, 2004).

    An expert's hidden units fire on few tokens, so not even their variances can be trusted. One
    that the samples left silent would be given the others' rounding errors.
    """
    width, variances = covariances.shape[-1], covariances.diagonal(dim1=1, dim2=2)
    ridge = _EXPERT_RIDGE * width / (rows + width)
    variances.add_(ridge * variances.mean(1, keepdim=True))
    covariances.div_(1 + ridge)


def _panels(width: int) -> list[tuple[int, int]]:
    """A wide product is symmetric, so only the panels of its lower half are worth computing."""
    step = width if width <= 2 * _PANEL else _PANEL
    return [(start, start + step) for start in range(0, width, step)]


class _AllSeen(BaseException):
    """Ends a pass after its last measured layer, whose outputs may be a whole vocabulary's."""


class _MomentCollector(Collector):
    """The moments of one block's layers. `widest` is for other layers, and for experts."""

    def __init__(
        self, model: nn.Module, block: Block, batches: Sequence[Batch], widest: Sequence[int]
    ) -> None:
        super().__init__(model, block.layers)
        self._model, self._batches, self._samples = model, len(batches), sum(map(len, batches))
        measured = list(filter(self.sees, block.layers))
        self._last, self._is_borrowing = measured[-1] if measured else None, False
        self._block, self._widest = block, widest
        self._ends_early = block.stop is None and all(layer.calls == 1 for layer in measured)
        self._readers, self._calls = FirstReaders(), 0
        self.sums: dict[str, _MomentSums] = {}
        self.first_readers: dict[str, str] = {}
        self.harms: dict[str, Tensor] = {}
        """For the layers whose rows are weighted, those of the positions that are to come."""

    def measure(self, batch: Batch, carried: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns what the batch carries into the next block."""
        self._readers, (start, stop) = FirstReaders(), (self._block.start, self._block.stop)
        with suppress(_AllSeen), self:
            carried = run_between(self._model, batch.inputs, start, carried, stop)
        return carried if stop else ()

    def borrow(self, rows: BlockRows) -> None:
        """Shrinks the moments of experts with few rows towards those that their block's give."""
        self._is_borrowing, self._ends_early, self._batches, self.tokens = True, False, 1, None
        short = (
            layer.expert
            for layer in self._layers.values()
            if not (own := self.sums.get(self.first_readers.get(layer.name, "")))
            or not own.is_ample
        )
        for expert in list(dict.fromkeys(filter(None, short))):
            with self:
                rows.run(expert)

    def on_layer(self, call: LayerCall) -> Tensor:
        if not call.position_count:  # An expert that no token reached.
            return call.run()
        self._calls += 1
        layer = call.layer
        if layer.name in self.harms:
            self._add_weighted(call)
        elif self.first_readers.setdefault(layer.name, self._readers.of(call)) == layer.name:
            wanted = math.ceil(rows_wanted(layer) / self._batches)
            patches = call.patches(sample_positions(call, wanted, seed=self._calls))
            if layer.name not in self.sums:
                shrink = _shrink_to_sphere if layer.expert else _shrink
                self.sums[layer.name] = _MomentSums(patches, self._blocks(layer), shrink)
            sums = self.sums[layer.name]
            borrowed = _BORROWED_ROWS * sums.width / patches.shape[1]
            sums.add(patches, borrowed if self._is_borrowing else 1.0)
            del patches
        if self._ends_early and layer is self._last and not layer.expert:
            raise _AllSeen
        return call.run()

    def _add_weighted(self, call: LayerCall) -> None:
        """Each token counts by the harm of an error in its outputs (Kim et al., 2025).

        The first token has huge inputs that matter little, and would decide how all are rounded.
        """
        name, count = call.layer.name, call.position_count
        harms, self.harms[name] = self.harms[name][:count], self.harms[name][count:]
        patches = call.patches(positions := sample_positions(call, count, seed=0))
        if name not in self.sums:
            self.first_readers[name] = name
            self.sums[name] = _MomentSums(patches, self._blocks(call.layer), _shrink_tokens)
        harms, energies = harms[positions], torch.linalg.vector_norm(patches[0], dim=1).square()
        even = (harms @ energies / energies.sum().clamp_min(1e-30)).clamp(1e-6, 1)
        self.sums[name].add(patches, harms.lerp(even, _EVEN_SHARE))

    def _blocks(self, layer: Layer) -> list[slice]:
        is_scarce = self._samples * layer.positions < _ROWS_PER_WIDE_COLUMN * layer.columns
        widest = self._widest[bool(layer.expert)]
        widest = min(widest, BLOCK_COLUMNS // 2) if is_scarce else widest
        return column_blocks(layer.columns, layer.kernel, widest)


def _moment_bytes(layers: Sequence[Layer], widest: int = BLOCK_COLUMNS) -> float:
    measured = filter(Collector.sees, layers)
    return sum(4 * e.groups * e.columns**2 / math.ceil(e.columns / widest) for e in measured)


def _widest_blocks(layers: Sequence[Layer], room: int) -> list[int]:
    """Experts have their own room, as they would leave the other layers only narrow blocks."""
    found = []
    for own in ([e for e in layers if bool(e.expert) == are_experts] for are_experts in (0, 1)):
        widest = BLOCK_COLUMNS
        while widest // 2 >= _NARROWEST_COLUMNS and _moment_bytes(own, widest) > room:
            widest //= 2
        found.append(widest)
    return found


def collect_statistics(
    model: nn.Module, layers: Sequence[Layer], objective: Objective | None, batches: Sequence[Batch]
) -> Statistics:
    """Measures every repairable layer on the calibration batches. Labels are not needed.

    Without an objective there is no backward pass, and all outputs are equally important.
    """
    padded = next((batch for batch in batches if batch.token_mask is not None), None)
    skips = padded is not None and real_tokens(model, layers, padded) is not None
    importance, harms, couplings = (
        measure_importance(model, layers, objective, batches, skips) if objective else ({}, {}, {})
    )
    importance = with_shared_importance(importance, layers)
    moments, statistics = _moments(model, layers, batches, harms, skips), {}
    for layer in layers:
        if own := moments.get(layer.name):
            unreached = own.mean.new_ones(layer.weight_shape[layer.output_dim])
            found = LayerStatistics(
                own, importance.get(layer.name, unreached), couplings.get(layer.name)
            )
            statistics[layer.statistics_key if layer.repairable else f"{layer.name}:tied"] = found
    return statistics


@torch.no_grad()
def _moments(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Sequence[Batch],
    harms: dict[str, Tensor],
    skips_padding: bool,
) -> dict[str, Moments]:
    """By layer. Sums are several times as large as what is kept of them, so few exist at once."""
    blocks = [Block(None, None, tuple(layers), 1)]
    if _moment_bytes(layers) > _STATISTICS_BYTES and all(e.calls == 1 or e.expert for e in layers):
        blocks = find_blocks(model, layers, batches[0])
    is_rounded = len(blocks) > 1
    widest = _widest_blocks(layers, _STATISTICS_BYTES * (ROUNDED_SAVING if is_rounded else 1))
    carried: list[Sequence[Tensor]] = [()] * len(batches)
    found = {}
    for block in joined_blocks(blocks, _STATISTICS_BYTES // ROUNDED_SAVING, _moment_bytes):
        collector = _MomentCollector(model, block, batches, widest)
        collector.harms, rows = harms, BlockRows(model, block.layers)
        with rows.recording():
            for number, batch in enumerate(batches):
                collector.tokens = batch.token_mask if skips_padding else None
                carried[number] = collector.measure(batch, carried[number])
        collector.borrow(rows)
        for name in list(collector.sums):
            found[name] = own = collector.sums.pop(name).finish()
            if is_rounded:
                found[name] = replace(own, covariances=Triangles.rounded(own.covariances))
        found |= {name: found[first] for name, first in collector.first_readers.items()}
    return found
