"""A transformers model's folder, as optimum and sentence-transformers open it.

They need another transformers than this package. To run them too, set OPTIMUM_PYTHON to the
python of an environment with `optimum-onnx` and `sentence-transformers`. Likewise,
OPENVINO_PYTHON is one with `openvino`.
"""

import json
import os
import subprocess

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny_hf import reviews, save_classifier, save_embedder, write_reviews

import automl

pytestmark = pytest.mark.slow

TEXTS = ["the film is great", "a very very dull plot and a flat film"]
JOB = {
    "compress": ["channels", "bits"],
    "budget": {"flops": 0.8},
    "bits": {"activations": "dynamic", "min": 8},
    "export": {"formats": ["onnx"]},
    "task": {"allow_chance": True},
    "progress": False,
}


def applied(folder, data):
    automl.apply(str(folder), "uniform", data=str(data), out=folder.parent / "run", **JOB)
    return folder.parent / "run"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifier")
    return applied(save_classifier(root / "given"), write_reviews(root / "a.tsv", 200))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedder")
    folder = save_embedder(root / "given", ("Pooling", "Dense", "Normalize"))
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text('{"in_features": 32, "out_features": 8}')
    dense = {"linear.weight": torch.randn(8, 32) / 6, "linear.bias": torch.randn(8) / 6}
    save_file(dense, folder / "2_Dense/model.safetensors")
    return applied(folder, write_reviews(root / "a.tsv", 200))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    root = tmp_path_factory.mktemp("reranker")
    folder = save_classifier(root / "given")
    config = transformers.AutoConfig.from_pretrained(folder, id2label={0: "LABEL_0"})
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    pairs = zip(reviews(200), reviews(200, 1), strict=True)
    rows = (json.dumps({"query": a, "passage": b}) for (a, _), (b, _) in pairs)
    (root / "a.jsonl").write_text("\n".join(rows))
    return applied(folder, root / "a.jsonl")


def outputs_of(run, *texts):
    session = onnxruntime.InferenceSession(run / "model/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    encoded = tokenizer(*texts, padding=True, return_tensors="np")
    values = session.run(None, {each.name: encoded[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), values, strict=True))


def test_the_folder_has_the_config_with_its_labels_and_no_further_weights(classifier):
    config = transformers.AutoConfig.from_pretrained(classifier / "model")
    assert config.id2label == {0: "NEGATIVE", 1: "POSITIVE"}
    assert config.architectures == ["DistilBertForSequenceClassification"]
    assert str(classifier.parent) not in (classifier / "model/config.json").read_text()
    assert list(outputs_of(classifier, TEXTS)) == ["logits"]
    weights = {p.name for p in classifier.rglob("*") if p.suffix in (".onnx", ".safetensors")}
    assert weights == {"model.onnx", "weights.safetensors"}


def test_the_folder_is_still_a_source_for_another_job(classifier):
    found = automl.inspect(str(classifier / "model"), data=str(classifier.parent / "a.tsv"))
    stored = json.loads((classifier / "result.json").read_text())
    assert found["original"]["flops"] == stored["best"]["flops"]


def test_the_folder_s_pooling_makes_the_file_s_vectors_of_its_tokens(embedder):
    from sentence_transformers import util

    outputs = outputs_of(embedder, TEXTS)
    assert list(outputs) == ["sentence_embedding", "last_hidden_state"]
    features = {
        "token_embeddings": torch.from_numpy(outputs["last_hidden_state"]),
        "attention_mask": torch.tensor([[1] * 4 + [0] * 5, [1] * 9]),
    }
    for module in json.loads((embedder / "model/modules.json").read_text())[1:]:
        kind = util.import_from_string(module["type"])
        features = kind.load(str(embedder / "model"), subfolder=module["path"])(features)
    vectors = features["sentence_embedding"].detach()
    np.testing.assert_allclose(vectors, outputs["sentence_embedding"], atol=0.02)


def by_its_snippet(run, shown):
    if not (python := os.environ.get("OPTIMUM_PYTHON")):
        pytest.skip("OPTIMUM_PYTHON is not set")
    snippets = json.loads((run / "result.json").read_text())["snippets"]
    [code] = (each["code"] for each in snippets if "optimum" in each["title"])
    code = code.replace("Your text.", TEXTS[0]).replace("Its pair.", TEXTS[1])
    command = [python, "-I", "-c", f"{code}\nimport json\nprint(json.dumps({shown}))"]
    return json.loads(subprocess.check_output(command, cwd=run).splitlines()[-1])


def test_a_pipeline_gives_the_label_s_name(classifier):
    [answer] = by_its_snippet(classifier, "outputs")
    [chances] = torch.from_numpy(outputs_of(classifier, TEXTS[:1])["logits"]).softmax(1)
    label = ["NEGATIVE", "POSITIVE"][chances.argmax()]
    assert answer == {"label": label, "score": pytest.approx(float(chances.max()), abs=1e-5)}


def test_sentence_transformers_gives_the_file_s_vectors(embedder):
    wanted = outputs_of(embedder, TEXTS[:1])["sentence_embedding"]
    np.testing.assert_allclose(by_its_snippet(embedder, "outputs.tolist()"), wanted, atol=0.02)


def test_a_cross_encoder_gives_the_file_s_scores(reranker):
    wanted = torch.from_numpy(outputs_of(reranker, TEXTS[:1], TEXTS[1:])["logits"]).sigmoid()
    np.testing.assert_allclose(by_its_snippet(reranker, "outputs.tolist()"), wanted[0], atol=1e-5)


IN_OPENVINO = """
import json, sys, numpy, openvino
model = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
given = json.loads(sys.argv[2])
print(model({x.any_name: numpy.array(given[x.any_name]) for x in model.inputs})[0].tolist())
"""


@pytest.mark.parametrize("name", ["classifier", "embedder"])
def test_openvino_gives_what_onnx_runtime_does(request, name):
    if not (python := os.environ.get("OPENVINO_PYTHON")):
        pytest.skip("OPENVINO_PYTHON is not set")
    run = request.getfixturevalue(name)
    encoded = transformers.AutoTokenizer.from_pretrained(run / "model")(TEXTS, padding=True)
    command = [python, "-I", "-c", IN_OPENVINO, run / "model/model.onnx", json.dumps(dict(encoded))]
    printed = subprocess.check_output(command, env=os.environ | {"CI": "true"})  # No telemetry.
    wanted, *_ = outputs_of(run, TEXTS).values()
    np.testing.assert_allclose(json.loads(printed), wanted, atol=0.02)
