"""Models unlike Llama: with pictures, nested configs, fused heads, other caches, or quantised."""

import json

import pytest
import torch
import transformers
from building import space_of
from safetensors.torch import load_file, save_file
from tiny_decoders import prepared, ratios, save_decoder, token_ids, written
from torch.utils.data import DataLoader, StackDataset

import automl
from automl.data.batch import call_arguments
from automl.export.weights_file import dump_weights, restore_weights
from automl.models.huggingface import load_pretrained, make_compressible, stored_config

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
GREEDY = {"do_sample": False, "min_new_tokens": 5, "max_new_tokens": 5}


def job_with(folder, kind, **config):
    """The job of `save_decoder`, with another model in place of its own."""
    job, model_class = save_decoder(folder), getattr(transformers, kind)
    model_class(model_class.config_class(**config)).save_pretrained(folder / "model")
    return job


def assert_alike(model, other):
    """In their logits, and in the text that the second writes with its cache."""
    ids = token_ids()
    torch.testing.assert_close(model(ids).logits, other(ids).logits, atol=1e-4, rtol=0)
    plain = model.generate(ids, use_cache=False, **GREEDY)
    assert torch.equal(plain, other.generate(ids, use_cache=True, **GREEDY))


def test_a_nested_config_describes_fewer_blocks_and_narrower_layers(tmp_path):
    config = {"text_config": TEXT | {"head_dim": 16}, "vision_config": VISION}
    job = job_with(tmp_path, "Gemma3ForConditionalGeneration", **config, mm_tokens_per_image=4)
    model, folder, _ = written(job, ratios(removed="0"), "hf", compress=["channels", "depth"])
    again = type(model).from_pretrained(folder / "hf")
    text = again.config.text_config
    assert (text.num_hidden_layers, text.intermediate_size, text.num_attention_heads) == (1, 64, 2)
    assert again(token_ids()).past_key_values is not None
    assert_alike(model, again)


def test_a_model_that_also_reads_pictures_is_a_language_model_on_text(tmp_path):
    config = {"text_config": TEXT, "vision_config": VISION, "image_token_index": 383}
    job = job_with(tmp_path, "LlavaForConditionalGeneration", **config)
    _, task, space = prepared(job, "hf", compress=["bits"])
    assert task.objective.metric.name == "perplexity"
    # The projector alone is left in float and counted. The tower never runs.
    assert {name.split(".")[1] for name in space.other_weights} == {"multi_modal_projector"}


def test_a_model_that_refuses_blank_inputs_is_exported(tmp_path):
    config = {"text_config": TEXT, "vision_config": VISION, "vision_feature_layer": -1}
    job_with(tmp_path, "LlavaForConditionalGeneration", **config, image_token_index=383)
    ids = torch.randint(3, 300, (48, 12)).index_fill(1, torch.arange(2, 6), 383)
    data = StackDataset(input_ids=ids, pixel_values=torch.randn(48, 3, 8, 8))
    job = {"compress": ["bits"], "budget": {"bits": 8}, "export": {"formats": ["hf"]}}
    job |= {"samples": {"calibration": 8, "screening": 4, "reward": 4, "test": 4}}
    run = tmp_path / "run"
    result = automl.apply(tmp_path / "model", "uniform", data=data, out=run, progress=False, **job)
    again = type(result.model).from_pretrained(run / "model/hf")
    logits = [each(**data[:2]).logits for each in (again, result.model)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_patches_of_all_pictures_in_one_matrix_are_told_apart():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "fullatt_block_indexes": [0]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope}, vision_config=vision, image_token_id=383
    )

    def sample(tokens):
        ids = torch.randint(3, 300, (12,)).index_fill(0, torch.arange(2, 2 + tokens), 383)
        return {
            "input_ids": ids[None],
            "mm_token_type_ids": (ids[None] == 383).long(),
            "pixel_values": torch.randn(4 * tokens, 24),
            "image_grid_thw": torch.tensor([[1, 2, 2 * tokens]]),
        }

    def collate(rows):
        return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}

    data = DataLoader([sample(1 + number % 3) for number in range(60)], 4, collate_fn=collate)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    space, task, _ = space_of(model, data, compress=["bits"])
    assert any("visual" in slot.name for slot in space.slots)
    picked = task.data.calibration.batch(range(6)).select([4, 1])
    wanted = task.data.calibration.batch([4, 1])
    torch.testing.assert_close(*(call_arguments(each.inputs)[1] for each in (picked, wanted)))


def test_heads_that_a_fused_layer_slices_by_its_config_are_cut_block_by_block(tmp_path):
    job = save_decoder(tmp_path, "Phi3", num_hidden_layers=2, pad_token_id=0)
    model, *_ = written(job, ratios(cut=r"0\..*:heads"), "pt2")
    assert [len(each.self_attn.qkv_proj.weight) for each in model.model.layers] == [64, 128]
    again = make_compressible(load_pretrained(str(tmp_path / "model"), {})).eval()
    restore_weights(again, dump_weights(model))
    assert_alike(model, again)
    model, folder, _ = written(job, ratios(cut=":heads"), "hf", tmp_path / "both")
    assert_alike(model, type(model).from_pretrained(folder / "hf"))


def test_blocks_of_linear_attention_are_removed(tmp_path):
    sizes = {f"linear_{key}_head_dim": 16 for key in ("key", "value")}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 16}
    sizes |= {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    job = job_with(tmp_path, "Qwen3_5ForCausalLM", **TEXT | sizes)
    model, folder, _ = written(job, ratios(removed="0"), "hf", compress=["depth"])
    assert_alike(model, model)
    assert_alike(model, type(model).from_pretrained(folder / "hf"))


@pytest.mark.parametrize("table", [0, 16])
def test_settings_by_layer_follow_their_blocks_unless_a_table_has_a_slice_for_each(table, tmp_path):
    sizes = {"head_dim": 16, "global_head_dim": 32, "num_hidden_layers": 3}
    sizes |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "sliding_window": 8}
    sizes |= {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": table}
    job = job_with(tmp_path, "Gemma4ForCausalLM", **TEXT | sizes)
    ratio_of = ratios(cut="mlp", removed="none" if table else "0")
    model, folder, _ = written(job, ratio_of, "hf", compress=["channels", "depth"])
    again = type(model).from_pretrained(folder / "hf")
    assert (again.config.intermediate_size, len(again.model.layers)) == (64, 3 if table else 2)
    assert_alike(model, again)
    slots = prepared(job, "hf", compress=["depth"]).space.slots
    assert all(slot.frozen for slot in slots) == bool(table)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_quantised_checkpoint_is_read_as_the_floats_that_it_stands_for(family, tmp_path):
    ratio_of = ratios(bits=lambda name: 4 if "mlp" in name else 8)
    model, folder, _ = written(save_decoder(tmp_path, family), ratio_of, "hf", compress=["bits"])
    loaded = make_compressible(load_pretrained(str(folder / "hf"), {}))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert "quantization_config" not in stored_config(loaded)
    assert loaded.generation_config.eos_token_id == [2, 0]


def test_an_fp8_checkpoint_is_widened_and_an_unknown_kind_is_named(tmp_path):
    save_decoder(tmp_path)
    weights, config = (tmp_path / "model" / n for n in ("model.safetensors", "config.json"))
    state, wanted = load_file(weights), {}
    for name in [each for each in state if each.endswith("_proj.weight")]:
        scales = torch.rand([size // 32 for size in state[name].shape]) / 100 + 0.01
        spread = scales.kron(torch.ones(32, 32))
        state[name] = (state[name] / spread).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"], wanted[name] = scales, state[name].float() * spread
    save_file(state, weights)
    plain = json.loads(config.read_text())
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    config.write_text(json.dumps(plain | {"quantization_config": settings}))
    loaded = load_pretrained(str(tmp_path / "model"), {})
    torch.testing.assert_close({name: loaded.get_parameter(name) for name in wanted}, wanted)
    config.write_text(json.dumps(plain | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(automl.InputError, match="already quantised, by awq"):
        load_pretrained(str(tmp_path / "model"), {})
