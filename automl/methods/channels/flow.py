"""The state of a walk that carries label maps through an exported graph."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from automl.methods.channels.units import FIXED, Axis, Units, along, varying_dims
from automl.task.cloning import named_tensors


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def operation_of(node: Node) -> str:
    """The operation's name, the same for its overloads and its in-place form."""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0].rstrip("_")


def describe(node: Node) -> str:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    place = modules[-1][0] if modules else ""
    return f"{operation_of(node)} in {place}" if place else operation_of(node)


class Flow:
    def __init__(self, model: nn.Module, program: ExportedProgram, layer_weights: set[str]) -> None:
        self.units = Units()
        self.maps: dict[Node, Any] = {}
        self.layer_weights = layer_weights
        self.produced: list[Axis] = []
        self.consumed: set[Axis] = set()
        self.read_whole: dict[str, str] = {}
        """Tensors that must keep their shape, and why."""
        tensors, signature = named_tensors(model), program.graph_signature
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
            return self.maps.get(node)
        dims = [dim for dim, size in enumerate(shape_of(node)) if size > 1]
        if len(dims) == 1:  # Such as a scale for each channel.
            return along(self.axis_labels(node, dims[0]), dims[0], len(shape_of(node)))
        self.read_whole.setdefault(name, f"{name} is also used outside its layer")
        return None

    def freeze(self, node: Node, reason: str) -> None:
        labels = self.labels(node)
        for each in labels if isinstance(labels, list) else [labels]:
            if each is not None:
                self.units.freeze(each, reason)

    def freeze_inputs(self, node: Node, reason: str) -> None:
        for source in node.all_input_nodes:
            self.freeze(source, reason)

    def channel_labels(self, source: Node, dim: int, reader: Node) -> Tensor:
        """One label for each index of `dim`. Units that lie along other dimensions are frozen."""
        labels, shape = self.labels(source), shape_of(source)
        if labels is not None and varying_dims(labels) <= {dim % len(shape) - len(shape)}:
            return labels.flatten().expand(shape[dim])
        self.freeze(source, f"{describe(reader)} works across its channels")
        return torch.full((shape[dim],), FIXED, dtype=torch.int32)
