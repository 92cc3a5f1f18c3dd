"""Schedules, losses and steps, against what their definitions give."""

import copy

import pytest
import torch
from building import evaluator_of, space_of
from torch import nn
from torch.nn import functional

from automl.commands.prepare import with_steps
from automl.config.reading import read_job
from automl.config.training import FinetuneSettings
from automl.data.batch import Batch
from automl.errors import InputError
from automl.models.attachments import Attachment
from automl.runs.training import IntervalLog
from automl.runs.work_results import Finetuned, Scores
from automl.training.batches import DistillationBatch
from automl.training.recipe import Recipe
from automl.training.state import TrainState
from automl.training.trainer import Trainer

PLAIN_STEP = {"optimizer": "sgd", "lr": 1, "warmup": 0, "weight_decay": 0, "clip": None}


@pytest.fixture(scope="module")
def objective(tiny_job):
    return space_of(tiny_job)[1].objective


def training_batch_of(count=12):
    return DistillationBatch(
        Batch(torch.randn(count, 5), torch.randint(4, (count,))), torch.randn(count, 4)
    )


def stepped(model, objective, training_batches, **settings):
    model, recipe = copy.deepcopy(model), Recipe(FinetuneSettings(**PLAIN_STEP, **settings))
    trainer = Trainer(model, objective, recipe, len(training_batches), torch.device("cpu"))
    trainer.train(training_batches, 0)
    return model, trainer.losses


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant"}, [0.1, 1, 1, 1, 1]),
        ({"schedule": "steps"}, [0.1, 1, 1, 0.1, 0.01]),
        ({"schedule": "steps", "milestones": [0.2], "decay": 0.5}, [0.1, 1, 0.5, 0.5, 0.5]),
    ],
)
def test_a_schedule_follows_the_warm_up(settings, rates):
    recipe = Recipe(FinetuneSettings(lr=1, warmup=0.1, **settings))
    assert [recipe.lr(step, 100) for step in (0, 9, 49, 50, 75)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("settings", "from_scratch", "rate"),
    [
        ({"batch_size": 128}, False, 0.01),
        ({"batch_size": 128}, True, 0.1),
        ({"retrain": True}, False, 0.05),
        ({"lr": 0.1, "batch_size": 32}, False, 0.1),
        ({"lr": 0.1, "lr_batch": 128, "batch_size": 32}, False, 0.025),
        ({"lr": 0.1, "lr_batch": 128, "batch_size": 32, "optimizer": "adam"}, False, 0.05),
    ],
)
def test_the_rate_scales_with_the_batch(settings, from_scratch, rate):
    assert Recipe(FinetuneSettings(**settings), from_scratch).peak_lr == pytest.approx(rate)


def test_pocketflows_distillation_is_reachable(objective):
    model, training_batch = nn.Linear(5, 4), training_batch_of()
    trained, _ = stepped(
        model, objective, [training_batch], distill=0.25, label_weight=1, temperature=4
    )
    logits = model(training_batch.batch.inputs)
    soft = functional.cross_entropy(logits / 4, (training_batch.reference / 4).softmax(1))
    (functional.cross_entropy(logits, training_batch.batch.target) + 4 * soft).backward()
    torch.testing.assert_close(trained.weight, model.weight - model.weight.grad)


class NoisyGain(Attachment):
    target = "0"

    def __init__(self):
        self.gain, self.calls = torch.ones((), requires_grad=True), 0

    def trained_tensors(self, model):
        return [self.gain]

    def at_step(self, model, moment, earlier):
        self.calls += 1
        return {"0.weight": model[0].weight * self.gain * (1 + 0.1 * torch.randn(()))}

    def penalty(self, model, moment):
        return 0.3 * self.gain.square()


@pytest.mark.parametrize("samples", [12, 7])
def test_micro_batches_add_up_to_the_whole_batch(objective, samples):
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
    NoisyGain().install(model)
    training_batches = [training_batch_of(samples) for _ in range(3)]
    whole, whole_losses = stepped(model, objective, training_batches)
    in_parts = [DistillationBatch(batch, taught.chunk(4)) for batch, taught, _ in training_batches]
    split, split_losses = stepped(model, objective, in_parts, micro_batches=4)
    torch.testing.assert_close(split.state_dict(), whole.state_dict())
    torch.testing.assert_close(split_losses, whole_losses)
    assert split_losses[0, 1] == pytest.approx(0.3)
    assert vars(split)["_automl_attachments"][0].calls == 3


def test_dropout_does_not_depend_on_where_training_stopped(objective):
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 4))
    training_batches = [training_batch_of() for _ in range(4)]
    whole, _ = stepped(model, objective, training_batches)
    trainer = Trainer(
        model, objective, Recipe(FinetuneSettings(**PLAIN_STEP)), 4, torch.device("cpu")
    )
    trainer.train(training_batches[:3], 0)
    trainer.train(training_batches[3:], 3)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_plateau_lowers_the_rate_and_then_stops():
    settings = FinetuneSettings(plateau={"lower_after": 2, "stop_after": 5, "threshold": 0.01})
    state, scales, stops = TrainState(), [], []
    for step, reward in enumerate([0.5, 0.4, 0.6, 0.605, 0.6, 0.5, 0.5, 0.5]):
        log = IntervalLog(start=step, stop=step + 1, seconds=1, samples=1, readings=())
        state = state.after(Finetuned(scores=Scores(), log=log), reward, settings)
        scales.append(state.lr_scale)
        stops.append(state.stopped_by(settings) is not None)
    assert scales == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])
    assert stops == [False] * 7 + [True]


def test_epochs_become_steps(tiny_job):
    _, task, job = space_of(tiny_job, finetune={"epochs": 2.5})
    assert (len(task.data.train), with_steps(job, task).delivery_steps) == (640, 25)


def test_augmentation_reaches_only_training_and_follows_the_seed(tiny_job):
    def first_inputs(**finetune):
        evaluator = evaluator_of(tiny_job, finetune=finetune)
        return next(
            evaluator.training_batches.steps(0, 1)
        ).batch.inputs, evaluator.calibration.inputs

    plain, flipped, again = (first_inputs(augment={"flip": on}) for on in (False, True, True))
    is_same = (flipped[0] == plain[0]).flatten(1).all(1)
    assert 16 < is_same.sum() < 48
    assert torch.equal(flipped[0][~is_same], plain[0][~is_same].flip(3))
    assert torch.equal(flipped[0], again[0])
    assert torch.equal(flipped[1], plain[1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["steps=5", "epochs=1"], "both give the length"),
        (["workers=3"], "multiple of 3"),
        (["milestones=[0.3]"], "only schedule=steps uses milestones"),
        (["teacher.source=zoo:demo", "distill=0"], "would be ignored"),
        (["monitor.animate=head"], "monitor is off"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(tiny_job, overrides, message):
    with pytest.raises(InputError, match=message):
        read_job(tiny_job, [f"finetune.{each}" for each in overrides])
