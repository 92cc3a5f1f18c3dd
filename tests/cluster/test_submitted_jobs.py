"""Whole jobs on a real cluster, driven as from a laptop."""

import html
import json
import shlex
import shutil
from contextlib import chdir

import pytest
from cluster_projects import make_project
from ray_hosts import HEAD_IP, PACKAGE, Cluster, can_make_hosts
from typer.testing import CliRunner

from automl.cli.main import make_app
from automl.config.reading import read_job

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-0f-the-submitter"
UNCHECKED = ("cluster.files=[late.py, notes.cfg]", "--no-check")
LONG_SEARCH = ("search.episodes=40", "search.prior=false", "workers.count=1")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


def json_of(*arguments):
    """A command that needs no cluster, in this process, which has loaded torch already."""
    done = CliRunner().invoke(make_app(), [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def apply_as_the_report_says(run, project):
    result = json.loads((run / "result.json").read_text())
    command = "automl apply job.yaml policy.json --out applied"
    assert command in html.unescape((run / "report.html").read_text())
    assert str(project) not in html.unescape((run / "report.html").read_text())
    with chdir(project):
        applied = json_of(*shlex.split(result["apply_command"])[1:], "export.formats=[]")
    assert applied["best"]["flops"] == result["best"]["flops"] <= result["budget"]["flops"]
    assert applied["best"]["score"] == pytest.approx(result["best"]["score"], abs=0.03)


def test_a_search_is_followed_stopped_resumed_and_fetched(cluster, tiny_job, tmp_path):
    project = make_project(tiny_job, tmp_path, name="a; b $HOME", cluster={"env": ["TOKEN"]})
    here = {"cwd": project, "TOKEN": SECRET}
    submit = ("submit", "job.yaml", *LONG_SEARCH, "--out", cluster.disk / "a $(run)", "--json")
    submitted = cluster.automl(*submit, "cluster.env={TOKEN: null, HOLD: 1}", **here)
    assert submitted.returncode == 0, submitted.stderr
    assert "are lost with it" in submitted.stderr
    (job_id,) = json.loads(submitted.stdout).values()

    status = cluster.status_after(job_id, episodes=2)
    assert (status["state"], status["name"]) == ("running", "a; b $HOME")
    shown = cluster.automl("jobs", "status", job_id).stdout
    assert all(word in shown for word in ("stage", "episodes", "reward", "time left"))
    assert not cluster.json("jobs", "fetch", job_id, "--out", tmp_path / "early")["finished"]
    assert json.loads((tmp_path / "early" / "policy.json").read_text())["slots"]
    assert read_job(tmp_path / "early" / "job.yaml").model.source == f"{project}/nets.py:Net"

    stopped = cluster.json("jobs", "stop", job_id)
    assert (stopped["state"], stopped["location"]) == ("stopped", str(cluster.disk / "a $(run)"))
    kept = (cluster.on_head(stopped["location"]) / "episodes.jsonl").read_text()
    assert 0 < len(kept.splitlines()) < 40

    resumed = cluster.json(*submit[:-1], "--wait", *UNCHECKED, **here)
    assert (resumed["state"], resumed["stage"], resumed["episodes"]) == ("succeeded", "done", 40)
    run = tmp_path / "run"
    fetched = cluster.automl("jobs", "fetch", resumed["id"], "--out", run)
    assert f"{run}/report.html" in fetched.stdout, fetched.stderr
    assert (run / "episodes.jsonl").read_text().startswith(kept)
    there = cluster.on_head(stopped["location"])
    assert (run / "model/model.pt2").read_bytes() == (there / "model/model.pt2").read_bytes()
    apply_as_the_report_says(run, project)

    again = cluster.automl("jobs", "fetch", resumed["id"], "--out", run)
    assert (again.returncode, "overwrites nothing" in again.stderr) == (2, True)
    states = {job["id"]: job["state"] for job in cluster.json("jobs", "list")["jobs"]}
    assert (states[job_id], states[resumed["id"]]) == ("stopped", "succeeded")
    log = cluster.automl("jobs", "logs", resumed["id"], "--follow").stdout
    assert "The run is in" in log
    assert SECRET not in log
    assert "TOKEN" in (run / "job.yaml").read_text()
    assert not any(SECRET.encode() in f.read_bytes() for f in run.rglob("*") if f.is_file())


def test_a_sweep_goes_through_the_python_client(cluster, tiny_job, tmp_path):
    project = make_project(tiny_job, tmp_path, sweep={"budget.flops": [0.4, 0.6]})
    cluster.on_head(cluster.disk).mkdir(exist_ok=True)
    shutil.move(project / "data.npz", cluster.on_head(cluster.disk))
    script = """if True:
        import sys, automl
        client = automl.Client(sys.argv[1])
        overrides = [*sys.argv[2:], "cluster.files=[late.py, notes.cfg]"]
        job_id = client.submit("job.yaml", overrides=overrides)
        status = client.wait(job_id)
        print(status.kind, status.state, client.fetch(job_id, "fetched"))
    """
    overrides = (f"data.source={cluster.disk}/data.npz", "export.formats=[]", "search.episodes=4")
    # An address that is given counts for more than the environment's.
    done = cluster.python("-c", script, cluster.url, *overrides, cwd=project, RAY_ADDRESS="none")
    assert done.stdout == f"sweep succeeded {project / 'fetched'}\n", done.stderr
    assert ("taken to be a path on the cluster" in done.stderr) == can_make_hosts()
    trials = json_of("report", project / "fetched")["trials"]
    assert [trial["state"] for trial in trials] == ["finished", "finished"]
    assert all(trial["flops_share"] <= trial["budget.flops"] for trial in trials)
    result = json.loads(next(project.glob("fetched/trials/*/result.json")).read_text())
    assert shlex.split(result["apply_command"])[2].startswith(str(project / "fetched"))


def test_the_command_of_a_kuberay_job_reads_and_writes_storage(cluster, tiny_job, tmp_path):
    shutil.copytree(tiny_job.parent, cluster.on_head(cluster.disk / "project"))
    shutil.copytree(PACKAGE, cluster.on_head(cluster.disk / "image" / "automl"))
    with cluster.on_head(cluster.disk / "project" / "nets.py").open("a") as code:
        code.write("\nimport os\nassert os.environ['MODE'] == 'fast'\n")
    script = """if True:
        import sys, automl
        from ray.job_submission import JobSubmissionClient
        disk, out = sys.argv[1:]
        job_id = JobSubmissionClient().submit_job(
            entrypoint=f"{sys.executable} -m automl run file://{disk}/project/job.yaml "
            f"--out file://{disk}/stored search.episodes=2 search.prior=false "
            "workers.count=1 'export.formats=[]' 'cluster.env={MODE: fast, PYTHONPATH: null}'",
            runtime_env={"env_vars": {"PYTHONPATH": f"{disk}/image"}},
            metadata={"automl_kind": "search"},
        )
        automl.Client().wait(job_id)
        print(len(automl.report(automl.Client().fetch(job_id, out)).episodes))
    """
    done = cluster.python("-c", script, cluster.disk, tmp_path / "run")
    assert done.stdout == "2\n", done.stderr
    assert cluster.on_head(cluster.disk / "stored" / "result.json").is_file()


def test_wait_ends_as_the_job_did(cluster, tiny_job, tmp_path):
    project = make_project(tiny_job, tmp_path)
    arguments = ("job.yaml", "budget.flops=0.0001", *UNCHECKED, "--wait", "--json")
    done = cluster.automl("submit", *arguments, cwd=project)
    ending = json.loads(done.stdout)
    assert (done.returncode, ending["state"], ending["exit_status"]) == (3, "failed", 3), ending
    assert f"Error: {ending['error']}" in done.stderr
    assert "budget" in ending["error"]
    fetched = cluster.automl("jobs", "fetch", ending["id"], cwd=project)
    assert "before it wrote anything" in fetched.stderr
    assert not list(project.glob("*automl-*"))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "has no job 'automl-0'"),
        ({"RAY_AUTH_TOKEN": "wrong"}, "refused the token"),
        ({"RAY_AUTH_TOKEN": ""}, "needs a token"),
    ],
)
def test_a_refusal_is_one_line(cluster, variables, cause):
    done = cluster.automl("jobs", "status", "automl-0", **variables)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert cause in line


def test_the_heads_own_port_leads_to_its_dashboard(cluster):
    if not can_make_hosts():
        pytest.skip("the head's port is known only in a namespace")
    assert cluster.json("jobs", "list", RAY_ADDRESS=f"{HEAD_IP}:6379").keys() == {"jobs"}


def test_a_search_outlives_the_gpu_node_that_scored_it(cluster, tiny_job, tmp_path):
    if not can_make_hosts():
        pytest.skip("needs the right to make network, mount and process namespaces")
    project = make_project(tiny_job, tmp_path, workers={"gpus_per_worker": 1})
    gpu = ("--num-cpus=1", "--num-gpus=1")
    spying = {"WITNESS": "/mnt", "SUBMITTERS_FILE": str(project / "nets.py")}
    # No node has a GPU yet, as in a group that is scaled to zero.
    submit = ("submit", "job.yaml", *LONG_SEARCH, "export.formats=[]", *UNCHECKED)
    job_id = cluster.json(*submit, cwd=project)["id"]
    node = cluster.add_node(*gpu, HOLD="1", **spying)

    status = cluster.status_after(job_id, episodes=2)
    assert status["best_reward"] is not None
    assert node.file("/mnt/blind").exists()
    node.kill()
    assert cluster.json("jobs", "status", job_id)["episodes"] < 40
    successor = cluster.add_node(*gpu, **spying)

    script = "import sys, automl; c = automl.Client(); c.fetch(c.wait(sys.argv[1]).id, sys.argv[2])"
    done = cluster.python("-c", script, job_id, tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert successor.file("/mnt/blind").exists()
    successor.kill()
    assert (tmp_path / "run" / "report.html").is_file()
    search = json.loads((tmp_path / "run" / "result.json").read_text())["search"]
    assert (search["episodes"], search["failed_episodes"]) == (40, 0)
    apply_as_the_report_says(tmp_path / "run", project)
