"""The convolutions and linear layers of a model, in the order in which they run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from automl.task.batch import Batch, run_model, tensors_in

CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
TRANSPOSED = frozenset({"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"})
LAYER_OPERATIONS = CONVOLUTIONS | TRANSPOSED | {"linear"}
ADDITIONS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
BatchNorm = nn.modules.batchnorm._BatchNorm
LAYER_TYPES = (nn.modules.conv._ConvNd, nn.Linear)


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    """One of conv, depthwise, transposed and linear."""
    weight_shape: tuple[int, ...]
    groups: int
    stride: int
    positions: int
    """How many times each weight is multiplied for one input."""
    calls: int
    refittable: bool
    """Whether the weight may be solved anew: nothing but this layer's operation reads it."""
    norm: str | None
    """The batch norm that alone reads the output."""
    residual: bool
    """Whether the output, after its norm, is added to a shortcut and read by nothing else."""
    rectified: bool
    """Whether a ReLU alone reads the output, after its norm and shortcut."""

    @property
    def kernel(self) -> int:
        return math.prod(self.weight_shape[2:])

    @property
    def weight_name(self) -> str:
        return f"{self.name}.weight" if self.name else "weight"


@dataclass(eq=False)
class _Step:
    operation: str
    arguments: list[Tensor]
    output: Tensor
    readers: list["_Step"] = field(default_factory=list)

    @property
    def only_reader(self) -> "_Step | None":
        return self.readers[0] if len(self.readers) == 1 else None


class _Recorder(TorchFunctionMode):
    """Notes which operation reads whose result. It needs no graph, so any model will do."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self._makers: dict[int, _Step] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operation, outputs = operation_name(func), tensors_in(result)
        arguments = tensors_in((args, kwargs))
        idle_dropout = "dropout" in operation and result is arguments[0]
        if outputs and not idle_dropout:
            step = _Step(operation, arguments, outputs[0])
            self.read(step)
            self.steps.append(step)
            self._makers.update({id(output): step for output in outputs})
        return result

    def read(self, step: _Step) -> None:
        for argument in step.arguments:
            maker = self._makers.get(id(argument))
            if maker is not None and maker.output is argument:
                maker.readers.append(step)


def operation_name(func: Callable[..., Any]) -> str:
    return str(getattr(func, "__name__", ""))


@torch.no_grad()
def find_layers(model: nn.Module, example: Batch) -> list[Layer]:
    with _Recorder() as recorder:
        outputs = tensors_in(run_model(model, example.inputs))
    recorder.read(_Step("output", outputs, outputs[0]))
    uses: dict[int, list[_Step]] = {}
    for step in recorder.steps:
        for argument in step.arguments:
            uses.setdefault(id(argument), []).append(step)
    owners: dict[int, tuple[str, Any]] = {}
    norms: dict[int, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, LAYER_TYPES) and isinstance(module.weight, nn.Parameter):
            owners.setdefault(id(module.weight), (name, module))
        elif isinstance(module, BatchNorm) and len(uses.get(id(module.running_mean), [])) == 1:
            norms[id(module.running_mean)] = name
    layers: list[Layer] = []
    claimed: set[_Step] = set()
    for step in recorder.steps:
        if step.operation in LAYER_OPERATIONS and id(step.arguments[1]) in owners:
            name, module = owners.pop(id(step.arguments[1]))
            steps = uses[id(module.weight)]
            layers.append(_describe(name, module, steps, norms, claimed, len(example)))
    return layers


def _describe(
    name: str,
    module: Any,
    uses: list[_Step],
    norms: dict[int, str],
    claimed: set[_Step],
    batch_size: int,
) -> Layer:
    calls = [step for step in uses if step.operation in LAYER_OPERATIONS]
    shape, groups = tuple(module.weight.shape), getattr(module, "groups", 1)
    kind = _kind(calls[0].operation, shape, groups)
    counted = [step.arguments[0] if kind == "transposed" else step.output for step in calls]
    refittable = kind != "transposed" and len(calls) == len(uses)
    norm, residual, rectified = None, False, False
    if refittable and len(calls) == 1:
        norm, residual, rectified = _follow(calls[0], norms, claimed)
    return Layer(
        name=name,
        kind=kind,
        weight_shape=shape,
        groups=groups,
        stride=max(getattr(module, "stride", (1,))),
        positions=sum(tensor.numel() for tensor in counted) // (shape[0] * batch_size),
        calls=len(calls),
        refittable=refittable,
        norm=norm,
        residual=residual,
        rectified=rectified,
    )


def _kind(operation: str, shape: tuple[int, ...], groups: int) -> str:
    if operation == "linear":
        return "linear"
    if operation in TRANSPOSED:
        return "transposed"
    return "depthwise" if groups > 1 and shape[1] == 1 else "conv"


def _follow(
    call: _Step, norms: dict[int, str], claimed: set[_Step]
) -> tuple[str | None, bool, bool]:
    """Follows a layer's output through a batch norm, a residual addition and a ReLU."""
    norm, residual, reader = None, False, call.only_reader
    channels_second = call.operation != "linear" or call.output.ndim == 2
    if reader and reader.operation == "batch_norm" and channels_second:
        norm = next((norms[id(arg)] for arg in reader.arguments if id(arg) in norms), None)
        reader = reader.only_reader if norm else None
    if reader and reader.operation in ADDITIONS and reader not in claimed:
        residual = [argument.shape for argument in reader.arguments] == [call.output.shape] * 2
        claimed.add(reader)
        reader = reader.only_reader if residual else None
    return norm, residual, reader is not None and reader.operation in ("relu", "relu_")
