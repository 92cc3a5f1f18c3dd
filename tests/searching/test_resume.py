import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest
from processes import running_until, survivors
from safetensors.torch import load_file, save_file

import automl
from automl.commands.inputs import Inputs
from automl.commands.search import run_search
from automl.config.reading import read_job
from automl.runs.folder import read_status
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import StorageError
from automl.searching.progress import ProgressTracker

pytestmark = pytest.mark.slow
JOB = (
    *("search.agent=ddpg", "search.episodes=16", "search.ddpg.warmup_episodes=4"),
    *("finetune.steps=12", "finetune.finalist_steps=4", "finetune.checkpoint_every=4"),
    *("export.formats=[]",),
)


def search(job, run, *overrides, listener=None, **options):
    tracker = ProgressTracker([listener] if listener else [])
    inputs = Inputs(read_job(job, [*JOB, *overrides]))
    return run_search(inputs, open_store(run), tracker, None, **options)


def stop_at(stage, done):
    def listener(status):
        if status.stage == stage and status.done >= done:
            raise KeyboardInterrupt

    return listener


def ledger_keys(run):
    lines = (run / "work" / "ledger.jsonl").read_text().splitlines()
    return [json.loads(line)["key"] for line in lines]


@pytest.fixture(scope="module")
def reference(tiny_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    search(tiny_job, folder / "run", shared=open_store(folder / "shared"))
    return folder / "run"


@pytest.fixture(scope="module")
def stopped(reference, tiny_job, tmp_path_factory):
    """Another seed and budget, stopped among its episodes, with the reference's calibration."""
    run, shared = tmp_path_factory.mktemp("stopped"), open_store(reference.parent / "shared")
    changes = ("search.seed=1", "budget.flops=0.5", "finetune.lr=0.1", "search.agent=random")
    with pytest.raises(KeyboardInterrupt):
        search(tiny_job, run, *changes, listener=stop_at("searching", 6), shared=shared)
    return run


def test_a_run_stopped_in_every_way_ends_as_one_left_alone(reference, tiny_job, tmp_path):
    run = tmp_path / "run"
    command = ("search", tiny_job, "--out", run, *JOB)
    with running_until("probing", tmp_path, *command) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.stderr.read().splitlines()[-1].endswith(f"automl resume {run}")
        assert process.wait() == 130
    assert survivors(tmp_path) == []

    with running_until("searching", tmp_path, "resume", run, "workers.count=2") as process:
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(automl.InputError, match="Another process is working"):
            automl.resume(run, progress=False)
    assert survivors(tmp_path) == []

    with pytest.raises(KeyboardInterrupt):
        search(tiny_job, run, listener=stop_at("searching", 9), resume=True)
    for journal in ("episodes.jsonl", "work/ledger.jsonl"):
        (run / journal).write_bytes((run / journal).read_bytes()[:-20])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(status):
        if status.stage == "training" and status.done:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))

    try:
        with pytest.raises(StorageError, match=r"(?s)the disk is full.*automl resume"):
            search(tiny_job, run, listener=fill_disk, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    moved = shutil.copy(tiny_job.parent / "weights.safetensors", tmp_path)
    automl.resume(run, overrides=[f"model.weights={moved}"], progress=False)
    for name in ("policy.json", "episodes.jsonl", "model/weights.safetensors"):
        assert (run / name).read_bytes() == (reference / name).read_bytes(), name
    assert len(set(ledger_keys(run))) == len(ledger_keys(run))
    assert not (run / "work" / "files").exists()
    assert read_status(open_store(run)).stage == "done"


def test_resuming_a_finished_run_changes_nothing(reference, tiny_job):
    before = (reference / "result.json").read_bytes()
    models = [automl.resume(reference).model, search(tiny_job, reference, resume=True).load_model()]
    weights = load_file(reference / "model" / "weights.safetensors")
    assert all(model.head.weight.equal(weights["head.weight"]) for model in models)
    assert (reference / "result.json").read_bytes() == before


def test_other_seeds_and_budgets_use_the_shared_calibration(stopped, reference):
    assert len(list((reference.parent / "shared").iterdir())) == 1
    assert not any(key.startswith("calibrate") for key in ledger_keys(stopped))


def test_a_stopped_run_shows_its_status_and_a_best_policy_that_applies(stopped, tiny_job):
    status = read_status(open_store(stopped))
    assert (status.stage, status.episodes, status.error) == ("searching", 6, "Interrupted.")
    policies = [
        automl.apply(tiny_job, stopped / "work" / "best" / name, export={"formats": []}).policy
        for name in ("policy.json", "ratios.txt")
    ]
    assert policies[0] == policies[1]
    assert any(slot["value"] < slot["full"] for slot in policies[0]["slots"])


def test_changed_settings_are_refused(stopped, tmp_path):
    with pytest.raises(automl.InputError, match=r"started with budget\.flops"):
        automl.resume(stopped, overrides=["budget.flops=0.3"])
    edited = shutil.copytree(stopped, tmp_path / "run") / "job.yaml"
    edited.write_text(edited.read_text().replace("episodes: 16", "episodes: 17"))
    with pytest.raises(automl.InputError, match=r"started with search\.episodes=16"):
        automl.resume(edited.parent)


def test_changed_weights_data_or_code_are_refused(stopped, tiny_job, tmp_path):
    project = tiny_job.parent
    weights, arrays = load_file(project / "weights.safetensors"), np.load(project / "data.npz")
    save_file(weights | {"head.bias": weights["head.bias"] + 1}, tmp_path / "w.safetensors")
    np.savez(tmp_path / "d.npz", **{**arrays, "y_train": arrays["y_train"][::-1]})
    code = (project / "nets.py").read_text().replace("self.stem(x)", "self.stem(2 * x)")
    (tmp_path / "edited.py").write_text(code)
    for override, what in {
        f"model.weights={tmp_path}/w.safetensors": "the model's weights",
        f"data.source={tmp_path}/d.npz": "the data",
        f"model.source={tmp_path}/edited.py:TinyNet": "what the model computes",
    }.items():
        with pytest.raises(automl.InputError, match=f"a change in {what}"):
            automl.resume(stopped, overrides=[override], progress=False)


def test_a_spent_time_limit_delivers_the_best_so_far(stopped, tmp_path):
    run = shutil.copytree(stopped, tmp_path / "run")
    result = automl.resume(run, overrides=["time_limit=0.1s"], progress=False)
    notes = " ".join(result.summary["notes"])
    assert result.summary["search"]["episodes"] == 6
    assert "more episodes" in notes
    assert "all 12 steps of fine-tuning" in notes
    assert "went over its time limit" in notes
    assert result.summary["best"]["flops"] <= result.summary["budget"]["flops"]


def test_a_sweep_or_a_missing_run_is_bad_input(tiny_job, tmp_path):
    with pytest.raises(automl.InputError, match="automl sweep"):
        automl.search(tiny_job, sweep={"search.seed": [0, 1]})
    with pytest.raises(automl.InputError, match="holds no run"):
        automl.resume(tmp_path)
