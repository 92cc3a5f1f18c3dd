"""What is checked before a search starts."""

import pytest
import torch
from building import space_of
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.commands.preflight import require_useful_score
from automl.training.recipe import Recipe
from automl.workers.workload import make_workload


def workload_of(model, data=None, **sections):
    space, task, job = space_of(model, data, **sections)
    return make_workload(job, task, space, Recipe(job.finetune))


@pytest.mark.parametrize("mistake", ["model.weights=null", "data.mean=[99]"])
def test_an_original_near_chance_stops_the_search(tiny_job, tmp_path, mistake):
    with pytest.raises(
        automl.InputError, match=r"chance gives.*data\.mean.*data\.classes.*weights"
    ):
        automl.search(tiny_job, out=tmp_path / "run", overrides=[mistake], progress=False)
    assert not (tmp_path / "run" / "job.yaml").exists()


def test_chance_follows_the_labels_and_can_be_allowed():
    inputs, model = torch.randn(3000, 4), nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    margins = model(inputs).diff()[:, 0].detach()
    model[1].bias.data[1] -= margins.quantile(0.95)
    rare = model(inputs).argmax(1)
    require_useful_score(workload_of(model, TensorDataset(inputs, rare)))
    unrelated = TensorDataset(inputs, rare.roll(1))
    with pytest.raises(automl.InputError, match=r"top1 is (89|9\d)"):
        require_useful_score(workload_of(model, unrelated))
    require_useful_score(workload_of(model, unrelated, task={"allow_chance": True}))
    require_useful_score(workload_of(model, unrelated, search={"reward": "fidelity"}))
