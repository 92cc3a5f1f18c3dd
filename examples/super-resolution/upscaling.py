"""A small network that doubles the size of an image, and drawn pictures to train it on."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

SIDE = 24


class Upscaler(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2)),
        )

    def forward(self, small):
        return functional.interpolate(small, scale_factor=2) + self.body(small - 0.5)


def discs(count):
    """Overlapping discs of several shades, at half size and at full size."""
    places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).view(SIDE, SIDE, 2)
    images = torch.rand(count, 1, 1).expand(-1, SIDE, SIDE)
    for _ in range(4):
        centres, radii = SIDE * torch.rand(count, 1, 1, 2), 3 + 6 * torch.rand(count, 1, 1)
        cover = (radii - (places - centres).norm(dim=-1)).clamp(0, 1)
        images = torch.lerp(images, torch.rand(count, 1, 1), cover)
    return TensorDataset(functional.avg_pool2d(images[:, None], 2), images[:, None])


def pictures():
    return {"train": discs(1500), "val": discs(250), "test": discs(250)}
