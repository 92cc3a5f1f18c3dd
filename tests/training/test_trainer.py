import pytest
import torch
from building import evaluator_of, space_of

import automl
from automl.config.training import FinetuneSettings
from automl.training.batches import Shard, read_shard
from automl.training.recipe import Recipe
from automl.workers.candidates import Build
from automl.workers.finetune import Finetune

QUIET = {"export": {"formats": []}, "progress": False}


@pytest.mark.parametrize("optimizer", ["nesterov", "adam"])
def test_training_in_intervals_equals_training_at_once(tiny_job, optimizer):
    evaluator = evaluator_of(tiny_job, finetune={"optimizer": optimizer})
    built = Build(evaluator.workload.space.policy([6, 4, 8])).run(evaluator)
    whole = Finetune(built.files["weights"], None, 0, 30, 30).run(evaluator)
    first = Finetune(built.files["weights"], None, 0, 19, 30).run(evaluator).files
    second = Finetune(first["weights"], first["optimizer"], 19, 30, 30).run(evaluator)
    assert second.files == whole.files
    assert whole.scores.divergence < built.scores.divergence


def test_an_epoch_shows_each_sample_once_in_a_new_order(tiny_job):
    data = space_of(tiny_job)[1].data
    steps = len(data.train) // 64

    def samples(first, seed=0):
        batches = read_shard(data, Shard("train", first, steps, 64, seed))
        return torch.cat([batch.inputs for batch in batches]).flatten(1)[:, 0].tolist()

    assert len(set(samples(0))) == len(data.train)
    assert sorted(samples(steps)) == sorted(samples(0))
    assert samples(steps) != samples(0) != samples(0, seed=1)


def test_the_rate_warms_up_and_then_falls_to_nothing():
    recipe = Recipe(FinetuneSettings(lr=0.1, warmup=0.1))
    rates = [recipe.lr(step, 100) for step in (0, 9, 55, 99)]
    assert rates == pytest.approx([0.01, 0.1, 0.05, 0], abs=1e-4)


def test_train_learns_and_its_folder_is_a_model_source(tiny_job, tmp_path):
    overrides = ["model.weights=null", "finetune.steps=100"]
    summary = automl.train(tiny_job, out=tmp_path, overrides=overrides, **QUIET).summary
    assert summary["original"]["score"] < 0.4 < 0.7 < summary["best"]["score"]
    source = {"source": str(tmp_path / "model"), "args": {"trust_code": True}}
    scored = automl.evaluate(source, tiny_job.parent / "data.npz")
    assert scored["score"] == summary["best"]["score"]


def test_a_nan_loss_is_explained(tiny_job, tmp_path):
    with pytest.raises(automl.InputError, match=r"NaN.*Lower finetune\.lr"):
        automl.train(tiny_job, out=tmp_path, finetune={"steps": 20, "lr": 1e30}, **QUIET)
    assert not (tmp_path / "job.yaml").exists()


@pytest.mark.parametrize(("lr", "remark"), [(30, "made the model worse"), (1e30, "diverged")])
def test_harmful_fine_tuning_is_not_delivered(tiny_job, lr, remark):
    plain = automl.apply(tiny_job, "uniform", **QUIET)
    tuned = automl.apply(tiny_job, "uniform", finetune={"steps": 10, "lr": lr}, **QUIET)
    inputs = torch.randn(16, 3, 8, 8)
    torch.testing.assert_close(tuned.model(inputs), plain.model(inputs), rtol=1e-4, atol=1e-4)
    assert remark in " ".join(tuned.summary["notes"] + tuned.summary["warnings"])
