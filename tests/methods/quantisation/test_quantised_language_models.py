import json

import pytest
import torch
from building import build, evaluator_of, space_of
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.export.weights_file import dump_weights, weight_bytes
from automl.methods.builder import stats_of
from automl.methods.quantisation.rounding import Rounding
from automl.models.attachments import attachments_of
from automl.models.tensors import from_bytes
from automl.repair import constraints
from automl.workers.candidates import Calibrate

BITS = {"compress": ["bits"], "samples": {"calibration": 64, "reward": 32}}
QUIET = {"export": {"formats": []}, "progress": False}


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 128)
        self.up, self.down = nn.Linear(128, 192), nn.Linear(192, 128)
        self.head = nn.Linear(128, 100, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.1)

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embedding(tokens)).relu()))


@pytest.fixture
def data():
    return TensorDataset(torch.randint(100, (200, 12)))


def test_a_four_bit_language_model_has_groups_and_four_bits_everywhere(data, tmp_path):
    model = Language()
    result = automl.apply(
        model, "uniform", data=data, budget={"bits": 4}, out=tmp_path, **BITS, **QUIET
    )
    best, weights = result.summary["best"], 2 * 128 * 192 + 100 * 128
    assert best["values"] == [4, 4, 4]
    assert weight_bytes(result.model) == weights * (4 + (16 + 4) / 64) / 8 + 4 * (192 + 128)
    assert json.loads((tmp_path / "policy.json").read_text())["settings"]["bits"]["range"] == 64
    loaded = automl.load(tmp_path, Language())
    assert max(len(each.unique()) for each in loaded.embedding.weight.view(-1, 64)) == 16
    assert max(len(row.unique()) for row in loaded.embedding.weight) > 16
    text = " ".join(str(result).split())
    assert "Stored in float: biases, norms." in text
    assert "embedding.weight is tied to head" in text
    assert "add about 0.31 bits a weight" in text


@pytest.mark.parametrize(
    ("sections", "span", "head"),
    [
        ({"bits": {"range": "channel", "first_and_last": 8}}, "channel", [8]),
        ({"bits": {"activations": 8}}, "channel", range(2, 9)),
        ({"compress": ["channels", "bits"]}, "channel", range(2, 9)),
        ({"compress": ["channels", "bits"], "channels": {"multiple": 64}}, 64, range(2, 9)),
    ],
)
def test_groups_give_way_to_the_job(data, sections, span, head):
    method = space_of(Language(), data, **BITS | sections)[0].method("bits")
    assert method.recorded_settings["range"] == span
    assert list(method.slots[2].values) == list(head)


def test_a_policys_ranges_outrank_auto(data, tmp_path):
    model, options = Language(), {"data": data, **BITS, **QUIET}
    automl.apply(model, [4, 4, 4], bits={"range": "channel"}, out=tmp_path, **options)
    again = automl.apply(model, tmp_path / "policy.json", bits={"range": "auto"}, **options)
    assert again.policy["settings"]["bits"]["range"] == "channel"


def test_the_cost_of_groups_is_exact_once_channels_are_cut(data):
    sections = {"compress": ["channels", "bits"], "channels": {"multiple": 64}}
    evaluator = evaluator_of(Language(), data, **BITS | sections)
    space = evaluator.workload.space
    values = [int(slot.values[min(1, len(slot.values) - 1)]) for slot in space.slots]
    model, _ = build(evaluator, values, "cached")
    assert model.down.in_features == 128
    assert space.cost(values)["bytes"] == weight_bytes(model)


@pytest.mark.parametrize("methods", [["bits"], ["sparsity", "bits"], ["codebook"]])
def test_a_layer_is_rounded_once_at_each_width_and_kept_packed(data, monkeypatch, methods):
    # Less than one float copy of the weights, which has to hold them at two widths.
    monkeypatch.setattr(constraints, "cache_bytes", lambda _: 3.5 * (2 * 128 * 192 + 100 * 128))
    evaluator = evaluator_of(Language(), data, **BITS | {"compress": methods})
    slots = evaluator.workload.space.slots
    masks = [int(slot.values[len(slot.values) // 2]) for slot in slots if slot.method == "sparsity"]
    policies = [[*masks, bits, bits, bits] for bits in (3, 4)]
    firsts = [build(evaluator, values, "cached")[0] for values in policies]
    monkeypatch.delattr(Rounding, "impose")
    for values, first in zip(policies, firsts, strict=True):
        again, _ = build(evaluator, values, "cached")
        assert dump_weights(again) == dump_weights(first)
        assert all(map(torch.equal, again.parameters(), first.parameters()))


@pytest.mark.parametrize("steps", [0, 5])
def test_float_weights_are_kept_only_for_fine_tuning(data, steps):
    evaluator = evaluator_of(Language(), data, finetune={"steps": steps}, **BITS)
    for _ in ("solved", "cached"):
        model, _ = build(evaluator, [3, 3, 3], "cached")
        assert {each.latent is not None for each in attachments_of(model)} == {steps > 0}


def test_a_tied_head_gets_error_feedback(data):
    model = Language()
    model.down.bias.data += 1  # Final states have a large common part, which feedback allows for.
    evaluator = evaluator_of(model, data, **BITS)
    blind, fed = (build(evaluator, [32, 32, 3], repair)[0] for repair in ("none", "cached"))
    assert evaluator.reward_scores(fed).divergence < 0.3 * evaluator.reward_scores(blind).divergence


def test_estimated_errors_compare_between_layers():
    layers = [nn.Linear(64, 64) for _ in range(3)]
    layers[2].weight.data[range(64), torch.randperm(64)] = 1.5  # Outliers, which coarsen its grids.
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    bits = {"first_and_last": "search"}
    evaluator = evaluator_of(
        model, TensorDataset(torch.randn(2000, 64)), compress=["bits"], bits=bits
    )
    method = evaluator.workload.space.method("bits")
    stats = stats_of(from_bytes(Calibrate().run(evaluator).files["statistics"].read()), "bits")
    estimated = torch.tensor([method.errors(slot, stats)[3] for slot in method.slots])
    alone = ([5 if other == index else 32 for other in range(3)] for index in range(3))
    models = (build(evaluator, values, "cached")[0] for values in alone)
    measured = torch.tensor([evaluator.reward_scores(each).divergence for each in models])
    ratios = estimated / measured
    assert measured.max() > 3 * measured.min()
    assert ratios.max() < 1.5 * ratios.min()
