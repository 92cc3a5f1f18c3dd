"""Follows docs/guide.md from top to bottom, with the demo's network as the reader's own."""

import re
import shlex
import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import automl
from automl.cli.main import make_app
from automl.config.goals import goal_sections
from automl.config.reading import job_from_mapping

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "automl" / "zoo" / "demo"
GUIDE = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", GUIDE)
NETS = """\
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from automl.zoo.resnet import demo as Net


def make_loader():
    arrays = np.load("arrays.npz")
    images = (torch.from_numpy(arrays["images"])[:, None] / 255 - 0.286) / 0.353
    return DataLoader(TensorDataset(images, torch.from_numpy(arrays["labels"]).long()), 32)
"""
# Added to what the guide writes, to keep the work small and in this process.
SMALL = (
    *("effort=quick", "finetune.steps=0", "repair.final=cached", "workers.count=0"),
    *("samples.calibration=32", "samples.screening=16", "samples.reward=64", "samples.test=64"),
    "export.free_axes=false",
)


def commands(block):
    return [shlex.split(line) for line in block.replace("\\\n", " ").splitlines()]


COMMANDS = [words for language, block in BLOCKS if language == "sh" for words in commands(block)]
OURS = [words[1:] for words in COMMANDS if words[0] == "automl"]


def needs_network(arguments):
    return arguments[0] in ("submit", "jobs") or any(
        each.startswith(("hf:", "timm:")) for each in arguments
    )


@pytest.mark.parametrize("arguments", OURS, ids=" ".join)
def test_a_command_is_parsed_and_its_settings_are_valid(arguments):
    command, rest = typer.main.get_command(make_app()), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    given = command.make_context("automl", rest).params
    goals = {key: given.get(key) for key in ("within", "speedup", "size", "to", "effort")}
    job = {"model": {"source": "zoo:demo"}} | (
        goal_sections(**goals) if any(goals.values()) else {}
    )
    assert job_from_mapping(job, ROOT, given.get("overrides") or ()).model.source == "zoo:demo"


def test_the_settings_in_the_text_are_valid():
    written = re.findall(r"`([a-z_.]+)(?:: |=)([^`]+)`", GUIDE)
    assert len(written) > 5
    job = {"model": {"source": "zoo:demo"}}
    job_from_mapping(job, ROOT, [f"{key}={value}" for key, value in written])


def test_the_extras_are_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(project["optional-dependencies"]) - {"test", "lint"}
    table = GUIDE.partition("| extra |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (.*?) \|", table)))
    assert set(listed) == extras
    (install,) = (words[-1] for words in COMMANDS if words[0] == "pip")
    assert set(re.findall(r"\w+", install)) <= extras


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with the files that the guide takes its reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nets", raising=False)
    Path("nets.py").write_text(NETS)
    weights = load_file(DEMO / "weights.safetensors")
    save_file(weights, "net.safetensors")
    save_file(weights | {"linear.bias": weights["linear.bias"] + 0.01}, "retrained.safetensors")
    with np.load(DEMO / "fashion-mnist.npz") as arrays:
        images, labels = arrays["x_test"][::5], arrays["y_test"][::5]
    np.savez("arrays.npz", images=images, labels=labels)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{index}.png")
    for name in ("demo", "compress", "search", "apply"):
        monkeypatch.setattr(automl, name, partial(_small, name, getattr(automl, name)))
    yield tmp_path
    sys.modules.pop("nets", None)


def _small(name, function, *arguments, overrides=(), **options):
    """Exporting takes most of a run's time, so a job's default formats are left to the demo."""
    formats = {"demo": ["export.formats=[onnx]"], "compress": []}.get(name, ["export.formats=[]"])
    return function(*arguments, overrides=[*overrides, *SMALL, *formats], **options)


@pytest.mark.slow
def test_the_guide_runs_in_order(project):
    names, printed = {}, {}
    for language, block in BLOCKS:
        if language == "python":
            exec(block, names)
        elif language != "sh":  # A file, which names itself in its first line.
            Path(block.partition("\n")[0].removeprefix("# ")).write_text(block)
        for program, *arguments in commands(block) if language == "sh" else ():
            if program == "automl" and not needs_network(arguments):
                done = CliRunner().invoke(make_app(), arguments, catch_exceptions=False)
                assert done.exit_code == 0, f"{shlex.join(arguments)}\n{done.output}"
                printed[arguments[0]] = done.stdout

    assert "Goal: the fastest model that loses at most 1.00 pt." in printed["compress"]
    assert (project / "compressed/model/model.onnx").is_file()
    assert names["logits"].shape == (1, 10)
    assert type(names["small"]) is type(names["model"])
    runs = {name: automl.report(name).summary for name in ("run", "again", "retrained", "by-hand")}
    assert runs["run"]["best"]["flops"] <= runs["run"]["original"]["flops"] / 2
    for name in ("again", "retrained"):
        assert runs[name]["best"]["values"] == runs["run"]["best"]["values"]
    assert runs["by-hand"]["best"]["values"] == [16, 8, 16, 24, 16, 32, 48]
