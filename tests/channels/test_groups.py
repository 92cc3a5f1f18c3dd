from dataclasses import replace

import numpy as np
import pytest
import torch
from building import noise, space_of
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from automl.analysis.layers import find_layers
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.groups import find_groups
from automl.methods.channels.proof import Prover, prove_groups
from automl.task.batch import Batch
from automl.task.cloning import clone_model
from automl.zoo.catalog import build


class Net(nn.Module):
    def __init__(self, run, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.run(self, x)


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 1, **options)


def proved(model, shape=(3, 4, 4)):
    example = Batch(torch.randn(2, *shape))
    found = find_groups(model.eval(), find_layers(model, example), example)
    return {group.name: group for group in prove_groups(Prover(model, example), found)}


def widths(groups):
    return {name: group.width for name, group in groups.items() if not group.frozen}


def test_a_residual_stream_is_one_group_with_everything_that_writes_to_it():
    groups = proved(build("demo"), (1, 28, 28))
    writers = {m.module for m in groups["layer2.0.conv2"].members if m.dim == 0}
    assert {"layer2.0.conv2", "layer2.0.shortcut.0", "layer2.1.conv2", "layer2.1.bn2"} <= writers
    assert list(widths(groups).values()) == [16, 16, 32, 32, 32, 64, 64]


def test_channels_that_a_shortcut_pads_are_frozen_and_the_others_are_not():
    groups = proved(build("resnet20"), (3, 8, 8))
    frozen = {name: group.width for name, group in groups.items() if group.frozen}
    assert frozen == {"layer2.0.conv2": 16, "layer3.0.conv2": 32}
    assert "padding" in groups["layer2.0.conv2"].frozen
    assert len(widths(groups)) == 10


STRUCTURES = {
    "concatenation": (
        lambda m, x: m.c(torch.cat([x, m.a(x), m.b(x)], 1)),
        {"a": conv(3, 4), "b": conv(3, 6), "c": conv(13, 2)},
        {"a": 4, "b": 6},
    ),
    "depthwise with a multiplier": (
        lambda m, x: m.c(m.b(m.a(x))),
        {"a": conv(3, 4), "b": conv(4, 8, groups=4), "c": conv(8, 2)},
        {"a": 4},
    ),
    "grouped": (
        lambda m, x: m.c(m.b(m.a(x))),
        {"a": conv(3, 8), "b": conv(8, 6, groups=2), "c": conv(6, 2)},
        {"a": 4, "b": 3},
    ),
    "squeeze-excite": (
        lambda m, x: m.d((y := m.a(x)) * m.c(m.b(y.mean((2, 3), keepdim=True))).sigmoid()),
        {"a": conv(3, 8), "b": conv(8, 3), "c": conv(3, 8), "d": conv(8, 2)},
        {"a": 8, "b": 3},
    ),
    "flatten": (
        lambda m, x: m.b(m.a(x).view(x.shape[0], -1)),
        {"a": conv(3, 5), "b": nn.Linear(80, 2)},
        {"a": 5},
    ),
    "gate": (
        lambda m, x: m.b(torch.mul(*m.a(x).chunk(2, 1))),
        {"a": conv(3, 8), "b": conv(4, 2)},
        {"a": 4},
    ),
    "called twice": (
        lambda m, x: m.c(m.b(m.b(m.a(x)))),
        {"a": conv(3, 5), "b": conv(5, 5), "c": conv(5, 2)},
        {"a": 5},
    ),
    "transposed": (
        lambda m, x: m.c(m.b(m.a(x))),
        {"a": conv(3, 5), "b": nn.ConvTranspose2d(5, 4, 2, 2), "c": conv(4, 2)},
        {"a": 5, "b": 4},
    ),
    "channels last with a scale": (
        lambda m, x: m.b(m.a(x.permute(0, 2, 3, 1)) * m.scale),
        {"a": nn.Linear(3, 6), "b": nn.Linear(6, 2), "scale": nn.Parameter(torch.ones(6))},
        {"a": 6},
    ),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_coupled_channels_are_found_and_proved(name):
    run, modules, expected = STRUCTURES[name]
    assert widths(proved(Net(run, **modules))) == expected


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda y: y.cumsum(1), "no rule for cumsum"),
        (lambda y: y.softmax(1), "across its channels"),
        (lambda y: y.reshape(-1, 8, 4, 4), "fails when it is cut"),
        (lambda y: y / y.shape[1], "does not compute"),
        (lambda y: torch.cat([y[:, 4:], y[:, :4]], 1), "does not compute"),
    ],
)
def test_what_cannot_be_proved_is_frozen_with_its_reason(between, reason):
    model = Net(lambda m, x: m.c(m.b(between(m.a(x)))), a=conv(3, 8), b=conv(8, 4), c=conv(4, 2))
    groups = proved(model)
    assert reason in groups["a"].frozen
    assert widths(groups) == {"b": 4}


def test_a_planted_wrong_cut_is_caught_even_behind_a_zero_head():
    model, example = build("demo").eval(), Batch(torch.randn(2, 1, 28, 28))
    for silenced in (model.linear.weight, model.layer2[1].bn2.weight):
        nn.init.zeros_(silenced)
    groups = find_groups(model, find_layers(model, example), example)
    index = [group.name for group in groups].index("layer2.1.conv1")
    members = [
        replace(member, indices=np.roll(member.indices, 1, 0))
        if member.tensor.endswith("running_mean")
        else member
        for member in groups[index].members
    ]
    groups[index] = replace(groups[index], members=tuple(members))
    checked = prove_groups(Prover(model, example), groups)
    assert [group.name for group in checked if group.frozen] == ["layer2.1.conv1"]


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ({"source": "zoo:resnet20"}, (3, 8, 8)),
        ({"source": "zoo:mobilenet_v1", "args": {"width": 0.25}}, (3, 32, 32)),
        ({"source": "zoo:mobilenet_v2", "args": {"width": 0.25}}, (3, 32, 32)),
        ({"source": "torchvision:squeezenet1_1"}, (3, 32, 32)),
        ({"source": "timm:test_efficientnet"}, (3, 32, 32)),
    ],
    ids=lambda value: value["source"] if isinstance(value, dict) else "",
)
def test_the_cost_of_a_policy_is_what_the_cut_model_costs(model, shape):
    space, task, _ = space_of(model, noise(*shape, count=40))
    groups = space.method("channels").groups
    random = np.random.default_rng(0)
    for _ in range(3):
        values = [int(random.choice(slot.values)) for slot in space.slots]
        cut = clone_model(task.model)
        kept = [
            random.permutation(slot.full)[:n] for slot, n in zip(space.slots, values, strict=True)
        ]
        cut_channels(cut, zip(groups.values(), kept, strict=True))
        with FlopCounterMode(display=False) as counter:
            cut(torch.zeros(1, *shape))
        cost = space.cost(values)
        assert cost["flops"] == counter.get_total_flops() / 2 < space.original["flops"]
        assert cost["params"] == sum(parameter.numel() for parameter in cut.parameters())
