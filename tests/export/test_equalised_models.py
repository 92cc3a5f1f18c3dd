import shutil

import pytest
import torch
import transformers
from tiny_decoders import disagreement, prepared, ratios, save_decoder, token_ids, written

from automl.analysis.scale_links import find_links, keeps_outputs
from automl.data.batch import briefly

ATTENTION = {"input_layernorm": "q_proj k_proj v_proj", "v_proj": "o_proj"}
LLAMA = ATTENTION | {"post_attention_layernorm": "gate_proj up_proj", "up_proj": "down_proj"}
FAMILIES = {
    "Llama": ({}, LLAMA),
    "Qwen2": ({}, LLAMA),
    "Gemma3": (
        {"head_dim": 16},
        ATTENTION | {"pre_feedforward_layernorm": "gate_proj up_proj", "up_proj": "down_proj"},
    ),
    "Phi3": (
        {"pad_token_id": 0},
        {
            "input_layernorm": "qkv_proj",
            "qkv_proj": "o_proj",
            "post_attention_layernorm": "gate_up_proj",
            "gate_up_proj": "down_proj",
        },
    ),
    "Starcoder2": ({}, ATTENTION | {"post_attention_layernorm": "c_fc"}),
    "Mixtral": ({"num_local_experts": 32}, ATTENTION),
}
BITS = {"compress": ["bits"]}
needs_llama = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")


def links_of(job, **sections):
    _, task, space = prepared(job, "hf", **BITS, **sections)
    sample = briefly(task.model, task.example.slice(0, 1))
    return find_links(task.model, space.layers, sample), task


def named(links):
    def last(name):
        return name.rpartition(".")[2]

    return {last(each.source): " ".join(map(last, each.readers)) for each in links}


def original_in(job):
    return transformers.AutoModelForCausalLM.from_pretrained(job.parent / "model")


@torch.no_grad()
def error_of(model, original):
    mine, theirs = (each(token_ids()).logits for each in (model, original))
    return float((mine - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_links_are_found_and_scaled_without_changing_its_outputs(family, tmp_path):
    settings, expected = FAMILIES[family]
    job = save_decoder(tmp_path, family, **settings)
    assert named(links_of(job)[0]) == expected
    model, original = written(job, ratios(bits=lambda _: 8), "hf", **BITS).model, original_in(job)
    norm = "model.layers.0.input_layernorm.weight"
    assert not torch.allclose(model.get_parameter(norm), original.get_parameter(norm), rtol=0.05)
    assert error_of(model, original) < 0.02


def test_a_layer_in_float_follows_the_rounded_one_that_it_is_linked_to(tmp_path):
    job = save_decoder(tmp_path, "Qwen2")
    only = ratios(bits=lambda name: 8 if name.endswith("o_proj") else 32)
    model, original = (
        written(job, only, "hf", **BITS, export={"vllm": False}).model,
        original_in(job),
    )
    pairs = zip(model.named_parameters(), original.parameters(), strict=True)
    changed = {n.split(".", 4)[4] for (n, mine), theirs in pairs if not torch.equal(mine, theirs)}
    assert changed == {"v_proj.weight", "v_proj.bias", "o_proj.weight"}
    assert error_of(model, original) < 0.01


def test_a_norm_that_is_to_be_kept_is_no_source(tmp_path):
    links, _ = links_of(save_decoder(tmp_path), model={"keep": ["*.input_layernorm"]})
    assert named(links).keys() == LLAMA.keys() - {"input_layernorm"}


def test_a_clamp_that_only_scaled_values_reach_fails_the_proof(tmp_path):
    links, task = links_of(save_decoder(tmp_path, "Olmo", clip_qkv=8.0))
    [link] = [each for each in links if each.source.endswith("v_proj")]
    assert keeps_outputs(task.model, [link], [torch.full([32], 2.0)], task.example)
    assert not keeps_outputs(task.model, [link], [torch.full([32], 1 / 8)], task.example)


@pytest.mark.parametrize("export_format", ["hf", pytest.param("gguf", marks=needs_llama)])
def test_loud_channels_are_rounded_better_unless_the_job_keeps_the_scales(export_format, tmp_path):
    job = save_decoder(tmp_path)
    original = original_in(job)
    for name, each in original.named_parameters():
        if name.endswith("layernorm.weight"):  # Loud inputs with small weights, as real ones have.
            each.data[::8] *= 16
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            each.data[:, ::8] /= 16
    original.save_pretrained(tmp_path / "model")
    blocks = ratios(
        bits=lambda name: {"hf": 4, "gguf": 4.5}[export_format] if "proj" in name else 32
    )
    scaled, plain = (
        written(job, blocks, export_format, tmp_path / str(on), **BITS, repair={"equalise": on})
        for on in (True, False)
    )
    assert error_of(scaled.model, original) < 0.6 * error_of(plain.model, original)
    norm = "model.layers.0.input_layernorm.weight"
    assert torch.equal(plain.model.get_parameter(norm), original.get_parameter(norm))
    if export_format == "gguf":
        assert disagreement(scaled.model, scaled.folder) < 0.05
