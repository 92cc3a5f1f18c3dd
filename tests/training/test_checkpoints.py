"""A `train` or `apply` that is killed goes on where it was."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from building import weights_in
from run_logs import QUIET, series, table

import automl

DYING_NET = """
import os, signal
from nets import TinyNet

class Dying(TinyNet):
    def forward(self, x):
        if self.training and "STEPS_LEFT" in os.environ:
            os.environ["STEPS_LEFT"] = str(int(os.environ["STEPS_LEFT"]) - 1)
            if os.environ["STEPS_LEFT"] == "0":
                if "KILL" in os.environ:
                    signal.raise_signal(signal.SIGKILL)
                raise KeyboardInterrupt
        return super().forward(x)
"""
FINETUNE = {
    "steps": 20,
    "checkpoint_every": 5,
    "optimizer": "adam",
    "augment": {"pad": 1},
    "plateau": {"lower_after": 1, "threshold": 10},
    "monitor": {"every": 3},
}


@pytest.fixture(scope="module")
def job(tiny_job, tmp_path_factory):
    folder = shutil.copytree(tiny_job.parent, tmp_path_factory.mktemp("dying") / "project")
    (folder / "dying.py").write_text(DYING_NET)
    settings = json.loads(tiny_job.read_text())
    settings |= {"model": {"source": "dying.py:Dying"}, "finetune": FINETUNE}
    (folder / "job.yaml").write_text(json.dumps(settings | {"export": {"formats": []}}))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def killed(job):
    run = job.parent / "killed"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPS_LEFT", "13")
        patch.setenv("KILL", "yes")
        command = [sys.executable, "-m", "automl", "train", job, "--out", run]
        assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    return run


@pytest.fixture(scope="module")
def whole(job):
    automl.train(job, out=job.parent / "whole", **QUIET)
    return job.parent / "whole"


@pytest.mark.parametrize("how", ["resume", "again"])
def test_a_killed_training_ends_as_a_whole_one_does(job, killed, whole, tmp_path, how):
    run = shutil.copytree(killed, tmp_path / "run")
    before = table(run)
    assert before.step.max() == 10
    if how == "resume":
        automl.resume(run, progress=False)
    else:
        automl.train(job, out=run, **QUIET)
    assert weights_in(run) == weights_in(whole)
    assert table(run, "activations.csv").equals(table(whole, "activations.csv"))
    assert series(run)["train/loss"] == series(whole)["train/loss"]
    # Legs that were run again would have other timings.
    assert table(run)[: len(before)].equals(before)
    with pytest.raises(automl.InputError, match="already holds"):
        automl.train(job, out=run, **QUIET)


def test_other_settings_or_a_damaged_file_leave_the_checkpoint_alone(job, killed, tmp_path):
    run = shutil.copytree(killed, tmp_path / "run")
    checkpoint = run / "training" / "checkpoint.zip"
    content = checkpoint.read_bytes()
    with pytest.raises(automl.InputError, match=r"finetune\.steps, from 20 to 30"):
        automl.train(job, out=run, finetune={"steps": 30}, **QUIET)
    with pytest.raises(automl.InputError, match="change in the model's weights"):
        automl.train(
            job, out=run, overrides=[f"model.weights={job.parent / 'weights.safetensors'}"], **QUIET
        )
    assert checkpoint.read_bytes() == content
    checkpoint.write_bytes(content[: len(content) // 2])
    with pytest.raises(automl.InputError, match="damaged"):
        automl.train(job, out=run, **QUIET)


def test_an_interrupted_apply_goes_on_when_it_is_run_again(job, tmp_path, monkeypatch):
    whole, run = tmp_path / "whole", tmp_path / "run"
    automl.apply(job, "uniform", out=whole, **QUIET)
    with monkeypatch.context() as patch:
        patch.setenv("STEPS_LEFT", "13")
        with pytest.raises(KeyboardInterrupt):
            automl.apply(job, "uniform", out=run, **QUIET)
    before = table(run)
    automl.apply(job, "uniform", out=run, **QUIET)
    assert weights_in(run) == weights_in(whole)
    assert table(run)[: len(before)].equals(before)
