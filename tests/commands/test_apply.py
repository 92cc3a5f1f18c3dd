import json

import pytest
import torch
from building import noise, space_of, weights_in
from safetensors.torch import load_file, save_file
from torch import nn

import automl

QUIET = {"export": {"formats": []}, "progress": False}


@pytest.fixture(scope="module")
def applied(tiny_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("applied")
    automl.apply(tiny_job, [0.75, 0.3125, 0.5], out=folder, **QUIET)
    return folder


def test_ratios_give_a_really_smaller_trainable_model(applied):
    model = automl.load(applied, trust_code=True)
    assert model.conv1.weight.shape == (5, 9, 3, 3)
    assert (model.conv1.out_channels, model.bn1.num_features, model.head.in_features) == (5, 5, 12)
    model.train()(torch.randn(4, 3, 8, 8)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_loading_runs_no_code_unless_trusted(applied, tiny_job):
    with pytest.raises(automl.InputError, match="trust_code"):
        automl.load(applied)
    original = space_of(tiny_job)[1].model
    assert automl.load(applied / "model", original).conv1.out_channels == 5
    assert original.conv1.out_channels == 16
    with pytest.raises(automl.InputError, match="another architecture"):
        automl.load(applied, nn.Linear(2, 2))


def test_a_library_model_is_rebuilt_with_its_depthwise_layers(tmp_path):
    model = {"source": "zoo:mobilenet_v1", "args": {"width": 0.125, "num_classes": 5}}
    model["random_weights"] = True
    data, budget = noise(3, 32, 32, count=60), {"flops": 0.5}
    result = automl.apply(model, "uniform", data=data, budget=budget, out=tmp_path, **QUIET)
    inputs = torch.randn(2, 3, 32, 32)
    assert torch.equal(automl.load(tmp_path)(inputs), result.model(inputs))
    assert result.summary["metric"]["name"] == "agreement"


@pytest.mark.parametrize("name", ["policy.json", "ratios.txt"])
def test_written_files_give_the_same_model(applied, tiny_job, tmp_path, name):
    automl.apply(tiny_job, applied / name, out=tmp_path, **QUIET)
    assert weights_in(tmp_path) == weights_in(applied)


def test_a_policys_own_channels_are_kept(applied, tiny_job):
    policy = json.loads((applied / "policy.json").read_text())
    policy["slots"][1]["kept"] = [0, 1, 2, 3, 15]
    result = automl.apply(tiny_job, policy, repair={"final": "none"}, **QUIET)
    original = load_file(tiny_job.parent / "weights.safetensors")["conv1.weight"]
    expected = original[[0, 1, 2, 3, 15]][:, policy["slots"][0]["kept"]]
    assert torch.equal(result.model.conv1.weight, expected)


def test_a_checkpoint_with_permuted_channels_gets_its_own_channels(applied, tiny_job, tmp_path):
    weights, order = load_file(tiny_job.parent / "weights.safetensors"), torch.randperm(16)
    for name, tensor in weights.items():
        if name.startswith(("conv1", "bn1")) and tensor.ndim:
            weights[name] = tensor[order]
    weights["conv2.weight"] = weights["conv2.weight"][:, order].contiguous()
    save_file(weights, tmp_path / "permuted.safetensors")
    override = f"model.weights={tmp_path / 'permuted.safetensors'}"
    result = automl.apply(tiny_job, applied / "policy.json", overrides=[override], **QUIET)
    first = automl.report(applied)
    kept = result.policy["slots"][1]["kept"]
    assert sorted(order[kept].tolist()) == first.policy["slots"][1]["kept"] != kept
    inputs = torch.randn(8, 3, 8, 8)
    expected = automl.load(applied, trust_code=True)(inputs)
    torch.testing.assert_close(result.model(inputs), expected, atol=0.02, rtol=0)
    assert "other weights" in " ".join(result.summary["notes"])


def test_a_table_of_names_may_come_in_any_order(tiny_job, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("layer,keep\nlast,25%\nCONV1,50%\nstem.0,100%\n")
    summary = automl.apply(tiny_job, table, **QUIET).summary
    assert summary["best"]["values"] == [12, 8, 6]
    assert "over the job's budget" in " ".join(summary["warnings"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [("stem.0,1\nconv3,1", "'conv3'.*Did you mean conv1"), ("stem.0,1\nlast,1", "entry for conv1")],
)
def test_a_table_for_another_model_gives_the_first_difference(tiny_job, tmp_path, rows, message):
    (tmp_path / "table.csv").write_text(rows)
    with pytest.raises(automl.InputError, match=message):
        automl.apply(tiny_job, tmp_path / "table.csv", **QUIET)


def test_a_fixed_batch_size_is_exported_and_scored(tiny_job, applied):
    export = {"formats": ["pt2"], "batch_size": 7}
    summary = automl.apply(tiny_job, applied, export=export, progress=False).summary
    assert summary["exports"]["pt2"]["score"] == automl.report(applied).summary["best"]["score"]
    assert [row["batch_size"] for row in summary["latency"]] == [7]


def changed(policy, **changes):
    return {**policy, "slots": [{**policy["slots"][0], **changes}, *policy["slots"][1:]]}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda policy: {**policy, "format": 99}, "Upgrade automl-compress"),
        (lambda policy: {**policy, "architecture": "0"}, "another model"),
        (lambda policy: changed(policy, full=64), "stem.0 is 64 wide there and 12 here"),
        (lambda policy: changed(policy, slot="body"), "no slot body"),
        (lambda policy: {**policy, "slots": policy["slots"] * 2}, "slot stem.0 twice"),
        (
            lambda policy: {**policy, "architecture": "0", "slots": policy["slots"][1:]},
            "stem.0 before",
        ),
        (
            lambda policy: {**changed(policy, layers=["stem.0"]), "architecture": "0"},
            "conv2 belongs",
        ),
        (lambda policy: "unifrom", "Did you mean uniform"),
        (lambda policy: changed(policy, kept=[0] * 9), "9 different indices"),
        (lambda policy: changed(policy, value=0, kept=None), "keeps 1 to 12"),
        (lambda policy: [0.5, 0.5], "2 entries but the model has 3 slots"),
        (lambda policy: [0.5, 0.5, 12], "at most 1"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(applied, tiny_job, tmp_path, spoil, message):
    policy = spoil(json.loads((applied / "policy.json").read_text()))
    with pytest.raises(automl.InputError, match=message):
        automl.apply(tiny_job, policy, out=tmp_path / "out", **QUIET)
    assert not (tmp_path / "out").exists()


def test_a_caller_in_inference_mode_gets_the_same_model(tiny_job):
    def weights():
        quiet = {"export": {"formats": []}, "progress": False}
        return automl.apply(tiny_job, "uniform", **quiet).model.state_dict()

    expected = weights()
    with torch.inference_mode():
        torch.testing.assert_close(weights(), expected, rtol=0, atol=0)
