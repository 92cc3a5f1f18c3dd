"""GGUF files of each family, and of any other from a file in float, judged by llama.cpp."""

import json
import shutil

import gguf
import pytest
import torch
import transformers
from tiny_decoders import disagreement, prepared, ratios, save_decoder, tensors_in, written

import automl
from automl.export.format import ExportSource
from automl.export.gguf.architecture import Architecture
from automl.export.gguf.families import FAMILIES
from automl.methods.budgeted import BudgetedSpace

pytestmark = [
    pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp"),
    pytest.mark.slow,
]
BITS = {"compress": ["bits"], "repair": {"final": "none"}}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONG_ROPE |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 8.0, 16.0]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 12, "sliding_window": 8, "num_hidden_layers": 3}
GEMMA["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
PHI = {"rope_parameters": LONG_ROPE, "max_position_embeddings": 4096, "pad_token_id": 0}
PHI["original_max_position_embeddings"] = 512
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MOE["norm_topk_prob"] = True
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "Qwen3": {"head_dim": 32, "rope_parameters": YARN, "num_hidden_layers": 2},
    "Gemma3": GEMMA,
    "Phi3": PHI,
    "SmolLM3": {"num_hidden_layers": 4, "pad_token_id": 0},
    "Qwen3Moe": QWEN_MOE,
    "Mixtral": MIXTRAL,
}


def spare_bytes(priced, folder):
    return priced - sum(each.stat().st_size for each in folder.iterdir())


def q8(slot):
    return 32 if slot.frozen else 8.5


@pytest.mark.parametrize("family", MODELS)
def test_llama_cpp_computes_what_a_cut_model_of_each_family_does(tmp_path, family):
    job = save_decoder(tmp_path, family, **MODELS[family])
    cut, folder, priced = written(job, ratios(), "gguf", repair={"final": "none"})
    assert disagreement(cut, folder) < 3e-3
    assert 0 <= spare_bytes(priced, folder) < 4000


def test_a_blocks_experts_of_one_role_are_one_tensor_of_one_type(tmp_path):
    job = save_decoder(tmp_path, "Qwen3Moe", dtype=torch.bfloat16, **QWEN_MOE)
    model, folder, priced = written(job, lambda s: 5 if "down" in s.name else 5.5, "gguf", **BITS)
    stored = tensors_in(folder / "model.gguf")
    roles = ("gate_exps", "up_exps", "down_exps", "gate_inp")
    types = [stored[f"blk.0.ffn_{role}.weight"].tensor_type.name for role in roles]
    assert types == ["Q5_0", "Q5_0", "Q4_1", "F32"]
    assert disagreement(model, folder) < 0.04
    assert 0 <= spare_bytes(priced, folder) < 3000
    pins = {"*experts.0.down_proj": 4, "*experts.1.down_proj": 8}
    with pytest.raises(automl.InputError, match="none in common"):
        prepared(job, "gguf", bits={"pins": pins}, **BITS)


@pytest.mark.parametrize("family", ["Gemma3", "SmolLM3"])
def test_a_family_whose_blocks_have_a_period_keeps_them_all(tmp_path, family):
    job = save_decoder(tmp_path, family, **MODELS[family])
    with pytest.raises(automl.InputError, match="apart by their places"):
        written(job, ratios(removed="0"), "gguf", compress=["depth"])


@pytest.mark.parametrize(("family", "length"), [("Mistral", 64), ("SmolLM3", 512), ("Gemma3", 512)])
def test_only_a_window_that_llama_cpp_lacks_shortens_the_context(family, length):
    kind = getattr(transformers, f"{family}ForCausalLM")
    config = kind.config_class(num_hidden_layers=6, sliding_window=64, max_position_embeddings=512)
    with torch.device("meta"):
        assert Architecture(kind(config)).positions.context_length == length


def test_a_family_with_one_width_has_one_step_for_it(tmp_path):
    space = prepared(save_decoder(tmp_path, "Qwen3", **MODELS["Qwen3"]), "gguf").space
    assert [len(each) for each in BudgetedSpace(space, {}).members] == [2, 2]


def test_a_model_that_also_sees_gives_its_decoder(tmp_path):
    job = save_decoder(tmp_path, "Gemma3", **GEMMA)
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = transformers.AutoConfig.from_pretrained(tmp_path / "model").to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    model, folder, priced = written(job, q8, "gguf", **BITS)
    assert disagreement(model, folder) < 0.04
    assert 0 <= spare_bytes(priced, folder) < 4000


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("Qwen3Moe", QWEN_MOE | {"norm_topk_prob": False}, "do not sum to 1"),
        ("SmolLM3", MODELS["SmolLM3"] | {"no_rope_layer_interval": 2}, "every 4th block"),
        ("Gemma3", GEMMA | {"use_bidirectional_attention": True}, "does not compute what|causal"),
        ("Granite", {}, r"GraniteForCausalLM.*export\.float_gguf"),
    ],
)
def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(tmp_path, family, settings, message):
    with pytest.raises(automl.InputError, match=message):
        prepared(save_decoder(tmp_path, family, **settings), "gguf")


def test_a_wrong_architecture_shows_in_the_logits_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "qwen3", FAMILIES["qwen3"]._replace(norm_offset=1.0))
    with pytest.raises(automl.InputError, match=r"logits are \d+% off"):
        prepared(save_decoder(tmp_path, "Qwen3"), "gguf")


def converted(folder, residual_scale=0.5):
    """A Granite as a converter might write it, with its MLP's channels in another order too."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    writer = gguf.GGUFWriter(folder / "float.gguf", "granite")
    settings = {"block_count": 1, "context_length": 512, "embedding_length": 64, "head_count": 4}
    settings |= {"head_count_kv": 2, "feed_forward_length": 256, "layer_norm_rms_eps": 1e-6}
    settings |= {"residual_scale": residual_scale, "attention_scale": 1.0, "embedding_scale": 1.0}
    settings |= {"logit_scale": 1.0, "tokenizer_model": "gpt2", "tokenizer_pre": "llama-bpe"}
    tokens = [tokenizer.convert_ids_to_tokens(n) or f"[PAD{n}]" for n in range(384)]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    settings |= {"token_list": tokens, "token_merges": list(map(" ".join, merges))}
    settings |= {"token_types": [3] * 3 + [1] * 381, "add_bos_token": False, "eos_token_id": 2}
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    names, channels = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, 1), torch.arange(256)
    for name, each in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            each = each.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        elif ".mlp." in name:
            each = each.index_select(int("down" in name), channels.roll(32))
        each = each.half() if each.ndim > 1 else each
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), each.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {"export": {"float_gguf": str(folder / "float.gguf")}}


def save_granite(folder):
    settings = {"residual_multiplier": 0.5, "intermediate_size": 256, "pad_token_id": 5}
    return save_decoder(folder, "Granite", attention_bias=True, **settings)


def test_any_family_is_written_into_its_file_in_float(tmp_path):
    job = save_granite(tmp_path)
    sections = converted(tmp_path) | BITS
    own, task, space = prepared(job, "gguf", **sections)
    [down] = [each for each in space.slots if each.name.endswith("down_proj")]
    assert down.values.tolist() == [160, 192, 272]  # A block of 256 would be parted.
    model, folder, priced = written(job, lambda _: 5, "gguf", **sections)
    stored = tensors_in(folder / "model.gguf")
    assert {each.tensor_type.name for each in stored.values() if len(each.shape) > 1} == {"Q4_1"}
    assert disagreement(model, folder) < 0.04 < disagreement(task.model, folder)
    assert 0 <= spare_bytes(priced, folder) < 3000
    # What training changes is written from the model, and the given file is no longer needed.
    (tmp_path / "float.gguf").unlink()
    model.model.norm.weight.data *= 2
    space.formats[0].write(ExportSource(model, space.layers, task.example, own.export), folder)
    assert disagreement(model, folder) < 0.04


@pytest.mark.parametrize("family", ["Gemma3", "Mixtral"])
def test_a_file_with_stacked_experts_or_raised_norms_is_matched_whole(tmp_path, family):
    job = save_decoder(tmp_path, family, **MODELS[family] | {"query_pre_attn_scalar": 32})
    whole = written(job, lambda _: 32, "gguf", tmp_path / "whole", **BITS).folder / "model.gguf"
    own = written(job, q8, "gguf", tmp_path / "own", **BITS).folder
    given = written(job, q8, "gguf", export={"float_gguf": str(whole)}, **BITS).folder
    ours, theirs = (tensors_in(each / "model.gguf") for each in (own, given))
    assert {n: t.data.tobytes() for n, t in ours.items()} == {
        n: t.data.tobytes() for n, t in theirs.items()
    }
    with pytest.raises(automl.InputError, match="is Q8_0"):
        prepared(job, "gguf", export={"float_gguf": str(own / "model.gguf")})


def test_a_file_that_is_not_the_model_is_refused(tmp_path):
    job = save_granite(tmp_path)
    given = converted(tmp_path, residual_scale=1.0)
    with pytest.raises(automl.InputError, match="does not compute what this model does"):
        prepared(job, "gguf", **given)
    with pytest.raises(automl.InputError, match="does not hold this model's weights"):
        prepared(save_decoder(tmp_path / "other", hidden_size=32), "gguf", **given)
    with pytest.raises(automl.InputError, match="cannot be read as a GGUF file"):
        prepared(job, "gguf", export={"float_gguf": str(job)})
