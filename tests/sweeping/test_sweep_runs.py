"""Whole sweeps on a real Ray with two cores."""

import json
import os
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import automl
from automl.cli.main import make_app
from automl.commands.inputs import Inputs
from automl.config.reading import read_job
from automl.runs.storage.locations import open_store
from automl.searching.progress import ProgressTracker
from automl.signals import sigterm_as_interrupt
from automl.sweeping.run import run_sweep
from automl.sweeping.terminal import sweep_summary

QUICK = ["export.formats=[]"]
CRASHING_NET = """

def build(fate):
    import os
    from pathlib import Path

    import ray

    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        with Path(os.environ["SWEEP_TEST_LOG"]).open("a") as log:
            print(fate, file=log)
        if fate == "crash":
            os._exit(1)
        if fate == "raise":
            raise ZeroDivisionError("in the user's code")
    return TinyNet()
"""


@pytest.fixture
def project(tiny_job, tmp_path):
    return Path(shutil.copytree(tiny_job.parent, tmp_path / "project"))


def states(out):
    return [trial["state"] for trial in sweep_summary(open_store(out))["trials"]]


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_trials_that_start_together_calibrate_once_and_give_models(tiny_job, shared_ray, capfd):
    model = runpy.run_path(tiny_job.parent / "nets.py")["TinyNet"]()
    model.load_state_dict(load_file(tiny_job.parent / "weights.safetensors"))
    arrays = np.load(tiny_job.parent / "data.npz")
    data = {
        split: TensorDataset(*(torch.from_numpy(arrays[f"{xy}_{split}"]) for xy in "xy"))
        for split in ("train", "test")
    }
    before = (
        dict(os.environ),
        signal.getsignal(signal.SIGINT),
        contents(Path.home() / "ray_results"),
    )
    capfd.readouterr()

    result = automl.sweep(
        model,
        data,
        sweep={"budget.flops": [0.5, 0.15]},
        search={"agent": "random", "episodes": 4},
        samples={"calibration": 256, "screening": 64},
        overrides=QUICK,
        progress=False,
    )

    assert capfd.readouterr() == ("", "")
    assert before == (
        dict(os.environ),
        signal.getsignal(signal.SIGINT),
        contents(Path.home() / "ray_results"),
    )
    table = result.table
    assert list(table["state"]) == ["finished", "finished"]
    assert (table["flops_share"] <= table["budget.flops"]).all()
    assert list(result.front["budget.flops"]) == [0.15, 0.5]
    trials = [result.trial(name) for name in table["trial"]]
    assert [trial.summary["search"]["workers"] for trial in trials] == [1, 1]
    assert sum(each.numel() for each in trials[1].model.parameters()) == table["params"][1]
    ledgers = [result._store.read(f"trials/{name}/work/ledger.jsonl") for name in table["trial"]]
    assert sum(ledger.count(b'"calibrate-') for ledger in ledgers) == 1
    assert result.location is None
    assert "automl.apply(model, result.trial(" in result._repr_html_()


def test_an_interrupted_sweep_remembers_its_trials_and_their_rewards(project, shared_ray, tmp_path):
    out = tmp_path / "out"
    grid = ["sweep.budget.flops=[0.00001, 0.25]", "sweep.search.prior=[true, false]"]
    job = read_job(project / "job.yaml", [*grid, *QUICK, "sweep.concurrent=1"])

    def interrupt_after_the_leader(status):
        if status.done == 3:
            tracker.listeners.remove(interrupt_after_the_leader)
            signal.raise_signal(signal.SIGTERM)

    tracker = ProgressTracker([interrupt_after_the_leader])
    with pytest.raises(KeyboardInterrupt), sigterm_as_interrupt():
        run_sweep(Inputs(job), open_store(out), tracker, None)
    assert states(out)[:3] == ["failed", "failed", "finished"]
    assert json.loads((out / "status.json").read_text())["error"] == "Interrupted."
    leader = contents(out / "trials" / "3_flops-0.25_prior-true")

    weights = load_file(project / "weights.safetensors")
    save_file(weights | {"head.bias": weights["head.bias"] + 1}, project / "other.safetensors")
    with pytest.raises(automl.InputError, match="change in the model's weights"):
        automl.resume(out, overrides=[f"model.weights={project / 'other.safetensors'}"])
    with pytest.raises(automl.InputError, match="another grid"):
        automl.resume(out, overrides=["sweep.budget.flops=[0.3]"])
    with pytest.raises(automl.InputError, match="automl resume"):
        automl.sweep(project / "job.yaml", out=out, overrides=grid)

    # Which of two real trials leads is chance, so the remembered rewards are made unbeatable.
    record = json.loads((out / "sweep.json").read_text())
    assert set(record["trials"][2]["rungs"]) == {"1", "2"}
    record["trials"][2]["rungs"] = {"1": 1.0, "2": 1.0}
    (out / "sweep.json").write_text(json.dumps(record))

    result = automl.resume(out, progress=False)
    assert states(out) == ["failed", "failed", "finished", "stopped"]
    assert result.table["episodes"][3] == 3
    assert not (out / "trials" / "4_flops-0.25_prior-false" / "result.json").exists()
    assert "cannot be reached" in result.table["error"][0]
    assert contents(out / "trials" / "3_flops-0.25_prior-true") == leader
    assert not [path for path in out.rglob("*") if path.suffix in (".pkl", ".pickle")]
    assert not open_store(out).names("work")

    trials = contents(out / "trials")
    assert automl.resume(out, progress=False).summary == result.summary
    assert contents(out / "trials") == trials


def test_a_crash_and_an_error_spare_the_other_trial(project, shared_ray, tmp_path, monkeypatch):
    with (project / "nets.py").open("a") as source:
        source.write(CRASHING_NET)
    # Ray has started already, so a trial sees this only if the sweep passes it on.
    monkeypatch.setenv("SWEEP_TEST_LOG", str(tmp_path / "log"))
    overrides = [
        f"model.source={project / 'nets.py'}:build",
        "sweep.model.args.fate=[crash, raise, live]",
        "search.episodes=4",
        "workers.retries=1",
        "sweep.concurrent=1",
        "time_limit=1h",
    ]
    arguments = ["sweep", str(project / "job.yaml"), "--out", (tmp_path / "out").as_uri(), "--json"]

    done = CliRunner().invoke(make_app(), [*arguments, *overrides, *QUICK])

    assert done.exit_code == 1, done.output
    assert "2 of 3 trials failed" in json.loads(done.stdout)["error"]
    crashed, raised, lived = sweep_summary(open_store(tmp_path / "out"))["trials"]
    assert "process died" in crashed["error"]
    assert "in the user's code" in raised["error"]
    assert lived["on_front"]
    assert Path(lived["policy"]).is_file()
    assert sorted((tmp_path / "log").read_text().split()) == ["crash", "crash", "live", "raise"]
    assert not [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.budget.flop=[0.3]", "Did you mean budget.flops"),
        ("sweep.model.weights=[missing.safetensors]", "missing.safetensors"),
        ("sweep.channels.pins.nowhere=[0.5]", "nowhere"),
        ("name=plain", "sweeps nothing"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(tiny_job, tmp_path, override, message):
    out = tmp_path / "out"
    done = CliRunner().invoke(make_app(), ["sweep", str(tiny_job), "--out", str(out), override])
    assert done.exit_code == 2
    assert message in done.stderr
    assert "starting Ray" not in done.stderr
    assert not out.exists()
