import json
from itertools import permutations

import pytest
import torch

import automl
from automl.runs.result import Point
from automl.searching.front import unbeaten

pytestmark = pytest.mark.slow
METHODS = ["channels", "sparsity", "bits"]
QUIET = {"export": {"formats": []}, "progress": False}


@pytest.fixture(scope="module")
def run(tiny_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("joint") / "run"
    budget = {"flops": 0.7, "bytes": 0.14, "file": "tensors"}
    return out, automl.search(tiny_job, compress=METHODS[::-1], budget=budget, out=out, **QUIET)


def test_one_policy_holds_every_method_and_every_budget(run):
    _, result = run
    original, best = result.summary["original"], result.summary["best"]
    assert list(dict.fromkeys(slot["method"] for slot in result.policy["slots"])) == METHODS
    for measure, share in (("flops", 0.7), ("bytes", 0.14)):
        assert best[measure] <= share * original[measure]
        assert (result.episodes[measure] <= share * original[measure]).all()
    assert best["score"] > 0.5


def test_its_policy_file_and_its_ratios_give_the_model_again(run, tiny_job):
    out, result = run
    for file in ("policy.json", "ratios.txt"):
        again = automl.apply(tiny_job, out / file, **QUIET).model
        assert all(map(torch.equal, again.parameters(), result.model.parameters()))


def test_the_front_is_undominated_and_covers_every_episode(run):
    _, result = run
    front, episodes = (
        frame[["flops", "bytes", "divergence"]].to_numpy()
        for frame in (result.front, result.episodes)
    )
    assert not any((one <= other).all() for one, other in permutations(front, 2))
    assert all((front <= episode * [1.01, 1.01, 1]).all(1).any() for episode in episodes)
    assert front[:, 1].max() > 1.3 * episodes[:, 1].max()


def test_a_worse_policy_is_not_on_the_front_for_being_a_hair_cheaper():
    found = {"large": (80, 0.1), "full": (50, 0.2), "hair": (49.9, 0.3), "small": (30, 0.6)}
    points = [
        Point(name=name, values=(), cost={"flops": flops}, score=None, divergence=far)
        for name, (flops, far) in found.items()
    ]
    assert [each.name for each in unbeaten(points, ["flops"])] == ["small", "full", "large"]


def test_a_point_on_the_front_can_be_applied(run, tiny_job, tmp_path):
    out, result = run
    name, point = next(result.front.iterrows())
    assert name in (out / "report.html").read_text()
    automl.apply(
        out / "job.yaml", out / "front" / f"{name}.txt", out=tmp_path / "a", progress=False
    )
    from_file = json.loads((tmp_path / "a" / "result.json").read_text())["best"]
    from_frame = automl.apply(tiny_job, point.ratios, compress=METHODS, **QUIET).summary["best"]
    assert from_file["values"] == from_frame["values"] == list(point["values"])
    assert from_file["bytes"] == point.bytes


def test_a_policy_for_only_some_of_the_jobs_methods_is_refused(tiny_job, tmp_path):
    (tmp_path / "bits.txt").write_text("# method: bits\n8,4,4,4,8\n")
    with pytest.raises(automl.InputError, match="has channels, which the policy says nothing"):
        automl.apply(tiny_job, tmp_path / "bits.txt", compress=["channels", "bits"], **QUIET)
