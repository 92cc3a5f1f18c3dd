import pytest
from runs.seaweed_server import ACCESS_KEY, SECRET_KEY, s3, s3_environment  # noqa: F401

import automl
from automl.commands.inputs import Inputs
from automl.commands.remote_inputs import read_job_at
from automl.commands.search import run_search
from automl.runs.storage.locations import open_store
from automl.searching.progress import ProgressTracker

# ruff: noqa: F811


def stop_among_episodes(status):
    if status.episodes >= 5:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_a_job_whose_every_file_is_on_s3_is_resumed_reported_and_applied(s3, shared_ray, tiny_job):
    store, run = open_store(s3), f"{s3}/run"
    for name in ("job.yaml", "data.npz", "weights.safetensors"):
        store.write(f"project/{name}", (tiny_job.parent / name).read_bytes())
    store.write("project/nets.py", b"from stored_layers import TinyNet\n")
    store.write("project/stored_layers.py", (tiny_job.parent / "nets.py").read_bytes())
    job = read_job_at(f"{s3}/project/job.yaml", ["export.formats=[]"])
    assert job.model.source == f"{s3}/project/nets.py:TinyNet"
    with pytest.raises(KeyboardInterrupt, match=f"automl resume {run}"):
        run_search(Inputs(job), open_store(run), ProgressTracker([stop_among_episodes]), None)
    with pytest.raises(automl.InputError, match=r"has not finished \(5 episodes"):
        automl.report(run)

    resumed = automl.resume(run, overrides=["workers.count=5", "time_limit=2h"], progress=False)
    assert any("search.lag=4" in note for note in resumed.summary["notes"])
    assert list(automl.report(run).episodes["episode"]) == list(range(12))
    applied = automl.apply(f"{run}/job.yaml", run, out=f"{s3}/applied", progress=False)
    for model in (applied.model, automl.load(run, trust_code=True)):
        assert model.head.weight.equal(resumed.model.head.weight)
    for name in store.names():
        assert "segments" not in name
        assert SECRET_KEY.encode() not in store.read(name)
        assert ACCESS_KEY.encode() not in store.read(name)
