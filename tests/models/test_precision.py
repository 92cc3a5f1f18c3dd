import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.methods.quantisation.activations import QuantisedActivation
from automl.models import precision
from automl.models.checkpoints import load_weights
from automl.models.cloning import share_model
from automl.models.edits import Factorise, apply_edit
from automl.models.precision import dtypes_of, in_own_dtypes, make_working, widen
from automl.models.tensors import weights_fingerprint
from automl.models.upcasting import Upcast, float32_products, half_linear

QUICK = {"samples": {"calibration": 64, "reward": 32}, "progress": False}


def net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4),
    ).eval()  # fmt: skip


def images():
    return TensorDataset(torch.randn(160, 3, 8, 8), torch.randint(4, (160,)))


def float_types(model):
    return {each.dtype for each in model.state_dict().values() if each.is_floating_point()}


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(precision, "_LARGE_MODEL", 0)
        monkeypatch.setattr(precision, "_LARGE_WEIGHT", 100)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.bfloat16, {"compress": ["channels"], "finetune": {"steps": 2}}),
        (torch.float16, {"compress": ["sparsity", "bits"]}),
    ],
)
def test_a_half_precision_model_is_counted_and_delivered_in_its_type(dtype, settings, tmp_path):
    model = net().to(dtype)
    tensors = sum(each.nbytes for each in model.state_dict().values())
    settings |= {"budget": {"bytes": 0.6, "file": "weights"}, "export": {"formats": ["pt2"]}}
    result = automl.apply(model, "uniform", data=images(), out=tmp_path, **settings, **QUICK)

    given = result.summary["original"]["bytes"]
    assert tensors < given < tensors + 2000
    assert (tmp_path / "model/weights.safetensors").stat().st_size == result.summary["best"][
        "bytes"
    ]
    assert result.summary["best"]["bytes"] <= 0.6 * given
    inputs = torch.randn(3, 3, 8, 8, dtype=dtype)
    expected = result.model(inputs)
    for fresh in (net(), net().to(dtype)):
        loaded = automl.load(tmp_path, model=fresh)
        assert float_types(loaded) == float_types(result.model) == {dtype}
        assert torch.equal(loaded(inputs), expected)
    exported = torch.export.load(tmp_path / "model" / "model.pt2").module()
    torch.testing.assert_close(exported(inputs), expected)


def test_the_job_may_ask_for_another_type(tmp_path):
    settings = {"budget": {"flops": 0.6}, "export": {"formats": []}, "out": tmp_path, **QUICK}
    overrides = ["model.dtype=float32"]
    result = automl.apply(net().half(), "uniform", data=images(), overrides=overrides, **settings)
    loaded = automl.load(tmp_path, model=net().half())
    assert float_types(loaded) == float_types(result.model) == {torch.float32}


@pytest.mark.parametrize("learns", [False, True])
def test_a_half_precision_model_runs_with_quantised_activations(learns):
    model = net().bfloat16().requires_grad_(learns)
    QuantisedActivation("3", "input", bits=8, step=0.1, zero=0).install(model)
    assert model(torch.randn(2, 3, 8, 8).bfloat16()).dtype == torch.bfloat16


def test_a_run_loads_onto_a_model_that_was_edited_in_float32(tmp_path):
    settings = {"budget": {"flops": 0.6}, "export": {"formats": []}, "out": tmp_path, **QUICK}
    automl.apply(net().bfloat16(), "uniform", data=images(), **settings)
    apply_edit(edited := net(), Factorise(target="3", rank=2))
    assert float_types(automl.load(tmp_path, model=edited)) == {torch.bfloat16}


@pytest.mark.usefixtures("either_size")
def test_a_working_model_computes_as_its_float32_copy_and_gives_back_each_type():
    model = net().bfloat16()
    model[1].float()
    before, wide = copy.deepcopy(model).state_dict(), copy.deepcopy(model).float()
    working, inputs = pickle.loads(pickle.dumps(make_working(model))), torch.randn(2, 3, 8, 8)
    assert torch.equal(working(inputs), wide(inputs))
    assert weights_fingerprint(working) == weights_fingerprint(wide)
    assert dtypes_of(widen(share_model(working))).of("1.weight") == torch.float32
    torch.testing.assert_close(in_own_dtypes(working).state_dict(), before, rtol=0, atol=0)


def test_writes_reach_an_upcast_weight_through_views_and_leave_its_copies_alone():
    layer = nn.Linear(256, 256, bias=False)
    layer.weight = nn.Parameter(Upcast(torch.ones(256, 256, dtype=torch.bfloat16)))
    copied = share_model(layer)
    with torch.no_grad():
        copied.weight.T[3].mul_(2)
        torch.add(copied.weight[0], 1.001, out=copied.weight[0])
    assert copied.weight.stored[:2, 2:4].tolist() == [[2, 3], [1, 2]]
    assert layer.weight.eq(1).all()


def test_a_product_in_half_precision_is_the_half_models_own():
    layer, inputs = nn.Linear(64, 32, bias=False).bfloat16(), torch.randn(5, 64)
    outputs = half_linear(inputs, Upcast(layer.weight.detach()))
    assert outputs.dtype == torch.float32
    assert torch.equal(outputs, layer(inputs.bfloat16()).float())


def test_a_half_checkpoint_in_a_float32_model_is_pointed_out(tmp_path, caplog):
    save_file(net().half().state_dict(), path := tmp_path / "half.safetensors")
    load_weights(net().half(), path)
    assert not caplog.text
    load_weights(net(), path)
    assert "model.dtype=float16" in caplog.text


def test_a_narrower_type_spares_a_language_models_rotary_frequencies():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(64, (200, 8))]
    settings = {"compress": ["bits"], "budget": {"bits": 8}, "export": {"formats": []}, **QUICK}
    overrides = ["model.dtype=bfloat16"]
    small = automl.apply(model, "uniform", data=rows, overrides=overrides, **settings).model
    assert small.lm_head.weight.dtype == torch.bfloat16
    torch.testing.assert_close(
        small.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq, rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_products_give_a_half_precision_models_own_outputs(dtype):
    model, inputs = net().to(dtype), torch.randn(4, 3, 8, 8, dtype=dtype)
    with torch.no_grad(), float32_products(dtype):
        outputs = model(inputs)
    torch.testing.assert_close(outputs, model(inputs), atol=4 * torch.finfo(dtype).eps, rtol=0)
