from dataclasses import replace

import numpy as np
import pytest
import torch
from building import noise, space_of
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from automl.analysis.layers import find_layers
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.groups import find_groups
from automl.methods.channels.proof import Prover, prove_groups
from automl.models.cloning import clone_model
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
    "U-Net skip": (
        lambda m, x: m.d(torch.cat([y := m.a(x), m.c(m.b(functional.max_pool2d(y, 2)))], 1)),
        {"a": conv(3, 5), "b": conv(5, 7), "c": nn.ConvTranspose2d(7, 4, 2, 2), "d": conv(9, 2)},
        {"a": 5, "b": 7, "c": 4},
    ),
    "one and three dimensions": (
        lambda m, x: m.c(m.b(m.a(x.unsqueeze(2)).flatten(2))),
        {"a": nn.Conv3d(3, 5, (1, 3, 3)), "b": nn.Conv1d(5, 6, 2), "c": nn.Conv1d(6, 2, 1)},
        {"a": 5, "b": 6},
    ),
    "layer norm in an MLP": (
        lambda m, x: m.b(m.norm(m.a(x)).relu()),
        {"a": nn.Linear(4, 7), "norm": nn.LayerNorm(7), "b": nn.Linear(7, 2)},
        {"a": 7},
    ),
    "RMS norm": (
        lambda m, x: m.b(m.norm(m.a(x))),
        {"a": nn.Linear(4, 7), "norm": nn.RMSNorm(7), "b": nn.Linear(7, 2)},
        {"a": 7},
    ),
    "group norm loses whole groups": (
        lambda m, x: m.b(m.norm(m.a(x))),
        {"a": conv(3, 12), "norm": nn.GroupNorm(4, 12), "b": conv(12, 2)},
        {"a": 4},
    ),
    "group norm of one group": (
        lambda m, x: m.b(m.norm(m.a(x))),
        {"a": conv(3, 6), "norm": nn.GroupNorm(1, 6), "b": conv(6, 2)},
        {"a": 6},
    ),
    "pixel shuffle": (
        lambda m, x: m.b(functional.pixel_shuffle(m.a(x), 2)),
        {"a": conv(3, 20), "b": conv(5, 2)},
        {"a": 5},
    ),
    "gated linear unit": (
        lambda m, x: m.b(functional.glu(m.a(x), 1)),
        {"a": conv(3, 10), "b": conv(5, 2)},
        {"a": 5},
    ),
    "strung along the positions": (
        lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 2)),
        {"a": conv(3, 5), "b": conv(3, 5), "c": conv(5, 2)},
        {"a": 5},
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
        (lambda y: y.roll(y.shape[1] // 2, 1), "does not compute"),
        (lambda y: torch.cat(y.chunk(2, 1)[::-1], 1), "parts of equal width"),
        (lambda y: functional.group_norm(y, 2), "has no weight"),
        (lambda y: (y.flatten(2) @ y.flatten(2).mT @ y.flatten(2)).view_as(y), "head by head"),
    ],
)
def test_what_cannot_be_proved_is_frozen_with_its_reason(between, reason):
    model = Net(lambda m, x: m.c(m.b(between(m.a(x)))), a=conv(3, 8), b=conv(8, 4), c=conv(4, 2))
    groups = proved(model)
    assert reason in groups["a"].frozen
    assert widths(groups) == {"b": 4}


def test_groups_that_work_only_at_equal_widths_are_frozen():
    def run(m, x):
        first, second = m.a(x), m.b(x)
        return m.c(torch.cat([first, second], 1)) * first.shape[1] / second.shape[1]

    assert widths(proved(Net(run, a=conv(3, 2), b=conv(3, 2), c=conv(4, 2)))) == {}


def test_a_stream_under_several_layer_norms_is_frozen_and_its_blocks_are_not():
    model = Net(
        lambda m, x: m.d(m.last((y := m.a(x)) + m.c(m.b(m.first(y))))),
        **{"a": nn.Linear(4, 6), "b": nn.Linear(6, 9), "c": nn.Linear(9, 6), "d": nn.Linear(6, 2)},
        first=nn.LayerNorm(6),
        last=nn.LayerNorm(6),
    )
    groups = proved(model)
    assert "2 norms" in groups["a"].frozen
    assert widths(groups) == {"b": 9}


def test_a_shared_weight_ties_its_layers_channels():
    model = Net(lambda m, x: m.c(m.a(x)) + m.d(m.b(-x)), a=conv(3, 5), b=conv(3, 5, bias=False))
    model.b.weight, model.c, model.d = model.a.weight, conv(5, 2), conv(5, 2)
    [group] = proved(model).values()
    cut_channels(model, [(group, [1, 3])])
    assert model.b.weight is model.a.weight
    assert (model.b.out_channels, model.c.in_channels, model.d.in_channels) == (2, 2, 2)


def test_a_buffer_that_a_weights_file_would_not_restore_is_never_cut():
    model = Net(lambda m, x: m.b(m.a(x) * m.scale), a=conv(3, 5), b=conv(5, 2))
    model.register_buffer("scale", torch.rand(5, 1, 1), persistent=False)
    assert proved(model)["a"].frozen == "scale is not saved with the weights"


def test_channels_that_a_branch_reads_only_in_training_are_frozen():
    def run(m, x):
        y = m.a(x)
        return (m.c(m.b(y)), m.aux(y)) if m.training else m.c(m.b(y))

    groups = proved(Net(run, a=conv(3, 5), b=conv(5, 4), c=conv(4, 2), aux=conv(5, 2)))
    assert "fails in training" in groups["a"].frozen
    assert widths(groups) == {"b": 4}


def test_a_model_that_needs_more_to_train_is_still_cut():
    model = Net(lambda m, x: m.targets if m.training else m.b(m.a(x)), a=conv(3, 5), b=conv(5, 2))
    assert widths(proved(model)) == {"a": 5}


def test_a_model_that_random_weights_break_is_frozen_at_once():
    model = Net(lambda m, x: m.c(m.b(m.a(x))).log(), a=conv(3, 5), b=conv(5, 4), c=conv(4, 9))
    assert ["random weights" in group.frozen for group in proved(model).values()] == [True, True]


def test_a_layer_with_a_computed_weight_is_named():
    normed = nn.utils.parametrizations.weight_norm(conv(3, 5))
    groups = proved(Net(lambda m, x: m.c(m.b(m.a(x))), a=normed, b=conv(5, 4), c=conv(4, 2)))
    assert "weight norm" in groups["a"].frozen
    assert widths(groups) == {"b": 4}


def test_an_untraceable_model_is_told_where_and_can_still_have_bits():
    model = Net(lambda m, x: m.b(m.a(x if x.sum() > 0 else -x)), a=conv(3, 5), b=conv(5, 2))
    with pytest.raises(InputError, match=r"test_groups\.py, line \d+.*take channels out"):
        space_of(model, noise(3, 4, 4))
    space, _, _ = space_of(model, noise(3, 4, 4), compress=["bits"])
    assert [slot.name for slot in space.slots] == ["a", "b"]


def test_too_many_layers_are_refused_before_the_model_runs():
    model = Net(None, layers=nn.ModuleList(nn.Linear(1, 1) for _ in range(2001)))
    with pytest.raises(InputError, match=r"2,001 convolutions.*limit is 2,000"):
        proved(model)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_planted_wrong_cut_is_caught_even_behind_a_zero_head(monkeypatch, is_large):
    monkeypatch.setattr("automl.models.randomised.is_large", lambda _: is_large)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ({"source": "zoo:resnet20"}, (3, 8, 8)),
        ({"source": "zoo:mobilenet_v1", "args": {"width": 0.25}}, (3, 32, 32)),
        ({"source": "zoo:mobilenet_v2", "args": {"width": 0.25}}, (3, 32, 32)),
        ({"source": "torchvision:squeezenet1_1", "random_weights": True}, (3, 32, 32)),
        ({"source": "timm:test_efficientnet", "random_weights": True}, (3, 32, 32)),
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
