"""What keeps int8 close to the original, and its file close to what was scored."""

import onnx
import pytest
import torch
from building import build, evaluator_of, noise
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.data.batch import Batch
from automl.export.format import ExportSource
from automl.export.registry import format_named
from automl.export.weights_file import dump_weights, weight_bytes
from automl.methods.quantisation.ranges import Emphasis, measure_ranges
from automl.methods.quantisation.sites import Site
from automl.models.attachments import attachments_of
from automl.runs.artifacts import Artifact

DYNAMIC = {"compress": ["bits"], "bits": {"activations": "dynamic"}}
STATIC = {"compress": ["bits"], "bits": {"activations": 8}}


@torch.no_grad()
def distance(model, other, inputs):
    expected = model(inputs)
    return float((other(inputs) - expected).norm() / expected.norm())


def in_onnx(evaluator, model, folder):
    workload = evaluator.workload
    source = ExportSource(model, workload.space.layers, workload.example, workload.job.export)
    format_named("onnx").write(source, folder)
    run = format_named("onnx").open(folder, torch.device("cpu"), 1)
    return lambda inputs: run(inputs)[0]


class Loud(nn.Module):
    """Two layers read a norm, and one a ReLU. Each has a channel 200 times as loud as the rest."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.one, self.other = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.last = nn.Linear(32, 8)
        with torch.no_grad():
            self.norm.weight[5], self.one.bias[9] = 200, 100
            for layer, channel in ((self.one, 5), (self.other, 5), (self.last, 9)):
                layer.weight[:, channel] /= 200

    def forward(self, rows):
        rows = self.norm(rows)
        return self.last((self.one(rows) + self.other(rows)).relu())


@pytest.mark.slow
def test_smoothing_saves_the_quiet_channels_in_the_model_and_in_its_files(tmp_path):
    original, inputs = Loud().eval(), torch.randn(50, 32)
    evaluator = evaluator_of(original, noise(32), **DYNAMIC)
    model, _ = build(evaluator, [8] * 6)
    error = distance(original, model, inputs)
    assert distance(model, in_onnx(evaluator, model, tmp_path), inputs) < 0.2 * error
    graph = onnx.load(tmp_path / "model.onnx").graph
    makers = {node.output[0]: node.op_type for node in graph.node}
    rounded = [makers[n.input[0]] for n in graph.node if n.op_type == "DynamicQuantizeLinear"]
    assert rounded == ["LayerNormalization", "Mul"]

    assert evaluator.workload.space.cost([8] * 6)["bytes"] >= weight_bytes(model)
    assert torch.equal(evaluator.restore(Artifact.of(dump_weights(model)))(inputs), model(inputs))
    for each in attachments_of(model):
        each.scales = None
    assert distance(original, model, inputs) > 10 * error


@pytest.mark.parametrize("repair", ["cached", "sequential"])
def test_smoothing_follows_cut_channels_and_factors(repair):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh()).eval()
    with torch.no_grad():
        model[0].weight[40] *= 200
        model[0].bias[40], model[2].weight[:, 40] = 300, model[2].weight[:, 40] / 200
    methods = {"compress": ["channels", "rank", "bits"], "budget": {"file": "tensors"}}
    evaluator = evaluator_of(model, noise(32), **DYNAMIC | methods)
    space, inputs = evaluator.workload.space, torch.randn(50, 32)
    cut = {("channels", "0"): 48, ("rank", "2"): 16}
    in_float = [cut.get((slot.method, slot.name), slot.full) for slot in space.slots]
    values = [8 if s.method == "bits" else v for s, v in zip(space.slots, in_float, strict=True)]
    quantised, _ = build(evaluator, values, repair)
    assert quantised[2].first.weight.shape == (16, 48)
    assert space.cost(values)["bytes"] == weight_bytes(quantised)
    assert distance(build(evaluator, in_float, repair)[0], quantised, inputs) < 0.08


def test_a_smoothed_model_stays_so_when_it_is_trained_or_compressed_again():
    quiet = {"data": noise(32), "export": {"formats": []}, "progress": False}
    original, inputs = Loud().eval(), torch.randn(50, 32)
    first = automl.apply(original, "uniform", finetune={"steps": 2}, **DYNAMIC, **quiet).model
    assert distance(original, first, inputs) < 0.05
    again = automl.apply(first, [0.75], compress=["channels"], **quiet).model
    scales = {each.target: each.scales for each in attachments_of(again) if each.kind == "dynamic"}
    assert (len(scales["one"]), len(scales["last"])) == (32, 24)


def test_a_range_serves_the_channels_that_matter():
    values = torch.randn(64, 2, 16, 16) * torch.tensor([1, 30]).view(2, 1, 1)
    site, model = Site("", "input"), nn.Identity()
    alike, weighted = (
        measure_ranges(model, [site], Batch(values), emphases)[site.name][8, 0]
        for emphases in ({}, {site.name: Emphasis(torch.tensor([1, 1e-9]), 1)})
    )
    assert 255 * weighted < 12 < 200 < 255 * alike


def test_a_channel_that_seldom_passes_its_relu_bears_all_its_harm_when_it_does():
    values, site = torch.rand(64, 2, 16, 16), Site("", "input")
    values[:, 1] = 0
    values[:, 1, 0, 0] = 30
    harms, model = torch.tensor([1, 1e-4]), nn.Identity()
    everywhere, gated = (
        measure_ranges(model, [site], Batch(values), {site.name: Emphasis(harms, 1, is_gated)})
        for is_gated in (False, True)
    )
    assert 255 * everywhere[site.name][8, 0] < 10 < 25 < 255 * gated[site.name][8, 0]


def test_no_levels_are_spent_below_where_hard_swish_is_zero():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Hardswish(), nn.Conv2d(4, 4, 1), nn.Flatten())
    model[0].bias.data[0] = -100
    quantised, _ = build(evaluator_of(model.eval(), noise(4, 4, 4), **STATIC), [8] * 4)
    [before] = (
        e
        for e in attachments_of(quantised)
        if (e.kind, e.target) == ("activation", "0") and e.side == "output"
    )
    assert -3.1 < -before.zero * before.step <= -3
    assert distance(model, quantised, torch.randn(20, 4, 4, 4)) < 0.03


@pytest.mark.parametrize(("bits", "is_refitted"), [(8, False), (4, True)])
def test_eight_bits_are_worth_no_refit(bits, is_refitted):
    evaluator = evaluator_of(Loud().eval(), noise(32), **DYNAMIC)
    values = [bits] * 3 + [8] * 3
    cheap, full = (dump_weights(build(evaluator, values, r)[0]) for r in ("cached", "sequential"))
    assert (cheap != full) == is_refitted


@pytest.mark.slow
@pytest.mark.parametrize("between", [nn.Identity, nn.ReLU])
def test_a_float_layer_between_int8_ones_stays_float_in_the_runtime(tmp_path, between):
    torch.manual_seed(0)
    parts = (nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), between(), nn.Conv2d(8, 8, 1), nn.Flatten())
    model, inputs = nn.Sequential(*parts).eval(), torch.randn(200, 8, 4, 4)
    with torch.no_grad():  # One range for all its weights would leave only this one.
        model[0].weight[0], model[0].bias[0], model[1].weight[0, 0] = 0, 0, 500
    evaluator = evaluator_of(model, TensorDataset(inputs), **STATIC)
    quantised, _ = build(evaluator, [8, 32, 8] * 2)
    assert distance(quantised, in_onnx(evaluator, quantised, tmp_path), inputs) < 0.005
