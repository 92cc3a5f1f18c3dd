"""The `finetune` section as `train` and `apply` carry it out."""

import shutil

import pytest
import torch
from run_logs import QUIET, series, table
from safetensors.torch import load_file, save_file
from tiny import striped_images
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.api.arguments import gather_inputs
from automl.training.batches import Shard, read_shard

LEGS = {"steps": 20, "checkpoint_every": 5, "log_every": 1}
STILL = {"steps": 1, "lr": 1e-12, "keep": "last", "freeze_norms": 0}


def remarks(result):
    return " ".join(result.summary["notes"] + result.summary["warnings"])


def test_the_table_and_tensorboard_tell_the_same_story(tiny_job, tmp_path):
    finetune = LEGS | {"lr": 0.01, "warmup": 0, "schedule": "steps"}
    result = automl.apply(tiny_job, "uniform", out=tmp_path, finetune=finetune, **QUIET)
    rows, events = table(tmp_path).set_index("step"), series(tmp_path)
    assert list(rows.lr) == pytest.approx([0.01] * 10 + [0.001] * 5 + [0.0001] * 5)
    assert events["train/loss"] == pytest.approx(rows.loss.to_dict())
    assert events["eval/score"] == pytest.approx(rows.score.dropna().to_dict())
    assert list(events["train/samples_per_second"]) == [5, 10, 15, 20]
    assert set(events["train/penalty"].values()) == {0}
    assert "samples a second" in remarks(result)
    assert not (tmp_path / "training" / "checkpoint.zip").exists()


def test_a_plateau_lowers_the_rate_and_ends_the_run(tiny_job, tmp_path):
    plateau = {"lower_after": 1, "stop_after": 2, "threshold": 10, "factor": 0.5}
    finetune = LEGS | {"lr": 0.01, "warmup": 0, "schedule": "constant", "plateau": plateau}
    result = automl.train(tiny_job, out=tmp_path, finetune=finetune, **QUIET)
    assert list(table(tmp_path).lr) == [0.01] * 10 + [0.005] * 5
    assert "stopped after 15 of 20 steps" in remarks(result)


def test_a_time_limit_ends_a_leg_and_delivers_what_there_is(tiny_job):
    finetune = {"steps": 10_000, "time_limit": 1e-9, "keep": "last"}
    result = automl.train(tiny_job, finetune=finetune, **QUIET)
    assert result.summary["best"]["finetune_steps"] == 1
    assert "time limit" in remarks(result)


def test_keep_last_delivers_even_a_worse_model(tiny_job):
    harmful = {"steps": 10, "lr": 30}
    best, last = (
        automl.train(tiny_job, finetune=harmful | {"keep": keep}, **QUIET).summary
        for keep in ("best", "last")
    )
    assert last["best"]["score"] < 0.5 < best["best"]["score"] == best["original"]["score"]


class Squared(nn.Module):
    def forward(self, x):
        return x.flatten(1).square()


def test_a_diverging_training_keeps_its_last_good_leg():
    inputs, labels = map(torch.from_numpy, striped_images(1000, 0))
    model, data = nn.Sequential(Squared(), nn.Linear(192, 4)), TensorDataset(inputs, labels)
    options = {"samples": {"calibration": 8}, **QUIET}
    finetune = {"checkpoint_every": 2, "keep": "last", "schedule": "constant", "warmup": 0}
    good = automl.train(model, data, finetune=finetune | {"steps": 6}, **options)
    task = gather_inputs(model, data, {"samples": options["samples"]}, ()).load()
    [eighth] = read_shard(task.data, Shard("train", 7, 1, 64))
    inputs[(inputs == eighth.inputs[0]).flatten(1).all(1)] = 3e38  # Finite, but overflows.
    result = automl.train(model, data, finetune=finetune | {"steps": 20}, **options)
    torch.testing.assert_close(result.model.state_dict(), good.model.state_dict(), rtol=0, atol=0)
    assert result.summary["best"]["finetune_steps"] == 6
    assert "diverged" in remarks(result)


def test_a_teacher_beside_the_job_is_what_the_model_learns_from(tiny_job, tmp_path):
    job = shutil.copytree(tiny_job.parent, tmp_path / "project") / "job.yaml"
    weights = load_file(job.parent / "weights.safetensors")
    wrong = {name: weights[name].roll(1, 0) for name in ("head.weight", "head.bias")}
    save_file(weights | wrong, job.parent / "wrong.safetensors")
    teacher = '"teacher": {"source": "nets.py:TinyNet", "weights": "wrong.safetensors"}'
    job.write_text(job.read_text().replace('"recovery": 0', teacher))
    finetune = {"steps": 60, "retrain": True, "keep": "last"}
    student = automl.train(job, finetune=finetune, **QUIET).model
    inputs, labels = map(torch.from_numpy, striped_images(200, 1))
    assert (student(inputs).argmax(1) == (labels + 1) % 4).float().mean() > 0.6


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ({"source": "zoo:demo", "random_weights": True}, "teacher fails on a batch"),
        ({"source": "torch.nn:Flatten"}, r"outputs of shape \[192\] and the model \[4\]"),
        ({"source": "zoo:nothing"}, r"finetune\.teacher.*nothing"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(tiny_job, teacher, message):
    with pytest.raises(automl.InputError, match=message):
        automl.train(tiny_job, finetune={"steps": 1, "teacher": teacher}, **QUIET)


def test_a_warm_start_takes_the_tensors_that_fit(tiny_job, tmp_path):
    weights = load_file(tiny_job.parent / "weights.safetensors")
    save_file(weights | {"head.weight": torch.ones(9, 24)}, tmp_path / "other.safetensors")
    finetune = STILL | {"warm_start": tmp_path / "other.safetensors"}
    result = automl.train(tiny_job, finetune=finetune, overrides=["model.weights=null"], **QUIET)
    model = result.model
    assert "finetune.warm_start had nothing that fits head.weight." in result.summary["notes"]
    torch.testing.assert_close(model.conv1.weight, weights["conv1.weight"])
    assert model.head.weight.abs().max() < 0.25


def test_a_compressed_model_warm_starts_only_from_its_own_widths(tiny_job, tmp_path):
    tuning = {"steps": 5, "keep": "last"}
    first = automl.apply(tiny_job, "uniform", out=tmp_path, finetune=tuning, **QUIET)
    finetune = STILL | {"warm_start": tmp_path}
    second = automl.apply(tiny_job, "uniform", finetune=finetune, **QUIET)
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())
    with pytest.raises(automl.InputError, match="same widths"):
        automl.apply(tiny_job, "uniform", finetune=finetune, budget={"flops": 0.7}, **QUIET)
