"""A real model and a real task, small enough for a search to take seconds."""

import numpy as np

TINY_NET_SOURCE = """
from torch import nn


class TinyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU())
        self.conv1 = nn.Conv2d(12, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.conv2 = nn.Conv2d(16, 12, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(12)
        self.last = nn.Conv2d(12, 24, 3, stride=2, padding=1)
        self.head = nn.Linear(24, 4)

    def forward(self, x):
        x = self.stem(x)
        x = (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + x).relu()
        return self.head(self.last(x).relu().mean((2, 3)))
"""


def striped_images(count, seed):
    """Noisy 8x8 waves; the label is their direction."""
    random = np.random.default_rng(seed)
    labels = random.integers(4, size=count)
    angles = (labels * np.pi / 4).reshape(-1, 1, 1, 1)
    rows, columns = np.mgrid[:8, :8]
    phases = random.uniform(0, 2 * np.pi, (count, 3, 1, 1))
    waves = np.sin(1.5 * (np.cos(angles) * rows + np.sin(angles) * columns) + phases)
    return (waves + random.normal(0, 1.5, waves.shape)).astype(np.float32), labels
