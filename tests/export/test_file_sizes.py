"""That `bytes` is what a file really takes."""

import pytest
import torch
from building import build, evaluator_of, noise
from tiny_hf import save_embedder, write_reviews
from torch import nn

import automl
from automl.api.arguments import gather_inputs
from automl.config.budget import Budget
from automl.export.shaping import shaped_space
from automl.export.weights_file import dump_weights, file_bytes, weight_bytes
from automl.runs.migrations import upgraded_job


def shaped(model, data=None, **sections):
    inputs = gather_inputs(model, data, sections, ())
    return shaped_space(inputs.job, inputs.load())


def linears():
    torch.manual_seed(0)
    layers = (nn.Linear(256, 300), nn.ReLU(), nn.Linear(300, 256), nn.ReLU(), nn.Linear(256, 64))
    return nn.Sequential(*layers), noise(256)


@pytest.mark.parametrize(
    "sections",
    [
        {"channels": {}},
        {"bits": {"activations": 8, "fold_norms": True}},
        {"sparsity": {}, "bits": {"range": 16}},
        {"rank": {}, "codebook": {}},
        {"depth": {}, "channels": {}, "bits": {"activations": "dynamic"}},
        {"depth": {}, "bits": {"activations": "dynamic", "min": 8}},
    ],
    ids=str,
)
def test_the_header_is_counted_in_full_and_with_little_to_spare(tiny_job, tmp_path, sections):
    given = [tiny_job]
    if "depth" in sections:
        given = [str(save_embedder(tmp_path)), str(write_reviews(tmp_path / "texts.tsv", 99))]
    job = {"compress": [*sections], **sections}
    space = shaped(*given, **job)
    values = [int(slot.values[len(slot.values) // 2]) for slot in space.slots]
    values[0] = int(space.slots[0].values[0])
    model, _ = build(evaluator_of(*given, **job), values, "none")
    size = len(dump_weights(model))
    assert file_bytes(model) == size
    assert size <= space.cost(values)["bytes"] <= size + 0.3 * (size - weight_bytes(model))


def test_the_weights_file_keeps_every_width_and_fits(tmp_path):
    job = {"compress": ["bits"], "budget": {"bytes": 0.125, "file": "weights"}}
    assert 3 in shaped(*linears(), **job).slots[1].values
    model, data = linears()
    automl.apply(
        model,
        "uniform",
        data=data,
        out=tmp_path,
        export={"formats": []},
        **job | {"budget": {"bytes": 140_000}},
    )
    assert 125_000 < (tmp_path / "model" / "weights.safetensors").stat().st_size <= 140_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("export", "method", "file"),
    [({}, "bits", "model.onnx"), ({"formats": ["pt2"]}, "channels", "model.pt2")],
)
def test_the_budget_holds_for_the_file_to_deploy(tmp_path, export, method, file):
    model, data = linears()
    job = {"compress": [method], "budget": {"bytes": 150_000}, "export": export}
    result = automl.apply(model, "uniform", data=data, out=tmp_path, progress=False, **job)
    size = (tmp_path / "model" / file).stat().st_size
    assert 120_000 < size <= 150_000
    assert (result.summary["sized_by"], result.summary["best"]["bytes"]) == (file, size)


@pytest.mark.parametrize(("formats", "size"), [([], 1200), (["pt2"], "400kB")])
def test_a_budget_that_only_the_packed_tensors_would_meet_is_refused(formats, size):
    model, data = (nn.Sequential(nn.Linear(32, 32)), noise(32)) if not formats else linears()
    job = {"compress": ["bits"], "budget": {"bytes": size}, "export": {"formats": formats}}
    with pytest.raises(automl.BudgetError, match="the whole file"):
        automl.apply(model, "uniform", data=data, progress=False, **job)


def test_an_old_job_still_limits_the_file_that_it_did():
    def limited(formats):
        job = {"format": 2, "budget": {"bytes": 0.2, "whole_file": True}}
        return Budget(**upgraded_job(job | {"export": {"formats": formats}})["budget"]).file

    found = [limited(each) for each in (["pt2", "onnx"], ["pt2"], ["onnx"], ["hf", "pt2"])]
    assert found == ["weights", "weights", "exported", "exported"]


def test_a_whole_number_is_a_count_unless_it_may_be_a_percentage():
    limits = Budget(bytes=200_000, params=1e6, flops=1).limits()
    assert [limits[key].absolute(7) for key in ("bytes", "params", "flops")] == [200_000, 1e6, 7]
    for wrong in ({"bytes": 50}, {"bytes": 200.5}, {"latency": 200}):
        with pytest.raises(ValueError, match="more than the whole original"):
            Budget(**wrong)


def test_onnx_alone_offers_the_widths_that_it_stores_unless_none_is_allowed():
    job = {"compress": ["bits"], "budget": {"bytes": 0.2}, "export": {"formats": ["onnx"]}}
    for bits, widths in [
        ({}, [2, 4, 8]),
        ({"min": 3, "max": 3}, [3]),
        ({"activations": "dynamic"}, [8]),
    ]:
        assert list(shaped(*linears(), bits=bits, **job).slots[1].values) == widths


@pytest.mark.slow
@pytest.mark.parametrize("bits", [{"range": 32}, {"activations": "dynamic"}], ids=str)
def test_an_onnx_file_takes_nearly_what_the_search_expects(tmp_path, bits):
    model, data = linears()
    job = {"compress": ["bits"], "bits": bits, "export": {"formats": ["onnx"]}}
    job["budget"] = {"bytes": 0.5}
    values = [4, 3, 2, *([8, 8, 8] if "activations" in bits else [])]
    summary = automl.apply(model, values, data=data, out=tmp_path, progress=False, **job).summary
    size = (tmp_path / "model" / "model.onnx").stat().st_size
    assert (summary["sized_by"], summary["best"]["bytes"]) == ("model.onnx", size)
    # Room is kept for smoothing each of the 812 inputs, which such noise does not need.
    spare = 9000 + 2 * 812 * ("activations" in bits)
    assert size <= shaped(model, data, **job).cost(values)["bytes"] <= size + spare
