import json
import math
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from building import build, evaluator_of, noise, space_of, weights_in
from safetensors.torch import load
from torch import nn
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
from torchvision.models.resnet import BasicBlock

import automl
from automl.export.weights_file import dump_weights, weight_bytes
from automl.models.attachments import attachments_of
from automl.runs.artifacts import Artifact
from automl.workers.exports import Export

QUIET = {"export": {"formats": []}, "progress": False}
BITS = {"compress": ["bits"], "budget": {"flops": None}}


def kernels(content, folder):
    """The operators that ONNX Runtime really runs, and a function that runs them."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "ran.onnx"), 3
    session = onnxruntime.InferenceSession(content, options)
    name = session.get_inputs()[0].name
    counts = Counter(node.op_type for node in onnx.load(folder / "ran.onnx").graph.node)
    return counts, lambda x: torch.tensor(session.run(None, {name: x.contiguous().numpy()})[0])


def exported(evaluator, values, folder):
    """A model, the operators of its ONNX file, and that file's distance from it."""
    model, _ = build(evaluator, values)
    product = Export(Artifact.of(dump_weights(model))).run(evaluator)
    assert product.failures == {}
    counts, run = kernels(product.files["model.onnx"].read(), folder)
    inputs = evaluator.calibration.slice(0, 33).inputs
    with torch.no_grad():
        expected = model(inputs)
    return model, counts, float((run(inputs) - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def applied(tiny_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bits")
    result = automl.apply(
        tiny_job,
        [8, 3, 2, 5, 8, 8, 8, 4, 6, 8],
        out=folder,
        bits={"activations": "search"},
        export={"formats": ["pt2", "onnx"]},
        progress=False,
        **BITS,
    )
    return folder, result


def test_the_reported_size_is_the_files_and_loading_is_exact(tiny_job, applied):
    folder, result = applied
    assert result.summary["best"]["bytes"] == len(weights_in(folder))
    original = load((tiny_job.parent / "weights.safetensors").read_bytes())
    assert weight_bytes(result.model) < sum(each.nbytes for each in original.values()) / 4
    loaded, inputs = automl.load(folder, trust_code=True), torch.randn(5, 3, 8, 8)
    assert dump_weights(loaded) == weights_in(folder)
    assert max(len(row.unique()) for row in loaded.conv2.weight) == 4
    assert torch.equal(loaded(inputs), result.model(inputs))
    program = torch.export.load(folder / "model" / "model.pt2").module()
    torch.testing.assert_close(program(inputs), loaded(inputs))


def test_the_onnx_file_has_integer_weights_and_runs_on_integer_kernels(applied, tmp_path):
    folder, result = applied
    graph = onnx.load(folder / "model" / "model.onnx").graph
    assert {each.data_type for each in graph.initializer if len(each.dims) > 1} == {
        onnx.TensorProto.INT8
    }
    counts, _ = kernels((folder / "model" / "model.onnx").read_bytes(), tmp_path)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QGemm"]) == (4, 1, 1)
    scores = [each["score"] for each in result.summary["exports"].values()]
    assert scores == pytest.approx([result.summary["original"]["score"]] * 2, abs=0.06)


def test_the_report_shows_bits_and_what_stayed_in_float(applied):
    text = " ".join(str(applied[1]).split())
    assert "Bits a weight" in text
    assert "Stored in float: biases, norms" in text
    assert "Computed in float in ONNX" in text
    assert (applied[0] / "ratios.txt").read_text().endswith("\n8,3,2,5,8,8,8,4,6,8\n")


def test_a_policy_brings_its_method_and_settings_to_a_plain_job(applied, tiny_job, tmp_path):
    automl.apply(tiny_job, applied[0] / "policy.json", out=tmp_path, **QUIET)
    assert weights_in(tmp_path) == weights_in(applied[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "sections",
    [
        {"bits": {"range": "tensor", "fold_norms": True}},
        {"codebook": {"range": "bucket", "bucket": 333}},
        {"bits": {"range": "bucket", "bucket": 50}},
        {"bits": {"range": 16}, "sparsity": {}},
        {"channels": {}, "bits": {"activations": 6, "first_and_last": 5}},
    ],
    ids=str,
)
def test_cost_file_and_onnx_agree_with_the_model(tiny_job, tmp_path, sections):
    evaluator = evaluator_of(
        tiny_job, compress=[*sections], export={"formats": ["onnx"]}, **sections
    )
    evaluator.original.bn1.weight.data[:3] *= -1
    space = evaluator.workload.space
    values = [int(slot.values[len(slot.values) // 3]) for slot in space.slots]
    model, _, distance = exported(evaluator, values, tmp_path)
    assert space.cost(values)["bytes"] == weight_bytes(model)
    # Quantised activations turn a last-digit difference into a whole level.
    assert distance < (0.1 if "channels" in sections else 1e-4)
    assert weight_bytes(build(evaluator, values, "cached")[0]) == weight_bytes(model)


@pytest.mark.slow
def test_depthwise_hard_swish_squeeze_excite_and_silenced_channels(tmp_path):
    block = InvertedResidual(
        InvertedResidualConfig(8, 3, 16, 8, True, "HS", 1, 1, 1), nn.BatchNorm2d
    )
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), block, *head).eval()
    silenced = block.block[0][1]
    silenced.weight.data[:4], silenced.bias.data[:4] = 0, 2
    sections = {"compress": ["bits"], "bits": {"activations": 8}, "export": {"formats": ["onnx"]}}
    evaluator = evaluator_of(model, noise(3, 8, 8), **sections)
    values = [8] * len(evaluator.workload.space.slots)
    quantised, counts, distance = exported(evaluator, values, tmp_path)
    assert counts["QLinearConv"] == 6
    assert distance < 0.01
    assert evaluator.reward_scores(quantised).divergence < 1e-3


def saturating_model():
    """Large weights of one sign, side by side, that meet inputs near the top of their range."""
    head = (nn.ReLU(), nn.Flatten(), nn.Linear(8 * 16, 4))
    model = nn.Sequential(nn.Conv2d(8, 8, 1), *head).eval()
    for layer in (model[0], model[3]):
        nn.init.uniform_(layer.weight, 0.5, 1)
    return model, torch.utils.data.TensorDataset(torch.rand(200, 8, 4, 4))


def integers_in(content):
    tensors = onnx.load_from_string(content).graph.initializer
    weights = (onnx.numpy_helper.to_array(each) for each in tensors if len(each.dims) > 1)
    return [abs(each.astype(int)).max() for each in weights if each.dtype == "int8"]


@pytest.mark.slow
def test_integer_kernels_do_not_saturate(tmp_path):
    model, data = saturating_model()
    options = {"bits": {"activations": 8}, "finetune": {"steps": 3, "keep": "last"}}
    result = automl.apply(
        model,
        [8, 7, 8, 8],
        data=data,
        compress=["bits"],
        export={"formats": ["onnx"]},
        out=tmp_path,
        progress=False,
        **options,
    )
    content, [inputs] = (tmp_path / "model" / "model.onnx").read_bytes(), data.tensors
    counts, run = kernels(content, tmp_path)
    assert (counts["QLinearConv"], counts["QGemm"]) == (1, 1)
    # The bound is for processors that have VNNI, on which the outputs would agree anyway.
    assert max(integers_in(content)) <= 64
    torch.testing.assert_close(run(inputs), result.model(inputs).detach(), rtol=2e-3, atol=0)


@pytest.mark.slow
def test_a_max_pool_stays_on_integers(tmp_path):
    stem = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    model = nn.Sequential(*stem, nn.Conv2d(8, 4, 3), nn.Flatten()).eval()
    # Long tails, which would be clipped differently before and after the pool.
    data = torch.utils.data.TensorDataset(torch.randn(400, 3, 8, 8) ** 3)
    sections = {"compress": ["bits"], "bits": {"activations": 8}, "export": {"formats": ["onnx"]}}
    quantised, counts, _ = exported(evaluator_of(model, data, **sections), [8] * 4, tmp_path)
    steps = {each.target: each.step for each in attachments_of(quantised) if not each.weight_bits}
    assert steps["2"] == steps["4"]
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 1)


def largest_codes(model):
    grids = [each for each in attachments_of(model) if each.weight_bits]
    weights = [model.get_submodule(each.target).weight.flatten(1) for each in grids]
    pairs = zip(weights, grids, strict=True)
    return [round((weight / grid.levels.table[:, :1]).abs().max().item()) for weight, grid in pairs]


@pytest.mark.parametrize(
    ("bits", "inputs", "expected"),
    [
        ({"activations": "search"}, [8, 7], [64, 127]),
        ({"activations": 8, "reduce_range": False}, [8, 8], [127, 127]),
        ({}, [], [127, 127]),
    ],
)
def test_the_range_is_reduced_only_where_it_could_saturate(bits, inputs, expected):
    evaluator = evaluator_of(*saturating_model(), compress=["bits"], bits=bits)
    assert largest_codes(build(evaluator, [8, 8, *inputs], "cached")[0]) == expected


def test_six_and_seven_bits_stay_within_the_reduced_range():
    evaluator = evaluator_of(*saturating_model(), compress=["bits"], bits={"activations": 8})
    assert max(largest_codes(build(evaluator, [6, 7, 8, 8], "cached")[0])) <= 64


def test_a_policy_from_before_the_reduced_range_keeps_all_its_levels(applied, tiny_job, tmp_path):
    policy = json.loads((applied[0] / "policy.json").read_text())
    del policy["settings"]["bits"]["reduce_range"]
    (tmp_path / "policy.json").write_text(json.dumps(policy))
    old = automl.apply(tiny_job, tmp_path / "policy.json", **QUIET)
    assert (largest_codes(old.model)[0], largest_codes(applied[1].model)[0]) == (127, 64)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(20, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, 20, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.mix(self.mix(self.embedding(tokens)).tanh()).mean(1))


@pytest.mark.slow
def test_tied_weights_are_stored_once_and_stay_tied_through_training(tmp_path):
    data = torch.utils.data.TensorDataset(torch.randint(20, (300, 4)))
    options = {"compress": ["bits"], "finetune": {"steps": 5}, "export": {"formats": ["onnx"]}}
    result = automl.apply(Tied(), [4, 3], data=data, out=tmp_path, progress=False, **options)
    loaded = automl.load(tmp_path, Tied())
    assert loaded.head.weight is loaded.embedding.weight
    assert max(len(row.unique()) for row in loaded.embedding.weight) <= 8
    ranges = 2 * (16 + 20) + 16 * 4 / 8 + math.ceil(20 * 3 / 8)
    assert weight_bytes(loaded) == 256 * 4 / 8 + 320 * 3 / 8 + ranges + 4 * 16
    assert result.summary["exports"]["onnx"]["bytes"] > 0


def test_costs_count_bits_and_bit_operations(tiny_job):
    space, _, _ = space_of(tiny_job, compress=["bits"], bits={"activations": 4})
    weights, positions = (324, 1728, 1728, 2592, 96), (64, 64, 64, 16, 1)
    bits, activations = (8, 2, 3, 4, 32), (8, 4, 4, 4, 32)
    cost = space.cost([*bits, *activations])
    assert cost["bits"] == sum(map(int.__mul__, weights, bits)) / sum(weights)
    rows = zip(weights, positions, bits, activations, strict=True)
    assert cost["bitops"] == sum(w * p * b * a for w, p, b, a in rows)


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"bits": {"max": 4}}, [8, 4, 4, 4, 8]),
        ({"bits": {"first_and_last": "search"}, "budget": {"flops": None, "bits": 3}}, [3] * 5),
        ({"budget": {"flops": None, "bits": 4}}, [8, 3, 4, 4, 8]),
        ({"bits": {"max": 2, "pins": {"conv2": 32}, "first_and_last": 32}}, [32, 2, 32, 2, 32]),
    ],
)
def test_uniform_gives_fixed_bits(tiny_job, sections, expected):
    summary = automl.apply(tiny_job, "uniform", **{**BITS, **sections}, **QUIET).summary
    assert summary["best"]["values"] == expected


@pytest.mark.parametrize(
    ("policy", "overrides", "error", "message"),
    [
        ([8, 1, 4, 4, 8], [], automl.InputError, "conv1 is given 1 bits"),
        ([8, 4.5, 4, 4, 8], [], automl.InputError, "whole number from 2 to 8"),
        ("uniform", ["bits.max=9"], automl.InputError, r"bits\.max"),
        ("uniform", ["bits.activations=16"], automl.InputError, "2 to 8 bits"),
        ("uniform", ["compress=[bits, codebook]"], automl.InputError, "Keep one"),
        ("uniform", ["bits.range=1"], automl.InputError, r"bits\.range must be"),
        ("uniform", ["compress=[channels, bits]", "bits.range=8"], automl.InputError, "multiple=8"),
        ("uniform", ["budget.bits=2"], automl.BudgetError, "2.39 bits a weight"),
        ("uniform", ["budget.bytes=1kB"], automl.BudgetError, "1k bytes cannot be reached"),
        ("uniform", ["budget.flops=0.5"], automl.BudgetError, "what `compress` names"),
    ],
)
def test_bad_bits_and_budgets_are_explained(tiny_job, policy, overrides, error, message):
    with pytest.raises(error, match=message):
        automl.apply(tiny_job, policy, overrides=overrides, **BITS, **QUIET)


def test_damaged_or_newer_packed_weights_are_explained(applied, tiny_job, tmp_path):
    (tmp_path / "nets.py").write_text((tiny_job.parent / "nets.py").read_text())
    (tmp_path / "model.json").write_text((applied[0] / "model" / "model.json").read_text())
    for old, new, message in [(b"grid", b"gird", "later release"), (b":3,", b":4,", "damaged")]:
        (tmp_path / "weights.safetensors").write_bytes(weights_in(applied[0]).replace(old, new, 1))
        with pytest.raises(automl.InputError, match=message):
            automl.load(tmp_path, trust_code=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "budget", "share"),
    [
        ("bits", "bitops", 0.22),
        ("codebook", "bytes", 0.3),
    ],
)
def test_a_search_fine_tunes_candidates_within_the_budget(
    tiny_job, tmp_path, method, budget, share
):
    result = automl.search(
        tiny_job,
        compress=[method],
        budget={"flops": None, budget: share, "file": "weights"},
        search={"episodes": 4, "candidate_steps": 3},
        out=tmp_path,
        **QUIET,
    )
    summary = json.loads((tmp_path / "result.json").read_text())
    assert summary["best"][budget] <= share * summary["original"][budget]
    assert result.episodes[budget].max() <= share * summary["original"][budget]
    assert summary["best"]["score"] > summary["original"]["score"] - 0.06
    assert summary["best"]["bytes"] == len(weights_in(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layers", "sums"), [("resnet20", 19, 9), ("demo", 11, 4)])
def test_a_resnet_runs_on_integers_from_end_to_end(tmp_path, name, layers, sums):
    data = noise(1 if name == "demo" else 3, 8, 8, count=60)
    sections = {"compress": ["bits"], "bits": {"activations": 8}, "export": {"formats": ["onnx"]}}
    evaluator = evaluator_of(f"zoo:{name}", data, **sections)
    model, _ = build(evaluator, [8] * len(evaluator.workload.space.slots), "none")
    counts, _ = kernels(
        Export(Artifact.of(dump_weights(model))).run(evaluator).files["model.onnx"].read(), tmp_path
    )
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QGemm"]) == (layers, sums, 1)
    assert counts["Transpose"] <= 2


@pytest.mark.slow
@pytest.mark.parametrize("rounded", ["1.conv2", "1.downsample.0"])
def test_either_side_of_a_sum_runs_on_integers_without_the_other(tmp_path, rounded):
    projection = nn.Sequential(nn.Conv2d(8, 16, 1, 2), nn.BatchNorm2d(16))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    model = nn.Sequential(nn.Conv2d(3, 8, 3), BasicBlock(8, 16, 2, projection), *head).eval()
    bits = {"activations": 8, "min": 8, "max": 32}
    evaluator = evaluator_of(
        model, noise(3, 8, 8), compress=["bits"], bits=bits, export={"formats": ["onnx"]}
    )
    space = evaluator.workload.space
    values = [8 if slot.layers == (rounded,) else 32 for slot in space.slots]
    quantised, counts, distance = exported(evaluator, values, tmp_path)
    assert counts["QLinearConv"] == 1
    assert distance < 0.01
    assert space.cost(values)["bytes"] == weight_bytes(quantised)


def test_train_keeps_a_quantised_model_quantised(applied, tiny_job):
    before = applied[1].summary["best"]
    trained = automl.train(
        applied[1].model, tiny_job.parent / "data.npz", finetune={"steps": 5}, **QUIET
    )
    after = trained.summary["best"]
    assert (after["bits"], after["bytes"]) == (before["bits"], before["bytes"])
    assert max(len(row.unique()) for row in trained.model.conv2.weight) == 4
