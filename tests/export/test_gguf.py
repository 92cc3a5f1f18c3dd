"""The gguf format, judged by llama.cpp itself."""

import json
import shutil
import subprocess
from copy import deepcopy

import gguf
import pytest
import torch
import transformers
from building import evaluator_of
from tiny_decoders import (
    TEMPLATE,
    byte_level,
    disagreement,
    ratios,
    save_decoder,
    sentence_piece,
    tensors_in,
    text,
    token_ids,
    written,
)
from tiny_hf import save_language_model

import automl
from automl.export.gguf.runner import LlamaRunner
from automl.export.gguf.vocabulary import llama_ids
from automl.methods.gguf.ggml import TENSOR_TYPES, dequantise, types_for
from automl.methods.gguf.weights import rounded_blocks

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
GGUF = {"export": {"formats": ["gguf"]}}
LLAMA_3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0},
    **{"high_freq_factor": 4.0, "original_max_position_embeddings": 16},
}


def field(folder, key):
    return gguf.GGUFReader(folder / "model.gguf").fields[key].contents()


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ratio_of", "architecture"),
    [
        ({"family": "Qwen2"}, ratios(cut="mlp"), "qwen2"),
        ({"family": "Qwen2", "num_hidden_layers": 3}, ratios(cut="1", removed="0"), "deci"),
        ({"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}, ratios(), "llama"),
    ],
)
def test_llama_cpp_computes_what_a_cut_model_does(tmp_path, model, ratio_of, architecture):
    job = save_decoder(tmp_path, **model)
    cut, folder, priced = written(job, ratio_of, "gguf", compress=["depth", "channels"])
    assert field(folder, "general.architecture") == architecture
    assert field(folder, f"{architecture}.block_count") == 1 + (architecture == "deci")
    assert disagreement(cut, folder) < 3e-3
    assert 0 <= priced - sum(each.stat().st_size for each in folder.iterdir()) < 2500


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """A Mistral whose rows take K types, fitted to a size."""
    folder = tmp_path_factory.mktemp("mistral")
    sizes = {"hidden_size": 256, "intermediate_size": 288}
    job = save_decoder(folder, "Mistral", sentence_piece(), torch.bfloat16, **sizes)
    sections = {"compress": ["bits"], "budget": {"bytes": "400kB"}, **GGUF}
    return automl.apply(job, "uniform", out=folder / "run", progress=False, **sections), folder


@needs_llama_cpp
@pytest.mark.slow
def test_the_file_fills_its_budget_and_is_what_was_scored(quantised):
    result, folder = quantised
    assert 0.99 * 400_000 < (folder / "run/model/model.gguf").stat().st_size <= 400_000
    # llama.cpp rounds the activations to 8 bits, which the search does not.
    assert disagreement(result.model, folder / "run/model") < 0.04
    stored = tensors_in(folder / "run/model/model.gguf")["blk.0.ffn_up.weight"]
    weight = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type)).bfloat16()
    assert torch.equal(automl.load(folder / "run").model.layers[0].mlp.up_proj.weight, weight)


@needs_llama_cpp
@pytest.mark.slow
def test_generating_is_timed_in_llama_cpp_with_its_cache(quantised):
    folder, ids = quantised[1] / "run", token_ids()[:1]
    [speed] = json.loads((folder / "result.json").read_text())["generation_speeds"]
    assert (speed["format"], speed["against_torch"]) == ("gguf", False)
    runner = LlamaRunner(folder / "model/model.gguf", 1)
    stepwise, [whole] = runner.decode(ids[0].tolist()), runner(ids)
    assert (stepwise - whole[0, -1]).norm() < 0.05 * stepwise.norm()


@needs_llama_cpp
@pytest.mark.slow
def test_a_sentence_piece_tokenizer_and_its_chat_template_come_along(quantised):
    folder, sample = quantised[1], text(300, seed=5) + " Zürich 🙂"
    expected = transformers.AutoTokenizer.from_pretrained(folder / "model")(sample).input_ids
    assert llama_ids(folder / "run/model/model.gguf", sample) == expected
    assert field(folder / "run/model", "tokenizer.chat_template") == TEMPLATE


@needs_llama_cpp
@pytest.mark.slow
def test_llama_quantize_makes_the_same_tensors_from_the_list_of_types(tmp_path):
    job = save_decoder(tmp_path, hidden_size=256, intermediate_size=96)
    sections = {"compress": ["bits"], "repair": {"final": "none"}}
    whole = written(job, lambda _: 32, "gguf", tmp_path / "whole", **sections).folder
    bits = iter([2.625, 3.4375, 4.25, 4.5, 5.5, 6.5625, 4.5, 8.5, 5])
    ours = written(job, lambda _: next(bits), "gguf", **sections).folder
    options = ["--tensor-type-file", ours / "tensor-types.txt", whole / "model.gguf"]
    subprocess.run(["llama-quantize", *options, tmp_path / "theirs.gguf", "Q4_0", "1"], check=True)
    own, theirs = tensors_in(ours / "model.gguf"), tensors_in(tmp_path / "theirs.gguf")
    assert own["blk.0.ffn_down.weight"].tensor_type.name == "IQ4_NL"
    assert own["blk.0.attn_output.weight"].tensor_type.name == "Q4_K"
    for name, tensor in own.items():
        assert tensor.tensor_type == theirs[name].tensor_type, name
        assert tensor.data.tobytes() == theirs[name].data.tobytes(), name


@needs_llama_cpp
@pytest.mark.slow
def test_fine_tuning_leaves_the_quantised_tensors_as_they_are(tmp_path):
    job, sections = save_decoder(tmp_path, tie_word_embeddings=True), {"compress": ["bits"]}
    finetune = {"steps": 3, "batch_size": 4}
    model, _, _ = written(job, lambda _: 4.5, "gguf", finetune=finetune, **sections)
    evaluator, before = evaluator_of(job, finetune=finetune, **sections), deepcopy(model)
    evaluator.trainer(model, 3).train(evaluator.training_batches.steps(0, 3), 0)
    for (name, old), new in zip(before.named_parameters(), model.parameters(), strict=True):
        assert torch.equal(old, new) == (old.ndim == 2), name


@needs_llama_cpp
@pytest.mark.parametrize("kind", [types_for(256)[144], types_for(32)[176]], ids=lambda k: k.name)
def test_importance_and_then_feedback_lower_the_error_of_the_outputs(kind):
    mixing = torch.randn(768, 768) * torch.randn(768, 1).exp() ** 2 * torch.randn(768).exp()
    weights, second = torch.randn(16, 768), mixing.T @ mixing
    # The second's halves part a block of 256, as the statistics of a wide layer may.
    moments = [(part, second[None, part, part]) for part in (slice(0, 600), slice(600, 768))]
    ways = (((), False), (moments, False), (moments, True))
    rounded = (dequantise(kind, rounded_blocks(kind, weights, m, feedback=f)) for m, f in ways)
    errors = [((each - weights) @ mixing.T).norm() for each in rounded]
    assert errors[0] > 1.05 * errors[1] > 1.1 * errors[2]


def test_the_types_have_the_sizes_that_gguf_gives_them():
    for kind in TENSOR_TYPES:
        assert gguf.GGML_QUANT_SIZES[kind.code] == (kind.block, kind.size * kind.block // 256)
    assert [each.name for each in types_for(576).values()] == [
        "IQ4_NL",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
    ]


def test_a_missing_llama_cpp_is_named_before_any_work(tmp_path, monkeypatch):
    job = save_decoder(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(automl.InputError, match=r"needs llama\.cpp.*conda-forge"):
        automl.search(job, out=tmp_path / "run", budget={"flops": 0.5}, progress=False, **GGUF)
    assert not (tmp_path / "run").exists()


@needs_llama_cpp
@pytest.mark.parametrize(
    ("model", "sections", "message"),
    [
        ({}, {"compress": ["codebook"]}, "cannot hold what codebook makes"),
        ({}, {"compress": ["bits"], "export": {"formats": ["gguf", "hf"]}}, "a job of its own"),
        ({}, {"compress": ["bits"], "bits": {"max": 3}}, r"take only IQ4_NL \(4.5 bits\)"),
        ({"hidden_act": "gelu"}, {}, "its activation is gelu"),
        ({"tokenizer": byte_level(r"\S{1,2}")}, {"compress": ["bits"]}, "into other tokens"),
    ],
)
def test_a_job_that_gguf_cannot_hold_is_refused(tmp_path, model, sections, message):
    with pytest.raises(automl.InputError, match=message):
        automl.inspect(save_decoder(tmp_path, **model), **GGUF | sections)


def test_another_family_is_refused(tmp_path):
    (tmp_path / "text.txt").write_text(text(3000), "utf-8")
    folder = save_language_model(tmp_path / "gpt2")
    with pytest.raises(automl.InputError, match="this model is a GPT2LMHeadModel"):
        automl.inspect(str(folder), str(tmp_path / "text.txt"), **GGUF)
