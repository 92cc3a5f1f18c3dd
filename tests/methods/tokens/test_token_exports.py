"""A model that merges tokens, in the formats that hold it."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from building import build, evaluator_of
from token_models import (
    OwnEncoder,
    clip_text,
    embedder,
    pictures,
    text_batch,
    texts,
    torchvision_vit,
    vit,
)

from automl.config.schema import ExportSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.export.format import ExportSource
from automl.export.registry import format_named

pytestmark = pytest.mark.slow

TEXTS = [text_batch(*sizes) for sizes in ((1, 1), (4, 1), (1, 2), (1, 3), (5, 9), (3, 70))]
TEXTS += [{name: each.flip(1) for name, each in text_batch(5, 9).items()}]
IMAGES = [pictures(count).tensors[0] for count in (1, 5)]


def written(folder, name, model, data, **settings):
    evaluator = evaluator_of(model, data, compress=["tokens"], tokens={"merge": True})
    workload = evaluator.workload
    built = build(evaluator, [85, 40, workload.space.slots[-1].values[0]])[0]
    source = ExportSource(built, [], workload.example, ExportSettings(**settings))
    format_named(name).write(source, folder)
    return built, format_named(name).open(folder, torch.device("cpu"), 1)


@pytest.mark.parametrize(
    ("name", "model", "data", "others"),
    [
        ("onnx", embedder, texts, TEXTS),
        (
            "onnx",
            lambda: OwnEncoder(batch_first=False, tags=True),
            texts,
            [*TEXTS, text_batch(4, 300)],
        ),
        ("onnx", clip_text, texts, TEXTS),
        ("pt2", vit, pictures, IMAGES),
    ],
)
def test_a_file_takes_any_batch_and_length(tmp_path, name, model, data, others):
    built, run = written(tmp_path, name, model(), data())
    for inputs in others:
        with torch.no_grad():
            expected = tensors_in(run_model(built, inputs))
        actual, mask = tensors_in(run(inputs)), Batch(inputs).token_mask
        if expected[0].ndim == 3:  # A tagger's outputs for padding mean nothing.
            actual, expected = actual[0][mask], expected[0][mask]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    if name == "onnx":
        assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}


@pytest.mark.parametrize(("model", "layers"), [(vit, 13), (torchvision_vit, 7)])
def test_int8_kernels_and_fused_attention_survive_and_nothing_moves_the_keys(
    tmp_path, model, layers
):
    bits = {"activations": "dynamic", "min": 8, "max": 8}
    evaluator = evaluator_of(model(), pictures(), compress=["tokens", "bits"], bits=bits)
    space, example = evaluator.workload.space, evaluator.workload.example
    built = build(evaluator, [85, 40, 0, *(slot.values[0] for slot in space.slots[3:])], "cached")[
        0
    ]
    format_named("onnx").write(
        ExportSource(built, space.layers, example, ExportSettings()), tmp_path
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "ran.onnx"), 3
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    kernels = Counter(node.op_type for node in onnx.load(tmp_path / "ran.onnx").graph.node)
    assert (kernels["MultiHeadAttention"], kernels["DynamicQuantizeMatMul"]) == (3, layers)
    run = format_named("onnx").open(tmp_path, torch.device("cpu"), 1)
    assert [len(run(each)[0]) for each in IMAGES] == [1, 5]
    assert kernels["Transpose"] <= 3  # Of the patches, and of one row of scores for each merge.
