"""Recovery, on tiny real models."""

import pytest
import torch
from building import noise
from tiny import striped_images
from torch import nn

import automl
from automl.api.arguments import gather_inputs
from automl.commands.prepare import prepare
from automl.config.training import FinetuneSettings
from automl.data.batch import Batch
from automl.models.edits import Merge, apply_edit
from automl.searching.progress import ProgressTracker
from automl.task.classification import Classification
from automl.training.batches import DistillationBatches
from automl.training.recipe import Recipe
from automl.training.recovery import hidden_loss, last_block, may_lose_tokens

QUIET = {"export": {"formats": []}, "progress": False}
CPU = torch.device("cpu")


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh())


def test_the_hidden_state_is_that_of_the_last_repeated_block():
    model = nn.ModuleDict({"stem": block(), "blocks": nn.ModuleList(block() for _ in range(3))})
    assert last_block(model) == "blocks.2"
    assert last_block(block()) is None


def test_hidden_states_are_compared_where_they_correspond():
    states, other = torch.randn(2, 4, 6, 8)
    mask = torch.arange(6).expand(4, 6) < 3
    texts = Batch({"attention_mask": mask.long()})
    assert hidden_loss([other], [states], texts) == pytest.approx(1, abs=0.3)
    assert hidden_loss([3 * states.where(mask[..., None], other)], [states], texts) < 1e-6
    merged = torch.cat([states[:, :1], other[:, :2]], 1)
    assert hidden_loss([merged], [states], Batch(states), loses_tokens=True) < 1e-6
    assert hidden_loss([states[..., :4]], [states], Batch(states)) == 0


def test_a_convolutions_first_channel_is_no_class_token():
    blocks = (nn.Sequential(nn.Conv1d(size, 8, 1), nn.ReLU()) for size in (2, 8))
    states = (model := nn.Sequential(*blocks))(torch.randn(4, 2, 30))
    is_shorter = may_lose_tokens(model)
    assert hidden_loss([states[:, 3:]], [states], Batch(states), loses_tokens=is_shorter) == 0
    apply_edit(model, Merge(shares={"0": 50}, leading=1, by_first=True, restores=False))
    assert may_lose_tokens(model)


def test_the_teacher_sees_repeated_batches_once():
    calls, teacher = [], nn.Linear(4, 3)
    teacher.register_forward_hook(lambda *_: calls.append(1))

    def feed(shard):
        return lambda: [Batch(torch.randn(2, 4)) for _ in range(shard.count)]

    recipe = Recipe(FinetuneSettings(recovery=100, batch_size=2), period=32)
    example = Batch(torch.randn(2, 4))
    batches = DistillationBatches(
        feed, recipe, example, teacher, lambda b: b, CPU, Classification(3)
    )
    seen = [each.batch.inputs for each in batches.steps(0, 100)]
    assert (len(seen), len(calls)) == (100, 32)
    assert seen[70] is seen[6]


def test_each_tensor_moves_by_a_share_of_its_own_size():
    small, large = (nn.Parameter(torch.full((4, 4), size)) for size in (2**-6, 16.0))
    recipe = Recipe(FinetuneSettings(recovery=10, optimizer="adam"))
    groups = recipe.optimizer([small, large], [], CPU).param_groups
    assert [group["scale"] for group in groups] == [2**-6, 2**4]
    assert recipe.lr(20, 400) == pytest.approx(2 * recipe.lr(5, 100))


@pytest.mark.slow
@pytest.mark.parametrize("methods", [["channels"], ["channels", "bits"]])
def test_a_hard_cut_recovers_without_labels(tiny_job, methods):
    settings = {"compress": methods, "budget": {"flops": 0.15}, "repair": {"final": "cached"}}
    settings |= {"bits": {"min": 8}, **QUIET}
    plain = automl.apply(tiny_job, "uniform", **settings)
    recovered = automl.apply(tiny_job, "uniform", finetune={"recovery": "auto"}, **settings)
    assert recovered.summary["best"]["finetune_steps"] > 0
    assert recovered.summary["best"]["divergence"] < 0.95 * plain.summary["best"]["divergence"]
    assert "Recovery distilled it" in " ".join(recovered.summary["notes"])
    inputs, labels = map(torch.from_numpy, striped_images(200, 1))
    accuracy = (recovered.model(inputs).argmax(1) == labels).float().mean()
    assert accuracy == pytest.approx(recovered.summary["best"]["score"], abs=0.011)


@pytest.mark.slow
def test_a_search_recovers_its_winner_and_apply_does_the_same(tiny_job, tmp_path):
    settings = {"budget": {"flops": 0.15}, "repair": {"final": "cached"}, **QUIET}
    settings |= {"finetune": {"recovery": 200}, "workers": {"threads": 1}}
    found = automl.search(tiny_job, out=tmp_path / "run", **settings)
    again = automl.apply(tmp_path / "run" / "job.yaml", found.policy, progress=False)
    assert found.summary["best"]["finetune_steps"] == 200
    torch.testing.assert_close(again.model.state_dict(), found.model.state_dict())


def test_recovery_that_does_harm_is_not_kept(tiny_job, monkeypatch):
    monkeypatch.setattr("automl.training.recovery.RELATIVE_RATE", 1.0)
    plain = automl.apply(tiny_job, "uniform", **QUIET)
    tried = automl.apply(tiny_job, "uniform", finetune={"recovery": 30}, **QUIET)
    torch.testing.assert_close(tried.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert "Recovery did not improve" in " ".join(tried.summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "cause"),
    [(MemoryError(), "ran out of memory"), (RuntimeError("No kernel"), "No kernel")],
)
def test_a_search_whose_recovery_fails_delivers_the_repaired_model(tmp_path, error, cause):
    class Frail(nn.Linear):
        def forward(self, x):
            if self.weight.grad is not None:  # Only in training.
                raise error
            return super().forward(x)

    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8), nn.ReLU(), Frail(8, 3))
    settings = {"compress": ["channels"], "budget": {"flops": 0.5}, "workers": {"count": 0}}
    settings |= {"search": {"episodes": 0}, "finetune": {"recovery": 20}, **QUIET}
    found = automl.search(model, noise(4), out=tmp_path / "run", **settings)
    assert found.summary["best"]["finetune_steps"] == 0
    assert found.model(torch.randn(2, 4)).shape == (2, 3)
    assert cause in " ".join(found.summary["warnings"])
    assert "Recovery failed" in " ".join(found.summary["notes"])


class InNumPy(nn.Linear):
    def forward(self, x):
        return torch.from_numpy(super().forward(x).detach().float().numpy())


def test_a_model_that_gives_no_gradient_is_not_recovered():
    def steps(head):
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), head(8, 3))
        inputs = gather_inputs(model, noise(4, count=400), {"compress": ["bits"]}, ())
        return prepare(inputs, ProgressTracker()).job.finetune.recovery

    assert steps(InNumPy) == 0 < steps(nn.Linear)


def test_recovery_and_steps_are_two_lengths():
    with pytest.raises(ValueError, match="recovery takes the place"):
        FinetuneSettings(recovery=5, steps=5)


def test_a_dear_recovery_stops_after_a_trial_that_does_not_pay(tiny_job, monkeypatch):
    monkeypatch.setattr("automl.searching.finalists._CHEAP_FLOPS", 0)
    monkeypatch.setattr("automl.training.recovery.RELATIVE_RATE", 1e-6)
    tried = automl.apply(tiny_job, "uniform", finetune={"recovery": 40}, **QUIET)
    assert tried.summary["best"]["finetune_steps"] <= 10
