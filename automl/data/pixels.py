"""Bringing images to the model's size, channels and range."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from automl.config.inputs import DataSettings
from automl.errors import InputError

_LUMA = (0.299, 0.587, 0.114)
_WHITES = {"F": (1, 255, 65535), "I": (255, 65535), "I;16": (255, 65535)}
"""By Pillow's mode, the values that may stand for white."""
_FULL_16_BITS = ("I;16", 65535)
_DARKEST = 1 / 16
"""Images that stay under this share of white, as 12 bits do in 16, have some other range."""


def is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def deep_mode(image: Image.Image) -> str | None:
    """The kind of an image with more than 8 bits a pixel, whose file does not say its range."""
    return image.mode[:4] if image.mode[:4] in _WHITES else None


def white_of(mode: str, highest: float) -> int:
    """What stands for white in images of this mode with this highest value, or ValueError."""
    for white in _WHITES[mode]:
        if highest == 0 or _DARKEST * white <= highest <= white:
            return white
    ranges = " or ".join(f"0 to {white}" for white in _WHITES[mode])
    raise ValueError(f"its values reach {highest:g}, so their range is not {ranges}")


@dataclass(frozen=True)
class ImageTransform:
    """The resizing, cropping and normalisation of images. A step that is None is skipped."""

    mean: list[float] | None
    std: list[float] | None
    size: tuple[int, int] | None
    resize: int | None
    channels: int | None
    crop: bool = True
    interpolation: str = "bilinear"
    whites: Mapping[str, int] = field(default_factory=dict)
    """For each `deep_mode` in the data, the value that stands for white."""

    @classmethod
    def of(cls, settings: DataSettings) -> "ImageTransform":
        size = (settings.size,) * 2 if isinstance(settings.size, int) else settings.size
        if settings.resize and not (size and settings.resize >= min(size)):
            raise InputError(
                "data.resize is the shorter side before the centre crop to data.size. "
                "Set data.size too, and no larger."
            )
        scaling = settings.crop is not False, settings.interpolation or "bilinear"
        return cls(settings.mean, settings.std, size, settings.resize, settings.channels, *scaling)

    def describe(self, shape: tuple[int, ...], classes: list[str] | None) -> dict[str, Any]:
        """The preprocessing as model.json records it. `shape` is that of one finished sample."""
        is_image = len(shape) == 3
        unusual = [white for mode, white in self.whites.items() if (mode, white) != _FULL_16_BITS]
        return {
            "mean": self.mean,
            "std": self.std,
            "size": list(shape[1:]) if is_image else None,
            "resize": self.resize,
            "crop": self.crop,
            "interpolation": self.interpolation,
            "channels": shape[0] if is_image else None,
            "classes": classes,
            **({"white": max(unusual)} if unusual else {}),
        }

    def decode(self, image: Image.Image) -> Tensor:
        """An upright image of the right size, as bytes with channels first."""
        image = ImageOps.exif_transpose(image)
        channels = self.channels or (1 if is_grey(image) else 3)
        if mode := deep_mode(image):  # Pillow would clip the values, not scale them.
            image = self._in_bytes(np.asarray(image), mode)
        elif image.mode == "P":
            image = image.convert("RGBA")
        image = image.convert("L" if channels == 1 else "RGB")
        height, width = self._scaled(image.height, image.width)
        if (width, height) != image.size:
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return self._cropped(torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1))

    def fit(self, images: Tensor) -> Tensor:
        """Does for a batch of floats what `decode` does for one image."""
        if self.channels == 3 and images.shape[1] == 1:
            images = images.expand(-1, 3, -1, -1)
        elif self.channels and images.shape[1] in (3, 4):
            images = images[:, :3]
            if self.channels == 1:
                images = (images * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        scaled = self._scaled(images.shape[2], images.shape[3])
        if scaled != images.shape[2:]:
            images = functional.interpolate(images, scaled, mode=self.interpolation, antialias=True)
        return self._cropped(images)

    def normalise(self, inputs: Tensor) -> Tensor:
        for name, values, apply in (("mean", self.mean, torch.sub), ("std", self.std, torch.div)):
            if values is None:
                continue
            channels = inputs.shape[1] if inputs.ndim > 1 else 1
            if len(values) not in (1, channels):
                raise InputError(
                    f"data.{name} has {len(values)} values but the samples have {channels} "
                    "channel(s). Give one value for each, or set data.channels."
                )
            inputs = apply(inputs, torch.tensor(values).view(-1, *[1] * (inputs.ndim - 2)))
        return inputs.contiguous()

    def _in_bytes(self, values: np.ndarray, mode: str) -> Image.Image:
        lowest, highest = float(values.min()), float(values.max())
        white = self.whites.get(mode) or (65535 if mode == "I;16" else white_of(mode, highest))
        if not 0 <= lowest <= highest <= white:
            raise ValueError(f"its values are {lowest:g} to {highest:g}, and not 0 to {white}")
        scaled = values // 257 if white == 65535 else np.rint(values * (255 / white))
        return Image.fromarray(scaled.astype(np.uint8))

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        if self.size is None:
            return height, width
        if not self.crop:
            return self.size
        scale = max(self.size[0] / height, self.size[1] / width)
        if self.resize:
            scale = max(scale, self.resize / min(height, width))
        # Rounded down, as torchvision's Resize does.
        return int(height * scale + 1e-6), int(width * scale + 1e-6)

    def _cropped(self, images: Tensor) -> Tensor:
        if self.size is None:
            return images
        height, width = self.size
        top, left = round((images.shape[-2] - height) / 2), round((images.shape[-1] - width) / 2)
        return images[..., top : top + height, left : left + width]
