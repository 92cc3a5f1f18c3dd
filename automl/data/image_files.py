"""Decoding image files, and the size, channels and range that a set of them has."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile as PillowFile

from automl.data.pixels import ImageTransform, deep_mode, is_grey, white_of
from automl.errors import InputError

MIXED_SIZE = (224, 224)
"""What images are scaled to where no one size prevails."""
_JPEG_END = b"\xff\xd9"
ImageFile = Path | tuple[IO[bytes], str]
"""A path, or a file's content and where it came from."""


@contextmanager
def _opened(file: ImageFile) -> Iterator[PillowFile]:
    content, name = (file, file) if isinstance(file, Path) else file
    try:
        with Image.open(content) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"The image {name} cannot be read ({cause}). Replace or remove it."
        ) from error


def decoded(pixels: ImageTransform, files: Sequence[ImageFile]) -> torch.Tensor:
    """The image files as one normalised batch."""
    images = []
    for file in files:
        with _opened(file) as image:
            _require_one_picture(image)
            images.append(pixels.decode(image))
    return pixels.normalise(torch.stack(images).float().div_(255))


def upright_size(file: ImageFile) -> tuple[int, int]:
    """The image's height and width, as it is shown."""
    with _opened(file) as image:
        width, height = ImageOps.exif_transpose(image).size
    return height, width


def _require_one_picture(image: PillowFile) -> None:
    """Raises ValueError where the first page's colours, which are all that is read, are not it."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        size = image.size
        image.seek(1)
        if image.size == size:  # A smaller page is a preview.
            raise ValueError("it is a stack of several pages")
        image.seek(0)
    if image.mode in ("RGBA", "LA"):
        *colours, alpha = (len(set(band.getextrema())) > 1 for band in image.split())
        if alpha and not any(colours):
            raise ValueError("it is drawn only in its transparency, and needs a background")


def require_readable(pixels: ImageTransform, files: Sequence[ImageFile]) -> None:
    """Raises InputError for a broken image. Only files that do not look whole are decoded."""
    for file in files:
        if not _looks_whole(file):
            decoded(pixels, [file])


def _looks_whole(file: ImageFile) -> bool:
    with suppress(InputError), _opened(file) as image:
        if image.format == "PNG":
            image.verify()
            return True
        if image.format == "JPEG" and image.fp is not None:
            image.fp.seek(-len(_JPEG_END), os.SEEK_END)
            return image.fp.read() == _JPEG_END
    return False


def fitted_pixels(
    pixels: ImageTransform, probes: Sequence[ImageFile]
) -> tuple[ImageTransform, tuple[int, ...]]:
    """Takes the range, and the size and channels that the job leaves open, from a few images."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey = len(pixels.mean or ()) != 3
    brightest: dict[str, tuple[float, ImageFile]] = {}
    for file in probes:
        with _opened(file) as image:
            sizes[ImageOps.exif_transpose(image).size] += 1
            grey = grey and is_grey(image)
            if mode := deep_mode(image):
                found = float(np.asarray(image).max()), file
                brightest[mode] = max(brightest.get(mode, found), found, key=lambda each: each[0])
    whites = {mode: _white(mode, *found) for mode, found in brightest.items()}
    (width, height), count = sizes.most_common(1)[0]
    size = pixels.size or ((height, width) if 2 * count > len(probes) else MIXED_SIZE)
    channels = pixels.channels or (1 if grey else 3)
    pixels.normalise(torch.zeros(1, channels))
    return replace(pixels, size=size, channels=channels, whites=whites), (channels, *size)


def _white(mode: str, highest: float, file: ImageFile) -> int:
    try:
        return white_of(mode, highest)
    except ValueError as error:
        raise InputError(
            f"The image {file if isinstance(file, Path) else file[1]} cannot be scaled: {error}. "
            "Save the images with 8 bits, or give the values that the model takes in an .npz file."
        ) from error
