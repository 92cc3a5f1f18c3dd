"""PEFT adapter folders, against the adapted layers computed the long way and by PEFT."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

from automl.config.inputs import ModelSettings
from automl.errors import InputError
from automl.models.huggingface import missing_weights
from automl.models.loading import load_model

IDS = torch.arange(12).view(2, 6)


@pytest.fixture
def base(tmp_path):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, pad_token_id=19)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "base")
    return model


def adapter(tmp_path, tensors, **settings):
    folder = tmp_path / "adapter"
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"}
    config |= {"base_model_name_or_path": str(tmp_path / "base"), **settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.{key}": each for key, each in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors")
    return str(folder)


def with_lora(model, name, inputs, outputs, scale):
    down, up = torch.randn(4, inputs), torch.randn(outputs, 4) / 10
    model.get_submodule(name).register_forward_hook(
        lambda _, x, y: y + scale * x[0] @ down.T @ up.T
    )
    return {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}


def test_an_adapter_is_merged_as_a_source_or_as_weights(base, tmp_path):
    tensors = with_lora(base, "transformer.h.0.attn.c_attn", 8, 24, scale=8 / 2)
    tensors |= with_lora(base, "lm_head", 8, 20, scale=3 / 2)  # It is tied to the embedding.
    folder = adapter(tmp_path, tensors, use_rslora=True, alpha_pattern={"lm_head": 3})
    as_weights = ModelSettings(source=str(tmp_path / "base"), weights=folder)
    for settings in (ModelSettings(source=folder), as_weights):
        torch.testing.assert_close(load_model(settings)(IDS).logits, base(IDS).logits)


def trained(model, config, folder):
    adapted = peft.get_peft_model(model, config).eval()
    for weight in (each for each in adapted.parameters() if each.requires_grad):
        weight.data += torch.randn_like(weight) / 10
    adapted.save_pretrained(folder)
    return adapted


LAYERS = {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [
        (peft.LoraConfig(use_dora=True, rank_pattern={"c_fc": 2}, bias="all", **LAYERS), True),
        (peft.LoraConfig(trainable_token_indices=[1, 2], **LAYERS), True),
        (peft.LoraConfig(modules_to_save=["lm_head"], **LAYERS), False),
        (peft.LoraConfig(target_modules=["wte"]), False),
        (peft.IA3Config(feedforward_modules=["c_fc"], **LAYERS), True),
        (peft.LoHaConfig(target_modules=["lm_head"]), False),
        (peft.LoKrConfig(target_modules=["lm_head"]), False),
    ],
)
def test_the_merged_model_answers_as_the_adapted_one(base, tmp_path, config, stays_tied):
    adapted = trained(type(base).from_pretrained(tmp_path / "base"), config, tmp_path / "adapter")
    model = load_model(ModelSettings(source=str(tmp_path / "adapter")))
    torch.testing.assert_close(model(IDS).logits, adapted(IDS).logits)
    assert not torch.allclose(model(IDS).logits, base(IDS).logits, atol=1e-3)
    is_tied = model.lm_head.weight is model.transformer.wte.weight
    assert is_tied == model.config.tie_word_embeddings == stays_tied
    assert all(each.requires_grad for each in model.parameters())


def test_a_classifiers_adapter_brings_its_head(base, tmp_path):
    model = transformers.GPT2ForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3
    )
    adapted = trained(model, peft.LoraConfig(task_type="SEQ_CLS", **LAYERS), tmp_path / "adapter")
    merged = load_model(ModelSettings(source=str(tmp_path / "adapter")))
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits)
    assert missing_weights(merged) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type=PREFIX_TUNING.*merge_and_unload"),
        ({"init_lora_weights": "astra"}, "astra"),
        ({"kasa_config": {"beta": 1e-4}}, "kasa_config"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "megatron_config"),
        ({"use_something_new": True}, "use_something_new, which peft"),
        ({"init_lora_weights": "pissa"}, "pissa.*merge_and_unload"),
        ({"base_model_name_or_path": "/moved/away"}, "model.args.base"),
        ({}, "(?s)q_proj.*Check that its base is"),
    ],
)
def test_what_cannot_be_merged_is_refused(base, tmp_path, settings, message):
    folder = adapter(tmp_path, {"q_proj.lora_A.weight": torch.ones(4, 8)}, **settings)
    with pytest.raises(InputError, match=message):
        load_model(ModelSettings(source=folder))
