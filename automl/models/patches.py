"""Giving a vision transformer another grid of patches (Dosovitskiy et al., 2021).

Its table of positions is resampled, and the sizes that its modules check their images against
follow.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from automl.errors import InputError
from automl.models.cloning import named_tensors
from automl.models.resizing import replace_tensors

_SIZE_WORDS = frozenset({"img", "image", "input", "grid", "resolution"})


class Patches(BaseModel):
    """What ties a vision transformer to one size of image."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    layer: str
    """The convolution that cuts an image into patches."""
    size: list[PositiveInt] = Field(min_length=2, max_length=2)
    """A patch's height and width."""
    tables: list[str] = Field(min_length=1)
    """The tensors with a row for each token, and any that only numbers those rows."""

    def grid(self, pixels: Sequence[int]) -> tuple[int, ...]:
        return tuple(each // size for each, size in zip(pixels, self.size, strict=True))

    @torch.no_grad()
    def regrid(self, model: nn.Module, old: Sequence[int], new: Sequence[int]) -> None:
        """Makes a model for images of the `old` size one for the `new`, or raises InputError."""
        tensors, grids = named_tensors(model), (self.grid(old), self.grid(new))
        for name in self.tables:
            if name not in tensors or not 0 < math.prod(grids[0]) <= rows_of(tensors[name]):
                raise InputError(f"Cannot resize the images: {name} is no table of their patches.")
        if not all(grids[1]):
            raise InputError("Cannot resize the images: they would be smaller than a patch.")
        replace_tensors(model, {name: _resampled(tensors[name], *grids) for name in self.tables})
        for name, module in model.named_modules():
            if not name or self.layer.startswith(f"{name}."):
                _replace_sizes(module, {grids[0]: grids[1], tuple(old): tuple(new)})


def is_patchwise(module: nn.Module) -> bool:
    """Whether it is a convolution that reads each pixel once, and so a linear layer on patches."""
    if type(module).forward is not nn.Conv2d.forward or not isinstance(module, nn.Conv2d):
        return False
    is_plain = (module.groups, module.padding, module.dilation) == (1, (0, 0), (1, 1))
    return is_plain and module.kernel_size == module.stride


def rows_of(table: Tensor) -> int:
    """For how many tokens it has a row or a number."""
    axis = -2 if table.is_floating_point() else -1
    return table.shape[axis] if table.ndim >= -axis else 0


def _resampled(table: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Rows before the patches', such as the class token's, stay."""
    leading = rows_of(table) - math.prod(old)
    if not table.is_floating_point():
        numbers = torch.arange(leading + math.prod(new), dtype=table.dtype, device=table.device)
        return numbers.repeat(*table.shape[:-1], 1)
    maps = table[..., leading:, :].mT.reshape(1, -1, *old).float()
    maps = functional.interpolate(maps, new, mode="bicubic")
    rows = maps.reshape(*table.shape[:-2], table.shape[-1], -1).mT.to(table.dtype)
    return torch.cat([table[..., :leading, :], rows], -2)


def _replace_sizes(module: nn.Module, pairs: dict[tuple[int, ...], tuple[int, ...]]) -> None:
    """Only a name tells an image's side from a width or a patch that happens to equal it."""
    for name, value in vars(module).items():
        if _SIZE_WORDS.isdisjoint(name.split("_")):
            continue
        if type(value) in (tuple, list) and all(type(each) is int for each in value):
            vars(module)[name] = type(value)(pairs.get(tuple(value), value))
        elif type(value) is int and (value, value) in pairs:
            vars(module)[name] = pairs[value, value][0]
