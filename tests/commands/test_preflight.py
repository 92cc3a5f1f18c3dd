"""What is checked before a search starts."""

import pytest
import torch
from building import space_of
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.api.arguments import gather_inputs
from automl.commands.preflight import require_useful_score
from automl.commands.search import run_search
from automl.runs.storage.store import MemoryStore
from automl.searching.progress import ProgressTracker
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


@pytest.mark.slow
def test_a_format_that_cannot_be_written_is_known_before_the_episodes(shared_ray, caplog):
    class Branching(nn.Linear):  # Defined here, so that it travels to the worker by value.
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    def stop_at_the_episodes(status):
        if status.stage == "searching":
            raise KeyboardInterrupt

    model, data = nn.Sequential(Branching(4, 2)), TensorDataset(torch.randn(99, 4))
    sections = {"compress": ["bits"], "bits": {"first_and_last": "search"}, "budget": {"bits": 4}}
    inputs = gather_inputs(model, data, sections, ["workers.count=1"])
    with pytest.raises(KeyboardInterrupt):
        run_search(inputs, MemoryStore(), ProgressTracker([stop_at_the_episodes]), None)
    pt2, onnx = (each for each in caplog.messages if "cannot be written" in each)
    assert "as pt2" in pt2
    assert "as onnx" in onnx
    assert "test_preflight.py, line" in pt2
