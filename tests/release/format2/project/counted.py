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
        file.write(f"{work}\n")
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
    """The mean probability of the label. Each rung scores another number of samples."""

    def __init__(self):
        self.total, self.samples = 0.0, 0

    def update(self, outputs, target):
        self.total += outputs.softmax(1).gather(1, target[:, None]).sum().item()
        self.samples += len(target)

    def compute(self):
        rungs = {12: "screening", 48: "recheck", 64: "reward", 40: "test"}
        if self.samples in rungs:
            note(f"{rungs[self.samples]} score")
        return self.total / self.samples
