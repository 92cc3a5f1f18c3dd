import importlib
from pathlib import Path

import pytest
import torch

from automl.analysis.counting import count_flops, flops_by_module
from automl.analysis.layers import find_layers
from automl.data.batch import run_model, tensors_in
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.method import ChannelCosts
from automl.methods.channels.proof import proved_groups
from automl.methods.cost import CostModel


@pytest.fixture
def architectures(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("architectures")


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    ["torchvision:squeezenet1_1", "torchvision:shufflenet_v2_x0_5", "timm:convnext_atto", "hf:vit"],
)
@torch.no_grad()
def test_a_quick_part_of_the_corpus_loses_most_of_its_flops(architectures, source):
    assert source in architectures.CORPUS
    model, samples = architectures.build_small(source)
    if source == "hf:vit":  # In the small one, the fixed patch embedding is most of the work.
        model, samples = architectures._transformer("vit", 4, 256, 224, 2)
    model, example = model.eval(), samples.slice(0, 2)
    layers = find_layers(model, example)
    groups = proved_groups(model, layers, example)
    costs = CostModel(model, layers, flops_by_module(model, example))
    plan, before = costs.untouched(), count_flops(model, example)
    widths = [group.width if group.frozen else 1 for group in groups]
    ChannelCosts(model, layers, groups).write(torch.tensor(widths).numpy(), plan)
    cut_channels(model, zip(groups, map(range, widths), strict=True))
    assert all(each.isfinite().all() for each in tensors_in(run_model(model, example.inputs)))
    assert count_flops(model, example) == pytest.approx(costs.cost(plan)["flops"], rel=1e-4)
    assert count_flops(model, example) < 0.25 * before
