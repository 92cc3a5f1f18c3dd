"""Smoothing for dynamic int8: an input's loud channels are divided, and their weights multiplied.

This is SmoothQuant (Xiao et al., 2023), with each input's strength chosen by the divergence that
the rounding of that input and of its layers' weights is expected to cause.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.calls import LayerInterceptor
from automl.analysis.layers import Layer
from automl.analysis.padding import real_tokens
from automl.analysis.statistics import Statistics
from automl.config.methods import MAX_BITS
from automl.data.batch import Batch, run_model
from automl.methods.quantisation.ranges import Emphasis

SCALES = "{}:scales"
"""Among the method's stats: what each of a layer's input channels is divided by."""
SCALES_DTYPE = torch.bfloat16
_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_SAMPLES, _BATCH = 32, 16
_LEAST_GAIN = 0.5
"""Dividing takes time. For each value, it must save this share of the mean value's error."""


class _Option(NamedTuple):
    """One way to smooth an input, and the divergences that rounding it and the weights causes."""

    scales: Tensor
    of_input: float
    of_weights: float

    @property
    def error(self) -> float:
        return self.of_input + self.of_weights


@torch.no_grad()
def measure_smoothing(
    model: nn.Module,
    layers: Sequence[Layer],
    statistics: Statistics,
    samples: Batch,
    emphases: Mapping[str, Emphasis],
    limit: int,
) -> dict[str, Tensor]:
    """The scales of the layers that gain by them, and all inputs' errors as in `measure_ranges`.

    `limit` is the weights' greatest integer.
    """
    extremes, readers = _extremes(model, layers, samples), defaultdict[int, list[Layer]](list)
    for layer in (each for each in layers if each.name in statistics and each.kind == "linear"):
        # Layers that read one input share its scales, so that it is rounded once.
        readers[id(statistics[layer.name].moments)].append(layer)
    groups = list(readers.values())
    options = [_options(model, g, statistics, extremes[g[0].name], emphases, limit) for g in groups]
    best = [min(own, key=lambda each: each.error) for own in options]
    values = [group[0].columns * group[0].positions for group in groups]
    least = _LEAST_GAIN * sum(each.error for each in best) / max(sum(values), 1)
    stats: dict[str, Tensor] = {}
    for group, own, chosen, count in zip(groups, options, best, values, strict=True):
        if own[0].error - chosen.error > least * count:
            stats |= {SCALES.format(layer.name): chosen.scales.clone() for layer in group}
    for layer in layers:
        name, (lows, highs) = f"{layer.name}:input", extremes[layer.name]
        scales = stats.get(SCALES.format(layer.name), torch.ones_like(lows[0]))
        harms = emphases[name].harms if name in emphases else torch.ones_like(scales)
        noise = _noise(lows, highs, scales, harms) / max(float(harms.sum()), 1e-30)
        stats[name] = torch.zeros(MAX_BITS + 1, 3)
        stats[name][:, 2] = noise * 4.0 ** torch.arange(MAX_BITS, -1, -1)
    return stats


def _extremes(
    model: nn.Module, layers: Sequence[Layer], samples: Batch
) -> dict[str, tuple[Tensor, Tensor]]:
    """The least and greatest of each layer's inputs, as [sample, channel], without padding."""
    seen = defaultdict[str, list[Tensor]](list)
    skips_padding = real_tokens(model, layers, samples) is not None

    def record(name: str, module: nn.Module, args: Any) -> None:
        values, mask = args[0].float(), batch.token_mask
        values = values.movedim(-3, -1) if isinstance(module, nn.Conv2d) else values
        if mask is not None and values.shape[:-1] == mask.shape:
            values = values * mask.unsqueeze(2)
        count = len(batch) if values.shape[:-1][:1] == (len(batch),) else 1
        values = values.reshape(count, -1, values.shape[-1])
        if values.numel():
            seen[name].append(
                torch.stack([values.amin(1).clamp_max(0), values.amax(1).clamp_min(0)])
            )

    with ExitStack() as hooks:
        for layer in layers:
            module = model.get_submodule(layer.name)
            hooks.enter_context(module.register_forward_pre_hook(partial(record, layer.name)))
        for batch in samples.slice(0, _SAMPLES).chunks(_BATCH):
            with LayerInterceptor(model, layers, batch.token_mask if skips_padding else None):
                run_model(model, batch.inputs)
    found = {
        e.name: torch.cat(seen[e.name] or [torch.zeros(2, 1, e.weight_shape[1])], 1) for e in layers
    }
    return {name: (both[0], both[1]) for name, both in found.items()}


def _noise(lows: Tensor, highs: Tensor, scales: Tensor, harms: Tensor) -> float:
    """The divergence from rounding each sample to 8 bits over its own range."""
    steps = ((highs / scales).amax(1) - (lows / scales).amin(1)) / (2**MAX_BITS - 1)
    return float(steps.square().mean() / 12 * (harms.to(scales) @ scales.square()))


def _options(
    model: nn.Module,
    readers: Sequence[Layer],
    statistics: Statistics,
    extremes: tuple[Tensor, Tensor],
    emphases: Mapping[str, Emphasis],
    limit: int,
) -> list[_Option]:
    """One for each strength. The first leaves the input as it is."""
    (lows, highs), moments = extremes, statistics[readers[0].name].moments
    reaches = torch.maximum(-lows, highs).amax(0)
    # Quiet channels are not raised, as other samples may find them loud.
    loudness = (reaches / reaches.median().clamp_min(1e-3 * reaches.max() + 1e-30)).clamp_min(1)
    variances = torch.cat([each[0].diagonal() for each in moments.covariances]).to(lows)
    harms = torch.stack([emphases[f"{each.name}:input"].harms for each in readers]).sum(0)
    sizes = torch.cat([model.get_parameter(each.weight_name).to(lows).abs() for each in readers])
    importance = torch.cat([statistics[each.name].importance for each in readers]).to(lows)
    options = []
    for strength in _STRENGTHS:
        scales = (loudness**strength).to(SCALES_DTYPE).float()
        steps = (sizes * scales).amax(1) / limit
        of_weights = float(importance @ steps.square() / 12 * (variances / scales.square()).sum())
        options.append(_Option(scales, _noise(lows, highs, scales, harms), of_weights))
    return options
