"""Groups of coupled channels, read from the model's exported graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.analysis.tracing import trace
from automl.methods.channels.flow import Flow, operation_of
from automl.methods.channels.rules import operation_rules, unknown
from automl.methods.channels.units import Axis, varying_dims
from automl.task.batch import Batch

_IS_OUTPUT = "it is the model's output"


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
    name: str
    width: int
    members: tuple[Member, ...]
    frozen: str | None = None
    """Why the group cannot be cut."""

    @property
    def unit_channels(self) -> int:
        """How many channels a unit is in the narrowest tensor that holds all of them."""
        return min(int(member.indices.shape[1]) for member in self.members if not member.consumes)

    def producers(self, layers: Sequence[Layer]) -> list[str]:
        """The layers that compute its channels."""
        weights = {layer.weight_name for layer in layers}
        return [m.module for m in self.members if m.tensor in weights and not m.consumes]


def find_groups(model: nn.Module, layers: Sequence[Layer], example: Batch) -> list[Group]:
    """The groups in the order in which they are first computed; the outputs are left out."""
    flow = _follow_channels(model, layers, example)
    places: dict[int, dict[Axis, list[int]]] = {}
    for axis, labels in flow.units.axes.items():
        for index, label in enumerate(labels.tolist()):
            places.setdefault(flow.units.root(label), {}).setdefault(axis, []).append(index)
    # Units that touch the same tensors in the same way are interchangeable: one group.
    alike: dict[object, tuple[str, list[int]]] = {}
    seen: set[int] = set()
    for axis in flow.produced:
        for unit in map(flow.units.root, flow.units.axes[axis].tolist()):
            if unit not in seen:
                seen.add(unit)
                shape = frozenset((key, len(indices)) for key, indices in places[unit].items())
                key = (shape, flow.units.reason(unit) is None)
                alike.setdefault(key, (axis[0].rpartition(".")[0], []))[1].append(unit)
    groups, uses = [], Counter[str]()
    for layer_name, units in alike.values():
        members = tuple(
            Member(*axis, np.array([places[unit][axis] for unit in units]), axis in flow.consumed)
            for axis in places[units[0]]
        )
        reason = flow.units.reason(units[0])
        is_result = reason in (None, _IS_OUTPUT) or layer_name == layers[-1].name
        if any(member.consumes for member in members) or not is_result:
            uses[layer_name] += 1
            name = layer_name if uses[layer_name] == 1 else f"{layer_name}:{uses[layer_name]}"
            groups.append(Group(name, len(units), members, reason))
    return groups


def _follow_channels(model: nn.Module, layers: Sequence[Layer], example: Batch) -> Flow:
    program = trace(model, example)
    flow = Flow(model, program, {layer.weight_name for layer in layers})
    rules = operation_rules()
    for node in program.graph.nodes:
        if node.op == "output":
            flow.freeze_inputs(node, _IS_OUTPUT)
        elif node.op == "call_function":
            labels = rules.get(operation_of(node), unknown)(flow, node)
            if isinstance(labels, list):
                flow.maps[node] = [_tracked(flow, part) for part in labels]
            else:
                flow.maps[node] = _tracked(flow, labels)
    for (name, _), labels in flow.units.axes.items():
        if name in flow.read_whole:
            flow.units.freeze(labels, flow.read_whole[name])
    return flow


def _tracked(flow: Flow, labels: Tensor | None) -> Tensor | None:
    """A tensor that lies wholly in one unit would vanish with it, so that unit stays."""
    if labels is None or varying_dims(labels):
        return labels if labels is None or bool(torch.any(labels)) else None
    flow.units.freeze(labels, "it is a single channel")
    return None
