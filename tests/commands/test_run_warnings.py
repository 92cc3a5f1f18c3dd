"""Runs that would otherwise be wrong, or fail, without saying why."""

import random

import pytest
import torch
from building import noise
from torch import nn
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import automl
from automl.cli.main import make_app
from automl.data.batch import Batch
from automl.task.randomness import randomness_warning

QUICK = {"export": {"formats": []}, "progress": False}


class Net(nn.Module):
    def __init__(self, after=lambda hidden: hidden):
        super().__init__()
        self.first, self.last, self.after = nn.Linear(6, 16), nn.Linear(16, 3), after

    def forward(self, x):
        return self.last(self.after(self.first(x).relu()))


def labelled():
    inputs = noise(6).tensors[0]
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


@pytest.mark.parametrize(
    ("after", "is_random"),
    [
        (nn.functional.dropout, True),
        (lambda hidden: hidden + 0.01 * torch.randn_like(hidden), True),
        (lambda hidden: 0 * hidden if random.random() < 0.27 else hidden, True),
        (lambda hidden, calls=iter(range(99)): hidden + next(calls), True),  # noqa: B008
        (nn.Dropout(), False),
        (lambda hidden: hidden + 0 * torch.rand(()), False),
    ],
)
def test_a_model_is_called_random_only_if_its_passes_disagree(after, is_random):
    state = torch.get_rng_state
    model, example, before = Net(after).eval(), Batch(torch.randn(2, 6)), state()
    assert (randomness_warning(model, example) is not None) == is_random
    assert state().equal(before)


def test_randomness_is_said_at_once_and_in_the_report(caplog):
    model = Net(nn.functional.dropout)
    result = automl.apply(
        model, "uniform", data=noise(6), compress=["bits"], budget={"bits": 8}, **QUICK
    )
    assert "random in evaluation" in caplog.text
    assert any("random in evaluation" in each for each in result.summary["warnings"])


@pytest.mark.parametrize(
    ("is_trained", "settings", "said"),
    [
        (True, {"lr": 50}, "The loss exploded"),
        (False, {"lr": 5000}, "The loss exploded"),
        (True, {"lr": 1, "weight_decay": 1}, "Fine-tuning did harm"),
        (True, {"lr": 0.01}, None),
    ],
)
def test_weights_that_fine_tuning_ruined_come_with_a_warning(is_trained, settings, said):
    model, data, last = Net(), labelled(), {"steps": 30, "keep": "last"}
    if is_trained:
        model = automl.train(model, data, finetune=last | {"lr": 0.2}, **QUICK).model
    warnings = automl.train(model, data, finetune=last | settings, **QUICK).summary["warnings"]
    causes = [each for each in warnings if not each.startswith("The model is much worse")]
    assert [each[: len(said or "")] for each in causes] == ([said] if said else [])
    assert bool(warnings) == bool(said)


def greedy_loss(most):
    def loss(outputs, target):
        if len(outputs) > most:
            torch.empty(2**60, dtype=torch.uint8)
        return nn.functional.cross_entropy(outputs, target)

    return loss


def test_training_without_memory_goes_on_in_micro_batches_to_the_same_weights():
    model, options = Net(), {"finetune": {"steps": 5, "keep": "last", "distill": 0.5}, **QUICK}
    whole, split = (
        automl.train(model, labelled(), task={"loss": greedy_loss(most)}, **options)
        for most in (64, 8)
    )
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict())
    assert "batches 16 times smaller" in split.summary["warnings"][0]


def test_lack_of_memory_is_named_and_not_blamed_on_the_users_loss(tmp_path):
    options = {"task": {"loss": greedy_loss(8)}, "finetune": {"steps": 5}, **QUICK}
    with pytest.raises(automl.AutomlError, match=r"ran out of memory.*errors\.log") as caught:
        automl.train(Net(), labelled(), out=tmp_path, workers={"retries": 1}, **options)
    assert not isinstance(caught.value, automl.InputError)
    assert "test_run_warnings.py" in (tmp_path / "errors.log").read_text()


def test_a_command_that_runs_out_of_memory_says_so(tiny_job, tmp_path):
    (tmp_path / "huge.py").write_text("import torch\nnet = lambda: torch.nn.Linear(2**30, 2**28)")
    source = f"model.source={tmp_path}/huge.py:net"
    done = CliRunner().invoke(make_app(), ["evaluate", str(tiny_job), source])
    assert (done.exit_code, "ran out of memory" in done.stderr) == (1, True)
