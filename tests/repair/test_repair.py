import pytest
import torch
from building import build, divergence, evaluator_of, noise
from torch import nn

from automl.analysis import statistics
from automl.analysis.layers import find_layers
from automl.data.batch import Batch
from automl.repair.walk import LayerWalk


def test_sequential_repair_beats_cached_which_beats_none(tiny_job):
    evaluator = evaluator_of(tiny_job)
    none, cached, sequential = (
        divergence(evaluator, [8, 16, 24], repair) for repair in ("none", "cached", "sequential")
    )
    assert sequential < 0.9 * cached < 0.7 * none


@pytest.mark.parametrize("repair", ["cached", "sequential"])
@pytest.mark.parametrize("block_columns", [4608, 36])
@pytest.mark.parametrize("tail", ["bias", "norm", "neither"])
@torch.no_grad()
def test_a_copied_channel_is_removed_without_loss(repair, block_columns, tail, monkeypatch):
    monkeypatch.setattr(statistics, "BLOCK_COLUMNS", block_columns)
    last = [nn.Conv2d(8, 4, 3, padding=1, bias=tail == "bias")]
    last += [nn.BatchNorm2d(4)] if tail == "norm" else []
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), *last).eval()
    model[0].weight[6], model[0].bias[6] = 2 * model[0].weight[5], 2 * model[0].bias[5]
    evaluator = evaluator_of(model, noise(3, 8, 8))
    assert divergence(evaluator, [7], repair) < 1e-4 * divergence(evaluator, [7], "none")


@pytest.mark.parametrize("repair", ["cached", "sequential"])
@torch.no_grad()
def test_a_transposed_convolution_makes_up_for_a_copied_channel(repair):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 5, 3, 2, 1, 1))
    model[0].weight[6], model[0].bias[6] = 2 * model[0].weight[5], 2 * model[0].bias[5]
    evaluator = evaluator_of(model.eval(), noise(3, 8, 8))
    assert divergence(evaluator, [7], repair) < 1e-4 * divergence(evaluator, [7], "none")


def test_repair_leaves_a_transposed_convolution_on_its_levels():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 5, 2, 2))
    bits = {"first_and_last": "search", "range": "tensor"}
    evaluator = evaluator_of(model.eval(), noise(3, 8, 8), compress=["channels", "bits"], bits=bits)
    assert len(build(evaluator, [6, 2, 2])[0][2].weight.unique()) <= 4


def test_targets_that_would_fill_the_memory_are_made_to_fit(tiny_job, monkeypatch):
    roomy = divergence(evaluator_of(tiny_job), [8, 16, 24], "sequential")
    monkeypatch.setattr("automl.repair.targets.TARGET_BYTES", 300_000)
    evaluator = evaluator_of(tiny_job)
    assert divergence(evaluator, [8, 16, 24], "sequential") == pytest.approx(roomy, rel=0.25)
    [step] = evaluator.builder._sequential["None"]._kept_steps(factors=False)
    targets = step.targets.sampled.values()
    assert 250_000 < sum(target.stored.nbytes for target in targets) <= 300_000


def test_building_is_repeatable_and_leaves_the_original_alone(tiny_job):
    evaluator = evaluator_of(tiny_job)
    before = {name: value.clone() for name, value in evaluator.original.state_dict().items()}
    first = build(evaluator, [8, 5, 12])[0].state_dict()
    build(evaluator, [8, 9, 3])
    torch.testing.assert_close(build(evaluator, [8, 5, 12])[0].state_dict(), first, rtol=0, atol=0)
    torch.testing.assert_close(evaluator.original.state_dict(), before, rtol=0, atol=0)


def _add_in_place(branch, shortcut):
    branch.add_(shortcut)
    return branch


@pytest.mark.parametrize("join", [torch.add, lambda a, b: b + a, _add_in_place])
@pytest.mark.parametrize("whole_bytes", [1, 2**20])
@torch.no_grad()
def test_a_walk_shows_the_shortcut_and_changes_nothing(join, whole_bytes, monkeypatch):
    monkeypatch.setattr("automl.repair.walk._WHOLE_BYTES", whole_bytes)
    monkeypatch.setattr("automl.repair.walk._PIECE_BYTES", 1)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.main = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))
            self.side = nn.Conv2d(3, 4, 1)

        def forward(self, x):
            return join(self.main(x), self.side(x)).relu()

    model, batch, seen = Block().eval(), Batch(torch.randn(2, 3, 5, 5)), {}
    layers = find_layers(model, batch)
    with LayerWalk(model, layers, lambda call, shortcut: seen.update({call.layer.name: shortcut})):
        walked = model(batch.inputs)
    torch.testing.assert_close(walked, model(batch.inputs))
    assert seen["side"] is None
    assert torch.equal(seen["main.0"], model.side(batch.inputs))
