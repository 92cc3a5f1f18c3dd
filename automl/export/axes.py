"""The axes of a model's inputs that its files leave free, such as a text's length."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from automl.analysis.tracing import Axis, trace
from automl.config.schema import ExportSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.errors import InputError
from automl.models.precision import dtypes_of
from automl.models.upcasting import float32_products

_NAMES = {2: ("sequence",), 4: ("channels", "height", "width")}
_NAMES |= {3: ("sequence", "length"), 5: ("channels", "depth", "height", "width")}


class Traced(NamedTuple):
    """A model's graph."""

    program: ExportedProgram
    free: dict[Axis, list[int]]
    """The axes beside the batch's that it leaves free, with other sizes that it has run at."""


def axis_name(rank: int, dim: int) -> str:
    """What an axis of an input with so many axes usually is."""
    return "batch" if dim == 0 else _NAMES[rank][dim - 1] if rank in _NAMES else f"axis{dim}"


def with_size(example: Batch, axis: Axis, size: int) -> Batch:
    """The inputs, cut or repeated to this size along the axis."""

    def resized(tensor: Tensor) -> Tensor:
        if not axis.is_in(tensor):
            return tensor
        return tensor.index_select(axis.dim, torch.arange(size, device=tensor.device) % axis.size)

    return Batch(example.inputs).map(resized)


def accepted_sizes(run: Callable[[Any], Any], example: Batch) -> dict[Axis, list[int]]:
    """Each axis at which `run` takes half or twice the size, with the sizes that it took.

    The size after that one is tried too, as code often treats odd sizes differently.
    """
    shapes = [tensor.shape for tensor in tensors_in(example.inputs)]
    axes = [Axis(dim, size) for shape in shapes for dim, size in enumerate(shape) if dim]
    accepted = {}
    for axis in dict.fromkeys(each for each in axes if each.size > 1):
        others = (size for size in (axis.size // 2, 2 * axis.size) if size > 2)
        if size := next((each for each in others if _takes(run, example, axis, [each])), None):
            is_next_taken = _takes(run, example, axis, [size + 1])
            accepted[axis] = [size, size + 1] if is_next_taken else [size]
    return accepted


def free_axis_names(run: Callable[[Any], Any], example: Batch) -> tuple[str, ...]:
    """The names of the axes at which `run` takes another size."""
    tensors = tensors_in(example.inputs)
    names = (
        axis_name(tensor.ndim, axis.dim)
        for axis in accepted_sizes(run, example)
        for tensor in tensors
        if axis.is_in(tensor)
    )
    return tuple(dict.fromkeys(names))


@torch.no_grad()
def _takes(run: Callable[[Any], Any], example: Batch, axis: Axis, sizes: Iterable[int]) -> bool:
    try:
        for size in sizes:
            run(with_size(example, axis, size).inputs)
    except Exception:  # Models and runtimes refuse a size in every possible way.
        return False
    return True


def trace_freely(model: nn.Module, example: Batch, settings: ExportSettings) -> Traced:
    """The model's graph, free in each axis at which it takes the same sizes as the model.

    A graph follows one path through the code, which may branch on a size.
    """
    any_batch_size = settings.batch_size is None

    def run(module: nn.Module, inputs: Any) -> Any:
        with float32_products(dtypes_of(module).usual):
            return run_model(module, inputs)

    wanted = accepted_sizes(partial(run, model), example) if settings.free_axes else {}
    while wanted:
        try:
            program = trace(model, example, any_batch_size=any_batch_size, free=wanted)
        except InputError:
            break
        traced = partial(run, program.module())
        held = {axis: each for axis, each in wanted.items() if _takes(traced, example, axis, each)}
        if held == wanted:
            return Traced(program, held)
        wanted = held
    return Traced(trace(model, example, any_batch_size=any_batch_size), {})
