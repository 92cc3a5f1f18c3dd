"""`compress: auto`: which methods it picks, and that it says so."""

import pytest
from building import noise
from torch import nn

import automl
from automl.api.arguments import gather_inputs
from automl.commands.prepare import prepare
from automl.errors import InputError
from automl.models.edits import edits_of
from automl.searching.progress import ProgressTracker

STRUCTURE = {"channels", "depth", "rank"}


def prepared(model, data=None, **sections):
    inputs = gather_inputs(model, data, {"compress": "auto", **sections}, ())
    return prepare(inputs, ProgressTracker())


@pytest.mark.parametrize(
    ("budget", "methods"),
    [
        ({"flops": 0.5}, {*STRUCTURE, "resolution"}),
        ({"score_drop": 0.01}, {*STRUCTURE, "resolution"}),
        ({"params": 0.5}, STRUCTURE),
        ({"bytes": 0.2}, {"bits"}),
        ({"bytes": 0.05}, {*STRUCTURE, "bits"}),
        ({"bits": 4}, {"bits"}),
        ({"nonzeros": 0.3}, {"sparsity"}),
        ({"latency": 0.5}, {*STRUCTURE, "resolution", "bits"}),
    ],
)
def test_the_methods_follow_the_budget(budget, methods):
    model = {"source": "zoo:resnet20", "random_weights": True}
    job, _, space = prepared(model, noise(3, 32, 32, count=40), budget=budget)
    assert set(job.compress) == {slot.method for slot in space.slots} == methods
    assert all(pick.reason for pick in space.picks)
    widths = [s.values[:-1] for s in space.slots if s.method in ("channels", "rank")]
    assert not any((each % 8).any() for each in widths)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


def test_int8_needs_a_runtime_with_integer_kernels_and_the_jobs_own_settings_stay():
    timed = {"budget": {"latency": 0.5}, "channels": {"multiple": 16}}
    job, _, space = prepared(mlp(), noise(32), **timed)
    assert job.compress == ["channels", "rank", "bits"]
    assert (job.channels.multiple, job.rank.multiple) == (16, 8)
    assert {tuple(slot.values) for slot in space.slots if slot.method == "bits"} == {(8, 32)}
    assert (
        "bits" not in prepared(mlp(), noise(32), latency={"runtime": "torch"}, **timed)[0].compress
    )


def test_inspect_says_what_was_left_out_and_why():
    facts = automl.inspect(mlp(), noise(32), compress="auto", budget={"flops": 0.5})
    assert "picked channels, as it can save up to 88% of the FLOPs" in facts["auto"][0]
    assert "sparsity, as the budget does not limit non-zero weights" in facts["auto"][1]
    assert "depth" in facts["auto"][1]


def test_a_model_that_no_method_can_shrink_is_refused_with_the_reasons():
    with pytest.raises(InputError, match=r"finds no method.*too small"):
        prepared(nn.Sequential(nn.Linear(4, 1)), noise(4), budget={"flops": 0.5})


def test_auto_stands_alone():
    with pytest.raises(InputError, match="auto picks the methods"):
        prepared(mlp(), noise(32), compress=["auto", "bits"])


@pytest.mark.slow
def test_a_search_says_what_it_picked_and_its_files_apply_with_its_job(tiny_job, tmp_path):
    settings = {"latency": {"multiple": 4}, "export": {"formats": []}, "progress": False}
    result = automl.search(
        tiny_job, compress="auto", out=tmp_path, search={"episodes": 0}, **settings
    )
    assert result.summary["best"]["flops"] <= 0.4 * result.summary["original"]["flops"]
    assert "picked channels" in (tmp_path / "report.html").read_text()
    assert "picked channels" in " ".join(result.summary["notes"])
    for name in ("policy.json", "ratios.txt"):
        again = automl.apply(tmp_path / "job.yaml", tmp_path / name, progress=False)
        assert again.summary["best"]["values"] == result.summary["best"]["values"]
        assert edits_of(again.model) == edits_of(result.model)


def test_it_is_the_default_and_its_ratio_list_applies_with_the_same_job(tmp_path):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32), nn.Linear(32, 4))
    job = {"data": noise(32), "budget": {"bitops": 0.02}, "export": {"formats": []}}
    first = automl.apply(model, "uniform", out=tmp_path, progress=False, **job)
    assert any(each["slot"].endswith(":input") for each in first.policy["slots"])
    again = automl.apply(model, tmp_path / "ratios.txt", progress=False, **job)
    assert again.policy == first.policy


def test_a_model_too_narrow_for_round_widths_gets_any_width():
    model = nn.Sequential(nn.Linear(40, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
    data = noise(40)
    result = automl.apply(
        model, "uniform", data=data, budget={"flops": 0.8}, export={"formats": []}, progress=False
    )
    assert 0 < result.summary["best"]["flops"] <= 0.8 * (40 * 8 + 8 * 2)
