"""The convolutions and linear layers of a model, in the order in which they run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from automl.analysis.counting import on_one_input
from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.elementwise import reader_through_activation
from automl.analysis.mixtures import mixtures_in
from automl.analysis.selection import weights_after_selection
from automl.data.batch import Batch
from automl.errors import InputError
from automl.models.constants import constant_modules
from automl.models.edits import (
    Edit,
    Factorise,
    Merge,
    Remove,
    Resize,
    edits_of,
    factor_shapes,
    is_within,
    splits_kernel,
)
from automl.models.seq2seq import generates

CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
TRANSPOSED = frozenset({"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"})
LAYER_OPERATIONS = CONVOLUTIONS | TRANSPOSED | {"linear"}
ADDITIONS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
BatchNorm = nn.modules.batchnorm._BatchNorm
LAYER_TYPES = (nn.modules.conv._ConvNd, nn.Linear)
MAX_SLOTS = 2000
"""The most layers, and the most channel groups, that a model may have."""
_LAYERS = "convolutions and linear layers"


class Origin(NamedTuple):
    """How a layer of an edited model relates to the original model's layer that it comes from."""

    name: str
    same_inputs: bool
    """Whether it reads the same input patches, so that the original's moments describe them."""
    same_outputs: bool
    """Whether it must give the original's outputs, so that repair can fit it to them."""


@dataclass(frozen=True)
class Layer:
    """A convolution or linear layer: its weight's shape, its work, and what follows it.

    Shapes are those before any channel is cut.
    """

    name: str
    kind: str
    """One of conv, depthwise, transposed and linear; or embedding, recurrent and attention for the
    matrices of `analysis.matrices`, which are kept in a list of their own."""
    weight_shape: tuple[int, ...]
    groups: int
    stride: int
    positions: float
    """How many times each weight is multiplied for one input."""
    calls: int
    exclusive: bool
    """Whether nothing but this layer's operation reads the weight."""
    has_bias: bool
    """Whether every call adds the module's own bias, as modules with a tied weight do not."""
    norm: str | None
    """The batch norm that alone reads the output."""
    residual: bool
    """Whether the output, after its norm, is added to a shortcut and read by nothing else."""
    rectified: bool
    """Whether a ReLU alone reads the output, after its norm and shortcut."""
    feeds: str | None = None
    """The layer that alone reads the output, through an activation or a gate and no shortcut."""
    tail_modules: frozenset[str] = frozenset()
    """The modules inside which its norm, its residual sum and its ReLU run."""
    last_axis_ratio: float = 1.0
    """For a convolution, the input's size along the last axis over the output's."""
    origin: Origin | None = None
    """None unless a structural edit made or changed the layer."""
    parameter: str | None = None
    """For a matrix, the name of its parameter, as a module may hold several."""
    follows_selection: bool = False
    """Whether it reads rows that the model picks by their values, such as a detector's regions."""
    expert: str | None = None
    """The expert that it is a part of. Its `positions` are then the mean of the mixture's."""

    @property
    def role(self) -> str:
        """Its name, with a star for an expert's own, as in `mlp.experts.*.down_proj`."""
        if self.expert is None:
            return self.name
        return f"{self.expert.rpartition('.')[0]}.*{self.name.removeprefix(self.expert)}"

    @property
    def has_fixed_rows(self) -> bool:
        """Whether each row of its output has its counterpart in the original model's."""
        return self.calls == 1 and not self.follows_selection

    @property
    def is_matrix(self) -> bool:
        return self.parameter is not None

    @property
    def original_name(self) -> str:
        """The original model's layer that this is, or is a part of."""
        return self.name if self.origin is None else self.origin.name

    @property
    def inputs_of(self) -> str | None:
        """The original layer whose inputs this one reads, if there is one."""
        return self.original_name if self.origin is None or self.origin.same_inputs else None

    @property
    def outputs_of(self) -> str | None:
        """The original layer whose outputs this one must give, if there is one."""
        return self.original_name if self.origin is None or self.origin.same_outputs else None

    @property
    def size(self) -> int:
        """How many weights it has."""
        return math.prod(self.weight_shape)

    @property
    def kernel(self) -> int:
        return math.prod(self.weight_shape[2:])

    @property
    def refittable(self) -> bool:
        """Whether the weight may be solved anew, as a matrix with a row for each output."""
        return self.exclusive and self.kind != "transposed"

    @property
    def repairable(self) -> bool:
        """Repair also knows how the weight of an ungrouped transposed convolution is laid out."""
        return self.refittable or (self.exclusive and self.groups == 1)

    @property
    def statistics_key(self) -> str:
        """Statistics under a layer's own name have the columns of `weight.flatten(1)`."""
        if self.is_matrix:  # Error feedback finds `:tied` moments, and gains nothing in a table.
            return f"{self.name}:{'table' if self.kind == 'embedding' else 'tied'}"
        return f"{self.name}:transposed" if self.kind == "transposed" else self.name

    @property
    def output_dim(self) -> int:
        return int(self.kind == "transposed")

    @property
    def input_dim(self) -> int:
        return 1 - self.output_dim

    @property
    def columns(self) -> int:
        """How many weights each output has."""
        return self.weight_shape[self.input_dim] * self.kernel

    def by_output(self, weight: Tensor) -> Tensor:
        """A view of the weight as [output, input, ...]."""
        return weight.movedim(self.output_dim, 0)

    @property
    def has_intercept(self) -> bool:
        return self.has_bias or self.norm is not None

    @property
    def weight_name(self) -> str:
        return self.parameter or f"{self.name}.weight".lstrip(".")


def require_few(count: int, what: str) -> None:
    """Refuses a model with more layers or groups than a search can handle."""
    if count > MAX_SLOTS:
        raise InputError(
            f"The model has {count:,} {what}, and the limit is {MAX_SLOTS:,}. "
            "Compress a part of it at a time."
        )


def require_few_layers(model: nn.Module) -> None:
    """Before the model runs. Experts count once for each role, which only a pass can show."""
    names = (name for name, each in model.named_modules() if isinstance(each, LAYER_TYPES))
    require_few(sum("expert" not in name for name in names), _LAYERS)


def predicts_tokens(model: nn.Module, layers: Sequence[Layer]) -> bool:
    """Whether the last layer has an output for each entry of an embedding."""
    vocabularies = {len(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    return any(e.kind == "linear" and e.weight_shape[0] in vocabularies for e in layers[-1:])


def continues_text(model: nn.Module, layers: Sequence[Layer]) -> bool:
    """Whether it is a language model: one that predicts tokens, and not from an encoder."""
    return predicts_tokens(model, layers) and not generates(model)


def find_layers(model: nn.Module, example: Batch) -> list[Layer]:
    """The layers that run on the example. Those of a task's own model are in its `Survey`."""
    require_few_layers(model)
    flow, samples = on_one_input(partial(Dataflow.of, model), example)
    return layers_in(flow, model, example.slice(0, samples))


def layers_in(flow: Dataflow, model: nn.Module, example: Batch) -> list[Layer]:
    """The layers in a forward pass on this example.

    A module that holds constants is no layer, so no method or repair comes to see it.
    """
    owners: dict[int, tuple[str, Any]] = {}
    norms: dict[int, str] = {}
    constants = set(constant_modules(model))
    for name, module in model.named_modules():
        if name in constants:
            continue
        if isinstance(module, LAYER_TYPES) and isinstance(module.weight, nn.Parameter):
            owners.setdefault(id(module.weight), (name, module))
        elif isinstance(module, BatchNorm) and len(flow.uses(module.running_mean)) == 1:
            norms[id(module.running_mean)] = name
    layers: list[Layer] = []
    claimed: set[Step] = set()
    names = {weight: name for weight, (name, _) in owners.items()}
    for step in flow.steps:
        if step.operation in LAYER_OPERATIONS and id(step.arguments[1]) in owners:
            name, module = owners.pop(id(step.arguments[1]))
            uses = flow.uses(module.weight)
            layers.append(_describe(name, module, uses, names, norms, claimed, len(example)))
    picked = weights_after_selection(model, names, example, flow)
    after = {names[weight] for weight in picked}
    layers = [replace(each, follows_selection=each.name in after) for each in layers]
    layers = _with_all_experts(layers, mixtures_in(flow, model, after), set(names.values()))
    require_few(len({each.role for each in layers}), _LAYERS)
    return layers


def _with_all_experts(
    layers: Sequence[Layer], mixtures: Sequence[Sequence[str]], owners: set[str]
) -> list[Layer]:
    """Each mixture's layers, expert by expert, where the first of them ran.

    They are the same whichever experts the example reached. `owners` may be layers.
    """
    siblings = {expert: experts for experts in mixtures for expert in experts}
    runs: dict[str, dict[str, list[Layer]]] = {}
    for layer in layers:
        outer = (layer.name.rsplit(".", depth)[0] for depth in range(layer.name.count(".") + 1))
        layer = replace(layer, expert=next(filter(siblings.__contains__, outer), None))
        first = siblings[layer.expert][0] if layer.expert else layer.name
        runs.setdefault(first, {}).setdefault(layer.role, []).append(layer)
    found = []
    for first, roles in runs.items():
        experts = siblings.get(first, ())
        found += [] if experts else roles[first]
        parts = (_part_of(each, ran, len(experts)) for each in experts for ran in roles.values())
        found += [each for each in parts if each.name in owners]
    return found


def _part_of(expert: str, ran: Sequence[Layer], experts: int) -> Layer:
    """One expert's layer, from the layers of its role that ran."""
    seen = ran[0]
    own = seen.expert or ""

    def moved(name: str) -> str:
        return expert + name.removeprefix(own) if is_within(name, own) else name

    return replace(
        seen,
        name=moved(seen.name),
        positions=sum(each.positions for each in ran) / experts,
        norm=seen.norm and moved(seen.norm),
        feeds=moved(seen.feeds) if seen.feeds and is_within(seen.feeds, own) else None,
        tail_modules=frozenset(map(moved, seen.tail_modules)),
        follows_selection=True,
        expert=expert,
    )


def _describe(
    name: str,
    module: Any,
    uses: list[Step],
    names: dict[int, str],
    norms: dict[int, str],
    claimed: set[Step],
    batch_size: int,
) -> Layer:
    calls = [step for step in uses if step.operation in LAYER_OPERATIONS]
    shape, groups = tuple(module.weight.shape), getattr(module, "groups", 1)
    kind = _kind(calls[0].operation, shape, groups)
    counted = [step.arguments[0] if kind == "transposed" else step.output for step in calls]
    exclusive = len(calls) == len(uses)
    norm, residual, relu = None, False, None
    tail: list[Step] = []
    if exclusive and kind != "transposed" and len(calls) == 1:
        norm, residual, relu = _follow(calls[0], norms, claimed)
        for _ in range((norm is not None) + residual + (relu is not None)):
            tail.append((tail or calls)[-1].readers[0])
    reader = None
    if exclusive and len(calls) == 1 and not residual:
        reader = reader_through_activation(tail[0] if norm else calls[0], LAYER_OPERATIONS)
    return Layer(
        name=name,
        kind=kind,
        weight_shape=shape,
        groups=groups,
        stride=max(getattr(module, "stride", (1,))),
        positions=sum(tensor.numel() for tensor in counted) / (shape[0] * batch_size),
        calls=len(calls),
        exclusive=exclusive,
        has_bias=all(any(each is module.bias for each in step.arguments) for step in calls),
        norm=norm,
        residual=residual,
        rectified=relu is not None,
        feeds=names.get(id(reader.arguments[1])) if reader else None,
        tail_modules=frozenset(name for step in tail for name in step.modules),
        last_axis_ratio=_last_axis_ratio(calls) if kind == "conv" else 1.0,
    )


def _last_axis_ratio(calls: list[Step]) -> float:
    rows = [(step, math.prod(step.output.shape[:-1])) for step in calls]
    inputs = sum(count * step.arguments[0].shape[-1] for step, count in rows)
    return inputs / max(sum(step.output.numel() for step in calls), 1)


def _kind(operation: str, shape: tuple[int, ...], groups: int) -> str:
    if operation == "linear":
        return "linear"
    if operation in TRANSPOSED:
        return "transposed"
    return "depthwise" if groups > 1 and shape[1] == 1 else "conv"


def _follow(
    call: Step, norms: dict[int, str], claimed: set[Step]
) -> tuple[str | None, bool, Step | None]:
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
    return norm, residual, reader if reader and reader.operation in ("relu", "relu_") else None


def layers_of(model: nn.Module, original_layers: Sequence[Layer]) -> Sequence[Layer]:
    """The layers of a built or restored model, from those of the model that it was made from.

    It runs nothing, and without structural edits it returns `original_layers` itself.
    """
    layers = original_layers
    for edit in edits_of(model):
        layers = layers_after(edit, layers)
    return layers


def layers_after(edit: Edit, layers: Sequence[Layer]) -> list[Layer]:
    """The list as one edit leaves it. An edit that it already shows changes nothing.

    Positions stay those of the input size and the tokens with which the layers were found.
    """
    if isinstance(edit, Resize | Merge):
        return list(layers)
    if isinstance(edit, Factorise):
        return [part for layer in layers for part in _after_factorising(edit, layer)]
    kept = (layer for layer in layers if not is_within(layer.name, edit.target))
    return [_after_removing(edit, layer) for layer in kept]


def _after_factorising(edit: Factorise, layer: Layer) -> Iterator[Layer]:
    first_name, second_name = f"{edit.target}.first", f"{edit.target}.second"
    if layer.name != edit.target:
        yield replace(layer, feeds=first_name) if layer.feeds == edit.target else layer
        return
    first_shape, second_shape = factor_shapes(layer.weight_shape, edit.rank)
    is_split, ratio = splits_kernel(layer.weight_shape[2:]), layer.last_axis_ratio
    yield replace(
        _without_tail(layer, same_inputs=layer.inputs_of is not None and not is_split),
        name=first_name,
        weight_shape=first_shape,
        has_bias=False,
        positions=layer.positions * ratio if is_split else layer.positions,
        last_axis_ratio=1.0 if is_split else ratio,
    )
    yield replace(
        layer,
        name=second_name,
        weight_shape=second_shape,
        stride=layer.stride if is_split else 1,
        last_axis_ratio=ratio if is_split else 1.0,
        origin=Origin(layer.original_name, False, layer.outputs_of is not None),
    )


def _after_removing(edit: Remove, layer: Layer) -> Layer:
    if edit.target in layer.tail_modules:
        return _without_tail(layer, same_inputs=layer.inputs_of is not None)
    feeds_removed = layer.feeds is not None and is_within(layer.feeds, edit.target)
    return replace(layer, feeds=None) if feeds_removed else layer


def _without_tail(layer: Layer, *, same_inputs: bool) -> Layer:
    """The original's outputs are known only after its tail, so they no longer apply."""
    return replace(
        layer,
        norm=None,
        residual=False,
        rectified=False,
        feeds=None,
        tail_modules=frozenset(),
        origin=Origin(layer.original_name, same_inputs, same_outputs=False),
    )
