"""Equalising a language model before it is rounded, as in AWQ (Lin et al., 2024).

Weights that share a step should matter alike. So the columns of loud inputs are multiplied, and the
norm or layer that gives those inputs is divided: the model computes the same, in the same format.
"""

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.analysis.scale_links import Link, find_links, keeps_outputs
from automl.analysis.statistics import Statistics
from automl.data.batch import Batch, briefly
from automl.models.precision import dtypes_of
from automl.repair.candidate import Candidate, Scales

_STRENGTH = 0.14
"""A quarter would suit steps that followed a group's mean square, but they follow its extremes."""
_MOST_SCALE = 8.0


@torch.no_grad()
def measure_scales(
    model: nn.Module, layers: Sequence[Layer], statistics: Statistics, sample: Batch
) -> dict[str, Tensor]:
    """Each link, and what its source's outputs are to be divided by, as `Equaliser` takes them."""
    if not statistics:
        return {}
    sample = briefly(model, sample)
    links = [
        each
        for each in find_links(model, layers, sample)
        if all(name in statistics for name in each.readers)
    ]
    scales = [_scales(model, link, statistics) for link in links]
    if not (links and keeps_outputs(model, links, scales, sample)):
        return {}
    return {
        json.dumps([link.source, link.readers, link.offset, part]): tensor
        for link, own_scales in zip(links, scales, strict=True)
        for part, tensor in (("channels", link.channels), ("scales", own_scales))
    }


def _scales(model: nn.Module, link: Link, statistics: Statistics) -> Tensor:
    """A larger column has less error for its own input, and widens the steps of all the others."""
    gains = costs = torch.zeros(len(link.channels))
    for name in link.readers:
        own, weight = statistics[name], model.get_parameter(f"{name}.weight")
        variances = torch.cat([each[0].diagonal() for each in own.moments.covariances]).cpu()
        sizes = (own.importance.to(weight.device) @ weight.square()).cpu()
        gains, costs = gains + variances * sizes.mean(), costs + sizes * variances.mean()
    name = f"{link.source}.weight"
    weight, first = model.get_parameter(name), int(link.channels[0])
    gains, costs = (torch.bincount(link.channels, each)[first:] for each in (gains, costs))
    logs = _STRENGTH * (gains / costs).log().nan_to_num(0.0, 0.0, 0.0).float()
    scales = torch.ones(len(weight))
    scales[first:] = (logs - logs.median()).exp().clamp(1 / _MOST_SCALE, _MOST_SCALE)
    if weight.ndim > 1:
        return scales
    # A norm may be stored in half precision, whose rounding would be an error on every token.
    factors = weight.cpu() + link.offset
    stored = (factors / scales - link.offset).to(dtypes_of(model).of(name)).float() + link.offset
    return (factors / stored).where((factors / stored / scales - 1).abs() < 0.5, 1.0)


class Equaliser:
    """Scales the links that have a constrained layer.

    Such a layer is always scaled alike, so it is still solved once for all candidates. That is also
    when it is scaled, or each candidate would need a whole copy of the weights.
    """

    def __init__(self, measured: Mapping[str, Tensor]) -> None:
        self._links = []
        for key, scales in measured.items():
            source, readers, offset, part = json.loads(key)
            if part == "scales":
                channels = measured[json.dumps([source, readers, offset, "channels"])]
                self._links.append((Link(source, readers, channels, offset), scales.clone()))

    @torch.no_grad()
    def apply(self, candidate: Candidate) -> None:
        constrained, found = candidate.constraints.keys(), dict[str, Scales]()
        for link, scales in self._links:
            if constrained.isdisjoint((link.source, *link.readers)):
                continue
            for name in link.readers:
                found[name] = found.get(name, Scales())._replace(columns=scales[link.channels])
            own = dict(candidate.model.get_submodule(link.source).named_parameters())
            scales = scales.to(own["weight"].device)
            if "bias" in own:
                own["bias"].div_(scales)
            if own["weight"].ndim == 1:
                own["weight"].add_(link.offset).div_(scales).sub_(link.offset)
            else:
                found[link.source] = found.get(link.source, Scales())._replace(rows=scales)
        for name, each in found.items():
            if name in constrained:
                candidate.scales[name] = each
            else:
                weight = candidate.model.get_parameter(f"{name}.weight")
                weight.copy_(each.applied(weight))
