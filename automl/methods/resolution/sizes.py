"""The input sizes that a model is proved to accept, and the work that it does at each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from automl.analysis.counting import flops_by_module
from automl.analysis.layers import Layer, find_layers
from automl.data.batch import Batch, call_arguments, run_model, tensors_in
from automl.errors import first_line
from automl.methods.cost import Amounts, other_flops_by_module
from automl.models.edits import Resize, resize_of, resized_copy
from automl.models.torch_state import seeded

_STEPS = 32
"""By default, sizes lie about this part of the whole apart."""


@dataclass(frozen=True)
class Size:
    """A model at one input size."""

    edit: Resize
    positions: Amounts
    last_axis_ratios: Amounts
    """These two have a row for each layer, as in `Layer`."""
    module_flops: Amounts
    """As in `Plan`."""
    flops: float

    def describe(self, layers: Sequence[Layer]) -> list[Layer]:
        """The original's layers as they are at this size."""
        rows = zip(layers, self.positions.tolist(), self.last_axis_ratios.tolist(), strict=True)
        return [replace(each, positions=p, last_axis_ratio=ratio) for each, p, ratio in rows]


def whole_images(model: nn.Module, example: Batch) -> Resize | None:
    """The edit that would change nothing, or None unless the model takes one batch of images."""
    if earlier := resize_of(model):
        return earlier
    args, kwargs = call_arguments(example.inputs)
    arguments: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
    images = {
        key: list(each.shape[2:])
        for key, each in arguments
        if isinstance(each, Tensor) and each.ndim == 4 and each.is_floating_point()
    }
    if len(images) != 1:
        return None
    [(key, size)] = images.items()
    return Resize(argument=key, given=size, window=size, size=size)


def shrunk(whole: Resize, side: int) -> Resize:
    """The edit that leaves so many pixels on the shorter side."""
    size = [max(round(each * side / min(whole.size)), 1) for each in whole.size]
    return whole.model_copy(update={"size": size})


def cropped(whole: Resize, edit: Resize) -> Resize:
    """The same size, with half of the shrinking done by a crop.

    Objects then stay nearer to the scale that the model knows (Touvron et al., 2019).
    """
    axes = zip(whole.given, whole.window, whole.size, edit.size, strict=True)
    margins = [
        round((given - window * math.sqrt(new / old)) / 2) for given, window, old, new in axes
    ]
    window = [given - 2 * margin for given, margin in zip(whole.given, margins, strict=True)]
    return edit.model_copy(update={"window": window})


def usual_step(side: int) -> int:
    """A power of two, as strides divide those without waste: 8 for 224 pixels, and 1 for 32."""
    return int(2 ** max(round(math.log2(side / _STEPS)), 0))


class SizeProver:
    """Runs a model at smaller sizes. It accepts one if the same layers give the same shapes."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], example: Batch) -> None:
        self._model, self._layers, self._example = model, layers, example
        self._shapes = self._output_shapes(model)

    def whole(self, edit: Resize) -> Size:
        """The model as it is."""
        return self._size(edit, self._model, self._layers)

    def tried(self, edit: Resize) -> Size | str:
        """The model at this size, or why it does not accept it."""
        model = resized_copy(self._model, edit)
        try:
            if self._output_shapes(model) != self._shapes:
                return "the shape of its outputs follows that of its inputs"
            layers = find_layers(model, self._example)
            if [(e.name, e.calls) for e in layers] != [(e.name, e.calls) for e in self._layers]:
                return "other layers run at another size"
            size = self._size(edit, model, layers)
        except Exception as error:  # The model's own code may raise anything.
            pixels = " x ".join(map(str, edit.size))
            return f"the model fails at {pixels} pixels: {first_line(error)}"
        return size

    def trains(self, edit: Resize) -> bool:
        """Training may run more, such as an auxiliary classifier that needs a large map."""
        try:
            with seeded(0):
                self._output_shapes(resized_copy(self._model, edit).train())
        except Exception:
            return False
        return True

    @torch.no_grad()
    def _output_shapes(self, model: nn.Module) -> list[torch.Size]:
        outputs = run_model(model, self._example.map(torch.clone).inputs)
        return [each.shape for each in tensors_in(outputs)]

    def _size(self, edit: Resize, model: nn.Module, layers: Sequence[Layer]) -> Size:
        positions = np.array([layer.positions for layer in layers])
        ratios = np.array([layer.last_axis_ratio for layer in layers])
        others = other_flops_by_module(model, layers, flops_by_module(model, self._example))
        flops = positions @ [layer.size for layer in layers] + others.sum()
        return Size(edit, positions, ratios, others, float(flops))


def accepted_sizes(
    prover: SizeProver, whole: Resize, sides: Sequence[int]
) -> tuple[dict[int, Size], str | None]:
    """The whole size and those of these sides that work, by side; and why the first one fails.

    A size that is no cheaper than a larger one is left out, as where windows are padded.
    """
    sizes, faults = {min(whole.size): prover.whole(whole)}, []
    for side in sorted(set(sides) - sizes.keys(), reverse=True):
        if isinstance(size := prover.tried(shrunk(whole, side)), str):
            faults.append(size)
        elif size.flops >= sizes[min(sizes)].flops:
            faults.append("smaller images save it no work")
        else:
            sizes[side] = size
    while len(sizes) > 1 and not prover.trains(sizes[min(sizes)].edit) and prover.trains(whole):
        faults.append(f"the model fails in training at {min(sizes)} pixels")
        del sizes[min(sizes)]
    return sizes, faults[0] if faults else None
