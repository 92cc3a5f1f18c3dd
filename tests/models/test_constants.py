"""Frozen layers that hold constants stay as they are; frozen backbones do not."""

import pytest
import torch
from torch import nn

import automl
from automl.errors import InputError
from automl.models.constants import constant_modules, mark_constants
from tests.building import noise

QUICK = {"progress": False, "export": {"formats": []}, "samples": {"calibration": 32, "reward": 16}}


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = [nn.Conv2d(3 if n == 0 else 24, 24, 3, padding=1) for n in range(4)]
        self.body = nn.Sequential(*(m for conv in convolutions for m in (conv, nn.SiLU())))
        self.head, self.expect = nn.Conv2d(24, 32, 1), nn.Conv2d(16, 1, 1).requires_grad_(False)
        self.expect.weight.copy_(torch.arange(16.0).view(1, 16, 1, 1))

    def forward(self, x):
        bins = self.head(self.body(x)).view(x.shape[0], 2, 16, -1).transpose(1, 2)
        return self.expect((20 * bins).softmax(1)).squeeze(1)


def kept(model, keep="auto"):
    mark_constants(model, keep)
    return constant_modules(model)


def test_which_layers_are_constants():
    model = Decoding()
    model.expect.weight.mul_(0.37)
    assert kept(model) == ["expect"]
    model.body.requires_grad_(False)
    assert kept(model) == ["expect"]
    assert kept(model, "frozen") == ["body.0", "body.2", "body.4", "body.6", "expect"]
    assert kept(model, ["body.[02]", "head"]) == ["body.0", "body.2", "head"]
    assert kept(model, []) == kept(model.requires_grad_(False)) == []
    assert kept(Decoding().requires_grad_(False)) == ["expect"]  # Known by its round values.
    with pytest.raises(InputError, match="Did you mean expect"):
        kept(model, ["expcet"])


def test_a_frozen_model_with_trainable_parts_in_between_has_none():
    model = nn.Sequential(*(nn.Linear(40, 40).requires_grad_(n % 2 == 0) for n in range(40)))
    assert kept(model) == []


@pytest.mark.parametrize(
    "job",
    [
        {"budget": {"flops": 0.5}, "finetune": {"steps": 2, "keep": "last"}},
        {
            "compress": ["sparsity", "bits"],
            "budget": {"bytes": 0.3},
            "bits": {"activations": 8},
        },
        {
            "compress": ["sparsity"],
            "sparsity": {"target": 0.5, "training": "scratch"},
            "finetune": {"steps": 2, "keep": "last"},
        },
    ],
)
def test_constants_come_out_as_they_went_in_and_are_named(job):
    model = Decoding()
    result = automl.apply(model, "uniform", data=noise(3, 4, 4, count=96), **job, **QUICK)
    torch.testing.assert_close(
        result.model.expect.state_dict(), model.expect.state_dict(), rtol=0, atol=0
    )
    assert any("model.keep" in note and "expect" in note for note in result.summary["notes"])


@pytest.mark.parametrize("named", [True, False])
def test_a_ratio_list_with_an_entry_for_a_constant_is_applied_to_the_other_layers(tmp_path, named):
    model, job = Decoding(), {"compress": ["bits"], "data": noise(3, 4, 4, count=96), **QUICK}
    heading = "# slots: body.0,body.2,body.4,body.6,head,expect\n" * named
    (tmp_path / "ratios.txt").write_text(f"{heading}8,3,4,5,6,2\n")
    result = automl.apply(model, tmp_path / "ratios.txt", **job)
    assert list(result.summary["best"]["values"]) == [8, 3, 4, 5, 6]
    assert torch.equal(result.model.expect.weight, model.expect.weight)
