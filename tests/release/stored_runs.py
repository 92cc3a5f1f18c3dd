"""Working copies of the files that a release wrote, and the work that is done on them."""

import json
import shutil
from collections import Counter
from pathlib import Path

from typer.testing import CliRunner

import automl
from automl.cli.main import make_app

RELEASES = sorted(Path(__file__).parent.glob("format*"))
PLACEHOLDER = "/FIXTURES"
"""Stands in the stored files for the folder that they are in."""
TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".csv", ".txt")
MIXED_POLICY = "finished/mix/policy.json"
IN_PROCESS = ["workers.count=0"]
NO_EXPORT = {"export": {"formats": []}, "progress": False}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def copy_replacing(source, target, old, new):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    for path in target.rglob("*"):
        if path.suffix in TEXT_SUFFIXES:
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    return target


def unpack(target, source):
    """The user's own job files get the changelog's upgrade step. What runs stored gets none."""
    copy_replacing(source, target, PLACEHOLDER, target.as_posix())
    for path in (target / "project").glob("*.yaml"):
        content = read_json(path)
        for key in ("shortlist", "finalists"):
            content.get("search", {}).pop(key, None)
        path.write_text(json.dumps(content))
    return target


def job(root, name):
    return root / "project" / f"{name}.yaml"


def work_done(root):
    """What the project's model and score have been called for, in any process."""
    path = root / "project" / "calls.log"
    return Counter(path.read_text().splitlines() if path.exists() else ())


def values(policy):
    return [slot["value"] for slot in policy["slots"]]


def command(*arguments):
    """The command line's stdout, without the cost of a new process."""
    result = CliRunner().invoke(make_app(), [str(each) for each in arguments])
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def json_command(*arguments):
    return json.loads(command(*arguments, "--json"))


def go_on(root, name, overrides=()):
    """Carries a stopped run on, in the way that the manual gives for its kind."""
    run = root / "stopped" / name
    if name == "apply":
        return automl.apply(job(root, name), root / MIXED_POLICY, out=run, progress=False)
    return automl.resume(run, overrides=overrides, progress=False)


def apply_under_latency(root):
    return automl.apply(job(root, "latency"), "uniform", compress="channels", **NO_EXPORT)
