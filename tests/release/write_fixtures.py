"""Writes the runs and the snapshot that later releases are tested against.

    git worktree add ../release RELEASE
    PYTHONPATH=../release python tests/release/write_fixtures.py tests/release/formatN

It takes a few minutes, and uses only the public surface of the release on PYTHONPATH. The
files stand for runs that users hold: write a new folder for a new format, and never write an old
one again to make a test pass. Only the latest folder keeps its surface.json.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import public_surface
import stored_runs
import torch
from safetensors.torch import save_file
from stored_runs import MIXED_POLICY, NO_EXPORT, PLACEHOLDER, job, read_json, values, work_done

import automl

PROJECT_CODE = '''\
"""A user's model and score, which write down the work that they are called for."""

import time
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(__file__).parent


def note(work):
    """Hangs at the call that `hang.txt` names, for the command to be killed there."""
    log, hang = FOLDER / "calls.log", FOLDER / "hang.txt"
    with log.open("a") as file:
        file.write(f"{work}\\n")
    if hang.exists() and hang.read_text() == f"{work} {log.read_text().splitlines().count(work)}":
        hang.unlink()
        time.sleep(60)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 12, 3, padding=1)
        self.conv = nn.Conv2d(12, 12, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(12)
        self.last = nn.Conv2d(12, 16, 3, stride=2, padding=1)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = self.norm(self.conv(self.stem(x).relu())).relu()
        x = self.head(self.last(x).relu().mean((2, 3)))
        if x.requires_grad and not torch.compiler.is_exporting():
            work = "training step" if self.training else "calibration batch"
            x.register_hook(lambda gradient: note(work))
        return x


class Confidence:
    """The mean probability of the label. Each use scores another number of samples."""

    def __init__(self):
        self.total, self.samples = 0.0, 0

    def update(self, outputs, target):
        self.total += outputs.softmax(1).gather(1, target[:, None]).sum().item()
        self.samples += len(target)

    def compute(self):
        uses = {12: "screening", 64: "reward", 40: "test"}
        if self.samples in uses:
            note(f"{uses[self.samples]} score")
        return self.total / self.samples
'''

MODEL = {"source": "counted.py:Net", "weights": "weights.safetensors"}
LEAST = {"model": MODEL, "data": {"source": "data.npz"}, "budget": {"flops": 0.5}}
# Much noise, so that episodes differ, and high rates, so that what the agent has learnt shows.
AGENT = {"noise": 0.4, "warmup_episodes": 2, "hidden": 16, "actor_lr": 0.02, "critic_lr": 0.02}
SEARCH = {"agent": "random", "episodes": 6, "lag": 2, "ddpg": AGENT}
DDPG = SEARCH | {"agent": "ddpg", "episodes": 12}
TUNING = {"steps": 12, "checkpoint_every": 4, "batch_size": 16, "keep": "last"}
BASE = LEAST | {
    "task": {
        "score": "counted.py:Confidence",
        "higher_is_better": True,
        "is_share": True,
    },
    "samples": {"calibration": 64, "screening": 12, "reward": 64},
    "search": SEARCH,
    "workers": {"count": 1, "gpus_per_worker": 0},
    "export": {"formats": []},
}
MIX = {
    "compress": ["channels", "sparsity", "bits"],
    "budget": {"flops": 0.6, "nonzeros": 0.25, "bytes": 0.3},
}
JOBS = {
    "channels": {"search": DDPG, "export": {"formats": ["onnx"]}},
    "bits": {"compress": ["bits"], "budget": {"bits": 4}, "bits": {"activations": 8}},
    "codebook": {"compress": ["codebook"], "budget": {"bits": 4}},
    "sparsity": {"compress": ["sparsity"], "budget": {"nonzeros": 0.4}},
    "mix": MIX,
    "edits": {"compress": ["rank", "resolution"], "resolution": {"multiple": 1}},
    "auto": {"compress": ["auto"], "budget": {"bytes": 0.4}},
    "latency": {
        "budget": {"latency": 0.9},
        "latency": {"batch_size": 512, "multiple": 4, "table": "latency.json"},
    },
    "episodes": {
        "budget": {"flops": 0.4},
        "search": DDPG | {"start_from": "../finished/channels"},
    },
    "tuning": {
        "compress": ["channels", "bits"],
        "budget": {"flops": 0.6, "bytes": 0.3},
        "finetune": TUNING | {"steps": 16, "finalist_steps": 4},
    },
    "export": {"export": {"formats": ["onnx"]}},
    "train": {
        "finetune": TUNING
        | {"optimizer": "adam", "teacher": MODEL, "augment": {"pad": 1}, "monitor": {"every": 2}}
    },
    "apply": MIX | {"finetune": TUNING},
    "sweep": {
        "budget": {},
        "sweep": {
            "budget.flops": [0.6, 0.4],
            "concurrent": 1,
            "early_stopping": False,
            "retry_failed": False,
        },
    },
}


def write_project(root):
    project = root / "project"
    project.mkdir(parents=True)
    (project / "counted.py").write_text(PROJECT_CODE)
    random = np.random.default_rng(0)
    labels = random.integers(4, size=360)
    angles, (rows, columns) = (labels * np.pi / 4).reshape(-1, 1, 1, 1), np.mgrid[:6, :6]
    phases = random.uniform(0, 2 * np.pi, angles.shape)
    waves = np.sin(1.5 * (np.cos(angles) * rows + np.sin(angles) * columns) + phases)
    images = (waves + random.normal(0, 1.0, waves.shape)).astype(np.float32)
    train, test = slice(40, None), slice(40)
    splits = {"x_train": images[train], "y_train": labels[train]}
    np.savez(project / "data.npz", **splits, x_test=images[test], y_test=labels[test])
    sources = f"{project / 'counted.py'}:Net", str(project / "data.npz")
    trained = automl.train(*sources, finetune={"steps": 200}, **NO_EXPORT)
    save_file(trained.model.state_dict(), project / "weights.safetensors")
    jobs = {name: BASE | own for name, own in JOBS.items()}
    for name, settings in (jobs | {"least": LEAST | {"export": {"formats": []}}}).items():
        job(root, name).write_text(json.dumps(settings, indent=2) + "\n")

    path = automl.profile(
        job(root, "latency"), out=project / "latency.json", overrides=["latency.table=null"]
    )
    # So that no machine takes the table for its own, and times models.
    table = read_json(path)
    table["machine"] |= {"processor": "A processor", "system": "A system"}
    path.write_text(json.dumps(table, indent=2) + "\n")


def write_finished(root):
    """Returns what each delivered model answers to the test images."""
    images = torch.from_numpy(np.load(root / "project" / "data.npz")["x_test"])
    outputs = {}
    for name in ("channels", "bits", "codebook", "sparsity", "mix", "edits", "auto", "train"):
        run = root / "finished" / name
        if name in ("channels", "mix"):
            result = automl.search(job(root, name), out=run)
        elif name == "train":
            result = automl.train(job(root, name), out=run)
        else:
            result = automl.apply(job(root, name), "uniform", out=run)
        outputs[name] = result.model(images).detach().numpy()
    return outputs


@contextmanager
def hanging(root, name, call, verb, *arguments):
    """Yields the command once it hangs at that call of the project's code."""
    project, run = root / "project", root / "stopped" / name
    (project / "calls.log").unlink(missing_ok=True)
    (project / "hang.txt").write_text(call)
    words = [sys.executable, "-m", "automl", verb, job(root, name), *arguments, "--out", run]
    with subprocess.Popen(words, cwd=project) as process:
        try:
            while (project / "hang.txt").exists():
                assert process.poll() is None, f"{name} ended before {call}: {work_done(root)}"
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


def write_stopped(root):
    """Another release may need other calls to stop at."""
    for name, *how in (
        ("episodes", "screening score 16", "search"),
        ("tuning", "training step 22", "search"),
        ("train", "training step 10", "train"),
        ("apply", "training step 10", "apply", root / MIXED_POLICY),
        ("sweep", "screening score 24", "sweep"),
    ):
        with hanging(root, name, *how):
            time.sleep(5)  # For the agent to catch up, and the status to be written.

    # A file in the place of its model folder stops a search when all of its work is finished.
    obstacle = root / "stopped" / "export" / "model"
    with hanging(root, "export", "test score 1", "search") as process:
        obstacle.touch()
        assert process.wait() != 0
    obstacle.unlink()


def pack(root, target):
    for pattern in ("calls.log", "report.html", "*.lock"):
        for path in list(root.rglob(pattern)):
            path.unlink()
    stored_runs.copy_replacing(root, target, str(root), PLACEHOLDER)
    places = (root.parent, sys.prefix, Path(automl.__file__).parents[1], f"{Path.home()}/")
    for path in (each for each in target.rglob("*") if each.is_file()):
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        for place in places:
            assert str(place).encode() not in content, f"{path} names {place}"


def trained_by_release(root, name):
    result = stored_runs.go_on(root, name)
    return {
        "work_left": work_done(root),
        "values": result.policy and values(result.policy),
        "score": round(result.summary["best"]["score"], 4),
        "finetune_steps": result.summary["best"]["finetune_steps"],
    }


def surface(root):
    return {
        "names": {name: public_surface.describe_name(name) for name in automl.__all__},
        "commands": public_surface.commands(),
        "printed": public_surface.printed_keys(root),
        "written": public_surface.written_keys(root / "finished" / "mix"),
    }


def main(target, scratch):
    torch.set_num_threads(1)
    root, packed = scratch / "written", scratch / "packed"
    write_project(root)
    outputs = write_finished(root)
    write_stopped(root)
    pack(root, packed)
    stopped = {
        name: trained_by_release(stored_runs.unpack(scratch / name, packed), name)
        for name in ("train", "apply")
    }
    root = stored_runs.unpack(scratch / "surface", packed)
    uniform = stored_runs.apply_under_latency(root).summary["best"]
    latency = {key: uniform[key] for key in ("values", "latency")}
    files = {"expected": {"stopped": stopped, "latency": latency}, "surface": surface(root)}
    for name, content in files.items():
        (packed / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    np.savez(packed / "outputs.npz", **outputs)
    shutil.copytree(packed, target)


if __name__ == "__main__":
    [folder] = map(Path, sys.argv[1:])
    if folder.exists():
        sys.exit(f"{folder} exists. Name a new folder.")
    print(f"Writing with {Path(automl.__file__).parent}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as temporary:
        main(folder, Path(temporary).resolve())
