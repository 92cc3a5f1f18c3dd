"""torch.export, kept quiet, with its failures explained."""

import io
import logging
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.overrides import TorchFunctionMode

from automl.data.batch import Batch, call_arguments, tensors_in
from automl.errors import InputError

_LONGEST_FORMULA = 250
"""In characters, for the size of one axis. MobileViT's reach 211, and take a minute to trace."""


class Axis(NamedTuple):
    """An axis of every input that has this size there, as a text's ids and its mask do."""

    dim: int
    size: int

    def is_in(self, tensor: Tensor) -> bool:
        return tensor.shape[self.dim : self.dim + 1] == (self.size,)


class _ShortFormulas(TorchFunctionMode):
    """Stops a trace whose sizes have become long formulas of the free ones.

    Each padding to a multiple, as in Swin, repeats the formula so far inside the next, and after a
    few torch takes hours to simplify them. A time limit would give each machine another file.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sizes = result.shape if isinstance(result, Tensor) else ()
        if any(len(str(size)) > _LONGEST_FORMULA for size in sizes):
            raise ValueError("its sizes depend on the input's in too many steps.")
        return result


@contextmanager
def quietly() -> Iterator[None]:
    """Silences exporters, which print partial graphs and warnings that a user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)


def trace(
    model: nn.Module, example: Batch, *, any_batch_size: bool = False, free: Collection[Axis] = ()
) -> ExportedProgram:
    """The model's exported graph. A failure is an InputError that names the line at fault."""
    args, kwargs = call_arguments(example.inputs)
    shapes = None
    if any_batch_size or free:
        shapes = ShapesCollection()
        for tensor in tensors_in((args, kwargs)):
            own = {axis.dim: Dim.AUTO for axis in free if axis.is_in(tensor)}
            shapes[tensor] = own | ({0: Dim.DYNAMIC} if any_batch_size else {})
    try:
        with quietly(), _ShortFormulas() if free else nullcontext():
            return torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"torch.export cannot trace the model{_place(error)}: {cause} Rewrite that step so "
            "that it depends neither on tensor values nor on the batch size."
        ) from error


def input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    """The placeholders of the tensors that a caller passes."""
    names = program.graph_signature.user_inputs
    nodes = program.graph.find_nodes(op="placeholder")
    return [each for each in nodes if each.name in names and isinstance(each.meta["val"], Tensor)]


def module_of(node: torch.fx.Node) -> str:
    """The innermost module that runs the node."""
    modules = list(node.meta.get("nn_module_stack", {}).values())
    return str(modules[-1][0]) if modules else ""


def _place(error: Exception) -> str:
    """The innermost line of the model's own code."""
    library = Path(torch.__file__).parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)[1:]
        if Path(frame.filename).is_file() and library not in Path(frame.filename).parents
    ]
    frames = [frame for frame in frames if Path(frame.filename).name != "contextlib.py"]
    return f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
