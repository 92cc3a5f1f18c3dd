"""Copies that share weights with the original, which must never change."""

import pytest
import torch
from building import build, evaluator_of, noise
from torch import nn

from automl.analysis.layers import find_layers
from automl.analysis.norms import align_norms, fold_norms
from automl.data.batch import Batch
from automl.export.weights_file import dump_weights, restore_weights
from automl.models.cloning import clone_model, share_model
from automl.training.initialisation import reinitialise

BATCH = Batch(torch.linspace(-1, 1, 8 * 128).view(8, 128))


def net():
    layers = [nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(128, 2)).eval()


def shares(one, other):
    return torch._C._data_address(one.weight) == torch._C._data_address(other.weight)


def train(model, **options):
    optimizer = torch.optim.Adam(model.train().parameters(), **options)
    model(BATCH.inputs).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "change",
    [
        train,
        lambda model: train(model, fused=True),
        lambda model: fold_norms(model, find_layers(model, BATCH)),
        lambda model: align_norms(model, BATCH),
        lambda model: restore_weights(model, dump_weights(net())),
        lambda model: reinitialise(model, 1),
        lambda model: model[0].weight.data[3].zero_(),
        lambda model: model[0].weight.detach().numpy().fill(0),
    ],
)
@pytest.mark.parametrize("changed", [0, 1])
def test_a_change_to_either_model_leaves_the_other_alone(change, changed):
    original = net()
    models, before = (original, share_model(original)), clone_model(original).state_dict()
    assert shares(models[0][0], models[1][0])
    change(models[changed])
    torch.testing.assert_close(models[1 - changed].state_dict(), before, rtol=0, atol=0)
    assert any(not torch.equal(models[changed].state_dict()[key], before[key]) for key in before)


def test_ties_stay_and_weights_in_numpys_memory_are_copied():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(torch.from_numpy(model[2].weight.detach().numpy().copy()))
    copied = share_model(model)
    assert copied[1].weight is copied[0].weight is not model[0].weight
    assert not shares(copied[2], model[2])
    assert torch.equal(copied[2].weight, model[2].weight)


@pytest.mark.parametrize("repair", ["cached", "sequential"])
def test_a_scored_candidate_holds_only_the_weights_that_it_changed(repair):
    evaluator = evaluator_of(net(), noise(128), compress=["bits"])
    before = clone_model(evaluator.original).state_dict()
    model, _ = build(evaluator, [32, 3, 8], repair)
    evaluator.reward_scores(model)
    assert shares(model[0], evaluator.original[0])
    assert not shares(model[3], evaluator.original[3])
    torch.testing.assert_close(evaluator.original.state_dict(), before, rtol=0, atol=0)
