"""Refits layers that lost inputs, and finds factors, from stored moments and no data."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.memory import cache_bytes
from automl.models.edits import Factorised
from automl.repair.candidate import Blocks, Candidate
from automl.repair.least_squares import regression_factor, select_columns, shift_outputs, solved
from automl.repair.low_rank import OutputBasis, WeightedLayer


class _Refit(NamedTuple):
    """A layer's new weights for the inputs that it keeps, and what to add to its bias.

    It covers all of the original's outputs, so that it can be reused whichever of them are cut.
    """

    weight: Tensor
    """[output, kept column]"""
    offsets: Tensor
    """[output]"""


class CachedRepair:
    """Refits each layer that lost input channels, so that the inputs it keeps do their work too.

    This is the reconstruction step of channel pruning (He et al., 2017). It is solved from the
    covariances that calibration stored, and runs no samples. It ignores the errors of earlier
    layers, so one solution serves every candidate that keeps the same inputs.

    A factorised layer gets the best factors of that solution. They are found once for all ranks.
    """

    def __init__(self, original: nn.Module, layers: Sequence[Layer], statistics: Statistics):
        self._original, self._statistics = original, statistics
        self._layers = [layer for layer in layers if layer.statistics_key in statistics]
        self._cache = LRUCache[tuple[str, bytes], _Refit](cache_bytes("refits"), _size_of)
        self._bases = LRUCache[tuple[str, bytes, bytes], OutputBasis](
            cache_bytes("bases"), _size_of
        )

    def release(self) -> None:
        """Forgets the solved layers."""
        self._cache.clear()
        self._bases.clear()

    @torch.no_grad()
    def repair(self, candidate: Candidate) -> None:
        for layer in self._layers:
            if not (parts := candidate.parts_of(layer)):
                continue
            inputs = candidate.kept.get((parts[0].weight_name, layer.input_dim))
            outputs = candidate.kept.get((parts[-1].weight_name, layer.output_dim))
            if inputs is None and len(parts) == 1:
                continue
            weight, offsets = self._refit(layer, inputs)
            if outputs is not None:
                weight, offsets = weight[outputs], offsets[outputs]
            module = candidate.model.get_submodule(layer.name)
            if isinstance(module, Factorised):
                offsets = offsets + self._factorise(layer, module, weight, inputs, outputs)
            else:
                target = layer.by_output(module.get_parameter("weight"))
                target.copy_(weight.view(target.shape))
            shift_outputs(candidate.model, parts[-1], offsets)

    def _factorise(
        self,
        layer: Layer,
        module: Factorised,
        weight: Tensor,
        inputs: Tensor | None,
        outputs: Tensor | None,
    ) -> Tensor:
        """Sets the factors, and returns the mean of what they leave out of each output."""
        measured, rank = self._statistics[layer.name], len(module.first.weight)
        weight = weight.view(len(weight), -1, *layer.weight_shape[2:])
        stays = _kept_columns(layer, inputs, weight.device)
        key = (layer.name, _as_key(inputs), _as_key(outputs))
        basis = self._bases.get(key)
        if basis is None or basis.most < rank:
            blocks = _kept_blocks(measured.moments.blocks(layer.has_intercept), stays)
            importance = measured.importance if outputs is None else measured.importance[outputs]
            basis = WeightedLayer(weight, blocks, importance).basis(at_least=rank)
            if _size_of(basis) <= self._bases.maxsize:
                self._bases[key] = basis
        module.set_factors(*basis.factors(weight, rank))
        return (weight - module.weight).flatten(1) @ measured.moments.mean[0, stays]

    def _refit(self, layer: Layer, inputs: Tensor | None) -> _Refit:
        if inputs is None:
            whole = self._original.get_parameter(layer.weight_name).flatten(1)
            return _Refit(whole, whole.new_zeros(len(whole)))
        key = (layer.name, _as_key(inputs))
        refit = self._cache.get(key) or self._solve(layer, inputs)
        if _size_of(refit) <= self._cache.maxsize:
            self._cache[key] = refit
        return refit

    def _solve(self, layer: Layer, inputs: Tensor) -> _Refit:
        """Predicts the lost inputs from the kept ones, and moves their weights accordingly."""
        moments = self._statistics[layer.statistics_key].moments
        original = layer.by_output(self._original.get_parameter(layer.weight_name))
        original = original.flatten(1).unflatten(0, (layer.groups, -1))
        stays = _kept_columns(layer, inputs, inputs.device)
        weight = original * stays
        for columns, second in moments.blocks(layer.has_intercept):
            kept = stays[columns].nonzero().flatten()
            if 0 < len(kept) < second.shape[-1]:
                rows, gone = second.index_select(1, kept), (~stays[columns]).nonzero().flatten()
                missing = select_columns(original, gone + columns.start)
                lost = select_columns(rows, gone) @ missing.mT
                change = solved(regression_factor(select_columns(rows, kept)), lost)
                weight[:, :, kept + columns.start] += change.mT
        offsets = ((original - weight) * moments.mean.unsqueeze(1)).sum(2)
        return _Refit(
            select_columns(weight, stays.nonzero().flatten()).flatten(0, 1), offsets.flatten()
        )


def _kept_columns(layer: Layer, inputs: Tensor | None, device: torch.device) -> Tensor:
    channels = torch.arange(layer.weight_shape[layer.input_dim], device=device)
    stays = torch.isin(channels, channels if inputs is None else inputs)
    return stays.repeat_interleave(layer.kernel)


def _kept_blocks(blocks: Blocks, stays: Tensor) -> list[Tensor]:
    parts = ((second, stays[columns].nonzero().flatten()) for columns, second in blocks)
    return [
        second if len(kept) == second.shape[-1] else select_columns(second[:, kept], kept)
        for second, kept in parts
        if len(kept)
    ]


def _as_key(indices: Tensor | None) -> bytes:
    return b"" if indices is None else indices.cpu().numpy().tobytes()


def _size_of(tensors: _Refit | OutputBasis) -> int:
    return sum(each.nbytes for each in tensors)
