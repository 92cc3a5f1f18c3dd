"""A new task is one declaration and one entry in the registry."""

import torch
from torch import nn

import automl
from automl.api.arguments import gather_inputs
from automl.commands.next_steps import snippets
from automl.data.arrays import open_arrays
from automl.data.batch import Batch
from automl.data.splits import Wrapped
from automl.runs.result import MetricInfo
from automl.task import registry
from automl.task.kind import TaskKind
from automl.task.regression import Regression
from automl.task.restoration import Psnr


class Doubler(nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
        nn.init.constant_(self.weight, 2)


class Miss(Regression):
    metric = MetricInfo(name="miss", higher_is_better=False, is_share=False)


class OffByThree(Wrapped):
    def changed(self, batch):
        return Batch(batch.inputs, 2 * batch.inputs + 3)


def read_numbers(path, settings, conventions):
    numbers = torch.tensor([[float(each)] for each in path.read_text().split()])
    return open_arrays({"train": (numbers.numpy(), None)}, str(path), settings, conventions)


def test_a_task_brings_its_reader_collation_score_and_snippet(tmp_path, monkeypatch):
    task = TaskKind(
        lambda trial: Miss() if isinstance(trial.model, Doubler) else None,
        recognises=lambda model, score: isinstance(model, Doubler),
        read=read_numbers,
        collated=lambda data, model: data.wrapped(OffByThree),
        preparation=lambda usage: "inputs = [numbers]",
    )
    monkeypatch.setattr(registry, "TASKS", (task, *registry.TASKS))
    (path := tmp_path / "data.numbers").write_text(" ".join(str(n / 64) for n in range(40)))
    facts = automl.evaluate(Doubler(), str(path))
    assert (facts["metric"], facts["score"]) == (Miss.metric.brief(), 9)
    inputs = gather_inputs(Doubler(), str(path), {}, ())
    loaded = inputs.load()
    assert next(snippets(inputs.job, loaded, inputs.card(loaded), {})).code == "inputs = [numbers]"


def test_a_users_score_is_judged_as_the_built_in_one_of_its_name():
    def psnr(outputs, target):
        return -10 * (outputs - target).square().mean().log10()

    data = [(each, each) for each in torch.rand(40, 1)]
    settings = {"task": {"score": psnr, "higher_is_better": True}}
    assert gather_inputs(Doubler(), data, settings, ()).load().objective.metric == Psnr.metric
