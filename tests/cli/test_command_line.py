import json
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import automl
from automl.cli.main import make_app


def invoke(*arguments):
    return CliRunner().invoke(make_app(), list(map(str, arguments)), catch_exceptions=False)


def modules_after(*arguments):
    script = (
        "import atexit, sys; atexit.register(lambda: print('loaded:', *sys.modules));"
        "from automl.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, set(done.stdout.rpartition("loaded:")[2].split())


def test_help_loads_no_heavy_library():
    status, modules = modules_after("--help")
    assert status == 0
    assert "typer" in modules
    assert not modules & {"torch", "ray", "numpy", "pydantic", "pyarrow"}


@pytest.mark.slow
def test_apply_needs_no_ray_and_report_no_torch(tiny_job, tmp_path):
    status, modules = modules_after("apply", tiny_job, "uniform", "--out", tmp_path)
    assert (status, "torch" in modules, "ray" in modules) == (0, True, False)
    status, modules = modules_after("report", tmp_path)
    assert (status, "torch" in modules) == (0, False)
    compared = json.loads(invoke("report", tmp_path, tmp_path, "--json").stdout)
    assert [run["best_from"] for run in compared["runs"]] == ["uniform", "uniform"]


def test_no_submodule_shares_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(automl.__path__)} & {*automl.__all__}
    assert all(callable(getattr(automl, name)) for name in automl.__all__)


def test_inspect_lists_slots_and_the_lowest_cost(tiny_job):
    facts = json.loads(invoke("inspect", tiny_job, "--json").stdout)
    assert [(slot["name"], slot["full"]) for slot in facts["slots"]] == [
        ("stem.0", 12),
        ("conv1", 16),
        ("last", 24),
    ]
    assert facts["lowest"]["flops"] == 64 * 27 + 2 * 64 * 9 + 16 * 9 + 4
    assert "lowest reachable" in invoke("inspect", tiny_job).stdout
    assert invoke("inspect", tiny_job, "budget.flops=0.001").exit_code == 3


def test_json_stays_clean_when_the_users_code_prints(tiny_job, tmp_path):
    chatty = tmp_path / "chatty.py"
    chatty.write_text((tiny_job.parent / "nets.py").read_text() + "\nprint('hello')\n")
    done = invoke("evaluate", tiny_job, f"model.source={chatty}:TinyNet", "--json")
    assert json.loads(done.stdout)["score"] > 0.7
    assert "hello" in done.stderr


@pytest.fixture
def spoilt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"other": torch.zeros(1)}, "other.safetensors")
    images, labels = np.ones((60, 3, 8, 8), np.float32), np.arange(60) % 4
    np.savez("nan.npz", x_train=images * np.nan, y_train=labels)
    np.savez("grey.npz", x_train=images[:, :1], y_train=labels)
    np.savez("many.npz", x_train=images, y_train=labels + 3)
    return tmp_path


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("search.epsiodes=3", 2, "episodes"),
        ("model.weights=missing.pt", 2, "missing.pt"),
        ("model.weights=other.safetensors", 2, "1 unexpected (other)"),
        ("data.source=nan.npz", 2, "NaN"),
        ("data.source=grey.npz", 2, "[8, 1, 8, 8]"),
        ("data.source=many.npz", 2, "the model has 4 outputs"),
        ("budget.flops=null", 2, "needs a budget"),
        ("budget.flops=30", 2, "such as 300M"),
        ("channels.pins={'*': 0.5}", 2, "nothing to search"),
        ("channels.min=0.9", 3, "cannot be reached"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(tiny_job, spoilt, override, status, message):
    done = invoke("search", tiny_job, override, "--out", "run")
    assert done.exit_code == status
    assert done.stderr.count("Error:") == 1
    assert message in done.stderr
    assert "starting Ray" not in done.stderr
    assert not (spoilt / "run").exists()


@pytest.mark.parametrize("command", [["search"], ["apply", "uniform"], ["train"]])
def test_an_out_that_holds_a_run_is_left_alone(tiny_job, tmp_path, command):
    (tmp_path / "result.json").write_text("mine")
    done = invoke(command[0], tiny_job, *command[1:], "--out", tmp_path, "--json")
    assert done.exit_code == 2
    assert "already holds" in json.loads(done.stdout)["error"]
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("result.json", "mine")
    ]
