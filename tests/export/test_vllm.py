"""What the hf format keeps to for vLLM. vLLM itself is not run: these restate its rules."""

import json

import pytest
import torch
import transformers
from tiny_decoders import prepared, save_decoder, token_ids

import automl
from automl.methods.budgeted import BudgetedSpace, lowest_cost

BITS = {"compress": ["bits"]}
FAST, ANY, FLOAT = [4, 8], list(range(2, 9)), [32]


def offered(job, **sections):
    space = prepared(job, "hf", **BITS, **sections).space
    values = {slot.name.rpartition(".")[2]: slot.values.tolist() for slot in space.slots}
    return values["down_proj"], values["lm_head"], space


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Its embedding is 5% of the weights."""
    settings = {"tie_word_embeddings": True, "intermediate_size": 2048}
    return save_decoder(tmp_path_factory.mktemp("tied"), dtype=torch.bfloat16, **settings)


def test_a_tighter_size_gives_up_the_fast_kernels_and_then_vllm(tied):
    *roomy, space = offered(tied, budget={"bytes": 0.5})
    *tighter, space = offered(tied, budget={"bytes": int(lowest_cost(space)["bytes"]) - 1})
    *tightest, _ = offered(tied, budget={"bytes": int(lowest_cost(space)["bytes"]) - 1})
    assert [roomy, tighter, tightest] == [[FAST, FLOAT], [ANY, FLOAT], [ANY, ANY]]


def test_a_large_embedding_is_quantised_before_the_rest_go_below_4_bits(tmp_path):
    job = save_decoder(tmp_path, tie_word_embeddings=True)
    least = lowest_cost(offered(job)[2])["bytes"]
    *values, space = offered(job, budget={"bytes": int(least) - 1})
    assert values == [ANY, ANY]
    plan = space.plan([slot.values[-1] for slot in space.slots])
    assert "vLLM will not, as lm_head is quantised" in next(space.formats[0].warnings(plan))


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"export": {"vllm": True}}, (ANY, FLOAT)),
        ({"export": {"vllm": False}}, (ANY, ANY)),
        ({"export": {"vllm": "fast"}, "budget": {"bits": 3}}, (FAST, FLOAT)),
        ({"budget": {"bits": 4}}, (FAST, FLOAT)),
        ({"budget": {"bits": 3}}, (ANY, FLOAT)),
        ({"bits": {"pins": {"*down_proj": 5, "lm_head": 6}}}, ([5], [6])),
        ({"bits": {"range": 16}}, (ANY, FLOAT)),
    ],
)
def test_the_jobs_own_settings_outrank_the_default(tied, sections, expected):
    assert offered(tied, **sections)[:2] == expected


@pytest.mark.slow
def test_the_default_folder_has_only_the_schemes_of_the_fast_kernels(tmp_path):
    job, export = save_decoder(tmp_path, num_hidden_layers=2), {"formats": ["hf"]}
    sections = {"budget": {"bits": 6}, "export": export, **BITS}
    result = automl.apply(job, "uniform", out=tmp_path / "run", progress=False, **sections)
    folder = tmp_path / "run/model/hf"
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = groups["config_groups"].values()
    assert {(g["format"], g["weights"]["num_bits"], g["weights"]["symmetric"]) for g in groups} == {
        ("pack-quantized", 4, False),
        ("pack-quantized", 8, True),
    }
    assert not [name for each in groups for name in each["targets"] if "embed" in name]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model(token_ids()).logits, result.model(token_ids()).logits)
    assert 5 < result.summary["best"]["bits"] <= 6
    assert "embed_tokens stays in float" in " ".join(result.summary["notes"])


def test_linear_attentions_fused_layers_share_a_step(tmp_path):
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    sizes |= {"linear_num_value_heads": 4, "head_dim": 16, "num_hidden_layers": 2}
    job = save_decoder(
        tmp_path, "Qwen3_5", layer_types=["linear_attention", "full_attention"], **sizes
    )
    steps = BudgetedSpace(offered(job)[2], {}).slots
    names = [{name.rpartition(".")[2] for name in step.layers} for step in steps]
    assert {"in_proj_qkv", "in_proj_z"} in names
    assert {"in_proj_b", "in_proj_a"} in names
