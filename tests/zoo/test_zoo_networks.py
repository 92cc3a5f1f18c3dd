from importlib.resources import files

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from automl.errors import InputError
from automl.zoo.catalog import build


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet20", 269_722),
        ("resnet32", 464_154),
        ("resnet56", 853_018),
        ("mobilenet_v1", 4_231_976),
        ("mobilenet_v2", 3_504_872),
    ],
)
def test_published_sizes(name, parameters):
    assert sum(each.numel() for each in build(name).parameters()) == parameters


def test_mobilenet_v1_has_the_layers_of_amc():
    widths = [
        module.weight.shape[1]
        for module in build("mobilenet_v1").modules()
        if isinstance(module, nn.Conv2d | nn.Linear) and getattr(module, "groups", 1) == 1
    ]
    assert widths == [3, 32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]


@pytest.mark.parametrize("name", ["mobilenet_v1", "mobilenet_v2"])
def test_small_input_keeps_four_by_four(name):
    model = build(name, num_classes=7, width=0.25, small_input=True).eval()
    sizes = []
    model.features.register_forward_hook(lambda _, inputs, output: sizes.append(output.shape[2:]))
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 7)
    assert sizes == [(4, 4)]


def test_demo_cost_and_data():
    with FlopCounterMode(display=False) as counter:
        build("demo").eval()(torch.zeros(1, 1, 28, 28))
    assert counter.get_total_flops() // 2 == 3_455_168
    with np.load(files("automl.zoo") / "demo" / "fashion-mnist.npz") as data:
        assert data["x_train"].shape == (8000, 28, 28)
        assert np.bincount(data["y_train"]).tolist() == [800] * 10
        assert np.bincount(data["y_test"]).tolist() == [200] * 10


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("resnet_20", {}, "Did you mean resnet20"),
        ("demo", {"classes": 3}, "takes num_classes"),
        ("demo", {"num_classes": 2.5}, "positive whole number"),
    ],
)
def test_mistakes_are_named(name, args, message):
    with pytest.raises(InputError, match=message):
        build(name, **args)
