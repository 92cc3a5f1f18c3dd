import json
import shlex
import subprocess
import sys

import pytest
import torch
from building import space_of, weights_in
from tiny import striped_images
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import automl

pytestmark = pytest.mark.slow
QUIET = {"export": {"formats": []}, "progress": False}
DDPG = ["search.agent=ddpg", "search.episodes=30"]


@pytest.fixture(scope="module")
def run(shared_ray, tiny_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search") / "my run"
    overrides = [*DDPG, "export.formats=[pt2, onnx]", "workers.count=2"]
    automl.search(tiny_job, out=folder, overrides=overrides, progress=False)
    return folder


def test_a_run_holds_the_promised_files(run):
    files = {path.relative_to(run).as_posix() for path in run.rglob("*")}
    assert {"job.yaml", "episodes.jsonl", "policy.json", "ratios.txt", "report.html"} <= files
    assert {"model/model.pt2", "model/model.onnx", "model/policy.json"} <= files
    summary = json.loads((run / "result.json").read_text())
    assert summary["format"] == 1
    assert summary["metric"]["name"] == "top1"
    assert summary["best"]["score"] > summary["original"]["score"] - 0.15
    assert summary["best"]["bytes"] < summary["original"]["bytes"]
    assert summary["exports"]["onnx"]["score"] == pytest.approx(summary["best"]["score"], abs=0.01)
    assert {row["format"] for row in summary["latency"]} == {"pt2", "onnx"}
    notes = " ".join(summary["notes"])
    assert "Nothing was fine-tuned" in notes
    assert "held out of the training data" in notes


def test_the_exported_model_and_every_episode_are_within_the_budget(run):
    result = automl.report(run)
    limit = 0.4 * result.summary["original"]["flops"]
    with FlopCounterMode(display=False) as counter:
        torch.export.load(run / "model/model.pt2").module()(torch.zeros(1, 3, 8, 8))
    assert counter.get_total_flops() / 2 == result.summary["best"]["flops"] <= limit
    assert result.episodes["episode"].tolist() == list(range(30))
    assert result.episodes["flops"].max() <= limit
    assert len(set(map(tuple, result.episodes["values"]))) == 30


def test_no_episode_leaves_room_for_one_more_channel(run, tiny_job):
    """A channel of so small a net is several percent of its FLOPs, so no share can be promised."""
    space, episodes = space_of(tiny_job)[0], automl.report(run).episodes
    limit = 0.4 * space.original["flops"]
    # Only 31 policies of this net fill the budget, and none is scored twice. Swaps reach most.
    episodes = episodes[:16]
    for values in episodes["values"]:
        for index, slot in enumerate(space.slots):
            wider = [*values[:index], values[index] + 1, *values[index + 1 :]]
            assert values[index] == slot.values[-1] or space.cost(wider)["flops"] > limit
    assert episodes["flops"].median() > 0.98 * limit


def test_the_agents_best_is_delivered_only_with_a_lead_on_unused_samples(run):
    summary = automl.report(run).summary
    gain, samples = summary["search"]["gain"], summary["samples"]
    assert gain["unused"]
    assert samples["reward"] / 2 <= gain["samples"] <= samples["reward"] - samples["screening"]
    assert f"{abs(gain['share']):.1%} +/- {gain['error']:.1%}" in (run / "report.html").read_text()
    assert (summary["best_from"] == "agent") == (gain["share"] > 2 * gain["error"])
    assert summary["best"]["values"] == summary[summary["best_from"]]["values"]


def test_an_agent_that_loses_is_said_to(tiny_job):
    lazy = {"episodes": 1, "prior": False, "seed": 3}
    summary = automl.search(tiny_job, search=lazy, **QUIET).summary
    assert summary["best_from"] == "prior"
    assert "did not clearly beat the prior" in " ".join(summary["notes"])


def test_exports_run_without_this_package_at_any_batch_size(run):
    script = """
import sys
sys.modules["automl"] = None
import onnxruntime, torch
session = onnxruntime.InferenceSession("model.onnx")
module = torch.export.load("model.pt2").module()
for size in (1, 7):
    x = torch.randn(size, 3, 8, 8)
    [y] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.tensor(y), module(x), atol=1e-4, rtol=1e-4)
    print(*y.shape)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=run / "model", text=True)
    assert printed.splitlines() == ["1 4", "7 4"]


def test_the_reports_command_gives_the_same_model(run, tmp_path):
    _, command, job, policy, *_ = shlex.split(automl.report(run).summary["apply_command"])
    automl.apply(job, policy, out=tmp_path, **QUIET)
    assert command == "apply"
    assert weights_in(tmp_path) == weights_in(run)


def test_this_process_alone_finds_what_two_ray_workers_find(run, tiny_job):
    alone = automl.search(tiny_job, overrides=DDPG, **QUIET)
    together = automl.report(run)
    assert (alone.summary["search"]["workers"], together.summary["search"]["workers"]) == (1, 2)
    assert alone.episodes.equals(together.episodes)
    assert alone.policy == together.policy


def test_a_module_and_loaders_in_memory_are_searched_and_left_unchanged(tiny_job):
    model = space_of(tiny_job)[1].model.train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    data = {
        name: DataLoader(TensorDataset(*map(torch.tensor, striped_images(200, seed))), 32)
        for seed, name in enumerate(("train", "val", "test"))
    }
    search = {"agent": "random", "episodes": 4, "reward": "fidelity"}
    sections = {"search": search, "workers": {"count": 0}}
    result = automl.search(model, data, budget={"params": 0.3}, **sections, **QUIET)
    sizes = [sum(each.numel() for each in m.parameters()) for m in (result.model, model)]
    assert sizes[0] == result.summary["best"]["params"] <= 0.3 * sizes[1]
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "training data" not in " ".join(result.summary["notes"])
    again = automl.apply(model, result.policy, data=data, **QUIET)
    torch.testing.assert_close(again.model.state_dict(), result.model.state_dict())


def test_candidate_steps_fine_tune_before_every_reward(tiny_job):
    def search(steps):
        settings = {"episodes": 4, "candidate_steps": steps, "prior": False}
        tight = {"budget": {"flops": 0.15}, "repair": {"final": "none"}}
        return automl.search(tiny_job, search=settings, **tight, **QUIET)

    plain, tuned = search(0), search(25)
    assert tuned.episodes["values"].equals(plain.episodes["values"])
    assert (tuned.episodes["reward"] > plain.episodes["reward"]).all()
    best = tuned.summary["best"]
    assert best["finetune_steps"] == 25
    assert best["score"] > best["score_before_finetuning"]


def test_the_winner_alone_gets_the_long_fine_tuning(tiny_job):
    finetune = {"steps": 60, "finalist_steps": 10, "checkpoint_every": 25}
    tight = {"budget": {"flops": 0.1}, "search": {"episodes": 2}, "repair": {"final": "none"}}
    summary = automl.search(tiny_job, finetune=finetune, **tight, **QUIET).summary
    assert max(summary[name]["finetune_steps"] for name in ("prior", "agent")) == 10
    assert summary["best"]["finetune_steps"] == 60


def test_the_demo_runs_from_packaged_files():
    short = ["search.episodes=4", "workers.count=0", "finetune.steps=2", "export.formats=[]"]
    few = ["samples.calibration=256", "samples.reward=256", "samples.test=500"]
    summary = automl.demo(overrides=short + few, progress=False).summary
    assert summary["original"]["score"] > 0.88
    assert summary["best"]["score"] > 0.8
