"""Models of the transformers library, with attention, MLPs or whole blocks removed."""

import pytest
import torch
import transformers

from automl.data.batch import Batch
from automl.export.weights_file import dump_weights, restore_weights
from automl.methods.depth.branches import find_branches
from automl.methods.depth.proof import prove_branches
from automl.models import edits
from automl.models.cloning import clone_model
from automl.models.edits import Remove, apply_edit, edits_of
from automl.models.huggingface import make_compressible

TOKENS = torch.tensor([[0, 0, 5, 9, 4], [7, 3, 8, 6, 11]])
MASK = (TOKENS > 0).long()
KINDS = {
    "llama": {"intermediate_size": 32},
    "gpt2": {},
    "qwen2": {"intermediate_size": 32, "num_key_value_heads": 1}
    | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "t5": {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 3, "decoder_start_token_id": 0},
}


def tiny(kind):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 3, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 40}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.5, **sizes, **tokens, **KINDS[kind]
    )
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return make_compressible(auto.from_config(config)).eval()


def branches_of(model, whole_blocks=False):
    inputs = {"input_ids": TOKENS, "attention_mask": MASK}
    example = Batch(
        inputs | ({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})
    )
    return prove_branches(model, example, find_branches(model, example, whole_blocks=whole_blocks))


def generated(model, **options):
    return model.generate(TOKENS, attention_mask=MASK, max_new_tokens=6, **options).tolist()


@pytest.mark.parametrize("whole_blocks", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_shorter_model_generates_the_same_with_its_cache(kind, whole_blocks):
    original = tiny(kind)
    model, branches = clone_model(original), branches_of(original, whole_blocks)
    frozen = [branch.name.partition(".layer.")[0] for branch in branches if branch.frozen]
    # T5's first attention makes the position bias for all the others.
    assert frozen == (["encoder.block.0", "decoder.block.0"] if kind == "t5" else [])
    for branch in [branch for branch in branches if not branch.frozen][::3]:
        for edit in branch.edits:
            apply_edit(model, edit)
    restore_weights(loaded := clone_model(original), dump_weights(model))
    for options in ({}, {"num_beams": 2}):
        expected = generated(model, use_cache=False, **options)
        assert generated(loaded, use_cache=True, **options) == expected
    assert generated(model) != generated(original)
    left = {each.leaves for each in edits_of(loaded) if isinstance(each, Remove)}
    assert ("identity" in left) == whole_blocks


def test_the_proof_sees_a_cache_that_falls_behind(monkeypatch):
    monkeypatch.setattr(edits, "_count_tokens", lambda *_: None)
    first, mlp, *_ = branches_of(tiny("llama"))
    assert (first.name, mlp.name) == ("model.layers.0.self_attn", "model.layers.0.mlp")
    assert first.frozen
    assert not mlp.frozen
