"""Weights under weight norm, spectral norm or pruning hooks, in models and in checkpoints."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import automl
from automl.models.cloning import clone_model
from automl.models.folding import fold_weights
from automl.models.loading import with_weights
from tests.building import noise

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
QUICK = {"progress": False, "export": {"formats": []}, "samples": {"calibration": 32, "reward": 16}}
WRAPPERS = {
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "weight_norm over all": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "spectral_norm": nn.utils.spectral_norm,
    "new weight_norm": parametrizations.weight_norm,
    "new spectral_norm": parametrizations.spectral_norm,
}


def net(wrap=None):
    model = nn.Sequential(
        nn.Conv1d(3, 8, 3),
        nn.ReLU(),
        nn.ConvTranspose1d(8, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(48, 4),
    )
    for index in (0, 2, 5) if wrap else ():
        wrap(model[index])
    return model.eval()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_folded_copy_computes_the_same_and_checkpoints_go_both_ways(wrap, tmp_path):
    model, x = net(wrap), torch.randn(2, 3, 6)
    expected, folded = model(x), clone_model(model)
    assert fold_weights(folded) == ["0.weight", "2.weight", "5.weight"]
    assert folded.state_dict().keys() == net().state_dict().keys()
    torch.save(model.state_dict(), tmp_path / "hooked.pt")
    torch.save(folded.state_dict(), tmp_path / "plain.pt")
    loaded = [
        with_weights(net(w), str(tmp_path / name))
        for w in (None, wrap)
        for name in ("hooked.pt", "plain.pt")
    ]
    for each in (model, folded, *loaded):
        torch.testing.assert_close(each(x), expected)


@pytest.mark.parametrize("fold", [True, False])
def test_a_run_loads_into_the_unfolded_original(fold, tmp_path):
    model, x = net(), torch.randn(2, 3, 6)
    parametrizations.weight_norm(model[0])
    job = {"compress": ["bits"], "budget": {"bits": 12}, "overrides": [f"model.fold={fold}"]}
    result = automl.apply(
        model, "uniform", data=noise(3, 6, count=96), out=tmp_path / "run", **job, **QUICK
    )
    assert ("0" in [slot["name"] for slot in result.summary["slots"]]) == fold
    assert torch.equal(automl.load(tmp_path / "run", model)(x), result.model(x))
