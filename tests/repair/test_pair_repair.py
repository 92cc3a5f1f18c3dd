import pytest
import torch
from building import build, divergence, evaluator_of, noise
from torch import nn

from automl.analysis.layers import find_layers
from automl.data.batch import Batch
from automl.methods import builder
from automl.repair.pairs import Pairs
from automl.repair.sequential import THOROUGH
from automl.zoo.resnet import resnet20


def convolutions(*, bias=True, norm=False, activation=nn.ReLU):
    first = [nn.Conv2d(3, 12, 3, padding=1, bias=bias), *[nn.BatchNorm2d(12)] * norm]
    return nn.Sequential(*first, activation(), nn.Conv2d(12, 2, 3, 2, bias=bias)).eval()


def mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(inplace=True), nn.Linear(12, 2))


@pytest.fixture
def without_pairs(monkeypatch):
    return lambda: monkeypatch.setattr(builder, "THOROUGH", THOROUGH._replace(joint_passes=0))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (convolutions, (3, 8, 8)),
        (lambda: convolutions(bias=False), (3, 8, 8)),
        (lambda: convolutions(bias=False, norm=True), (3, 8, 8)),
        (mlp, (6,)),
        (mlp, (5, 6)),
    ],
)
def test_survivors_that_move_do_better_than_copies_of_themselves(make, shape, without_pairs):
    model, data = make(), noise(*shape, count=800)
    paired = divergence(evaluator_of(model, data), [4], "sequential")
    without_pairs()
    assert paired < 0.9 * divergence(evaluator_of(model, data), [4], "sequential")


def test_a_residual_block_and_a_chain_of_pairs_gain_too(tiny_job, without_pairs):
    paired = divergence(evaluator_of(tiny_job), [12, 3, 24], "sequential")
    chain = nn.Sequential(*convolutions()[:2], nn.Conv2d(12, 12, 1), *convolutions()[1:])
    chained = divergence(evaluator_of(chain, noise(3, 8, 8)), [4, 4], "sequential")
    without_pairs()
    assert paired < 0.95 * divergence(evaluator_of(tiny_job), [12, 3, 24], "sequential")
    assert chained < 0.9 * divergence(evaluator_of(chain, noise(3, 8, 8)), [4, 4], "sequential")


def test_a_pair_keeps_its_gain_and_its_levels_when_it_is_quantised(without_pairs):
    settings = {"compress": ["channels", "bits"], "bits": {"first_and_last": "search"}}
    model, data = convolutions(), noise(3, 8, 8)
    evaluator = evaluator_of(model, data, **settings)
    built = build(evaluator, [4, 3, 3])[0]
    assert all(len(row.unique()) <= 8 for layer in built[::2] for row in layer.weight)
    paired = divergence(evaluator, [4, 5, 5], "sequential")
    without_pairs()
    assert paired < 0.9 * divergence(evaluator_of(model, data, **settings), [4, 5, 5], "sequential")


def test_a_pair_whose_input_is_later_overwritten_is_left_alone(without_pairs):
    class Overwrites(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 12), nn.Linear(12, 2)

        def forward(self, x):
            x = x.clone()
            hidden = self.first(x).relu()
            x.mul_(-1)
            return self.second(hidden)

    model, data = Overwrites(), noise(6, count=800)
    paired = divergence(evaluator_of(model, data), [4], "sequential")
    without_pairs()
    alone = divergence(evaluator_of(model, data), [4], "sequential")
    assert paired == pytest.approx(alone, rel=0.01)


def test_only_an_activation_that_one_layer_reads_makes_a_pair():
    def feeds(model, size=8):
        layers = find_layers(model.eval(), Batch(torch.randn(2, 3, size, size)))
        return {layer.name: layer.feeds for layer in layers if layer.feeds}

    assert feeds(convolutions(norm=True)) == {"0": "3"}
    assert feeds(convolutions(activation=nn.GELU)) == {"0": "2"}
    assert feeds(convolutions(activation=nn.Softmax2d)) == {}
    blocks = [f"layer{stage}.{block}" for stage in (1, 2, 3) for block in range(3)]
    assert feeds(resnet20()) == {f"{block}.conv1": f"{block}.conv2" for block in blocks}


def test_a_pair_with_large_activations_is_fitted_on_fewer_samples(monkeypatch):
    monkeypatch.setattr("automl.repair.pairs._TENSOR_BYTES", 200 * 4 * 2 * 3 * 3)
    layers = find_layers(convolutions(), Batch(torch.randn(2, 3, 8, 8)))
    assert Pairs(layers, 800, factors=False).shares == {"2": 200 / 800}


class Mlp(nn.Module):
    """Three layers, joined as a test wants."""

    def __init__(self, hidden):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 12), nn.Linear(6, 12), nn.Linear(12, 2)
        self._hidden = hidden

    def forward(self, x):
        return self.down(self._hidden(self, x))


def gated(m, x):
    return nn.functional.silu(m.gate(x)) * m.up(x)


def written_out_gelu(m, x):
    h = m.up(x)
    return 0.5 * h * (1.0 + torch.tanh(0.8 * (h + 0.045 * torch.pow(h, 3.0))))


@pytest.mark.parametrize(
    ("hidden", "producers"),
    [
        (gated, ["gate", "up"]),
        (written_out_gelu, ["up"]),
        (lambda m, x: m.up(x).relu() + m.gate(x).relu(), []),
        (lambda m, x: m.up(x).relu() * x.repeat(1, 2), []),
        (lambda m, x: m.up(x).relu() * x[:, :1], []),
        (lambda m, x: (h := m.up(x).relu()) / h.sum(), []),
    ],
    ids=["gated", "arithmetic", "sum", "other data", "mask", "read twice"],
)
def test_a_pair_may_have_a_gate_or_arithmetic_between_its_layers(hidden, producers):
    layers = find_layers(Mlp(hidden), Batch(torch.randn(2, 6)))
    assert [layer.name for layer in layers if layer.feeds == "down"] == producers


def test_the_job_turns_reconstruction_on():
    model, data = Mlp(gated), noise(6, count=800)
    plain, longer = (
        divergence(evaluator_of(model, data, repair={"reconstruct": passes}), [4], "sequential")
        for passes in (0, 8)
    )
    assert longer < 0.9 * plain
