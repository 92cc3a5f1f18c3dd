"""A one-stage detector of squares and rings. It returns a dict, and its targets are ragged."""

import torch
from torch import nn
from torch.utils.data import DataLoader

SIDE, STRIDE, CLASSES = 32, 4, 2


def block(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    """For each cell: whether an object is centred there, and its offset and size in cells."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(block(1, 16, 2), block(16, 32, 2), block(32, 32, 1))
        self.centres, self.boxes = nn.Conv2d(32, CLASSES, 1), nn.Conv2d(32, 4, 1)
        nn.init.constant_(self.centres.bias, -3)

    def forward(self, images):
        features = self.backbone(images)
        return {"centres": self.centres(features), "boxes": self.boxes(features)}


def scene():
    """An image with one to three objects; a box is its centre's x and y, its width and height."""
    image, count = 0.1 * torch.randn(SIDE, SIDE), int(torch.randint(1, 4, ()))
    quarters = torch.tensor([[8, 8], [8, 24], [24, 8], [24, 24]])[torch.randperm(4)[:count]]
    centres, sides = quarters + 5 * torch.rand(count, 2) - 2.5, 7 + 4 * torch.rand(count, 1)
    labels = torch.randint(CLASSES, (count,))
    rows, columns = torch.meshgrid(*[torch.arange(SIDE) + 0.5] * 2, indexing="ij")
    for (x, y), side, label in zip(centres, sides, labels, strict=True):
        across, down = (columns - x).abs(), (rows - y).abs()
        ring = (torch.hypot(across, down) - (side / 2 - 1)).abs() < 1
        image[ring if label else torch.maximum(across, down) < side / 2] = 1
    return image[None], {"boxes": torch.cat([centres, sides, sides], 1), "labels": labels}


def collate(samples):
    images, targets = zip(*samples, strict=True)
    return torch.stack(images), list(targets)


def scenes(train=1000, others=200):
    counts = {"train": train, "val": others, "test": others}
    return {
        split: DataLoader([scene() for _ in range(count)], batch_size=32, collate_fn=collate)
        for split, count in counts.items()
    }
