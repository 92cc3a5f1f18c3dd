"""The hf format, judged by stock transformers and sentence-transformers."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny_decoders import (
    SAMPLES,
    TEMPLATE,
    prepared,
    ratios,
    save_decoder,
    text,
    token_ids,
    written,
)
from tiny_hf import save_embedder, save_language_model, write_reviews
from torch.utils.data import StackDataset

import automl
from automl.export.hf.older_readers import with_older_keys
from automl.methods.budgeted import BudgetedSpace
from automl.models.edits import Factorise, apply_edit

HF = {"export": {"formats": ["hf"]}}


def loaded(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(
        folder / "hf", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def size_of(folder):
    return sum(each.stat().st_size for each in (folder / "hf").rglob("*") if each.is_file())


def cached_and_plain(model):
    options = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
    cached = model.generate(token_ids(), return_dict_in_generate=True, **options)
    assert cached.past_key_values.get_seq_length() == token_ids().shape[1] + 5
    return cached.sequences, model.generate(token_ids(), use_cache=False, **options)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A tied Qwen2 without its first block, with half its widths, and with three bit-widths."""
    settings = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
    settings |= {"num_hidden_layers": 2, "tie_word_embeddings": True}
    job = save_decoder(tmp_path_factory.mktemp("qwen"), "Qwen2", **settings)
    sections = {"compress": ["depth", "channels", "bits"], "bits": {"range": 32}}
    space = prepared(job, "hf", export={"vllm": False}, **sections).space
    ratio_of = ratios(removed="0", bits=lambda n: 3 if "attn" in n else 8 if "down" in n else 5)
    given, run = list(map(ratio_of, space.slots)), job.parent / "run"
    result = automl.apply(job, given, out=run, progress=False, **HF, **sections)
    return result, run / "model", job, space


@pytest.mark.slow
def test_from_pretrained_gives_the_model_that_was_scored(mixed):
    result, folder, *_ = mixed
    model = loaded(folder)
    assert (model.config.intermediate_size, model.config.num_attention_heads) == (64, 2)
    assert model.config.layer_types == ["sliding_attention"]
    torch.testing.assert_close(model(token_ids()).logits, result.model(token_ids()).logits)
    stored = json.loads((folder / "hf/config.json").read_text())["quantization_config"]
    assert {each["weights"]["num_bits"] for each in stored["config_groups"].values()} == {3, 5, 8}


@pytest.mark.slow
def test_the_folder_has_its_tokenizer_chat_template_and_cache(mixed):
    folder = mixed[1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
    original = transformers.AutoTokenizer.from_pretrained(mixed[2].parent / "model")
    assert tokenizer.chat_template == TEMPLATE
    assert (tokenizer(text(50)), tokenizer.pad_token) == (original(text(50)), original.pad_token)
    model = loaded(folder)
    assert model.generation_config.eos_token_id == [2, 0]
    assert torch.equal(*cached_and_plain(model))


@pytest.mark.slow
def test_automl_load_gives_the_cache_and_the_settings_of_generation_back(mixed):
    for model in (mixed[0].model, automl.load(mixed[1])):
        assert model.generation_config.eos_token_id == [2, 0]
        assert torch.equal(*cached_and_plain(model))


@pytest.mark.slow
def test_bytes_are_what_the_folder_takes(mixed):
    result, folder, _, space = mixed
    cost = space.cost(result.summary["best"]["values"])
    assert 0 <= cost["bytes"] - size_of(folder) < 6000


def test_fused_layers_and_the_blocks_widths_each_share_a_step(tmp_path):
    job = save_decoder(tmp_path, num_hidden_layers=2, head_dim=32)
    steps = BudgetedSpace(prepared(job, "hf", compress=["channels", "bits"]).space, {}).slots
    ends = [" ".join(name.removeprefix("model.layers.") for name in step.layers) for step in steps]
    assert ends[1] == "0.mlp.gate_proj 0.mlp.up_proj 1.mlp.gate_proj 1.mlp.up_proj"
    assert ends[2:6] == [
        "0.self_attn.q_proj 0.self_attn.k_proj 0.self_attn.v_proj",
        "0.self_attn.o_proj",
        "0.mlp.gate_proj 0.mlp.up_proj",
        "0.mlp.down_proj",
    ]


def test_only_heads_that_llamas_config_takes_are_offered(tmp_path):
    job = save_decoder(tmp_path, num_key_value_heads=4)
    with pytest.raises(automl.InputError, match=r"heads 0\.75, which the hf format cannot hold"):
        written(job, lambda slot: 0.75 if "heads" in slot.name else 1, "hf")


@pytest.mark.slow
def test_a_model_cut_alike_saves_itself_without_the_format(tmp_path):
    job = save_decoder(tmp_path, "Qwen2", num_hidden_layers=2)
    halves = [0.5, 1, 0.5, 0.5, 0.5]  # The second is the residual stream.
    model = automl.apply(job, halves, export={"formats": []}, progress=False).model
    model.save_pretrained(tmp_path / "hf")
    torch.testing.assert_close(loaded(tmp_path)(token_ids()).logits, model(token_ids()).logits)


@pytest.mark.slow
def test_a_model_without_a_block_saves_itself_without_the_format(tmp_path):
    job = save_decoder(tmp_path, num_hidden_layers=3)
    settings = {"compress": ["depth"], "depth": {"unit": "block"}, "export": {"formats": []}}
    model = automl.apply(job, [1, 0, 1], progress=False, **settings).model
    copy.deepcopy(model).save_pretrained(tmp_path / "hf")
    again = loaded(tmp_path)
    assert again.config.num_hidden_layers == 2
    torch.testing.assert_close(again(token_ids()).logits, model(token_ids()).logits)
    apply_edit(model, Factorise(target="model.layers.0.mlp.up_proj", rank=2))
    with pytest.raises(automl.InputError, match="factorised"):
        model.save_pretrained(tmp_path / "factorised")


@pytest.mark.slow
def test_gpt2_gets_its_transposed_layers_back(tmp_path):
    source = save_language_model(tmp_path / "gpt2")
    sections = {"data": str(write_reviews(tmp_path / "text.txt", 600)), "samples": SAMPLES}
    cut, folder, _ = written(str(source), ratios(), "hf", tmp_path / "written", **sections)
    model, ids = loaded(folder), token_ids() % 16
    assert (model.config.n_inner, model.config.n_head) == (32, 2)
    torch.testing.assert_close(model(ids).logits, cut(ids).logits)


@pytest.mark.slow
def test_t5_is_quantised_by_one_scheme_as_it_cannot_be_loaded_packed(tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=300, **sizes))
    ids = torch.randint(300, (80, 8))
    data = StackDataset(input_ids=ids, decoder_input_ids=ids)
    sections = {"data": data, "compress": ["bits"], "samples": SAMPLES}
    assert len(BudgetedSpace(prepared(model, "hf", **sections).space, {}).slots) == 1
    small, folder, priced = written(
        model, ratios(bits=lambda _: 5), "hf", tmp_path / "t5", **sections
    )
    again, inputs = loaded(folder, transformers.AutoModelForSeq2SeqLM), data[:2]
    torch.testing.assert_close(again(**inputs).logits, small(**inputs).logits)
    assert 0 <= priced - size_of(folder) < 8000


@pytest.mark.slow
def test_a_sentence_transformer_keeps_its_pooling(tmp_path):
    from sentence_transformers import SentenceTransformer

    modules = ("Pooling", "Dense", "Normalize")
    pooling = {"pooling_mode_mean_tokens": True, "include_prompt": False}
    source = save_embedder(tmp_path / "embedder", modules, **pooling)
    (source / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 24, "do_lower_case": true}'
    )
    (source / "2_Dense").mkdir()
    (source / "2_Dense/config.json").write_text('{"in_features": 32, "out_features": 8}')
    dense = {"linear.weight": torch.randn(8, 32) / 8, "linear.bias": torch.randn(8) / 8}
    save_file(dense, source / "2_Dense/model.safetensors")
    data = {"source": str(write_reviews(tmp_path / "reviews.tsv", 200))}
    job = {"model": {"source": str(source)}, "data": data, "samples": SAMPLES | {"test": 16}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    ratio_of = ratios(removed="0", bits=lambda _: 5)
    compress = ["depth", "channels", "bits"]
    model, folder, _ = written(tmp_path / "job.yaml", ratio_of, "hf", compress=compress)
    theirs, texts = SentenceTransformer(str(folder / "hf"), device="cpu"), ["a fine film", "dull"]
    encoded = theirs.tokenizer(texts, padding=True, return_tensors="pt")
    expected = model(**encoded)["sentence_embedding"]
    torch.testing.assert_close(theirs.encode(texts, convert_to_tensor=True), expected)
    assert (expected.shape, theirs.max_seq_length) == ((2, 8), 24)
    assert (theirs[0].do_lower_case, theirs[1].include_prompt) == (True, False)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"compress": ["codebook"]}, "cannot hold what codebook makes"),
        ({"compress": ["bits"], "bits": {"activations": 8}}, "no quantised activations"),
        ({"compress": ["bits"], "bits": {"range": "channel"}}, "give a group size"),
        ({"compress": ["bits"], "bits": {"pins": {"*q_proj": 4, "*k_proj": 8}}}, "none in common"),
        (
            {"compress": ["depth"], "depth": {"unit": "branch", "pins": {"model.layers.0.mlp": 0}}},
            "whole blocks",
        ),
    ],
)
def test_a_job_that_hf_cannot_hold_is_refused(tmp_path, sections, message):
    with pytest.raises(automl.InputError, match=message):
        automl.inspect(save_decoder(tmp_path), **HF, **sections)


def test_a_model_of_another_library_is_refused(tiny_job):
    with pytest.raises(automl.InputError, match="this model is a TinyNet"):
        automl.inspect(tiny_job, **HF)


@pytest.mark.parametrize("given_as", ["source", "weights"])
def test_an_adapters_own_tokenizer_is_used_and_delivered(tmp_path, given_as):
    import peft

    job, adapter = save_decoder(tmp_path), tmp_path / "adapter"
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained(adapter)
    tuned = transformers.AutoTokenizer.from_pretrained(tmp_path / "model", padding_side="left")
    tuned.chat_template = "{{ messages[0].content }}!"
    tuned.save_pretrained(adapter)
    transformers.GenerationConfig(eos_token_id=7).save_pretrained(adapter)
    sections = {"budget": {"params": 0.9}, "overrides": [f"model.{given_as}={adapter}"]}
    automl.apply(job, "uniform", out=tmp_path / "run", progress=False, **HF, **sections)
    for folder in (tmp_path / "run/model", tmp_path / "run/model/hf"):
        delivered = transformers.AutoTokenizer.from_pretrained(folder)
        assert (delivered.chat_template, delivered.padding_side) == (tuned.chat_template, "left")
    assert loaded(tmp_path / "run/model").generation_config.eos_token_id == 7
    for path in (tmp_path / "run/model").rglob("*.json"):
        assert str(tmp_path) not in path.read_text()


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("Llama", {"rope_theta": 5e5}),
        ("Qwen2", {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("Phi", {"rope_theta": 2e4, "partial_rotary_factor": 0.25}),
        ("GPTNeoX", {"rotary_emb_base": 3e4, "rotary_pct": 0.5}),
        ("Gemma3Text", {"rope_theta": 2e6, "rope_local_base_freq": 3e4}),
        ("ModernBert", {"global_rope_theta": 2e5, "local_rope_theta": 3e4}),
    ],
)
def test_a_config_keeps_the_keys_that_older_readers_know(family, older):
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(older))
    saved = with_older_keys(json.loads(config.to_json_string()), config)
    assert {key: saved.get(key) for key in older} == older
    assert type(config).from_dict(saved).rope_parameters == config.rope_parameters


@pytest.mark.parametrize("fold", [True, False])
def test_a_weight_under_weight_norm_is_saved_as_the_library_has_it(tmp_path, fold):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "intermediate_size": 32}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **sizes)
    model, data = (
        transformers.Wav2Vec2ForCTC(config),
        StackDataset(input_values=torch.randn(80, 99)),
    )
    sections = {"data": data, "compress": ["channels"], "samples": SAMPLES}
    model.save_pretrained(tmp_path / "given")
    given = {"source": str(tmp_path / "given"), "fold": fold}
    small, folder, priced = written(given, ratios(), "hf", tmp_path / "written", **sections)
    again = loaded(folder, transformers.Wav2Vec2ForCTC)
    torch.testing.assert_close(again(**data[:2]).logits, small(**data[:2]).logits)
    assert size_of(folder) <= priced


def saved_by_sentence_transformers(tmp_path, modules, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    first = Transformer(str(save_embedder(tmp_path / "embedder", ("Pooling",))))
    original = SentenceTransformer(modules=[first, *modules], device="cpu", **options)
    original.save(str(tmp_path / "given"), create_model_card=False)
    data = {"source": str(write_reviews(tmp_path / "reviews.tsv", 200))}
    job = {"model": {"source": str(tmp_path / "given")}, "data": data}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"samples": SAMPLES | {"test": 16}}))
    return original, tmp_path / "job.yaml"


@pytest.mark.slow
def test_ordered_modes_residuals_and_truncation_give_the_same_vectors(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    dense = [Dense(64, 16, use_residual=True), Dense(16, 16, use_residual=True)]
    modules = [Pooling(32, ("mean", "max")), *dense, Normalize()]
    original, job = saved_by_sentence_transformers(tmp_path, modules, truncate_dim=12)
    model, folder, _ = written(job, ratios(cut="none"), "hf", compress=["channels"])
    theirs, texts = SentenceTransformer(str(folder / "hf"), device="cpu"), ["a fine film", "dull"]
    expected = original.encode(texts, convert_to_tensor=True)
    encoded = theirs.tokenizer(texts, padding=True, return_tensors="pt")
    torch.testing.assert_close(model(**encoded)["sentence_embedding"], expected)
    torch.testing.assert_close(theirs.encode(texts, convert_to_tensor=True), expected)


@pytest.mark.slow
def test_a_pooling_that_cannot_be_followed_is_refused(tmp_path):
    from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling

    _, job = saved_by_sentence_transformers(tmp_path, [Pooling(32, "mean"), LayerNorm(32)])
    with pytest.raises(automl.InputError, match=r"Pooling, LayerNorm.*task\.pooling"):
        automl.inspect(job)
