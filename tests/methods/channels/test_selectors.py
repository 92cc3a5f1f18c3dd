import pytest
import torch
from building import build, evaluator_of, noise, space_of
from torch import nn

from automl.errors import InputError
from automl.models.tensors import from_bytes
from automl.workers.candidates import Calibrate


def mlp(hidden=8):
    return nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 1))


def kept(model, width, selector):
    evaluator = evaluator_of(model, noise(6), channels={"selector": selector})
    return set(build(evaluator, [width], "none")[1][0].kept)


@torch.no_grad()
def test_greedy_drops_dead_unread_and_duplicate_channels_however_large():
    model = mlp()
    model[2].weight.fill_(1)
    model[0].weight[[1, 2]] *= 10
    model[0].bias[1] = -1e3
    model[2].weight[:, 2] = 0
    model[0].weight[5], model[0].bias[5] = model[0].weight[4], model[0].bias[4]
    assert kept(model, 5, "greedy") in ({0, 3, 4, 6, 7}, {0, 3, 5, 6, 7})


@torch.no_grad()
def test_magnitude_keeps_the_largest_filters():
    model = mlp()
    model[0].weight.copy_(torch.tensor([3.0, -8, 1, 7, 2, -6, 4, 5]).unsqueeze(1))
    assert kept(model, 3, "magnitude") == {1, 3, 5}


@pytest.mark.parametrize("hidden", [8, 150])
def test_the_error_curve_follows_the_real_least_squares_error(hidden):
    evaluator = evaluator_of(mlp(hidden), noise(6, count=2000))
    errors = from_bytes(Calibrate().run(evaluator).files["statistics"].read())["channels/0/errors"]
    inputs = evaluator.calibration.inputs

    def measured(width):
        model, _ = build(evaluator, [width], "cached")
        return (model(inputs) - evaluator.original(inputs)).square().mean().item()

    assert errors[-1] == 0
    assert (errors.diff() <= 0).all()
    assert (errors[2] / errors[5]).item() == pytest.approx(measured(3) / measured(6), rel=0.05)


def test_dropping_removed_columns_leaves_the_ranking_as_it_is(monkeypatch):
    evaluator = evaluator_of(mlp(40), noise(6))
    plain = from_bytes(Calibrate().run(evaluator).files["statistics"].read())
    monkeypatch.setattr("automl.methods.channels.selectors._WIDE", 4)
    torch.testing.assert_close(
        from_bytes(Calibrate().run(evaluator).files["statistics"].read()), plain
    )


def allowed(tiny_job, **settings):
    space, _, _ = space_of(tiny_job, channels=settings)
    return {slot.name: slot.values.tolist() for slot in space.slots}


def test_bounds_pins_and_multiples(tiny_job):
    assert allowed(tiny_job, multiple=8) == {
        "stem.0": [8, 12],
        "conv1": [8, 16],
        "last": [8, 16, 24],
    }
    # conv2 writes to the stream that stem.0 names.
    assert allowed(tiny_job, min=0.75, pins={"conv2": 0.5}, bounds={"l*": {"max": 0.8}}) == {
        "stem.0": [6],
        "conv1": [12, 13, 14, 15, 16],
        "last": [18, 19],
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pins": {"lsat": 1}}, "matches no slot. Did you mean last"),
        ({"multiple": 8, "max": 0.5}, "No width of stem.0"),
    ],
)
def test_impossible_width_settings_are_explained(tiny_job, settings, message):
    with pytest.raises(InputError, match=message):
        allowed(tiny_job, **settings)
