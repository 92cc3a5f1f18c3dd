"""Every reported cost counts all of a model's weights, whatever code multiplies by them."""

import pytest
import torch
from building import noise
from torch import nn

import automl
from automl.models.plain_linear import with_plain_linears

JOB = {"compress": ["bits"], "export": {"formats": []}, "progress": False}


class ByMatmul(nn.Linear):
    def forward(self, input):
        return input @ self.weight.T + self.bias


class Clipping(nn.Linear):
    def forward(self, input):
        return input.clamp(-99, 99) @ self.weight.T + self.bias


class Scaling(nn.Linear):
    def forward(self, input):
        return (input + input if self.training else input) @ self.weight.T + self.bias


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(2, 32, 32))

    def forward(self, x):
        return torch.einsum("bi,eio->bo", x, self.stack)


def test_only_a_subclass_that_computes_the_same_becomes_a_plain_layer():
    model = with_plain_linears(nn.Sequential(ByMatmul(4, 4), Clipping(4, 4), Scaling(4, 4)))
    assert [type(each) for each in model] == [nn.Linear, Clipping, Scaling]


def test_a_layer_that_multiplies_by_itself_is_quantised(tmp_path):
    model = nn.Sequential(ByMatmul(32, 32), nn.ReLU(), ByMatmul(32, 32))
    result = automl.apply(model, [4, 4], data=noise(32), out=tmp_path, **JOB)
    assert result.summary["best"]["bits"] == 4
    assert len(automl.load(tmp_path, model)[0].weight[0].unique()) <= 16


def test_weights_that_stay_in_float_count_towards_the_bits_and_the_budget():
    model = nn.Sequential(nn.Linear(32, 32), Experts(), nn.Linear(32, 32))
    summary = automl.apply(model, [4, 4], data=noise(32), **JOB).summary
    assert (summary["best"]["bits"], summary["best"]["nonzeros"]) == ((4 + 32) / 2, 4 * 32 * 32)
    assert "1.stack" in " ".join(summary["notes"])
    with pytest.raises(automl.BudgetError):
        automl.apply(model, "uniform", data=noise(32), budget={"bits": 8}, **JOB)
