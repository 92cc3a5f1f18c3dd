"""What each release wrote still opens, and what it left unfinished goes on."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from stored_runs import (
    IN_PROCESS,
    NO_EXPORT,
    RELEASES,
    apply_under_latency,
    command,
    go_on,
    job,
    json_command,
    read_json,
    read_lines,
    values,
    work_done,
)

import automl
from automl.config.reading import read_job

SEARCHED = ["channels", "mix"]


def for_each_finished_run(*but):
    runs = [(release, run.name) for release in RELEASES for run in (release / "finished").iterdir()]
    runs = sorted(each for each in runs if each[1] not in but)
    names = [f"{release.name}-{name}" for release, name in runs]
    return pytest.mark.parametrize(("root", "name"), runs, indirect=["root"], ids=names)


def assert_holds(now, stored, where="the top"):
    """A later release may add keys."""
    if isinstance(stored, dict):
        assert stored.keys() <= now.keys(), where
        for key, value in stored.items():
            assert_holds(now[key], value, key)
    elif isinstance(stored, list):
        assert len(now) == len(stored), where
        for own, value in zip(now, stored, strict=True):
            assert_holds(own, value, where)
    else:
        assert now == stored, where


def assert_answers_as(model, root, name):
    images = torch.from_numpy(np.load(root / "project" / "data.npz")["x_test"])
    with torch.no_grad():
        errors = np.abs(model(images).numpy() - np.load(root / "outputs.npz")[name]).max(1)
    # On another processor, a quantised activation may now and then round the other way.
    assert np.quantile(errors, 0.8) < 1e-4
    assert errors.max() < 0.1


def assert_trained_as_in_release(root, name, result):
    expected, best = read_json(root / "expected.json")["stopped"][name], result.summary["best"]
    assert work_done(root)["training step"] == expected["work_left"]["training step"]
    assert (result.policy and values(result.policy)) == expected["values"]
    assert best["finetune_steps"] == expected["finetune_steps"]
    assert best["score"] == pytest.approx(expected["score"], abs=0.005)
    assert automl.report(root / "stopped" / name).summary == result.summary


@for_each_finished_run()
def test_a_finished_run_reports_its_figures(root, name):
    run = root / "finished" / name
    stored, result = read_json(run / "result.json"), automl.report(run)
    del stored["format"]
    assert_holds(result.summary, stored)
    assert_holds(json_command("report", run), stored)
    score = f"{stored['best']['score']:.2%}"
    assert score in str(result)
    assert score in command("report", run)
    if name != "train":
        assert_holds(result.policy["slots"], read_json(run / "policy.json")["slots"])


@pytest.mark.slow
def test_the_real_command_compares_finished_runs(root):
    words = [sys.executable, "-m", "automl", "report", *(root / "finished").iterdir()]
    done = subprocess.run(words, capture_output=True, text=True, cwd=RELEASES[0].parents[2])
    assert done.returncode == 0, done.stderr


@for_each_finished_run()
def test_a_finished_run_loads_and_resuming_it_does_nothing(root, name):
    run = root / "finished" / name
    before = (run / "result.json").read_bytes()
    assert_answers_as(automl.load(run, trust_code=True), root, name)
    assert_answers_as(automl.resume(run, progress=False).model, root, name)
    assert (run / "result.json").read_bytes() == before
    assert work_done(root) == {}


@for_each_finished_run()
def test_a_model_folder_is_the_source_of_another_job(root, name):
    run, original = root / "finished" / name, root / "project" / "counted.py"
    model = [
        f"model.source={run / 'model'}",
        f"model.original={original}:Net",
        "model.weights=null",
    ]
    score = automl.evaluate(job(root, name), overrides=model)["score"]
    assert score == pytest.approx(read_json(run / "result.json")["best"]["score"], abs=1e-3)


@pytest.mark.parametrize("file", ["policy.json", "ratios.txt"])
@for_each_finished_run("train")
def test_a_policy_applies_with_the_job_of_its_run(root, name, file):
    run = root / "finished" / name
    result, stored = automl.apply(run / "job.yaml", run / file, **NO_EXPORT), run / "policy.json"
    assert values(result.policy) == values(read_json(stored))
    best = read_json(run / "result.json")["best"]
    for cost in ("flops", "params", "nonzeros"):
        assert result.summary["best"][cost] == best[cost]
    if file == "policy.json":
        assert_holds(result.policy["slots"], read_json(stored)["slots"])


@pytest.mark.parametrize("name", SEARCHED)
def test_a_search_keeps_its_episodes_and_a_front_that_applies(root, name):
    run = root / "finished" / name
    result, point = automl.report(run), read_json(run / "result.json")["front"][0]
    rewards = [each["reward"] for each in read_lines(run / "episodes.jsonl")]
    assert list(result.episodes["reward"]) == rewards
    assert result.front.index[0] == point["name"]
    applied = automl.apply(run / "job.yaml", run / "front" / f"{point['name']}.txt", **NO_EXPORT)
    assert values(applied.policy) == point["values"]


def test_a_latency_table_predicts_the_same(root):
    best = apply_under_latency(root).summary["best"]
    expected = read_json(root / "expected.json")["latency"]
    assert best["values"] == expected["values"]
    assert best["latency"] == pytest.approx(expected["latency"], rel=1e-4)


@for_each_finished_run()
def test_the_job_of_a_run_has_the_slots_that_it_had(root, name):
    run = root / "finished" / name
    facts, stored = automl.inspect(run / "job.yaml"), read_json(run / "result.json")["slots"]
    assert facts["unreachable"] is None
    expected = [each["name"] for each in stored] or ["stem", "conv", "last"]  # A training has none.
    assert [each["name"] for each in facts["slots"]] == expected


@pytest.mark.parametrize("file", ["policy.json", "ratios.txt"])
def test_a_policy_applies_with_a_job_that_leaves_the_methods_open(root, file):
    run = root / "finished" / "channels"
    applied = automl.apply(job(root, "least"), run / file, **NO_EXPORT)
    assert values(applied.policy) == values(read_json(run / "policy.json"))


def test_the_best_policy_of_a_stopped_search_applies(root):
    run = root / "stopped" / "episodes"
    policy = run / "work" / "best" / "policy.json"
    applied = automl.apply(run / "job.yaml", policy, **NO_EXPORT)
    assert values(applied.policy) == values(read_json(policy))


@pytest.mark.parametrize("name", ["train", "apply"])
def test_a_stopped_training_goes_on_from_its_last_leg(root, name):
    history = root / "stopped" / name / "training" / "final" / "history.csv"
    before = history.read_bytes()
    assert_trained_as_in_release(root, name, go_on(root, name))
    # Legs that were run again would have other timings.
    assert history.read_bytes().startswith(before)


def test_a_stopped_train_also_goes_on_when_its_command_is_repeated(root):
    result = automl.train(job(root, "train"), out=root / "stopped" / "train", progress=False)
    assert_trained_as_in_release(root, "train", result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("root", "saved"), [(RELEASES[0], "agent.json"), (RELEASES[1], "")], indirect=["root"]
)
def test_a_saved_agent_starts_a_search(root, saved):
    run = root / "finished" / "channels"
    settings = [f"search.start_from={run / saved}", "search.episodes=4", "budget.flops=0.4"]
    settings += IN_PROCESS
    result = automl.search(run / "job.yaml", out=root / "new", overrides=settings, **NO_EXPORT)
    assert result.summary["search"]["failed_episodes"] == 0
    assert_within_budget(result.summary)


def assert_within_budget(summary):
    assert summary["budget"]
    assert all(summary["best"][measure] <= limit for measure, limit in summary["budget"].items())


def slots_of(policy):
    return [(each["method"], each["slot"], each["full"]) for each in policy["slots"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["episodes", "tuning", "export"])
def test_a_stopped_search_ends_as_its_job_meant(root, name):
    run = root / "stopped" / name
    (run / "notes.txt").write_text("Mine.")
    before, so_far = read_job(run / "job.yaml"), read_json(run / "work" / "best" / "policy.json")
    result = go_on(root, name, IN_PROCESS)
    assert_within_budget(result.summary)
    assert slots_of(result.policy) == slots_of(so_far)
    assert result.summary["best"]["finetune_steps"] == before.finetune.steps
    assert list(result.summary["exports"]) == before.export.formats
    assert result.summary["best"]["score"] > 0.75  # Chance is 0.25, and the original has 0.93.
    after = read_job(run / "job.yaml")
    assert (after.model, after.compress, after.budget) == (
        before.model,
        before.compress,
        before.budget,
    )
    assert (run / "notes.txt").read_text() == "Mine."
    assert automl.report(run).summary == result.summary


@pytest.mark.slow
def test_a_stopped_sweep_keeps_its_finished_trial_and_ends_the_other(shared_ray, root):
    sweep = root / "stopped" / "sweep"
    trials = json_command("report", sweep)["trials"]
    assert [each["state"] == "finished" for each in trials] == [True, False]
    first = sweep / "trials" / trials[0]["trial"]
    kept = [first / "result.json", first / "policy.json", *(first / "model").iterdir()]
    before, result = [each.read_bytes() for each in kept], go_on(root, "sweep", IN_PROCESS)
    assert [each.read_bytes() for each in kept] == before
    for each in trials:
        ended = result.trial(each["trial"])
        assert_within_budget(ended.summary)
        assert slots_of(ended.policy) == slots_of(read_json(first / "policy.json"))
