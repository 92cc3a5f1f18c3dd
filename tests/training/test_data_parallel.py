"""Two CPU workers under Ray Train, against one on the same batches."""

from pathlib import Path

import pytest
import torch
from run_logs import QUIET, table

import automl

LEGS = {"steps": 8, "checkpoint_every": 4, "log_every": 1, "keep": "last"}


def assert_trained_alike(one, two):
    losses = [list(table(Path(each.location)).loss) for each in (one, two)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict(), atol=2e-4, rtol=2e-3)


def test_two_workers_train_a_codebook_as_one_does(tiny_job, shared_ray, tmp_path):
    """It has stand-ins for its weights, tensors of its own, and batch norms."""
    options = {"compress": ["codebook"], "codebook": {"train": "codebook"}, **QUIET}
    options |= {"budget": {"flops": None, "bits": 4}}
    finetune = LEGS | {"augment": {"pad": 1}, "time_limit": "1h", "lr": 0.02}
    one, two = (
        automl.apply(
            tiny_job,
            "uniform",
            out=tmp_path / str(n),
            finetune=finetune | {"workers": n},
            **options,
        )
        for n in (1, 2)
    )
    assert_trained_alike(one, two)


def test_a_searchs_workers_make_way_for_two_that_train_its_winner(tiny_job, shared_ray, tmp_path):
    finetune = LEGS | {"finalist_steps": 2, "retrain": True}
    two = automl.search(
        tiny_job,
        out=tmp_path / "2",
        search={"episodes": 2},
        workers={"count": 1},
        finetune=finetune | {"workers": 2},
        **QUIET,
    )
    one = automl.apply(tiny_job, two.policy, out=tmp_path / "1", finetune=finetune, **QUIET)
    assert_trained_alike(one, two)
    assert list((tmp_path / "2" / "training").glob("finalist-prior-*/history.csv"))


def test_two_workers_recover_a_model(tiny_job, shared_ray):
    finetune = {"recovery": 8, "workers": 2, "keep": "last"}
    applied = automl.apply(tiny_job, "uniform", finetune=finetune, **QUIET)
    assert applied.summary["best"]["finetune_steps"] == 8
