"""The ONNX and .pt2 files, judged by their own runtimes."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
import transformers
from building import build, evaluator_of, noise
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

from automl.analysis.tracing import quietly
from automl.api.progress import tracking
from automl.config.schema import ExportSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.export import onnx_graph
from automl.export.axes import trace_freely
from automl.export.format import ExportSource
from automl.export.registry import format_named
from automl.latency.measure import open_onnx

CPU = torch.device("cpu")


class Tokens(nn.Module):
    """A tied embedding, and rows that are and are not whole blocks."""

    def __init__(self):
        super().__init__()
        self.embedding, self.up, self.down = (
            nn.Embedding(96, 64),
            nn.Linear(64, 80),
            nn.Linear(80, 64),
        )
        self.head = nn.Linear(64, 96, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.down(self.up(self.embedding(ids)).tanh()))


def tokens():
    torch.manual_seed(0)
    return Tokens().eval(), TensorDataset(torch.randint(96, (200, 8)))


def written(folder, model, data, values=None, name="onnx", **sections):
    """A built model, and its file opened in its runtime."""
    evaluator = evaluator_of(model, data, **sections)
    workload = evaluator.workload
    model, _ = build(evaluator, values or workload.space.full_values, "cached")
    source = ExportSource(model, workload.space.layers, workload.example, workload.job.export)
    format_named(name).write(source, folder)
    return model, format_named(name).open(folder, CPU, 1)


@torch.no_grad()
def distance(model, run, inputs):
    expected = tensors_in(run_model(model, inputs))[0]
    return float((tensors_in(run(inputs))[0] - expected).norm() / expected.norm())


def shapes(folder):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return [each.shape for each in session.get_inputs()]


def kernels(folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "ran.onnx"), 3
    onnxruntime.InferenceSession(folder / "model.onnx", options)
    return Counter(node.op_type for node in onnx.load(folder / "ran.onnx").graph.node)


def stored_bytes(folder):
    tensors = onnx.load(folder / "model.onnx").graph.initializer
    return sum(len(each.raw_data) for each in tensors)


def convolutions(*middle):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), *middle, nn.Conv2d(8, 3, 1))


class PadsOddWidths(nn.Module):
    def forward(self, images):
        return nn.functional.pad(images, (0, 1)) if images.shape[3] % 2 else images


class PadsToWindows(nn.Module):
    """Pads and halves the height, as each stage of Swin does."""

    def forward(self, images):
        return nn.functional.pad(images, (0, 0, 0, (7 - images.shape[2] % 7) % 7))[:, :, ::2]


def test_sizes_that_torch_would_take_hours_to_simplify_are_fixed():
    model = convolutions(*(PadsToWindows() for _ in range(8)))
    example = Batch(torch.randn(2, 3, 64, 64))
    traced = trace_freely(model, example, ExportSettings())
    assert all(axis.dim != 2 for axis in traced.free)
    assert distance(model, traced.program.module(), torch.randn(3, 3, 64, 64)) < 1e-5


@pytest.mark.parametrize("name", ["onnx", "pt2"])
def test_a_convolutional_model_takes_any_image_size(tmp_path, name):
    model, run = written(tmp_path, convolutions(), noise(3, 8, 8), name=name)
    assert distance(model, run, torch.randn(70, 3, 21, 6)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "export", "expected"),
    [
        (convolutions(), {"free_axes": False}, ["batch", 3, 8, 8]),
        (convolutions(), {"batch_size": 4}, [4, 3, "height", "width"]),
        (convolutions(PadsOddWidths()), {}, ["batch", 3, "height", 8]),
        (convolutions(nn.AdaptiveAvgPool2d(2)), {}, ["batch", 3, 8, 8]),
        (nn.Sequential(convolutions(), nn.Flatten(), nn.Linear(192, 2)), {}, ["batch", 3, 8, 8]),
    ],
)
def test_an_axis_is_fixed_by_the_job_or_where_the_graph_would_be_wrong(
    tmp_path, model, export, expected
):
    written(tmp_path, model, noise(3, 8, 8), export=export)
    assert shapes(tmp_path) == [expected]
    target = {"threads": 1, "device": "cpu", "batch_size": 4}
    [timed] = open_onnx((tmp_path / "model.onnx").read_bytes(), target)()
    assert timed.shape == model(torch.zeros(4, 3, 8, 8)).shape


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "bits"),
    [([4, 3, 4], {"range": 16}), ([2, 6, 8], {"range": 32}), ([2, 8, 4], {"range": "channel"})],
)
def test_weight_only_layers_use_the_n_bit_kernels(tmp_path, values, bits):
    model, run = written(tmp_path, *tokens(), values, compress=["bits"], bits=bits)
    ran = kernels(tmp_path)
    # Groups of 32 do not divide rows of 80, which get groups of 20.
    assert ran["MatMulNBits"] == (2 if bits["range"] == 32 else 3)
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored = {each.name for each in graph.initializer}
    assert all(set(n.input[1:]) <= stored for n in graph.node if n.op_type == "MatMulNBits")
    assert distance(model, run, torch.randint(96, (3, 13))) < 0.02
    widths = [{3: 4, 6: 8}.get(each, each) for each in values]
    weights = (5120 * (widths[0] + widths[1]) + 6144 * widths[2]) / 8
    blocks = 16384 / {"channel": 32}.get(bits["range"], bits["range"])
    assert weights < stored_bytes(tmp_path) < weights + 5 * blocks + 1500


@pytest.mark.slow
def test_without_ort_operators_the_file_is_standard_and_as_small(tmp_path):
    sections = {"compress": ["bits"], "export": {"ort_operators": False}}
    model, run = written(tmp_path, *tokens(), [4, 4, 4], **sections)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    assert distance(model, run, torch.randint(96, (3, 13))) < 1e-5
    assert stored_bytes(tmp_path) < 16384 / 2 + 2000
    assert "Mod" not in kernels(tmp_path)


@pytest.mark.slow
def test_dynamic_int8_is_what_was_scored(tmp_path):
    sections = {"compress": ["bits"], "bits": {"activations": "dynamic"}}
    original, data = tokens()
    model, run = written(tmp_path, original, data, [8, 5, 8, 8, 8, 8], **sections)
    assert kernels(tmp_path)["DynamicQuantizeMatMul"] == 3
    ids = torch.randint(96, (3, 13))
    assert distance(model, run, ids) < 0.1 * distance(original, run, ids)
    assert stored_bytes(tmp_path) < 16384 + 2000


@pytest.mark.slow
def test_symmetric_int8_has_what_tensorrt_needs(tmp_path):
    model = nn.Sequential(convolutions(), nn.Flatten(), nn.Linear(192, 2))
    sections = {"compress": ["bits"], "bits": {"activations": "symmetric"}}
    quantised, run = written(tmp_path, model, noise(3, 8, 8), [8] * 6, **sections)
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if "uantizeLinear" in node.op_type]
    assert len(zeros) >= 9
    assert all(each.dtype == "int8" and not each.any() for each in zeros)
    images = torch.randn(9, 3, 8, 8)
    assert distance(quantised, run, images) < 0.02
    assert distance(model, run, images) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "takes"), [("float16", "float16"), ("bfloat16", "float32")])
def test_half_precision_weights_stay_half_and_run_on_a_cpu(tmp_path, dtype, takes):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    working, _ = written(tmp_path, model.to(getattr(torch, dtype)), noise(64))
    session, inputs = onnxruntime.InferenceSession(tmp_path / "model.onnx"), torch.randn(3, 64)
    [outputs] = session.run(None, {"input": inputs.numpy().astype(takes)})
    torch.testing.assert_close(torch.tensor(outputs), working(inputs), atol=2e-3, rtol=0)
    assert stored_bytes(tmp_path) < 2.2 * 2 * 64 * 64


def test_weights_beyond_the_limit_go_into_a_file_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "LARGEST_FILE", 1000)
    model, run = written(tmp_path, *tokens(), export={"free_axes": False})
    assert (tmp_path / "model.onnx.data").stat().st_size >= 4 * 16384
    assert distance(model, run, torch.randint(96, (3, 8))) < 1e-5


@pytest.mark.slow
def test_t5_takes_two_texts_of_any_lengths(tmp_path):
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, use_cache=False
    )
    ids = torch.randint(3, 50, (3, 96, 8))
    data = StackDataset(input_ids=ids[0], attention_mask=ids[1] > 0, decoder_input_ids=ids[2])
    model = transformers.T5ForConditionalGeneration(config).eval()
    model, run = written(tmp_path, model, data, compress=["bits"])
    inputs = Batch(dict(data.datasets)).slice(0, 3).inputs
    assert distance(model, run, inputs | {"decoder_input_ids": ids[2, :3, :5]}) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("outputs", "size"), [(1, "channel"), (3, "tensor")])
@pytest.mark.parametrize("activations", ["dynamic", 32, 8])
def test_a_layer_with_a_single_range_runs_on_integers(tmp_path, outputs, size, activations):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))
    sections = {"compress": ["bits"], "bits": {"activations": activations, "range": size}}
    _, run = written(tmp_path, model, noise(64), [8] * (2 if activations == 32 else 4), **sections)
    assert distance(model, run, torch.randn(50, 64)) < 0.1


@pytest.mark.slow
def test_a_symmetric_file_has_standard_operators_and_unpacks_only_the_rows_it_reads(tmp_path):
    model = nn.Sequential(nn.Embedding(96, 40), nn.Linear(40, 8))
    sections = {"compress": ["bits"], "bits": {"activations": "symmetric"}}
    model, run = written(tmp_path, model, tokens()[1], [8, 8, 4], **sections)
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert {node.domain for node in graph.node} == {""}
    assert readers_of_tables(graph) == {"Gather"}
    assert distance(model, run, torch.randint(96, (3, 13))) < 0.02


def readers_of_tables(graph):
    tables = {each.name for each in graph.initializer if each.dims[:1] == [96]}
    return {node.op_type for node in graph.node if tables & set(node.input)}


@pytest.mark.slow
def test_a_half_precision_table_is_looked_up_before_it_is_widened(tmp_path):
    model = nn.Sequential(nn.Embedding(96, 40), nn.Linear(40, 8)).bfloat16()
    model, run = written(tmp_path, model, tokens()[1])
    assert readers_of_tables(onnx.load(tmp_path / "model.onnx").graph) == {"Gather"}
    assert distance(model, run, torch.randint(96, (3, 13))) < 1e-5


class Branches(nn.Module):
    def __init__(self, is_other):
        super().__init__()
        self.is_other = is_other

    def forward(self, images):
        return -images if self.is_other(*images.shape) else images


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnx", "pt2"])
@pytest.mark.parametrize(
    ("is_other", "taken", "refused"),
    [
        (lambda n, c, h, w: w > 40, (1, 3, 90, 40), (2, 3, 8, 41)),
        (lambda n, c, h, w: h < 4, (2, 3, 4, 1), (2, 3, 3, 8)),
        (lambda n, c, h, w: n > 20, (20, 3, 5, 5), (21, 3, 8, 8)),
        (lambda n, c, h, w: h * w > 900, (2, 3, 100, 9), (2, 3, 31, 30)),
        (lambda n, c, h, w: w % 50 == 23, (2, 3, 8, 74), (2, 3, 8, 73)),
        (lambda n, c, h, w: h / w > 4.5, (2, 3, 18, 4), (2, 3, 19, 4)),
        (lambda n, c, h, w: w == 1, (1, 3, 1, 2), (2, 3, 8, 1)),
        (lambda n, c, h, w: n == 1, (2, 3, 1, 9), (1, 3, 8, 8)),
    ],
)
def test_a_file_refuses_the_sizes_at_which_the_model_takes_another_path(
    tmp_path, name, is_other, taken, refused
):
    model = convolutions(Branches(is_other)).eval()
    source = ExportSource(model, [], Batch(torch.randn(2, 3, 8, 8)), ExportSettings())
    format_named(name).write(source, tmp_path)
    run = format_named(name).open(tmp_path, CPU, 1)
    assert distance(model, run, torch.randn(taken)) < 1e-5
    with pytest.raises(Exception, match=r"not.exported.for|Guard failed|Expected input"):
        run(torch.randn(refused))


@pytest.mark.slow
def test_padding_on_the_left_leaves_the_length_free(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model, mask = transformers.LlamaForCausalLM(config).eval(), torch.arange(8) >= 5
    inputs = {"input_ids": torch.randint(50, (2, 8)), "attention_mask": mask.long().repeat(2, 1)}
    format_named("onnx").write(ExportSource(model, [], Batch(inputs), ExportSettings()), tmp_path)
    assert shapes(tmp_path)[0] == ["batch", "sequence"]


def test_progress_is_still_shown_while_an_exporter_is_silenced(capsys):
    with tracking(True) as tracker, quietly():
        tracker.begin("exporting")
    assert "exporting" in capsys.readouterr().err
