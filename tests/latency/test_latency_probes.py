"""Probes and stand-ins do the work of the exported files, and a table of them prices any plan."""

import json
import math
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from building import build, evaluator_of, noise, space_of
from tiny_hf import save_classifier
from token_models import pictures, vit
from torch import nn
from torch.nn import functional

from automl.analysis.layers import layers_of
from automl.config.execution import LatencySettings
from automl.export.format import ExportSource
from automl.export.registry import format_named, write_formats
from automl.latency.measure import filled_table, open_onnx
from automl.latency.onnx_probes import onnx_probe
from automl.latency.prediction import LatencyModel
from automl.latency.profiling import Planner, plan_profile, varied_policy
from automl.latency.runtimes import open_probe
from automl.latency.widths import with_round_widths
from automl.runs.latency import LatencyTable

TORCH = LatencySettings(runtime="torch")


class Block(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.norm = is_fused, nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.transpose(-1, -2)).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer(is_fused=True):
    return nn.Sequential(
        nn.Linear(32, 32), Block(is_fused), Block(is_fused), nn.Linear(32, 4)
    ), noise(20, 32, count=40)


def convolutional():
    stem = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    body = nn.Conv2d(16, 32, 1), nn.Hardswish(), nn.Conv2d(32, 32, 3, padding=1, groups=32)
    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
    return nn.Sequential(*stem, *body, *head), noise(3, 32, 32, count=40)


def kernels_in(content, folder):
    """The operators that take the time, as ONNX Runtime has them after its own rewriting."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 3
    onnxruntime.InferenceSession(content, options)
    kinds = (node.op_type for node in onnx.load(folder / "run.onnx").graph.node)
    heavy = ("Conv", "Gemm", "MatMulInt", "QuantizeMatMul", "Attention", "Softmax", "Norm", "Gelu")
    return Counter(
        each for each in kinds if any(map(each.__contains__, (*heavy, "Erf", "MaxPool")))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("make", "activations"), [(convolutional, 8), (transformer, "dynamic")])
def test_a_stand_in_runs_the_kernels_of_the_exported_file(make, activations, tmp_path):
    """If this fails after a change to the export, `onnx_probes.py` must follow that change."""
    settings = {"compress": ["bits"], "bits": {"activations": activations, "min": 8}}
    model, data = make()
    # The fused attention takes as long as the standard operators that stand in for it.
    settings["export"] = {"free_axes": False, "ort_operators": False}
    evaluator = evaluator_of(model, data, **settings)
    space, task, job = space_of(model, data, **settings)
    in_float = {space.layers[0].name}
    values = [s.full if in_float.issuperset(s.layers) else 8 for s in space.slots]
    built, _ = build(evaluator, values, "none")
    source = ExportSource(built, layers_of(built, space.layers), task.example, job.export)
    exported = write_formats(source, [format_named("onnx")])[0]["onnx"]["model.onnx"].read()
    expected = kernels_in(exported, tmp_path)
    assert expected["QLinearConv"] + expected["DynamicQuantizeMatMul"] >= 2
    stand_in = kernels_in(onnx_probe(Planner(job, task, space).stand_in(values)), tmp_path)
    # With a fixed batch, the runtime turns a float product and its bias into one operator.
    assert stand_in - Counter(Gemm=1) == expected - Counter(Gemm=1)


@pytest.mark.parametrize("activations", [32, 8])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(8, 8, 3, 2, 1, groups=8), (8, 12, 12)),
        (nn.Conv2d(8, 12, 4, 4, groups=2), (8, 16, 16)),
        (nn.Conv2d(4, 4, 3, padding=2, dilation=2), (4, 6, 30)),
        (nn.Conv1d(4, 6, 5), (4, 20)),
        (nn.Conv3d(2, 4, 3, padding=1), (2, 4, 4, 4)),
        (nn.ConvTranspose2d(4, 6, 2, 2), (4, 5, 5)),
        (nn.Linear(5, 7), (3, 5)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_probe_does_its_layers_work_in_both_runtimes(layer, shape, activations):
    model = nn.Sequential(layer)
    settings = {"compress": ["bits"], "bits": {"activations": activations}}
    space, task, job = space_of(model, noise(*shape), latency={"batch_size": 2}, **settings)
    planner = Planner(job, task, space)
    [(_, times)] = planner.layers()
    assert list(times) == ["float", "integer" if activations == 8 else "integer weights"]
    for each in times.values():
        probe = planner.probes[each["ms"][0][0]]
        output = open_onnx(onnx_probe(probe), job.latency.model_dump())()[0]
        assert output.size == model(torch.zeros(2, *shape)).numel()
    open_probe(TORCH, planner.probes[times["float"]["ms"][0][0]])()


def test_a_probe_of_patches_runs_the_int8_product(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4))
    settings = {"compress": ["bits"], "bits": {"activations": "dynamic", "max": 32}}
    space, task, job = space_of(model, noise(3, 18, 13), **settings)
    planner = Planner(job, task, space)
    [(_, times)] = planner.layers()
    content = onnx_probe(planner.probes[times["dynamic"]["ms"][0][0]])
    assert open_onnx(content, job.latency.model_dump())()[0].shape == (1, 8, 4, 3)
    assert not any("Conv" in each for each in kernels_in(content, tmp_path))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(4, 64, 4, padding="same"), nn.LSTM(64, 128)
        self.head = nn.Linear(192, 3)

    def forward(self, x):
        x = functional.silu(self.conv(x)).permute(2, 0, 1)
        return self.head(torch.cat([self.lstm(x)[0], x.sigmoid()], -1).mean(0))


def multiplications(probe):
    total = 0
    for op in probe.ops:
        if op.weight:
            total += math.prod(op.shape) * math.prod(op.weight[1:])
        elif op.kind == "product":
            total += math.prod(op.shape) * probe.ops[op.sources[0]].shape[-1]
        elif op.kind == "attention":
            total += 2 * math.prod(op.shape) * probe.ops[op.sources[1]].shape[-2]
    return total


MODELS = {
    "fused attention": transformer,
    "written attention": lambda: transformer(is_fused=False),
    "convolutions": convolutional,
    "residual": lambda: ("zoo:resnet20", noise(3, 32, 32, count=40)),
    "recurrent": lambda: (Recurrent(), noise(4, 40, count=40)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_stand_in_runs_and_multiplies_as_much_as_its_plan(name):
    methods = ["channels", "depth", "rank", "resolution"]
    space, task, job = space_of(*MODELS[name](), compress=methods)
    planner, random = Planner(job, task, space), np.random.default_rng(0)
    for _ in range(6):
        values = varied_policy(space, random, 0)
        probe = planner.stand_in(values)
        assert multiplications(probe) == pytest.approx(space.cost(values)["flops"], rel=0.05)
        for settings in (job.latency, TORCH):
            open_probe(settings, probe)()


def made_up_ms(probe):
    """A device on which integers multiply thrice as fast, and each value of an operation counts."""
    ms = 0.0
    for op in probe.ops:
        values = math.prod(op.shape)
        if op.weight:
            ms += values * math.prod(op.weight[1:]) / (1 if op.kernel == "float" else 3)
        elif op.kind == "attention":
            ms += 8 * values * probe.ops[op.sources[1]].shape[-2]
        elif op.kind in ("gelu", "layer_norm", "hardswish"):
            ms += 30 * values
    return 1e-6 * (ms + 1) / probe.copies


def made_up_table(job, task, space):
    profile = plan_profile(job, task, space)
    times = {name: made_up_ms(probe) for name, probe in profile.probes.items()}
    return LatencyTable.model_validate(filled_table(profile.plan, times))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "activations"), [("residual", 8), ("fused attention", "dynamic")])
def test_plans_that_mix_float_and_integers_and_all_methods_are_predicted(name, activations):
    methods = ["channels", "depth", "rank", "resolution", "bits"]
    space, task, job = space_of(
        *MODELS[name](), compress=methods, bits={"activations": activations}
    )
    space, random = with_round_widths(space, 8), np.random.default_rng(1)
    predict, planner = (
        LatencyModel(made_up_table(job, task, space), space),
        Planner(job, task, space),
    )
    for integers in np.linspace(0, 1, 20):
        values = varied_policy(space, random, integers)
        expected = made_up_ms(planner.stand_in(values))
        assert predict(space.plan(values)) == pytest.approx(expected, rel=0.1)


def test_attention_is_priced_by_the_square_of_its_own_blocks_positions():
    space, task, job = space_of(*transformer(), compress=["depth"])
    table = made_up_table(job, task, space).model_dump()
    # Layers take no time here, so all of it is that of the other operations.
    for times in table["layers"].values():
        times["float"]["ms"] = [[1e-9]]
    table["operations"] = [each for each in table["operations"] if each["kind"] == "attention"]
    total = sum(each["ms"] for each in table["operations"])
    table["models"] = [{"values": space.full_values, "ms": total}]
    plan = space.plan(space.full_values)
    plan.positions[[layer.name.startswith("2.") for layer in space.layers]] /= 2
    predicted = LatencyModel(LatencyTable.model_validate(table), space)(plan)
    assert predicted == pytest.approx(total * (1 + 1 / 4) / 2, rel=1e-3)


def test_a_float_layer_between_integer_ones_pays_for_two_conversions():
    space, task, job = space_of(*convolutional(), compress=["bits"], bits={"activations": 8})
    table = made_up_table(job, task, space).model_dump()
    for times in table["layers"].values():
        times["integer"] = times["float"]
    table["links"] = [link | {"ms": 2.0} for link in table["links"]]
    table["models"] = table["models"][:1]
    predict = LatencyModel(LatencyTable.model_validate(table), space)
    whole, mixed = (
        predict(space.plan([s.full if s.layers == (name,) else 8 for s in space.slots]))
        for name in (None, "4")
    )
    assert mixed - whole == pytest.approx(2, rel=0.01)


def test_a_text_model_is_timed_at_its_usual_length(tmp_path):
    path = tmp_path / "reviews.tsv"
    texts = (f"{'good ' * (4 if n % 10 else 30)}w{n}\t{n % 2}\n" for n in range(100))
    path.write_text("".join(texts))
    source = str(save_classifier(tmp_path / "model"))

    def tokens(**settings):
        space, task, job = space_of(source, path, **settings)
        probe = Planner(job, task, space).stand_in(space.full_values)
        return next(op.shape[2] for op in probe.ops if op.kind == "attention")

    assert 5 <= tokens() <= 10 < tokens(latency={"batch_size": 16})
    assert tokens(export={"free_axes": False}) >= 31


def test_equal_blocks_share_their_probes_and_a_machine_times_each_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    counts = []

    def measured(**latency):
        space, task, job = space_of(*transformer(), compress=["depth"], latency=latency)
        profile = plan_profile(job, task, space)
        assert profile.table["layers"]["1.qkv"] == profile.table["layers"]["2.qkv"]
        return profile.measured(counts.append, lambda: None)

    monkeypatch.setattr("automl.latency.profiling._OWN_SHARE", 0)
    assert measured() == measured()
    [file] = (tmp_path / "automl" / "latency").iterdir()
    measured(batch_size=2)
    for damage in (
        b"",
        b"[1]",
        json.dumps(dict.fromkeys(json.loads(file.read_text()), -1)).encode(),
    ):
        file.write_bytes(damage)
        measured()
    measured()
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # No folder can be made there.
    measured()
    assert [bool(count) for count in counts] == [True, False, True, True, True, True, False, True]


def test_fewer_tokens_are_predicted_and_only_a_block_that_merges_pays_for_it():
    space, task, job = space_of(vit(), pictures(), compress=["tokens"])
    table = made_up_table(job, task, space).model_dump()
    table["merges"] = [each | {"ms": (1, 10)} for each in table["merges"]]
    predict = LatencyModel(LatencyTable.model_validate(table), space)
    planner = Planner(job, task, space)
    for values, merging in (([50, 80, 0], 11), ([100, 50, 100], 11), ([100, 100, 0], 0)):
        expected = made_up_ms(planner.stand_in(values))
        assert predict(space.plan(values)) - merging == pytest.approx(expected, rel=0.1)
