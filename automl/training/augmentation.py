"""The standard augmentation of images, a whole batch at a time."""

import math
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from automl.config.training import AugmentSettings
from automl.data.batch import Batch, tensors_in
from automl.errors import InputError

_WIDEST_RATIO = 4 / 3
_MOST_COLOURS = 4


def is_augmentable(example: Batch) -> bool:
    with suppress(InputError):
        check_augmentable(example)
        return True
    return False


def check_augmentable(example: Batch) -> None:
    images = [tensor for tensor in tensors_in(example.inputs) if _is_image(tensor)]
    if len(images) != 1 or images[0].shape[3] <= _MOST_COLOURS < images[0].shape[1]:
        shapes = ", ".join(str(list(tensor.shape[1:])) for tensor in tensors_in(example.inputs))
        raise InputError(
            f"finetune.augment needs one image of [channels, height, width] in a sample, and "
            f"these have {shapes}. Remove it, and augment in your own Dataset."
        )
    targets = tensors_in(example.target)
    if (
        len(targets) > 1
        or isinstance(example.target, list)
        or any(tensor.ndim > 2 for tensor in targets)
    ):
        raise InputError(
            "finetune.augment would move the images but not their masks or boxes. "
            "Remove it, and augment both in your own Dataset."
        )


def augmented(batch: Batch, settings: AugmentSettings, seed: int) -> Batch:
    generator = torch.Generator().manual_seed(seed)

    def change(images: Tensor) -> Tensor:
        if not _is_image(images):
            return images
        if settings.resized_crop:
            images = _resized_crops(images, settings.resized_crop, generator)
        if settings.pad:
            images = _padded_crops(images, settings.pad, generator)
        if settings.flip:
            flipped = torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5
            images = torch.where(flipped, images.flip(3), images)
        return images

    return Batch(Batch(batch.inputs).map(change).inputs, batch.target)


def _is_image(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_floating_point()


def _padded_crops(images: Tensor, pad: int, generator: torch.Generator) -> Tensor:
    height, width = images.shape[2:]
    windows = functional.pad(images, (pad,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    tops, lefts = torch.randint(2 * pad + 1, (2, len(images)), generator=generator)
    return windows[torch.arange(len(images)), :, tops, lefts].contiguous()


def _resized_crops(images: Tensor, least_area: float, generator: torch.Generator) -> Tensor:
    draws = torch.rand(4, len(images), generator=generator)
    area = least_area + (1 - least_area) * draws[0]
    # A large crop has room only for ratios near the image's own.
    log_ratio = (2 * draws[1] - 1) * (-area.log()).clamp_max(math.log(_WIDEST_RATIO))
    sides = torch.stack([area * log_ratio.exp(), area / log_ratio.exp()], 1).sqrt()
    centres = (2 * draws[2:].T - 1) * (1 - sides)
    maps = torch.cat([torch.diag_embed(sides), centres.unsqueeze(2)], 2).to(images.dtype)
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
