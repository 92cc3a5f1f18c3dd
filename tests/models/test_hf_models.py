"""Transformers models, from a folder to a result that loads again."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from tiny_hf import reviews, save_classifier, save_language_model, write_reviews

import automl
from automl.api.arguments import gather_inputs

QUIET = {"export": {"formats": []}, "progress": False}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    write_reviews(folder / "train.tsv", 120)
    write_reviews(folder / "test.tsv", 33, seed=1)
    return folder


@pytest.mark.slow
def test_a_classifier_is_exported_chained_and_loaded_without_its_source(tmp_path, texts):
    source, first, second = save_classifier(tmp_path / "hf"), tmp_path / "a", tmp_path / "b"
    cut = automl.apply(
        source, "uniform", data=texts, budget={"flops": 0.8}, out=first, progress=False
    )
    shutil.rmtree(source)
    assert cut.summary["best"]["flops"] <= 0.8 * cut.summary["original"]["flops"]
    assert set(cut.summary["exports"]) == {"pt2", "onnx"}

    tokenizer = transformers.AutoTokenizer.from_pretrained(first / "model")
    inputs = tokenizer(
        ["a dull plot"] * 3, padding="max_length", max_length=16, return_tensors="pt"
    )
    inputs = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    session = onnxruntime.InferenceSession(first / "model" / "model.onnx")
    [logits] = session.run(["logits"], {key: each.numpy() for key, each in inputs.items()})
    assert np.allclose(logits, automl.load(first)(**inputs).logits.detach(), atol=1e-4)

    rounded = automl.apply(
        first, "uniform", data=texts, compress=["bits"], budget={"bits": 4}, out=second, **QUIET
    )
    assert rounded.summary["original"]["flops"] == cut.summary["best"]["flops"]
    assert torch.equal(automl.load(second)(**inputs).logits, rounded.model(**inputs).logits)

    # The program must not need transformers' output classes.
    script = f"""
import sys, torch
module = torch.export.load({str(first / "model" / "model.pt2")!r}).module()
ones = torch.ones(3, 16, dtype=torch.long)
logits = module(input_ids=ones, attention_mask=ones)["logits"]
print(list(logits.shape), "transformers" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.strip() == "[3, 2] False", run.stderr


def test_gpt2_has_the_librarys_perplexity_and_linear_layers(tmp_path, texts):
    source = save_language_model(tmp_path / "hf")
    result = automl.apply(
        source,
        "uniform",
        data={"source": str(texts), "own_text": 0},
        compress=["bits"],
        budget={"bits": 4},
        out=tmp_path / "run",
        **QUIET,
    )
    model = transformers.GPT2LMHeadModel.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rows = [tokenizer(text, return_tensors="pt")["input_ids"] for text, _ in reviews(33, 1)]
    surprise = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    expected = np.exp(surprise / sum(ids.numel() - 1 for ids in rows))
    assert result.summary["metric"]["name"] == "perplexity"
    assert result.summary["original"]["score"] == pytest.approx(expected, rel=1e-4)
    assert "transformer.h.0.attn.c_attn" in [slot["name"] for slot in result.summary["slots"]]
    for loaded in (automl.load(tmp_path / "run"), automl.load(tmp_path / "run", model)):
        assert torch.equal(loaded(rows[0]).logits, result.model(rows[0]).logits)


def test_an_image_classifier_reads_images_as_its_processor_does(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        image_size=16,
        patch_size=8,
        id2label={0: "Zebra", 1: "Ant"},
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "hf")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path / "hf")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype="u1"))
    (tmp_path / "images" / "train" / "ant").mkdir(parents=True)
    for number in range(20):
        image.save(tmp_path / "images" / "train" / "ant" / f"{number}.png")
    example = gather_inputs(tmp_path / "hf", tmp_path / "images", {}, ()).load().example
    expected = processor(image, return_tensors="pt")["pixel_values"]
    assert (example.inputs[:1] - expected).abs().max() < 0.02
    assert example.target.tolist() == [1, 1]


def test_neither_code_nor_pickles_are_loaded(tmp_path, texts):
    source = save_classifier(tmp_path / "hf")
    config = json.loads((source / "config.json").read_text())
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own", "AutoConfig": "own.C"}}
    (source / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(automl.InputError, match="own code is never run"):
        automl.evaluate(source, texts)
    assert not (tmp_path / "ran").exists()

    (source / "config.json").write_text(json.dumps(config))
    state = transformers.AutoModelForSequenceClassification.from_pretrained(source).state_dict()
    torch.save(state, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    with pytest.raises(automl.InputError, match="safetensors"):
        automl.evaluate(source, texts)


def test_a_folder_without_a_tokenizer_is_named(tmp_path, texts):
    source = save_classifier(tmp_path / "hf")
    for path in source.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(automl.InputError, match=r"Set data\.tokenizer"):
        automl.evaluate(source, texts)
