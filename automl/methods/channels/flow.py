"""Labels for channels, carried through an exported graph, and which of them are coupled.

A *unit* is the smallest set of channels that can go. Every tracked tensor has a *label map*:
an integer tensor, broadcastable to it, that gives each element's unit.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from automl.analysis.tracing import module_of
from automl.models.cloning import named_tensors
from automl.models.constants import constants_of

FIXED = 0
"""The label of elements that belong to no unit."""

Axis = tuple[str, int]
"""A dimension of a named parameter or buffer."""


class Units:
    """A union-find over labels that remembers why a unit may not be removed."""

    def __init__(self) -> None:
        self._parents = [FIXED]
        self._reasons: dict[int, str] = {}
        self.axes: dict[Axis, Tensor] = {}

    def of_axis(self, axis: Axis, size: int) -> Tensor:
        if axis not in self.axes:
            self.axes[axis] = self.fresh(size)
        return self.axes[axis]

    def fresh(self, size: int) -> Tensor:
        """The labels of so many new units."""
        first = len(self._parents)
        self._parents.extend(range(first, first + size))
        return torch.arange(first, first + size, dtype=torch.int32)

    def root(self, label: int) -> int:
        while self._parents[label] != label:
            self._parents[label] = self._parents[self._parents[label]]
            label = self._parents[label]
        return label

    def roots(self, labels: Tensor) -> Tensor:
        distinct, places = labels.unique(return_inverse=True)
        return labels.new_tensor([self.root(label) for label in distinct.tolist()])[places]

    def join(self, first: Tensor, second: Tensor, fixed_reason: str) -> None:
        """Makes elements at the same place one unit; one that meets a fixed element is frozen."""
        first, second = torch.broadcast_tensors(first, second)
        for one, other in set(
            zip(first.flatten().tolist(), second.flatten().tolist(), strict=True)
        ):
            if FIXED in (one, other):
                self._reasons.setdefault(self.root(one + other), fixed_reason)
                continue
            kept, merged = sorted((self.root(one), self.root(other)))
            self._parents[merged] = kept
            if merged != kept and merged in self._reasons:
                self._reasons.setdefault(kept, self._reasons.pop(merged))

    def freeze(self, labels: Tensor, reason: str) -> None:
        for label in labels.unique().tolist():
            self._reasons.setdefault(self.root(label), reason)

    def reason(self, label: int) -> str | None:
        return self._reasons.get(self.root(label))


def varying_dims(labels: Tensor) -> set[int]:
    """The dimensions along which a compact label map changes, counted from the end."""
    return {dim - labels.ndim for dim, size in enumerate(labels.shape) if size > 1}


def compact(labels: Tensor) -> Tensor:
    """Shrinks to size one every dimension along which the labels do not change."""
    for dim, size in enumerate(labels.shape):
        if size > 1 and bool((labels == labels.narrow(dim, 0, 1)).all()):
            labels = labels.narrow(dim, 0, 1)
    return labels.clone()


def along(labels: Tensor, dim: int, ndim: int) -> Tensor:
    """A label map of `ndim` dimensions from one label for each index of `dim`."""
    shape = [1] * ndim
    shape[dim] = -1
    return labels.reshape(shape)


def shape_of(node: Node) -> tuple[int, ...]:
    """A size that the data decides, such as an expert's number of tokens, is given as 2."""
    return tuple(size if isinstance(size, int) else 2 for size in node.meta["val"].shape)


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    """A node's argument, whether it was passed by position or by name."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def operation_of(node: Node) -> str:
    """The operation's name, the same for its overloads and its in-place form."""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0].rstrip("_")


def describe(node: Node) -> str:
    """The node's operation and module, for a message."""
    place = module_of(node)
    return f"{operation_of(node)} in {place}" if place else operation_of(node)


def fixed_by(node: Node) -> str:
    """The reason to give for channels that this node ties to a fixed size."""
    return (
        f"{describe(node)} joins it to channels of a fixed size, "
        "such as padding, an embedding or the input"
    )


def kept_constant(name: str) -> str:
    """The reason to give for channels that a constant reads or holds."""
    return f"it meets {name}, a constant that stays as it is (model.keep)"


class Flow:
    """The state of a pass over the graph: each node's label map, and the units found so far."""

    def __init__(self, model: nn.Module, program: ExportedProgram, layer_weights: set[str]) -> None:
        self.units = Units()
        self.maps: dict[Node, Any] = {}
        self.layer_weights = layer_weights
        self.produced: list[Axis] = []
        self.consumed: set[Axis] = set()
        self.normalising: set[Axis] = set()
        """The weights of norms that take their statistics across the channels."""
        self.products: list[tuple[Tensor, float]] = []
        """The heads of each product of activations, and the FLOPs for each element of that map."""
        self.even_splits: list[tuple[Sequence[Tensor], str]] = []
        """The labels of parts that have to stay equally wide, and why."""
        tensors, signature = named_tensors(model), program.graph_signature
        self.read_whole = {
            name: f"{name} is not saved with the weights"
            for name in tensors.keys() - model.state_dict().keys()
        }
        """Tensors that must keep their shape, and why."""
        self.constants = set(constants_of(model))
        self.read_whole |= {name: kept_constant(name) for name in self.constants}
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        stored = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        self._names = {key: first_names[id(tensors[name])] for key, name in stored.items()}

    def tensor_name(self, node: Any) -> str | None:
        """The name of the parameter or buffer that a node stands for."""
        is_input = isinstance(node, Node) and node.op == "placeholder"
        return self._names.get(node.name) if is_input else None

    def axis_labels(self, node: Node, dim: int) -> Tensor:
        name, size = self.tensor_name(node), shape_of(node)[dim]
        if name is None:
            self.freeze(node, "it meets a computed weight")
            return torch.full((size,), FIXED, dtype=torch.int32)
        return self.units.of_axis((name, dim), size)

    def labels(self, node: Node) -> Any:
        """A node's label map, a list of them if it has several outputs, or None if untracked."""
        name = self.tensor_name(node)
        if name is None:
            labels = self.maps.get(node)
            if isinstance(labels, Tensor) and len(varying_dims(labels)) > 1:
                # Units joined since may have taken a dimension away.
                labels = self.maps[node] = self.tracked(compact(self.units.roots(labels)))
            return labels
        dims = [dim for dim, size in enumerate(shape_of(node)) if size > 1]
        if len(dims) == 1:  # Such as a scale for each channel.
            return along(self.axis_labels(node, dims[0]), dims[0], len(shape_of(node)))
        self.read_whole.setdefault(name, f"{name} is also used outside its layer")
        return None

    def tracked(self, labels: Tensor | None) -> Tensor | None:
        """A tensor that lies wholly in one unit would vanish with it, so that unit stays."""
        if labels is None or varying_dims(labels):
            return labels if labels is None or bool(torch.any(labels)) else None
        self.units.freeze(labels, "it is a single channel")
        return None

    def freeze(self, node: Node, reason: str) -> None:
        labels = self.labels(node)
        for each in labels if isinstance(labels, list) else [labels]:
            if each is not None:
                self.units.freeze(each, reason)

    def freeze_inputs(self, node: Node, reason: str) -> None:
        for source in node.all_input_nodes:
            self.freeze(source, reason)

    def coarsened(self, labels: Tensor | None, dims: Iterable[int], reason: str) -> Tensor | None:
        """Makes one unit of all that lies along `dims`. If nothing else varies, it is frozen."""
        if labels is None:
            return None
        varying = varying_dims(labels)
        merged = varying & {dim - labels.ndim if dim >= 0 else dim for dim in dims}
        if merged == varying:
            self.units.freeze(labels, reason)
            return None
        first = labels
        for dim in merged:
            first = first.narrow(dim, 0, 1)
        if merged:
            self.units.join(labels, first, reason)
        return first

    def channel_labels(self, source: Node, dim: int, reader: Node) -> Tensor:
        """One label for each index of `dim`."""
        shape = shape_of(source)
        others = [each for each in range(len(shape)) if each != dim % len(shape)]
        reason = f"{describe(reader)} works across its channels"
        labels = self.coarsened(self.labels(source), others, reason)
        if labels is None:
            return torch.full((shape[dim],), FIXED, dtype=torch.int32)
        return labels.flatten()
