"""Groups of coupled channels, read from the model's exported graph (as in Fang et al., 2023).

Attributes that count attention heads are recognised by their names. A wrong or missing one is
harmless, as the proof then fails.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.fx import Node

from automl.analysis.layers import LAYER_TYPES, Layer, require_few
from automl.analysis.repeats import trace_repeating
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.channels.flow import Axis, Flow, describe, operation_of
from automl.methods.channels.rules import Rule, operation_rules, unknown
from automl.models.constants import constant_modules
from automl.models.huggingface import is_transformers_model
from automl.models.resizing import size_at

IS_OUTPUT = "it is the model's output"
_GROWS_WITH_HEADS = re.compile(
    r"_?((\w+_)?n?heads(_q|_kv)?|(n|num)_?(kv_)?head|all_head_size|split_size|inner_dim"
    r"|(\w+_)?(attn|attention)_(dim|hidden_size))"
)


_HEADS = ":heads"
_Places = dict[int, dict[Axis, list[int]]]
"""Where each unit lies on each axis."""


class Untraceable(InputError):
    """Raised for a model that `torch.export` cannot trace as a whole."""


def follow_channels(model: nn.Module, layers: Sequence[Layer], example: Batch) -> Flow:
    """Traces the model, and applies each operation's rule to the channels' labels."""
    try:
        program = trace_repeating(model, example)
    except InputError as error:
        raise Untraceable(
            f"{error} Or take channels out of `compress`: the other methods need no trace."
        ) from error
    flow = Flow(model, program, {layer.weight_name for layer in layers})
    rules = operation_rules()
    for node in program.graph.nodes:
        if node.op == "output":
            flow.freeze_inputs(node, IS_OUTPUT)
        elif node.op == "call_function":
            _follow(flow, node, rules.get(operation_of(node), unknown))
    for (name, _), labels in flow.units.axes.items():
        if name in flow.read_whole:
            flow.units.freeze(labels, flow.read_whole[name])
    for parts, reason in flow.even_splits:
        first, *others = (Counter(flow.units.roots(part).flatten().tolist()) for part in parts)
        uneven = {unit for other in others for unit in (first - other) + (other - first)}
        flow.units.freeze(parts[0].new_tensor(list(uneven)), reason)
    return flow


def _follow(flow: Flow, node: Node, rule: Rule) -> None:
    try:
        labels = rule(flow, node)
    except (RuntimeError, IndexError, TypeError, ValueError, AttributeError, KeyError):
        # A rule knows an operation's usual forms, and not sizes that depend on the data.
        flow.freeze_inputs(node, f"there is no rule for this form of {describe(node)}")
        return
    is_several = isinstance(labels, list)
    flow.maps[node] = (
        [flow.tracked(each) for each in labels] if is_several else flow.tracked(labels)
    )


def head_attributes(model: nn.Module, modules: Iterable[str], heads: int) -> dict[str, int]:
    """What each head adds to each attribute, sought from the modules up to their common parent."""
    paths = [name.split(".") if name else [] for name in modules]
    top = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
    owners = {tuple(path[:depth]) for path in paths for depth in range(top, len(path) + 1)}
    sizes = (
        ".".join([*owner, name])
        for owner in sorted(owners)
        for name in _size_names(model.get_submodule(".".join(owner)))
    )
    found = ((path, size_at(model, path)) for path in sizes)
    return {path: size // heads for path, size in found if size and size % heads == 0}


def _size_names(module: nn.Module) -> list[str]:
    """What may count heads: its own attributes, and those of a config that its `forward` names."""
    own = list(filter(_GROWS_WITH_HEADS.fullmatch, vars(module)))
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or "config" not in code.co_names or is_transformers_model(module):
        return own
    read = filter(_GROWS_WITH_HEADS.fullmatch, code.co_names)
    return own + [f"config.{name}" for name in read if name not in own]


@dataclass(frozen=True)
class Member:
    """The part of one tensor that belongs to a group."""

    tensor: str
    dim: int
    indices: NDArray[np.int64]
    """[unit, index]: where along `dim` each unit lies."""
    consumes: bool
    """Whether these are a layer's inputs, which it sums over."""

    @property
    def module(self) -> str:
        return self.tensor.rpartition(".")[0]


@dataclass(frozen=True)
class Group:
    """Channels that must be cut together, across all the tensors that hold them.

    Its width counts units: single channels, or sets such as an attention head.
    """

    name: str
    width: int
    members: tuple[Member, ...]
    frozen: str | None = None
    """Why the group cannot be cut."""
    product_flops: float = 0
    """What each unit costs in products of activations. Only attention heads have any."""
    attributes: Mapping[str, int] = field(default_factory=dict)
    """What each unit adds to sizes that modules keep as plain numbers."""

    @property
    def unit_channels(self) -> int:
        """How many channels a unit is in the narrowest tensor that holds all of them."""
        # A head's column in a table of biases is no channel.
        members = (m for m in self.members if m.consumes == bool(self.product_flops))
        return min((int(member.indices.shape[1]) for member in members), default=1)

    def producers(self, layers: Sequence[Layer]) -> list[str]:
        """The layers that compute its channels."""
        weights = {layer.weight_name for layer in layers}
        return [m.module for m in self.members if m.tensor in weights and not m.consumes]


def find_groups(model: nn.Module, layers: Sequence[Layer], example: Batch) -> list[Group]:
    """The groups in the order in which they are first computed; the outputs are left out."""
    flow = follow_channels(model, layers, example)
    places: _Places = {}
    for axis, labels in flow.units.axes.items():
        for index, label in enumerate(labels.tolist()):
            places.setdefault(flow.units.root(label), {}).setdefault(axis, []).append(index)
    flops: dict[int, float] = {}
    for labels, each in flow.products:
        for unit in flow.units.roots(labels).flatten().tolist():
            flops[unit] = flops.get(unit, 0) + each / len(example)
    groups, uses = [], Counter[str]()
    for layer_name, units in _alike(flow, places, flops):
        members = tuple(
            Member(*axis, np.array([places[unit][axis] for unit in units]), axis in flow.consumed)
            for axis in places[units[0]]
        )
        reason = flow.units.reason(units[0])
        is_result = reason in (None, IS_OUTPUT) or layer_name == layers[-1].name
        if is_result and not any(member.consumes for member in members):
            continue
        if (norms := len(flow.normalising & places[units[0]].keys())) > 1:
            reason = (
                reason or f"it is a stream whose cut would shift the statistics of {norms} norms"
            )
        name = layer_name + _HEADS * (units[0] in flops)
        uses[name] += 1
        group = Group(
            name if uses[name] == 1 else f"{name}:{uses[name]}", len(units), members, reason
        )
        if units[0] in flops:
            attributes = head_attributes(model, (m.module for m in members), group.width)
            group = replace(group, product_flops=flops[units[0]], attributes=attributes)
        groups.append(group)
    require_few(len(groups), "channel groups")
    return groups + _sealed(model, layers, flow)


def _alike(flow: Flow, places: _Places, flops: Mapping[int, float]) -> list[tuple[str, list[int]]]:
    """Units that touch the same tensors in the same way, and the layer that first computes them."""
    alike: dict[object, tuple[str, list[int]]] = {}
    seen: set[int] = set()
    for axis in flow.produced:
        for unit in map(flow.units.root, flow.units.axes[axis].tolist()):
            if unit not in seen:
                seen.add(unit)
                shape = frozenset((key, len(indices)) for key, indices in places[unit].items())
                key = (shape, flow.units.reason(unit) is None, flops.get(unit))
                alike.setdefault(key, (axis[0].rpartition(".")[0], []))[1].append(unit)
    return list(alike.values())


def _sealed(model: nn.Module, layers: Sequence[Layer], flow: Flow) -> list[Group]:
    """Modules that have channels but are no layers, so that the user is told of them."""
    groups, known = [], {layer.name for layer in layers} | set(constant_modules(model))
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            reason = "the heads of nn.MultiheadAttention must add up to the width of its input"
            groups.append(Group(name + _HEADS, module.num_heads, (), reason))
            known.add(f"{name}.out_proj".lstrip("."))
        elif isinstance(module, LAYER_TYPES) and name not in known and _is_read(module, name, flow):
            width = module.out_features if isinstance(module, nn.Linear) else module.out_channels
            reason = "its weight is computed anew, as by weight norm or standardisation"
            groups.append(Group(name, width, (), reason))
    return groups


def _is_read(module: nn.Module, name: str, flow: Flow) -> bool:
    return any(each in flow.read_whole for each, _ in module.named_parameters(name))


@dataclass(frozen=True)
class Reader:
    """A layer that takes a group's channels as inputs."""

    layer: Layer
    owners: NDArray[np.int64]
    """The unit of each of the weight's input channels, or -1 where it is another group's."""

    @property
    def column_owners(self) -> NDArray[np.int64]:
        """The same for each column of the layer's patches and moments."""
        return self.owners.repeat(self.layer.kernel)

    def kept_inputs(self, kept: Sequence[int]) -> NDArray[np.int64]:
        """The input channels that are left if this group alone is cut to these units."""
        return np.flatnonzero((self.owners < 0) | np.isin(self.owners, kept))


def readers_of(group: Group, layers: Sequence[Layer]) -> list[Reader]:
    by_weight = {layer.weight_name: layer for layer in layers}
    readers = []
    for member in group.members:
        if member.consumes:
            layer = by_weight[member.tensor]
            owners = np.full(layer.weight_shape[member.dim], -1)
            owners[member.indices] = np.arange(group.width)[:, None]
            readers.append(Reader(layer, owners))
    return readers
