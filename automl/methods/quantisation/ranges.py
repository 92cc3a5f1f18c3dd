"""The range of each quantised activation: at each width, the one of least harm downstream."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.config.methods import MAX_BITS, MIN_BITS
from automl.data.batch import Batch, run_model
from automl.methods.quantisation.levels import INT8_LIMIT
from automl.methods.quantisation.sites import Outlet, Site
from automl.repair.least_squares import norm_scale

_SAMPLES = 256
_BATCH = 32
_VALUES = 2**20
"""Of one site, over all the samples. Its extremes are taken from all its values."""
_BINS = 2048
_CLIPPINGS = 48
_NARROWEST_CLIPPING = 0.02


class Emphasis(NamedTuple):
    """What a unit of squared error does in each of an activation's channels, along this axis."""

    harms: Tensor
    axis: int
    is_gated: bool = False
    """Whether the harms are means that include what a ReLU stops, so that the rest bear more."""


@torch.no_grad()
def site_emphases(
    model: nn.Module, layers: Sequence[Layer], outlets: Sequence[Outlet], statistics: Statistics
) -> dict[str, Emphasis]:
    """For these layers' inputs and outlets, from the importance of the layers' outputs."""
    inputs, results = dict[str, Emphasis](), dict[str, Emphasis]()
    for layer in (each for each in layers if each.name in statistics):
        importance, axis = statistics[layer.name].importance, -1 if layer.kind == "linear" else 1
        weight = model.get_parameter(layer.weight_name).to(importance)
        gains = weight.square().reshape(*weight.shape[:2], -1).sum(2) * importance[:, None]
        by_input = gains.unflatten(0, (layer.groups, -1)).sum(1).flatten()
        if (scale := norm_scale(model, layer)) is not None:
            importance = importance / scale.to(importance).square().clamp_min(1e-30)
        inputs[layer.name], results[layer.name] = (
            Emphasis(by_input, axis),
            Emphasis(importance, axis),
        )
    emphases = {f"{name}:input": each for name, each in inputs.items()}
    firsts: dict[Site, Outlet] = {}
    for outlet in (each for each in outlets if each.layer in results):
        firsts.setdefault(outlet.site, outlet)
    for outlet in firsts.values():
        harms, axis, _ = results[outlet.layer]
        for reader in outlet.feeds if outlet.is_shortcut else ():
            if reader in inputs and inputs[reader].harms.shape == harms.shape:
                harms = harms + inputs[reader].harms
        emphases[outlet.site.name] = Emphasis(harms, axis, is_gated=not outlet.is_shortcut)
        if outlet.pooled:
            emphases.setdefault(outlet.pooled.name, Emphasis(harms, axis))
    return emphases


@torch.no_grad()
def measure_ranges(
    model: nn.Module,
    sites: Iterable[Site],
    samples: Batch,
    emphases: Mapping[str, Emphasis],
    *,
    symmetric: bool = False,
) -> dict[str, Tensor]:
    """For each site, a row of [step, zero point, squared error] for every width from 0 to 8.

    The error is a mean in which each channel counts as much as `emphases` says, or all alike.
    """
    histograms: dict[Site, list[tuple[Tensor, Tensor]]] = {}
    batches = samples.slice(0, _SAMPLES).chunks(_BATCH)

    def record(site: Site, module: nn.Module, args: Any, output: Any = None) -> None:
        values = args[0] if site.side == "input" else output
        histogram = _histogram(values, site, emphases.get(site.name), _VALUES / len(batches))
        histograms.setdefault(site, []).append(histogram)

    with ExitStack() as hooks:
        for site in sites:
            module, is_input = model.get_submodule(site.module), site.side == "input"
            register = (
                module.register_forward_pre_hook if is_input else module.register_forward_hook
            )
            hooks.enter_context(register(partial(record, site)))
        for batch in batches:
            run_model(model, batch.inputs)
    return {
        site.name: _best_ranges(*_merged(parts), site, symmetric)
        for site, parts in histograms.items()
    }


def _histogram(
    values: Tensor, site: Site, emphasis: Emphasis | None, count: float
) -> tuple[Tensor, Tensor]:
    """Values from the least to the greatest, and the share of the harm that lies at each."""
    low, high = min(float(values.amin()), 0.0), max(float(values.amax()), 1e-8)
    low = max(low, site.floor)
    axis = emphasis.axis if emphasis else min(1, values.ndim - 1)
    rows = values.movedim(axis, -1).reshape(-1, values.shape[axis])
    if (share := count / rows.numel()) < 1:
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        rows = rows[order[: math.ceil(share * len(rows))].to(rows.device)]
    rows, harms = rows.float().cpu(), torch.ones(rows.shape[1])
    if emphasis and len(emphasis.harms) == len(harms) and emphasis.harms.sum() > 0:
        harms = (emphasis.harms / emphasis.harms.mean()).float().cpu()
    # Exact zeros, which a ReLU makes in bulk, cost nothing on any grid.
    is_live = (rows != 0) & (rows > site.floor)
    if emphasis and emphasis.is_gated:
        harms = harms * len(rows) / is_live.sum(0).clamp_min(1)
    weights = is_live * harms
    return _binned(rows.flatten(), weights.flatten() / rows.numel(), low, high)


def _binned(values: Tensor, weights: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    bins = (values - low).mul_((_BINS - 1) / (high - low)).round_().clamp_(0, _BINS - 1).int()
    return torch.linspace(low, high, _BINS), torch.bincount(bins, weights, _BINS).float()


def _merged(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    values, shares = map(torch.cat, zip(*parts, strict=True))
    return _binned(values, shares / len(parts), float(values[::_BINS].min()), float(values.max()))


def _best_ranges(values: Tensor, shares: Tensor, site: Site, symmetric: bool) -> Tensor:
    reaches = values.abs().max() * torch.logspace(0, 1, _CLIPPINGS, base=_NARROWEST_CLIPPING)
    lows, highs = values.min().maximum(-reaches)[:, None], values.max().minimum(reaches)[:, None]
    # All that lies below a floor is rounded to the lowest level, which must then not be above it.
    keeps_floor = values.min() <= site.floor < 0
    lows = torch.full_like(lows, site.floor) if keeps_floor else lows
    table = torch.zeros(MAX_BITS + 1, 3)
    for bits in range(MIN_BITS, MAX_BITS + 1):
        steps = (highs - lows) / (2**bits - 1)
        zeros = (-lows / steps).ceil() if keeps_floor else (-lows / steps).round()
        if symmetric and bits == MAX_BITS:
            steps = torch.maximum(-lows, highs) / INT8_LIMIT
            zeros = torch.full_like(zeros, INT8_LIMIT + 1)
        clipped = values.clamp(-zeros * steps, (2**bits - 1 - zeros) * steps) - values
        errors = (clipped.square() + (clipped == 0) * steps.square() / 12) @ shares
        best = errors.argmin()
        table[bits] = torch.stack([steps[best, 0], zeros[best, 0], errors[best]])
    return table
