"""What goes to the cluster, and what is refused before anything does."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from cluster_projects import make_project

import automl
from automl.cluster.bundle import START_FILE, UPLOAD_LIMIT, make_manifest, write_bundle
from automl.cluster.driver import recorded_job, relocated
from automl.cluster.manifest import place_in_bundle
from automl.cluster.submitting import Submission
from automl.config.reading import dump_job, read_job

SECRET = "s3cr3t-0f-the-submitter"


@pytest.fixture
def project(tiny_job, tmp_path, monkeypatch):
    folder = make_project(tiny_job, tmp_path)
    monkeypatch.chdir(folder)
    return folder


def unpacked(project, *overrides, warn=print, check=False, name="bundle", **changes):
    submission = Submission.of(project / "job.yaml", overrides, None)
    uploads = submission.pack(project.with_name("job.zip"), check, warn)
    manifest = make_manifest(submission.job, uploads, None).model_copy(update=changes)
    if changes:
        write_bundle(project.with_name("job.zip"), manifest, uploads)
    with zipfile.ZipFile(project.with_name("job.zip")) as archive:
        archive.extractall(project.with_name(name))
    return project.with_name(name), manifest


def sent_files(bundle, project):
    copy = bundle / place_in_bundle(project)
    return {path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()}


def submit_nowhere(job, *overrides, out=None):
    def connect():
        pytest.fail("A bad job must be refused before the cluster is asked.")

    Submission.of(job, overrides, out).send(connect, check=True, warn=print)


def test_a_bundle_holds_what_the_job_needs_and_nothing_else(project):
    bundle, manifest = unpacked(
        project, f"cluster.env.TOKEN={SECRET}", check=True, warn=pytest.fail
    )
    code = {"nets.py", "parts/tiny.py", "late.py", "notes.cfg"}
    assert sent_files(bundle, project) == code | {"weights.safetensors", "data.npz"}
    assert (bundle / "automl/agents/registry.py").is_file()
    assert (bundle / "automl/reporting/templates/report.css").is_file()
    assert SECRET not in (bundle / "order.json").read_text()
    assert recorded_job(manifest).model.weights == str(project / "weights.safetensors")
    job = relocated(recorded_job(manifest), manifest, bundle)
    assert job.model.source == f"{bundle / place_in_bundle(project)}/nets.py:Net"


def test_the_same_job_gives_the_same_bytes_so_ray_uploads_it_once(project):
    unpacked(project)
    first = project.with_name("job.zip").read_bytes()
    os.utime(project / "nets.py", (0, 0))
    unpacked(project)
    assert project.with_name("job.zip").read_bytes() == first


def test_extra_files_arguments_and_swept_paths_travel_and_are_found(project):
    for name in ("extra/a.txt", "extra/b.bin", "rows/train.csv", "rows/.key"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(name)
    (project / "rows" / "loop").symlink_to(project / "rows")
    shutil.copy(project / "weights.safetensors", project / "other.safetensors")
    overrides = ["cluster.files=[extra/*.txt]", f"data.args.root={json.dumps(f'{project}/rows')}"]
    overrides += ["sweep.model.weights=[weights.safetensors, other.safetensors]"]
    bundle, manifest = unpacked(project, *overrides)
    sent = sent_files(bundle, project)
    assert {"extra/a.txt", "rows/train.csv", "other.safetensors"} <= sent
    assert not {"extra/b.bin", "rows/.key"} & sent
    job, there = (
        relocated(recorded_job(manifest), manifest, bundle),
        bundle / manifest.working_folder,
    )
    for path in (job.data.args["root"], *job.sweep["model.weights"]):
        assert (there / path).exists()
        assert (there / path).is_relative_to(bundle)


def write(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)


def test_of_a_package_only_what_importing_it_needs_goes(project):
    package = {"pack/__init__.py": "from . import a", "pack/a.py": "from .sub.b import *"}
    package |= {"pack/sub/b.py": "import pack.c", "pack/c.py": "", "pack/net.py": ""}
    write(project, package | {"pack/settings.py": SECRET})
    bundle, _ = unpacked(project, "model.source=pack.net:Net")
    assert sent_files(bundle, project) == {*package, "weights.safetensors", "data.npz"}


CARELESS = """
import importlib, os
from pathlib import Path
from parts.tiny import TinyNet

KEY_FILE = "credentials.json"
WORDS = Path("configs", "words.txt").read_text()

def build():
    importlib.import_module("plug" + "in")
    os.listdir("photos")
    open("out.log", "w").close()
    return TinyNet()

def upload():
    import passwords
    return open(KEY_FILE), open("keys/deploy.pem")

if __name__ == "__main__":
    import local_settings
"""


def test_what_the_code_only_names_stays_and_what_goes_is_shown(project, capsys):
    read = dict.fromkeys(["configs/words.txt", "photos/a.png", "photos/b.jpg", "plugin.py"], "")
    named = ["credentials.json", "keys/deploy.pem", "passwords.py", "local_settings.py", "out.log"]
    write(project, read | dict.fromkeys([*named, "configs/aws.json"], SECRET))
    write(project, {"careless.py": CARELESS})
    expected = {*read, "careless.py", "parts/tiny.py", "weights.safetensors", "data.npz"}
    for name in ("first", "with its modules already imported"):
        warnings = []
        bundle, _ = unpacked(
            project, "model.source=careless.py:build", check=True, warn=warnings.append, name=name
        )
        assert sent_files(bundle, project) == expected
        assert all(each in warnings[0] for each in [*named, "configs", "cluster.files"])

    def connect():
        raise automl.InputError("No cluster.")

    submission = Submission.of("job.yaml", ["model.source=careless.py:build"], None)
    with pytest.raises(automl.InputError, match="No cluster"):
        submission.send(connect, True, warnings.append, print)
    listing = capsys.readouterr().out
    assert "  photos (2 files, 0 bytes; read by the job)" in listing
    assert "bytes; data.source)" in listing
    assert len(listing.splitlines()) == len(expected)  # A heading, and one line for both photos.


def test_what_building_the_model_reads_goes_also_when_the_data_is_on_the_cluster(project):
    write(project, {"careless.py": CARELESS, "configs/words.txt": "", "plugin.py": ""})
    write(project, {"photos/a.png": "", "credentials.json": SECRET})
    there = ["data.source=/on/the/cluster.npz", "cluster.paths=[/on]"]
    bundle, _ = unpacked(project, "model.source=careless.py:build", *there, check=True)
    sent = sent_files(bundle, project)
    assert {"configs/words.txt", "plugin.py"} <= sent
    assert "credentials.json" not in sent


def test_without_the_check_only_what_is_certain_or_listed_goes(project):
    warnings = []
    bundle, _ = unpacked(project, "cluster.files=[late.py]", warn=warnings.append)
    sent = {"nets.py", "parts/tiny.py", "late.py", "weights.safetensors", "data.npz"}
    assert sent_files(bundle, project) == sent
    assert "names notes.cfg, which" in warnings[0]


def test_what_the_cluster_has_is_not_sent(project):
    places = json.dumps([str(project / "data.npz")])
    bundle, manifest = unpacked(
        project, "model.weights=s3://bucket/w.pt", f"cluster.paths={places}"
    )
    assert not {"data.npz", "weights.safetensors"} & sent_files(bundle, project)
    job = relocated(recorded_job(manifest), manifest, bundle)
    assert (job.data.source, job.model.weights) == (str(project / "data.npz"), "s3://bucket/w.pt")


@pytest.mark.slow
def test_past_the_upload_limit_the_message_names_the_input_and_the_way_out(project):
    (project / "data.npz").write_bytes(os.urandom(UPLOAD_LIMIT))
    with pytest.raises(automl.InputError, match=r"data\.source .* 100 MiB.* URI.* cluster\.paths"):
        unpacked(project)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"oldest_python": (9, 0)}, "this release needs 9.0 or newer"),
        ({"requirements": ("numpy>=2", "not.here>=1")}, 'cluster: {pip: ["not.here>=1"]}'),
    ],
)
def test_a_cluster_that_cannot_run_the_job_says_so_in_one_line(project, changes, cause):
    bundle, _ = unpacked(project, **changes)
    done = subprocess.run([sys.executable, bundle / START_FILE], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (2, True)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.weights=weight.safetensors", "Did you mean weights.safetensors"),
        ("model.source=nets.py:Nett", "has no 'Nett'"),
        ("budget={}", "needs a budget"),
        ("cluster.files=[absent.txt]", "no such file"),
        ("cluster.env=[AUTOML_UNSET]", "takes AUTOML_UNSET from your environment"),
        (f"cluster.env=[TOKEN={SECRET}]", "a list of names"),
        (f"cluster.env={{TOKEN: [{SECRET}]}}", "a list of names"),
        (f"cluster.pip=['a @ https://me:{SECRET}@host/a.whl']", "a password"),
        (f"data.source=s3://key:{SECRET}@bucket/data.npz", "holds credentials"),
    ],
)
def test_a_bad_job_is_refused_here(project, override, cause):
    with pytest.raises(automl.InputError, match=cause) as raised:
        submit_nowhere("job.yaml", override)
    assert SECRET not in str(raised.value)


@pytest.mark.slow
def test_an_unreachable_budget_and_a_relative_out_are_refused_here(project):
    with pytest.raises(automl.BudgetError):
        submit_nowhere("job.yaml", "budget.flops=0.0001")
    with pytest.raises(automl.InputError, match="would be a folder on the cluster"):
        submit_nowhere("job.yaml", out="runs/first")


def test_a_variable_reaches_the_check_but_not_its_message(project):
    (project / "loud.py").write_text("import os\ndef net():\n  raise OSError(os.environ['TOKEN'])")
    with pytest.raises(automl.InputError, match=r"OSError: \$\{TOKEN\}"):
        submit_nowhere("job.yaml", "model.source=loud.py:net", f"cluster.env.TOKEN={SECRET}")


def test_a_stored_run_is_submitted_again_by_its_uri(project, tmp_path, monkeypatch):
    job = read_job("job.yaml", [f"cluster.env.TOKEN={SECRET}"])
    assert SECRET not in dump_job(job) + repr(job)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "job.yaml").write_text(dump_job(job))
    monkeypatch.setenv("TOKEN", "anew")
    again = Submission.of((tmp_path / "run").as_uri(), ["workers.count=3"], None)
    assert (again.out, again.variables) == ((tmp_path / "run").as_uri(), {"TOKEN": "anew"})
    assert (again.job.model, again.job.workers.count) == (job.model, 3)


def test_the_tasks_code_goes_too(project):
    (project / "scoring.py").write_text("import margins")
    (project / "margins.py").write_text("")
    bundle, manifest = unpacked(project, "task.loss=scoring.py:loss", "task.score=top1")
    assert {"scoring.py", "margins.py"} <= sent_files(bundle, project)
    task = relocated(recorded_job(manifest), manifest, bundle).task
    assert (task.loss, task.score) == (
        f"{bundle / place_in_bundle(project)}/scoring.py:loss",
        "top1",
    )


def test_of_a_run_to_start_from_only_the_agent_goes(project):
    (project / "old run").mkdir()
    for name in ("agent.json", "report.html"):
        (project / "old run" / name).write_text(name)
    bundle, manifest = unpacked(project, "search.start_from=old run")
    sent = Path(relocated(recorded_job(manifest), manifest, bundle).search.start_from)
    assert sent.read_text() == "agent.json"
    assert list(sent.parent.iterdir()) == [sent]
