"""`automl compress`, and the goals `within`, `speedup` and `size`."""

import json
import subprocess
import sys

import pytest
import torch
from building import evaluator_of
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import automl
from automl.commands.goals import eased_speedup
from automl.config.budget import Budget
from automl.task.classification import Classification
from automl.task.embeddings import Embeddings
from automl.task.regression import Regression

LOCAL = {"workers": {"count": 0}, "effort": "quick", "progress": False}


@pytest.fixture(scope="module")
def project(tiny_job):
    """The arguments that name the tiny project's model and data."""
    folder = tiny_job.parent
    model = {"source": f"{folder}/nets.py:TinyNet", "weights": f"{folder}/weights.safetensors"}
    return model, f"{folder}/data.npz"


@pytest.mark.parametrize(
    ("written", "meant"),
    [({"within": "1%"}, 0.01), ({"within": "0.02"}, 0.02), ({"speedup": "2.5x"}, 2.5)],
)
def test_goals_are_read_as_people_write_them(written, meant):
    assert getattr(Budget(**written), *written) == pytest.approx(meant)


@pytest.mark.parametrize(
    ("goals", "cause"),
    [
        ({"within": 1}, "write 1%"),
        ({"speedup": 0.5}, "speedup"),
        ({"size": "5 kittens"}, "not a unit"),
        ({"speedup": 2, "budget": {"latency": 0.5}}, "limit the same thing"),
    ],
)
def test_a_goal_that_means_nothing_is_refused(project, goals, cause):
    with pytest.raises(automl.InputError, match=cause):
        automl.compress(*project, **goals, **LOCAL)


def test_among_many_classes_the_expected_loss_errs_on_the_safe_side():
    before = 4 * torch.randn(100_000, 100)
    labels = torch.distributions.Categorical(logits=before).sample()
    after = before + 0.4 * torch.randn_like(before)
    lost = (before.argmax(1) == labels).float().mean() - (after.argmax(1) == labels).float().mean()
    expected = Classification(classes=100).expected_loss(after, before, True)
    assert lost < expected < 2.5 * lost


def test_the_expected_loss_is_what_a_calibrated_classifier_loses():
    margins = 3 * torch.randn(200_000)
    labels = (torch.rand_like(margins) < margins.sigmoid()).long()
    noisy = margins + 0.6 * torch.randn_like(margins)
    # Both are three times too sure of themselves, which the labels show.
    before, after = (functional.pad(2.8 * each[:, None], (1, 0)) for each in (margins, noisy))
    lost = (before.argmax(1) == labels).float().mean() - (after.argmax(1) == labels).float().mean()

    objective = Classification(classes=2).calibrated([(before, labels)])
    assert objective.overconfidence == 2.8
    assert objective.expected_loss(after, before, True) == pytest.approx(float(lost), rel=0.15)


def test_labels_that_the_model_learnt_by_heart_do_not_inflate_the_test_loss():
    torch.manual_seed(0)
    model = nn.Linear(1, 2, bias=False).requires_grad_(False)
    model.weight.copy_(torch.tensor([[0.0], [2.8]]))
    seen, unseen = 3 * torch.randn(400, 1), 3 * torch.randn(4000, 1)
    labels = (torch.rand(4000) < unseen[:, 0].sigmoid()).long()
    data = {
        "train": TensorDataset(seen, (seen[:, 0] > 0).long()),
        "test": TensorDataset(unseen, labels),
    }
    evaluator = evaluator_of(model, data, compress=["bits"], bits={"first_and_last": "search"})
    scores = evaluator.test_scores(lambda x: model(x + 0.6 * torch.randn_like(x)))
    # Noise of variance v in the margins loses v / 4 times their density at zero.
    assert scores.expected_loss == pytest.approx(0.36 / 4 / (3 * (2 * torch.pi) ** 0.5), rel=0.25)


def test_an_embedding_loses_nothing_by_a_rotation_and_something_by_noise():
    vectors, rotation = torch.randn(64, 16), torch.linalg.qr(torch.randn(16, 16)).Q
    assert Embeddings().expected_loss(vectors @ rotation, vectors, False) < 1e-6
    noisy = vectors + 0.3 * torch.randn_like(vectors)
    assert Embeddings().expected_loss(noisy, vectors, False) == pytest.approx(0.083, abs=0.02)


def test_unlabelled_outputs_lose_a_share_of_their_variance():
    outputs = 100 + 2 * torch.randn(10_000, 1)
    noisy = outputs + 0.2 * torch.randn_like(outputs)
    assert Regression().expected_loss(noisy, outputs, False) == pytest.approx(0.01, rel=0.1)


@pytest.mark.slow
def test_a_looser_goal_gives_a_smaller_model_and_each_holds():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 96), nn.Tanh(), nn.Linear(96, 4)).eval()
    data = torch.utils.data.TensorDataset(torch.randn(2000, 24))
    strict, loose = (
        automl.search(model, data, budget={"within": loss}, export={"formats": []}, **LOCAL).summary
        for loss in ("0.01%", "2%")
    )
    assert loose["best"]["bytes"] < strict["best"]["bytes"] < strict["original"]["bytes"]
    for summary in (strict, loose):
        assert 0 < summary["best"]["expected_loss"] <= summary["goal"]["within"]


@pytest.mark.slow
def test_the_command_needs_no_job_and_leaves_one_that_repeats_it(project, tmp_path):
    model, data = project
    arguments = [model["source"], "--data", data, "--size", "90%", "--effort", "quick", "--json"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "automl",
            "compress",
            *arguments,
            f"model.weights={model['weights']}",
        ],
        capture_output=True,
        cwd=tmp_path,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    first, run = json.loads(done.stdout), tmp_path / "compressed"
    assert list(first["exports"]) == ["onnx"]
    assert (run / "model" / "model.onnx").stat().st_size <= first["goal"]["size"]
    again = automl.search(run / "job.yaml", progress=False).summary
    assert again["best"]["values"] == list(first["best"]["values"])


@pytest.mark.slow
def test_a_goal_that_ruins_the_model_is_missed_and_names_a_nearer_one(project):
    settings = {"export": {"formats": []}, "compress": "channels", **LOCAL}
    lowest = automl.inspect(*project, compress="channels", export={"formats": []})["lowest"]
    with pytest.raises(automl.BudgetError, match=r"ruins the model.*--size \d+") as raised:
        automl.compress(*project, size=int(lowest["bytes"]) + 3000, **settings)
    goal = raised.value.result.summary["goal"]
    assert goal["nearest"]["size"] > goal["size"]


@pytest.mark.parametrize(
    ("reached", "slowing", "nearest"), [(4.2, 0.98, 3.9), (4.2, 1.1, 3.6), (3.0, 1.1, 2.7)]
)
def test_the_nearest_speedup_is_below_the_one_that_ruined_the_model(reached, slowing, nearest):
    assert eased_speedup(4, reached, slowing) == nearest


@pytest.mark.slow
def test_a_quick_run_has_a_front_to_apply_and_one_timing_of_its_file(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 4)).eval()
    model[2].weight.data *= 10  # Sure of its answers, so that the goal binds.
    data, job = torch.utils.data.TensorDataset(torch.randn(600, 64)), {"compress": ["channels"]}
    result = automl.compress(model, data, within="2%", out=tmp_path, **job, **LOCAL)
    timing, row = result.summary["best"]["timing"], result.summary["latency"][0]
    assert row["original_ms"] == timing["original_ms"]
    assert row["best_ms"] / row["original_ms"] == pytest.approx(timing["share"], rel=1e-6)

    assert "Trade-off front" in (tmp_path / "report.html").read_text("utf-8")
    point = result.summary["front"][0]
    ratios, unwritten = tmp_path / "front" / f"{point['name']}.txt", {"formats": []}
    applied = automl.apply(model, ratios, data=data, export=unwritten, **job, **LOCAL).summary
    assert list(applied["best"]["values"]) == list(point["values"])
