"""The passes that speed an ONNX graph up: they leave its outputs alone, and do remove the work."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from building import build, evaluator_of, noise
from torch import nn
from torch.utils.data import StackDataset

from automl.config.schema import ExportSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.export.format import ExportSource
from automl.export.registry import format_named
from automl.export.weights_file import dump_weights
from automl.runs.artifacts import Artifact
from automl.workers.exports import Export

pytestmark = pytest.mark.slow


def check(folder, model, example, *others, **settings):
    """Writes the file, compares it with the model, and gives its graph."""
    source = ExportSource(model.eval(), [], Batch(example), ExportSettings(**settings))
    format_named("onnx").write(source, folder)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    run = format_named("onnx").open(folder, torch.device("cpu"), 1)
    for inputs in (example, *others):
        with torch.no_grad():
            expected = tensors_in(run_model(model, inputs))
        torch.testing.assert_close(run(inputs), expected, atol=2e-5, rtol=1e-4)
    return onnx.load(folder / "model.onnx").graph


def tokens_through(graph, operator):
    """How many tokens each node of this type computes."""
    axes = {
        each.name: each.type.tensor_type.shape.dim for each in (*graph.value_info, *graph.output)
    }
    sizes = (axes[node.output[0]][1] for node in graph.node if node.op_type == operator)
    return [size.dim_param or size.dim_value for size in sizes]


def kernels(content, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "ran.onnx"), 3
    onnxruntime.InferenceSession(content, options)
    return Counter(node.op_type for node in onnx.load(folder / "ran.onnx").graph.node)


def classifier():
    torch.manual_seed(0)
    sizes = {"dim": 32, "hidden_dim": 64, "n_heads": 2, "n_layers": 2}
    config = transformers.DistilBertConfig(vocab_size=50, initializer_range=0.2, **sizes)
    return transformers.DistilBertForSequenceClassification(config).eval()


def texts(count, length):
    mask = torch.arange(length) <= torch.arange(count).unsqueeze(1) * 3 % length
    return {"input_ids": torch.randint(50, (count, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("fused", [False, True])
def test_a_classifiers_last_block_computes_one_token(tmp_path, fused):
    inputs = texts(2, 8), texts(5, 13), texts(1, 2)
    graph = check(tmp_path, classifier(), *inputs, ort_operators=fused)
    assert tokens_through(graph, "LayerNormalization") == ["sequence"] * 3 + [1, 1]
    counts = Counter(node.op_type for node in graph.node)
    assert (counts["MultiHeadAttention"], counts["IsNaN"]) == (2 * fused, 0)


@pytest.mark.parametrize(("pool", "tokens"), [("token", [17, 17, 17, 1, 1]), ("avg", [17] * 4)])
def test_a_vision_transformer_with_one_layer_for_queries_keys_and_values(tmp_path, pool, tokens):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model = timm.models.VisionTransformer(num_classes=3, global_pool=pool, **sizes)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    images = torch.randn(2, 3, 16, 16), torch.randn(3, 3, 16, 16)
    graph = check(tmp_path, model, *images, ort_operators=True)
    assert tokens_through(graph, "LayerNormalization")[: len(tokens)] == tokens
    assert sum(node.op_type == "MultiHeadAttention" for node in graph.node) == 2


class Reads(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(6, 6), read

    def forward(self, tokens):
        return self.read(self.layer(tokens).tanh())


def by_hand(x):
    return ((x @ x.mT / 3).softmax(-1) @ x)[:, 0]


@pytest.mark.parametrize(
    ("read", "computed"),
    [
        (lambda x: x[:, -1], 1),
        (lambda x: (x * x)[:, 2] + 1, 1),
        (lambda x: x.transpose(0, 1)[:1], 1),
        (lambda x: x[:, 0] + x[:, 1], "sequence"),
        (lambda x: (x[:, 0], x), "sequence"),
        (lambda x: (x - x.mean(1, keepdim=True))[:, 0], "sequence"),
        (lambda x: x.softmax(1)[:, 0], "sequence"),
        (lambda x: x.reshape(len(x), -1, 3)[:, 1], "sequence"),
        (by_hand, "sequence"),
    ],
)
def test_only_tokens_that_nothing_reads_are_dropped(tmp_path, read, computed):
    graph = check(tmp_path, Reads(read), torch.randn(2, 6, 6), torch.randn(2, 9, 6), batch_size=2)
    [tokens] = tokens_through(graph, "Tanh")
    assert (tokens == 1) == (computed == 1)


def test_an_int8_file_gets_the_fast_kernels_and_the_originals_stays_plain(tmp_path):
    bits = {"compress": ["bits"], "bits": {"activations": "dynamic"}}
    data = StackDataset(**texts(200, 8))
    evaluator = evaluator_of(classifier(), data, export={"formats": ["onnx"]}, **bits)
    model, _ = build(evaluator, [8] * len(evaluator.workload.space.slots))
    fast, plain = (
        kernels(Export(weights).run(evaluator).files["model.onnx"].read(), tmp_path)
        for weights in (Artifact.of(dump_weights(model)), None)
    )
    assert (fast["Gelu"], fast["MultiHeadAttention"], fast["SkipLayerNormalization"]) == (2, 2, 0)
    assert fast["DynamicQuantizeMatMul"] + fast["MatMulIntegerToFloat"] == 14
    assert (plain["MultiHeadAttention"], plain["Softmax"], plain["IsNaN"]) == (0, 2, 2)


@pytest.mark.parametrize("rank", [None, 4])
def test_patches_of_any_image_go_through_the_int8_product(tmp_path, rank):
    layers = nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).eval()
    nn.init.uniform_(layers[1].weight, 0.5, 2)
    settings = {"compress": ["rank", "bits"], "bits": {"activations": "dynamic", "max": 32}}
    evaluator = evaluator_of(model, noise(3, 16, 16), export={"formats": ["onnx"]}, **settings)
    slots = evaluator.workload.space.slots
    values = [8 if s.rounds else (s.name == "0" and rank) or s.full for s in slots]
    built, _ = build(evaluator, values)
    content = Export(Artifact.of(dump_weights(built))).run(evaluator).files["model.onnx"].read()
    found = kernels(content, tmp_path)
    assert (found["Conv"], found["DynamicQuantizeMatMul"]) == (0, 3 if rank else 2)
    session = onnxruntime.InferenceSession(content)
    for images in (torch.randn(2, 3, 16, 16), torch.randn(1, 3, 22, 35)):
        [outputs] = session.run(None, {session.get_inputs()[0].name: images.numpy()})
        with torch.no_grad():
            torch.testing.assert_close(torch.from_numpy(outputs), built(images), atol=5e-3, rtol=0)
