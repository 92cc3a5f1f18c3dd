"""Built-in scores against their definitions, and the user's own."""

import json
import shutil

import pytest
import torch
from building import noise
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import automl
from automl.data.batch import Batch

QUIET = {"export": {"formats": []}, "progress": False}


def score_of(model, inputs, target, **task):
    """In batches of unequal size, so that a mean of means would be wrong."""
    data = {
        "train": TensorDataset(inputs[:20].flip(0), target[:20].flip(0)),
        "test": TensorDataset(inputs, target),
    }
    facts = automl.evaluate(model, data, task=task, samples={"batch_size": 16})
    return facts["metric"]["name"], facts["score"]


def test_top5():
    model, inputs, labels = nn.Linear(4, 12), torch.randn(50, 4), torch.randint(12, (50,))
    hits = [label in row.argsort()[-5:] for row, label in zip(model(inputs), labels, strict=True)]
    assert score_of(model, inputs, labels, score="Top-5") == ("top5", sum(hits) / 50)


def test_psnr_is_the_mean_over_images():
    model, inputs = nn.Conv2d(1, 1, 1), torch.rand(50, 1, 5, 5)
    target = inputs * torch.rand(50, 1, 1, 1) * 9
    errors = (model(inputs) - target).square().mean((1, 2, 3))
    expected = (10 * torch.log10(4 / errors)).mean().item()
    assert score_of(model, inputs, target, score="psnr", peak=2)[1] == pytest.approx(expected)


def test_mean_iou_is_over_the_split_and_skips_void_pixels():
    model, inputs = nn.Conv2d(2, 3, 1), 3 * torch.randn(50, 2, 5, 5)
    masks = torch.randint(4, (50, 5, 5))
    masks[masks == 3] = 255
    found, wanted = model(inputs).argmax(1)[masks != 255], masks[masks != 255]
    each = [
        ((found == c) & (wanted == c)).sum() / ((found == c) | (wanted == c)).sum()
        for c in range(3)
    ]
    assert score_of(model, inputs, masks) == ("miou", pytest.approx(sum(each).item() / 3))


def test_one_logit_a_pixel_has_a_mean_iou():
    model, inputs = nn.Conv2d(2, 1, 1), 3 * torch.randn(50, 2, 5, 5)
    masks, found = torch.rand(50, 1, 5, 5) > 0.7, model(inputs) > 0
    each = [(a & b).sum() / (a | b).sum() for a, b in ((found, masks), (~found, ~masks))]
    score = score_of(model, inputs, masks.float(), score="miou")[1]
    assert score == pytest.approx(sum(each).item() / 2)


def test_perplexity_of_labels_that_are_already_shifted():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    ids = torch.randint(9, (50, 7))
    labels = ids[:, 1:].masked_fill(torch.rand(50, 6) < 0.3, -100)
    expected = functional.cross_entropy(model(ids[:, :-1]).mT, labels).exp().item()
    score = score_of(model, ids[:, :-1], labels, score="perplexity")[1]
    assert score == pytest.approx(expected, rel=1e-5)


class WorstError:
    higher_is_better = False

    def __init__(self):
        self.worst = 0

    def update(self, outputs, target):
        self.worst = max(self.worst, (outputs - target).abs().max())

    def compute(self):
        return self.worst


def test_own_scores_by_batch_and_over_the_split():
    model, inputs, target = nn.Linear(4, 2), torch.randn(50, 4), torch.randn(50, 2)
    errors = (model(inputs) - target).abs()
    by_batch = score_of(model, inputs, target, score=functional.l1_loss, higher_is_better=False)
    assert by_batch == ("l1_loss", pytest.approx(errors.mean().item()))
    for given in (WorstError, WorstError()):
        assert score_of(model, inputs, target, score=given)[1] == pytest.approx(errors.max().item())


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.ReLU())
        self.total, self.count = nn.Linear(16, 1), nn.Linear(16, 1)

    def forward(self, left, right):
        features = self.body(torch.cat([left, right], 1))
        return {"total": self.total(features)[:, 0], "more": (self.count(features)[:, 0],)}


def ragged_error(outputs, targets):
    totals = torch.stack([each.sum() for each in targets])
    counts = torch.tensor([len(each) for each in targets])
    return (outputs["total"] - totals).abs() + (outputs["more"][0] - counts).abs()


def ragged_loader(join=tuple):
    samples = [(x[:2], x[2:], x[x > 0]) for x in torch.randn(300, 4)]

    def collate(batch):
        left, right, targets = zip(*batch, strict=True)
        return torch.stack(left), torch.stack(right), join(targets)

    return DataLoader(samples, batch_size=8, collate_fn=collate)


@pytest.mark.slow
def test_nested_outputs_and_ragged_targets_are_trained_and_scored_from_the_files():
    task = {"score": ragged_error, "loss": ragged_error, "higher_is_better": False}
    result = automl.train(
        TwoWay(),
        ragged_loader(),
        task=task,
        finetune={"steps": 60, "lr": 0.05},
        export={"batch_size": 7},
        progress=False,
    )
    summary = result.summary
    assert summary["best"]["score"] < summary["original"]["score"] / 2
    unexported = automl.evaluate(result.model, ragged_loader(), task=task)["score"]
    assert unexported < summary["original"]["score"] / 2
    scores = [summary["exports"][name]["score"] for name in ("pt2", "onnx")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_a_ragged_batch_is_cut_by_sample():
    batch = Batch([torch.zeros(3, n) for n in (1, 2, 3)], {"a": [1, 2, 3], "b": torch.arange(3)})
    part = batch.slice(1, 3).resized(3)
    assert [each.shape[1] for each in part.inputs] == part.target["a"] == [2, 3, 2]
    assert (len(part), part.target["b"].tolist()) == (3, [1, 2, 1])


@pytest.mark.parametrize(
    ("task", "join", "message"),
    [
        ({}, tuple, r"set task\.score"),
        ({"score": ragged_error}, tuple, r"task\.higher_is_better"),
        ({"score": "top2"}, tuple, "must be auto, top1"),
        ({"score": lambda o, t: o["totl"], "higher_is_better": True}, tuple, "line.*totl"),
        (
            {"score": ragged_error, "higher_is_better": True, "loss": lambda o, t: 1.0},
            tuple,
            "gradient",
        ),
        ({"score": ragged_error, "higher_is_better": True}, torch.cat, "cannot be told apart"),
    ],
)
def test_mistakes_in_a_task_are_named(task, join, message):
    with pytest.raises(automl.InputError, match=message):
        automl.evaluate(TwoWay(), ragged_loader(join), task=task)


def test_without_labels_the_originals_outputs_are_the_target():
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.Conv2d(8, 1, 1))
    settings = {"compress": "channels", "task": {"score": "psnr"}}
    result = automl.apply(model, [0.125], data=noise(1, 5, 5), **settings, **QUIET)
    assert result.summary["best"]["score"] < result.summary["original"]["score"] == 100


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
def test_task_code_reaches_workers_from_folders_named_like_ours(tiny_job, tmp_path, monkeypatch):
    files = {
        "agents/__init__.py": "SCALE = 100",
        "envs/scores.py": "from agents import SCALE\n"
        "def errors(outputs, labels): return SCALE * (outputs.argmax(1) != labels)",
        "models/__init__.py": "",
        "models/nets.py": tiny_job.with_name("nets.py").read_text(),
        "mine.py": "from envs.scores import errors\nfrom models.nets import TinyNet",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("data.npz", "weights.safetensors"):
        shutil.copy(tiny_job.with_name(name), tmp_path)
    job = json.loads(tiny_job.read_text())
    job["model"]["source"] = "mine.py:TinyNet"
    job["task"] = {"score": "mine.py:errors", "higher_is_better": False}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    monkeypatch.chdir(tmp_path)
    summary = automl.search(
        "job.yaml", search={"episodes": 4}, workers={"count": 1}, **QUIET
    ).summary
    accuracy = automl.evaluate(tiny_job)["score"]
    assert summary["original"]["score"] == pytest.approx(100 * (1 - accuracy))
    assert summary["search"]["failed_episodes"] == 0
