"""A plan costs exactly what the model that it describes does."""

import numpy as np
import pytest
import torch
from torch import nn

from automl.analysis.counting import count_flops, count_params, flops_by_module
from automl.analysis.layers import find_layers
from automl.data.batch import Batch
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.method import ChannelCosts
from automl.methods.channels.proof import proved_groups
from automl.methods.cost import CostModel, other_flops_by_module
from automl.models.cloning import unique_state
from automl.models.edits import Factorise, Remove, apply_edit


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        heads = (f(x).unflatten(2, (-1, 2)).transpose(1, 2) for f in list(self.children())[:3])
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.Conv2d(6, 8, 1))
        self.blocks = nn.ModuleList([Attention(), Attention()])

    def forward(self, x):
        x = self.stem(x).flatten(2).mT
        for block in self.blocks:
            x = x + block(x)
        return x.mean(1)


def measured(model, example):
    stored = sum(tensor.nbytes for tensor in unique_state(model).values())
    return {"flops": count_flops(model, example), "params": count_params(model), "bytes": stored}


def test_widths_ranks_depth_and_resolution_compose():
    model = Hybrid().eval()
    large, small = Batch(torch.randn(2, 3, 12, 12)), Batch(torch.randn(2, 3, 7, 7))
    layers, resized = find_layers(model, large), find_layers(model, small)
    groups = [group for group in proved_groups(model, layers, large) if not group.frozen]
    assert sum(group.product_flops > 0 for group in groups) == 2
    costs = CostModel(model, layers, flops_by_module(model, large))
    names = [layer.name for layer in layers]
    plan, ranks = costs.untouched(), {"stem.0": 4, "stem.2": 2, "blocks.0.key": 3}

    plan.remove("blocks.1")
    plan.ranks[[names.index(name) for name in ranks]] = list(ranks.values())
    plan.positions[:] = [layer.positions for layer in resized]
    plan.last_axis_ratios[:] = [layer.last_axis_ratio for layer in resized]
    now = other_flops_by_module(model, resized, flops_by_module(model, small))
    before = plan.module_flops
    np.divide(now, before, out=plan.module_flop_scales, where=before != 0)
    ChannelCosts(model, layers, groups).write(np.array([g.width - 1 for g in groups]), plan)

    cut_channels(model, [(group, range(group.width - 1)) for group in groups])
    apply_edit(model, Remove(target="blocks.1", leaves="zeros"))
    for name, rank in ranks.items():
        apply_edit(model, Factorise(target=name, rank=rank))
    assert measured(model, small).items() <= costs.cost(plan).items()


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 16), (torch.float32, 32)])
def test_float_weights_count_at_the_bits_of_their_dtype(dtype, bits):
    model, example = Hybrid().eval().to(dtype), Batch(torch.randn(2, 3, 8, 8).to(dtype))
    costs = CostModel(model, find_layers(model, example), flops_by_module(model, example))
    cost = costs.cost(costs.untouched())
    assert measured(model, example).items() <= cost.items()
    assert cost["bits"] == costs.given_bits() == bits
