"""Labels, outputs and samples that are easily misread."""

import numpy as np
import pytest
import torch
from building import space_of
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.api.arguments import gather_inputs
from automl.commands import resume_checks
from automl.commands.preflight import require_sound_samples
from automl.config.reading import job_from_mapping
from automl.config.task import TaskSettings
from automl.data.batch import Batch
from automl.export.format import ExportSource
from automl.export.registry import format_named, write_formats
from automl.models.loading import with_weights
from automl.runs.storage.store import MemoryStore
from automl.task.choosing import choose_objective
from automl.task.kind import Trial
from automl.training.batches import Shard, local_feed, read_shard
from automl.training.recipe import Recipe, Teacher
from automl.workers.evaluator import Evaluator, _outputs
from automl.workers.exports import ScoreFile
from automl.workers.workload import make_workload

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 8, 8), dtype=np.uint8)


def classifier(inputs=64, classes=2):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 4), nn.ReLU(), nn.Linear(4, classes))


def workload_and_task(model, data, **sections):
    space, task, job = space_of(model, data, **sections)
    return make_workload(job, task, space, Recipe(job.finetune)), task


def write_folders(root, suffix="png"):
    for part, images in (("train", PIXELS), ("test", PIXELS[:6])):
        for number, image in enumerate(images):
            (folder := root / part / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.{suffix}")


def score(outputs, batch, name="auto"):
    objective = choose_objective(
        Trial(torch.nn.Identity(), outputs, batch, TaskSettings(score=name)), {}
    )
    metric = objective.new_metric()
    metric.add(outputs, batch.target, len(batch))
    return objective.metric.name, metric.result()


@pytest.mark.parametrize("command", ["search", "apply", "train"])
def test_a_broken_test_image_stops_a_run_at_its_start(tmp_path, command):
    write_folders(tmp_path / "data")
    (tmp_path / "data/test/a/0.png").write_bytes(b"")
    policy = ["uniform"] if command == "apply" else []
    with pytest.raises(automl.InputError, match=r"0\.png cannot be read"):
        getattr(automl, command)(
            classifier(),
            *policy,
            compress="channels",
            data=str(tmp_path / "data"),
            out=tmp_path / "run",
            budget={"flops": 0.6},
            task={"allow_chance": True},
            finetune={"steps": 1},
            progress=False,
        )
    assert not (tmp_path / "run/job.yaml").exists()


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_a_truncated_training_image_is_found_if_there_is_training(tmp_path, suffix):
    write_folders(tmp_path, suffix)
    tuned, task = workload_and_task(classifier(), str(tmp_path), finetune={"steps": 1})
    require_sound_samples(tuned, task)
    untuned = workload_and_task(classifier(), str(tmp_path), finetune={"steps": 0})[0]
    file = tmp_path / "train" / task.data.train.samples.names[task.data.train.rows[-1]]
    file.write_bytes(file.read_bytes()[:-30])
    require_sound_samples(untuned, task)
    with pytest.raises(automl.InputError, match=file.name):
        require_sound_samples(tuned, task)


def test_the_labels_checked_are_those_that_training_reads():
    inputs, labels = torch.arange(200.0)[:, None], torch.arange(200) % 2
    workload, task = workload_and_task(
        classifier(1), TensorDataset(inputs, labels), finetune={"steps": 3, "batch_size": 2}
    )
    batches = read_shard(task.data, Shard("train", 0, 17, 2, workload.job.finetune.seed))
    labels[int(batches[16].inputs[0])] = 7
    require_sound_samples(workload, task)
    labels[int(batches[15].inputs[1])] = 7
    with pytest.raises(automl.InputError, match="to 7 but the model has 2"):
        require_sound_samples(workload, task)


@pytest.mark.parametrize("shape", [(40, 8, 8), (40, 8, 8, 1), (40, 1, 8, 8)])
def test_the_score_says_whether_bytes_are_images_or_masks(tmp_path, shape):
    def batch(targets, name):
        np.savez(tmp_path / "d.npz", x=PIXELS.reshape(shape), y=targets.reshape(shape))
        model = nn.Conv2d(1, 3 if name == "miou" else 1, 1)
        job = {"data": str(tmp_path / "d.npz"), "task": {"score": name}}
        return gather_inputs(model, job.pop("data"), job, ()).load().example

    images, masks = batch(PIXELS, "psnr"), batch(PIXELS % 3, "miou")
    assert score(images.inputs, images, "psnr") == ("psnr", 100)
    assert torch.equal(masks.target, (masks.inputs[:, 0] * 255).round().long() % 3)


@pytest.mark.parametrize("name", ["top1", "top5"])
def test_a_language_model_is_scored_on_the_next_token(name):
    ids = torch.randint(50, (8, 12))
    logits = 10.0 * nn.functional.one_hot(ids.roll(-1, 1), 50)
    assert score(logits, Batch({"input_ids": ids}, ids), name) == (name, 1)


def test_masks_for_one_logit_a_pixel():
    logits = torch.randn(8, 1, 6, 6)
    masks = (logits[:, 0] > 0).long()
    with pytest.raises(automl.InputError, match="only 0 and 255"):
        score(logits, Batch(logits, masks * 255))
    with pytest.raises(automl.InputError, match="psnr or mse"):
        score(logits, Batch(logits, masks * 7))
    masks[:, 0] = 255
    assert score(logits, Batch(logits, masks)) == ("accuracy", 1)
    assert score(logits, Batch(logits, masks), "miou") == ("miou", 1)


def test_a_batch_of_one_keeps_its_outputs_whole():
    def model(x):
        boxes = [{"boxes": torch.ones(5, 4)} for _ in x]
        return {"each": boxes, "heads": [x.squeeze(), x], "anchors": torch.ones(2, 4)}

    one, expected = torch.ones(1, 3), torch.ones(5, 4)
    torch.testing.assert_close(
        _outputs(model, Batch(one)),
        {"each": [{"boxes": expected}], "heads": [one, one], "anchors": torch.ones(2, 4)},
    )


def test_a_users_score_that_raises_costs_only_that_candidate_or_file():
    def fussy(outputs, target):
        assert outputs.abs().max() < 1e6
        return outputs.mean()

    workload, task = workload_and_task(
        classifier(3),
        TensorDataset(torch.randn(40, 3), torch.arange(40) % 2),
        task={"score": fussy, "higher_is_better": True},
        export={"formats": ["pt2"]},
    )
    evaluator = Evaluator(workload, local_feed(task.data), torch.device("cpu"))
    model = evaluator.restore(None)
    assert evaluator.reward_scores(model).score is not None
    for value in (torch.nan, torch.inf):
        model[3].bias.data.fill_(value)
        assert evaluator.reward_scores(model).score is None
    model[3].bias.data.fill_(1e9)
    files, _ = write_formats(
        ExportSource(model, workload.space.layers, workload.example, workload.job.export),
        [format_named("pt2")],
    )
    assert ScoreFile("pt2", files["pt2"]).run(evaluator).score is None


def test_task_code_and_the_teacher_belong_to_a_searchs_identity(tmp_path):
    space, task, _ = space_of(classifier(3), TensorDataset(torch.randn(40, 3)))

    def job(**section):
        sections = {"model": {"source": "zoo:demo"}, "data": {"source": "x"}, "task": section}
        return job_from_mapping(sections, tmp_path)

    started, store = job(score="top1", divergence="a.py:far"), MemoryStore()
    settings = resume_checks.fixed_settings(started)
    resume_checks.require_same_settings(
        settings, job(score="top1", divergence="to/a.py:far"), store, {}
    )
    with pytest.raises(automl.InputError, match=r'task\.score="top1"'):
        resume_checks.require_same_settings(
            settings, job(score="top5", divergence="a.py:far"), store, {}
        )
    codes = (None, "a.py:far", "a.py:near", "b.py:far")
    identities = [resume_checks.identity_of(job(divergence=each), task, space) for each in codes]
    assert len(set(map(resume_checks.calibration_digest, identities))) == 4
    one, other = (
        resume_checks.with_teacher(identities[0], Teacher(nn.Linear(3, 4)), task) for _ in range(2)
    )
    resume_checks.require_same_inputs(one, one, store)
    with pytest.raises(automl.InputError, match=r"finetune\.teacher"):
        resume_checks.require_same_inputs(one, other, store)


def test_weights_of_transposed_layers_load_in_either_form(tmp_path):
    from transformers.pytorch_utils import Conv1D

    def fresh():
        return nn.Sequential(Conv1D(6, 2), Conv1D(6, 6))

    model, inputs, path = fresh(), torch.randn(3, 2), str(tmp_path / "w.safetensors")
    expected = model(inputs)
    for _ in range(2):
        save_file(model.state_dict(), path)
        model = with_weights(fresh(), path)
        assert isinstance(model[0], nn.Linear)
        torch.testing.assert_close(model(inputs), expected)
