"""The rank method, from its slots to the files of a run."""

import numpy as np
import onnxruntime
import pytest
import torch
from building import build, divergence, evaluator_of, noise, space_of
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import automl
from automl.analysis.counting import count_flops, count_params
from automl.errors import InputError
from automl.export.weights_file import weight_bytes
from automl.methods.builder import stats_of
from automl.models.edits import Factorised, edits_of
from automl.models.tensors import from_bytes
from automl.workers.candidates import Calibrate

MIXED = ["channels", "rank"]


@pytest.fixture(scope="module")
def mixed(tiny_job):
    return evaluator_of(tiny_job, compress=MIXED)


def values_with(space, **chosen):
    """The full values, but for slots given as `method={name: value}`."""
    return [chosen.get(slot.method, {}).get(slot.name, slot.full) for slot in space.slots]


@pytest.mark.parametrize(
    "sections",
    [
        {"compress": MIXED},
        {"compress": [*MIXED, "sparsity", "bits"], "bits": {"activations": 8, "fold_norms": True}},
        {"compress": ["rank", "sparsity", "codebook"], "sparsity": {"block": [2, 2]}},
        {"compress": ["rank", "bits"], "bits": {"range": 8}},
    ],
    ids=lambda sections: "+".join(sections["compress"]),
)
def test_predicted_costs_are_those_of_the_built_model(tiny_job, sections):
    evaluator, random = evaluator_of(tiny_job, **sections), np.random.default_rng(0)
    space, example = evaluator.workload.space, evaluator.workload.example
    for _ in range(3):
        values = [int(random.choice(slot.values)) for slot in space.slots]
        model, cost = build(evaluator, values, "cached")[0], space.cost(values)
        assert edits_of(model)
        built = count_flops(model, example), count_params(model), weight_bytes(model)
        assert built == (cost["flops"], cost["params"], cost["bytes"])


def test_no_level_costs_more_flops_than_a_higher_one(mixed):
    space, random = mixed.workload.space, np.random.default_rng(0)
    for index, slot in enumerate(space.slots):
        others = [int(random.choice(each.values)) for each in space.slots]
        flops = [
            space.cost([*others[:index], v, *others[index + 1 :]])["flops"] for v in slot.values
        ]
        assert flops == sorted(flops)


def test_a_layer_that_is_cut_below_the_gain_of_its_factors_stays_whole(mixed):
    space = mixed.workload.space
    wide, _ = build(mixed, values_with(space, rank={"conv1": 8}), "cached")
    narrow, _ = build(mixed, values_with(space, rank={"conv1": 8}, channels={"conv1": 2}), "cached")
    assert isinstance(wide.conv1, Factorised)
    assert narrow.conv1.weight.shape[0] == 2
    assert not edits_of(narrow)


def test_weighted_factors_beat_a_plain_decomposition_and_repair_beats_both(mixed):
    values = values_with(mixed.workload.space, rank={"conv1": 8, "conv2": 8, "last": 8})
    plain, weighted, repaired = (
        divergence(mixed, values, r) for r in ("none", "cached", "sequential")
    )
    assert repaired < weighted < 0.7 * plain


@pytest.mark.parametrize(("inputs", "outputs"), [(24, 8), (8, 24)])
def test_the_expected_error_is_the_real_one_and_goes_by_the_inputs_that_occur(inputs, outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs, outputs), nn.Linear(outputs, 3))
    data = TensorDataset(torch.randn(2000, 3) @ torch.randn(3, inputs) + 1)
    evaluator = evaluator_of(model, data, compress=["rank"])
    space = evaluator.workload.space
    stats = stats_of(from_bytes(Calibrate().run(evaluator).files["statistics"].read()), "rank")
    errors = dict(
        zip(space.slots[0].values, space.methods[0].errors(space.slots[0], stats), strict=True)
    )
    measured = {
        r: divergence(evaluator, values_with(space, rank={"0": r}), "cached") for r in (1, 3)
    }
    assert measured[3] < 1e-3 * measured[1]
    assert errors[3] < 1e-2 * errors[1]


def test_a_cached_basis_gives_the_same_factors_as_a_fresh_one(tiny_job, mixed):
    def values(rank, width):
        return values_with(mixed.workload.space, rank={"conv1": rank}, channels={"conv1": width})

    for earlier in (values(2, 14), values(4, 15)):
        build(mixed, earlier, "cached")
    fresh = evaluator_of(tiny_job, compress=MIXED)
    built = (build(each, values(4, 14), "cached")[0].state_dict() for each in (mixed, fresh))
    torch.testing.assert_close(*built, rtol=0, atol=0)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv1d(8, 8, 3, groups=2)
        self.plain, self.uncalled, self.asked = (nn.Linear(16, 16) for _ in range(3))
        self.last = nn.Linear(16, 1)

    def forward(self, x):
        x = self.plain(self.grouped(x).flatten(1))
        x = functional.linear(x, self.uncalled.weight)
        return self.last(self.asked(x).view(-1, self.asked.out_features))


def test_layers_that_factors_would_break_or_not_speed_up_are_frozen():
    space, _, _ = space_of(Awkward(), noise(8, 4), compress=["rank"])
    reasons = {slot.name: slot.frozen for slot in space.slots}
    assert reasons.pop("plain") is None
    causes = {"grouped": "grouped", "uncalled": "directly", "asked": "fails", "last": "small"}
    assert all(causes[name] in reason for name, reason in reasons.items())
    with pytest.raises(InputError, match="uncalled cannot be factorised"):
        space_of(Awkward(), noise(8, 4), compress=["rank"], rank={"pins": {"uncalled": 0.25}})


def test_a_head_too_small_for_any_rank_stays_whole_under_a_bound():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2))
    space, _, _ = space_of(model, noise(32), compress=["rank"], rank={"max": 0.25, "multiple": 4})
    assert [slot.values.tolist() for slot in space.slots] == [[4, 8], [2]]


def test_settings_bound_pin_and_round_the_ranks():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    rank = {"multiple": 4, "min": 0.2, "bounds": {"1": {"max": 0.3}}, "pins": {"2": 0.1}}
    space, _, _ = space_of(model, noise(32), compress=["rank"], rank=rank)
    assert [slot.values.tolist() for slot in space.slots] == [[8, 12, 32], [8], [3]]
    with pytest.raises(InputError, match="No rank of 0"):
        space_of(model, noise(32), compress=["rank"], rank={"min": 0.6, "max": 0.9})


@pytest.mark.slow
def test_a_run_is_trained_exported_loaded_reapplied_and_compressed_again(tiny_job, tmp_path):
    job = {"compress": ["rank"], "export": {"formats": ["onnx"]}, "progress": False}
    first = automl.apply(tiny_job, "uniform", out=tmp_path / "a", finetune={"steps": 2}, **job)
    inputs, loaded = torch.randn(3, 3, 8, 8), automl.load(tmp_path / "a", trust_code=True)
    assert edits_of(loaded)
    assert torch.equal(loaded(inputs), first.model(inputs))
    session = onnxruntime.InferenceSession(tmp_path / "a" / "model" / "model.onnx")
    [outputs] = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    assert torch.allclose(torch.from_numpy(outputs), loaded(inputs), atol=1e-3)
    assert "rank" in (tmp_path / "a" / "report.html").read_text()

    quiet = {"export": {"formats": []}, "progress": False}
    again = automl.apply(tiny_job, tmp_path / "a" / "ratios.txt", **quiet)
    assert edits_of(again.model) == edits_of(loaded)

    source = {"source": str(tmp_path / "a"), "original": f"{tiny_job.parent / 'nets.py'}:TinyNet"}
    data = tiny_job.parent / "data.npz"
    chained = {"compress": MIXED, "budget": {"flops": 0.6}, "out": tmp_path / "b", **quiet}
    second = automl.apply(source, "uniform", data=data, **chained)
    assert second.summary["best"]["flops"] <= 0.6 * first.summary["best"]["flops"]
    assert torch.equal(automl.load(tmp_path / "b", trust_code=True)(inputs), second.model(inputs))
