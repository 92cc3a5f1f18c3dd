"""The axes of a model's inputs that its files leave free, such as a text's length."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from automl.analysis.tracing import Axis, trace
from automl.config.schema import ExportSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.errors import InputError
from automl.models.attachments import attachments_of, remove_attachments
from automl.models.cloning import share_model
from automl.models.precision import dtypes_of
from automl.models.upcasting import float32_products

_NAMES = {2: ("sequence",), 4: ("channels", "height", "width")}
_NAMES |= {3: ("sequence", "length"), 5: ("channels", "depth", "height", "width")}
_ROUNDING_ERROR, _QUANTISED_ERROR = 1e-3, 0.03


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


class Comparison:
    """Compares a file with its model at other sizes than the example's."""

    def __init__(self, run: Callable[[Any], Any], model: nn.Module, example: Batch) -> None:
        self._run, self._model, self._example = run, model, example
        pairs = self._outputs(run, example)
        self._scales = [_magnitude(theirs) for _, theirs in pairs]
        # A runtime's kernels for quantised weights round their inputs too.
        least = _QUANTISED_ERROR if attachments_of(model) else _ROUNDING_ERROR
        self._allowed = max(least, 3 * self._error(pairs))

    def agrees(self, axis: Axis, size: int) -> bool:
        """Raises if either of the two refuses the size."""
        batch = with_size(self._example, axis, size)
        error = self._error(self._outputs(self._run, batch))
        return error <= self._allowed or error <= 2 * self._rounding_error(batch)

    def _rounding_error(self, batch: Batch) -> float:
        """What quantised activations change in the model's own outputs.

        A last digit may tip one of them to another level, and all later ones then round afresh. So
        a right file can agree exactly on one input, and differ by this much on the next.
        """
        remove_attachments(plain := share_model(self._model))
        return self._error(self._outputs(partial(run_model, plain), batch))

    def wrong_at_one(self, axes: Iterable[Axis]) -> list[Axis]:
        """Where both take a size of 1 and disagree. A trace never sees a branch on that size."""
        wrong = []
        for axis in axes:
            with suppress(Exception):  # Models and runtimes refuse a size in every possible way.
                wrong += [] if self.agrees(axis, 1) else [axis]
        return wrong

    @torch.no_grad()
    def _outputs(self, run: Callable[[Any], Any], batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Each output of `run` and of the model, without padded tokens, where they mean nothing."""
        with float32_products(dtypes_of(self._model).usual):
            mine = tensors_in(run(batch.map(torch.clone).inputs))
            theirs = tensors_in(run_model(self._model, batch.map(torch.clone).inputs))
        mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, dict) else None

        def real(output: Tensor) -> Tensor:
            if isinstance(mask, Tensor) and mask.ndim == 2 and output.shape[:1] == mask.shape[:1]:
                is_by_token = output.ndim > 2 and output.shape[1] == mask.shape[1]
                output = output[mask.bool() if is_by_token else mask.any(1)]
            return output.float().nan_to_num(posinf=0, neginf=0).flatten()

        return [(real(one), real(other)) for one, other in zip(mine, theirs, strict=True)]

    def _error(self, pairs: list[tuple[Tensor, Tensor]]) -> float:
        """The largest among the outputs. One that is near zero is judged by its usual size."""
        errors = (
            _magnitude(mine - theirs) / max(_magnitude(theirs), scale, 1e-30)
            if len(mine) == len(theirs)
            else math.inf
            for (mine, theirs), scale in zip(pairs, self._scales, strict=True)
        )
        return max(errors, default=0.0)


def _magnitude(values: Tensor) -> float:
    return float(values.norm()) / max(len(values), 1) ** 0.5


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
