"""The evidence in the report of a real run with a goal."""

import json
import logging
import shlex
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from building import context_of
from tiny_hf import reviews, save_classifier, write_reviews

import automl
from automl.commands.estimates import make_deadline
from automl.data.batch import Batch
from automl.runs.artifacts import Artifact
from automl.runs.state import Clock
from automl.searching.delivery import measure_baseline
from automl.task.embeddings import Embeddings
from automl.task.regression import Regression
from automl.workers.exports import Export
from automl.workers.paired import Answers, ExpectedLoss

TEST = reviews(200, 1)
NAMES = np.array(["NEGATIVE", "POSITIVE"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its model is undecided on many texts, so some answers change."""
    root = tmp_path_factory.mktemp("goal")
    folder = save_classifier(root / "given")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    model.classifier.bias.data -= logits_in_torch(folder).median(0).values
    model.save_pretrained(folder)
    (root / "data").mkdir()
    write_reviews(root / "data/train.tsv", 300)
    write_reviews(root / "data/test.tsv", len(TEST), 1)
    job = {"compress": ["channels"], "task": {"allow_chance": True}, "workers": {"count": 0}}
    job |= {
        "size": "90%",
        "search": {"episodes": 4, "agent": "random"},
        "out": root / "run",
        "progress": False,
    }
    with suppress(automl.BudgetError):  # Such a model is ruined by chance, and reported alike.
        automl.compress(str(folder), str(root / "data"), **job)
    return root / "run"


def encoded(folder, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return dict(tokenizer([text for text, _ in TEST], padding=True, return_tensors=kind))


@torch.no_grad()
def logits_in_torch(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**encoded(folder, "pt")).logits


def stored(run):
    return json.loads((run / "result.json").read_text())


@pytest.mark.slow
def test_the_agreement_and_the_examples_are_those_of_the_delivered_file(run):
    session = onnxruntime.InferenceSession(run / "model/model.onnx")
    after = NAMES[session.run(None, encoded(run / "model", "np"))[0].argmax(1)]
    before = NAMES[logits_in_torch(run.parent / "given").argmax(1)]
    result = stored(run)
    assert result["best"]["agreement"] == pytest.approx(np.mean(before == after))
    changes = [
        {"sample": text, "before": old, "after": new, "label": NAMES[label]}
        for (text, label), old, new in zip(TEST, before, after, strict=True)
        if old != new
    ]
    assert len(result["changed"]) == min(len(changes), 6) > 0
    assert all(each in changes for each in result["changed"])


@pytest.mark.slow
def test_the_report_has_a_baseline_and_says_what_it_was_made_of_without_a_path(run):
    result, page = stored(run), (run / "report.html").read_text("utf-8")
    baseline, made = result["baseline"], result["provenance"]
    assert baseline["quantiser"] == "quantize_dynamic"
    assert baseline["agreement"] > 0.8
    assert baseline["speedup"] > 0
    assert (made["model"], made["data"], made["test_split"]) == ("given", "data", len(TEST))
    assert made["versions"]["onnxruntime"] == onnxruntime.__version__
    assert all(each in page for each in (made["date"], made["weights"], "quantize_dynamic"))
    assert str(run.parent) not in page


@pytest.mark.slow
def test_a_point_of_the_front_that_is_over_the_goal_s_size_can_be_applied(run):
    result = stored(run)
    largest = max(result["front"], key=lambda point: point["cost"]["bytes"])
    _, _, job, policy, *_ = shlex.split(result["front_command"].replace("NAME", largest["name"]))
    size = result["best"]["bytes"]  # A tiny model's file ends far below its limit.
    applied = automl.apply(job, policy, budget={"size": size}, progress=False).summary
    assert applied["best"]["bytes"] > size
    assert applied["best"]["values"] == largest["values"]
    assert applied["changed"] == []


@pytest.mark.slow
def test_a_cnn_s_baseline_is_static_and_a_failure_of_it_is_only_a_note(tiny_job, monkeypatch):
    context = context_of(tiny_job, export={"formats": ["onnx"]})
    original = context.pool.submit(Export()).result().files_of("onnx")
    monkeypatch.setattr(logging.root, "handlers", [])
    baseline = measure_baseline(context, original)
    assert logging.root.handlers == []
    assert baseline.quantiser == "quantize_static"
    assert baseline.agreement > 0.9
    assert "no baseline" in measure_baseline(context, {"model.onnx": Artifact.of(b"no model")})


@pytest.mark.slow
@pytest.mark.parametrize("time_limit", [None, 60])
def test_only_the_users_own_limit_costs_the_report_its_baseline(tiny_job, time_limit):
    context = context_of(tiny_job, export={"formats": ["onnx"]}, time_limit=time_limit)
    original = context.pool.submit(Export()).result().files_of("onnx")
    passed = make_deadline(context.workload, 60, Clock(), time.monotonic() - 100)
    baseline = measure_baseline(replace(context, deadline=passed), original)
    assert (baseline is None) == bool(time_limit)


@pytest.mark.parametrize("size", [2, 5, 41])
def test_a_regressor_s_expected_loss_does_not_depend_on_the_batches(size):
    before = torch.randn(41, 1)
    after, loss = before + 0.1 * torch.randn(41, 1), ExpectedLoss(Regression())
    for mine, theirs in zip(after.split(size), before.split(size), strict=True):
        loss.add(mine, theirs, Batch(theirs))
    wanted = (after - before).square().mean() / before.var(correction=0)
    assert loss.result()[0] == pytest.approx(float(wanted), rel=1e-4)


def test_the_examples_are_the_values_that_moved_most_or_the_neighbours_that_changed():
    values, before = Answers(Regression()), torch.tensor([[1.0], [2.0], [3.0]])
    values.add(torch.tensor([[1.5], [2.0], [0.0]]), before, Batch(before))
    assert values.changed() == [(2, 3.0, 0.0), (0, 1.0, 1.5)]

    values.add(torch.zeros(5, 1), before, Batch(before))
    values.add(before + 9, before, Batch(before))
    assert len(values.changed()) == 2

    def at(*angles):
        return torch.stack([torch.tensor(angles).cos(), torch.tensor(angles).sin()], 1)

    vectors, before = Answers(Embeddings()), at(0.0, 0.4, 1.0, 1.1)
    vectors.add(at(0.0, 0.6, 1.0, 1.1), before, Batch(before))
    assert vectors.changed() == [(1, 0, 2)]
