"""A traced program, restated in the operators that the ONNX exporter translates directly."""

import copy
from collections import defaultdict
from operator import attrgetter, getitem
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from automl.data.batch import tensors_in

aten = torch.ops.aten
_CONVERSIONS = ("to.dtype", "to.device", "to.dtype_layout")
_SYNONYMS = {
    "__and__.Tensor": "bitwise_and.Tensor",
    "__or__.Tensor": "bitwise_or.Tensor",
    "detach_.default": "detach.default",
    "view.default": "reshape.default",
}


class _Undecomposed(ExportedProgram):
    """A program that the exporter translates as it is.

    The exporter would first trace it twice more, to remove writes in place and the operators that
    it cannot translate. That takes most of its time, and in most models both are simple to restate.
    """

    def run_decompositions(self, *_: Any, **__: Any) -> ExportedProgram:
        return self


def for_translating(program: ExportedProgram) -> ExportedProgram | None:
    """A copy that needs no further trace. None if the model relies on a write in place."""
    graph = _copied_graph(program)
    if any(map(_mutates, graph.nodes)) and not _remove_writes(graph):
        return None
    _use_synonyms(graph)
    restatements = {
        aten.batch_norm.default: _restate_norm,
        aten.adaptive_avg_pool2d.default: _restate_pool,
        aten.rsub.Scalar: _restate_subtraction,
        aten.movedim.int: _restate_move,
    }
    for target, restate in restatements.items():
        for node in graph.find_nodes(op="call_function", target=target):
            restate(node)
    return _with_graph(_Undecomposed, program, graph)


def for_decomposing(program: ExportedProgram) -> ExportedProgram:
    """A copy that relies on no device or layout of memory, for the exporter to trace again."""
    graph = _copied_graph(program)
    _use_synonyms(graph)
    for node in list(graph.nodes):
        if _name(node).startswith("scaled_dot_product_attention"):
            _make_contiguous(node)
    return _with_graph(ExportedProgram, program, graph)


def _copied_graph(program: ExportedProgram) -> Graph:
    graph = copy.deepcopy(program.graph)
    for node, given in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = given.name  # A copy renames one that is called `input`.
    return graph


def _with_graph(
    kind: type[ExportedProgram], program: ExportedProgram, graph: Graph
) -> ExportedProgram:
    return kind(
        program.graph_module,
        graph,
        copy.deepcopy(program.graph_signature),
        program.state_dict,
        program.range_constraints,
        program.module_call_graph,
        program.example_inputs,
        program.constants,
        verifiers=program.verifiers,
    )


def _name(node: Node) -> str:
    return str(node.target).removeprefix("aten.")


def _use_synonyms(graph: Graph) -> None:
    has_writes = any(map(_mutates, graph.nodes))
    for node in graph.nodes:
        if (name := _name(node)) in _SYNONYMS:
            node.target = attrgetter(_SYNONYMS[name])(aten)
        elif name in _CONVERSIONS and not has_writes:
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": node.meta["val"].dtype}


def _mutates(node: Node) -> bool:
    """Whether it writes in place, or runs a graph of its own that might."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable) and _name(node) not in _SYNONYMS
    return node.op == "get_attr"


def _remove_writes(graph: Graph) -> bool:
    """Has each write in place give a new tensor. False if something could tell the difference."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    sharing = defaultdict[StorageWeakRef, list[Node]](list)
    for node in graph.nodes:
        if _mutates(node):
            plain, written = _out_of_place(node), next(iter(node.args), None)
            if plain is None or not isinstance(written, Node):
                return False
            earlier = sharing[StorageWeakRef(written.meta["val"].untyped_storage())]
            is_read = any(order[user] > order[node] for each in earlier for user in each.users)
            if is_read or not _is_new_tensor(earlier[0]):
                return False
            node.target = plain
        for value in tensors_in(node.meta.get("val")):
            if value.layout != torch.strided:
                return False
            sharing[StorageWeakRef(value.untyped_storage())].append(node)
    return True


def _out_of_place(node: Node) -> Any:
    """The operator that gives what this one writes into its first argument, if there is one."""
    values = [each.meta.get("val") for each in node.all_input_nodes]
    # Only a write in place keeps its first argument's type, whatever the others are.
    dtypes = {each.dtype for each in values if isinstance(each, Tensor)} - {torch.bool}
    operator, _, overload = _name(node).partition(".")
    if not operator.endswith("_") or dtypes != {getattr(node.meta.get("val"), "dtype", None)}:
        return None
    return getattr(getattr(aten, operator[:-1], None), overload, None)


def _is_new_tensor(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view


def _restate_norm(node: Node) -> None:
    source, weight, bias, mean, variance, is_training, momentum, epsilon, _ = node.args
    if is_training or not isinstance(mean, Node):
        return
    with node.graph.inserting_before(node):
        arguments = (source, weight, bias, mean, variance, momentum, epsilon)
        norm = node.graph.call_function(
            aten._native_batch_norm_legit_no_training.default, arguments
        )
    norm.meta = node.meta | {"val": (node.meta["val"], *[mean.meta["val"]] * 2)}
    node.target, node.args = getitem, (norm, 0)


def _restate_pool(node: Node) -> None:
    if node.args[1] == [1, 1]:
        node.target, node.args = aten.mean.dim, (node.args[0], [-1, -2], True)


def _restate_subtraction(node: Node) -> None:
    if len(node.args) == 2 and not node.kwargs:
        node.target, node.args = aten.sub.Tensor, node.args[::-1]


def _restate_move(node: Node) -> None:
    tensor, source, destination = cast(tuple[Node, int, int], node.args)
    order = list(range(rank := node.meta["val"].ndim))
    if rank:
        order.insert(destination % rank, order.pop(source))
        node.target, node.args = aten.permute.default, (tensor, order)


def _make_contiguous(node: Node) -> None:
    """Decomposing attention changes its result's strides, on which a later view may have relied."""
    with node.graph.inserting_after(node):
        layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
        clone = node.graph.call_function(aten.clone.default, (node,), layout)
    clone.meta = dict(node.meta)
    node.replace_all_uses_with(clone, lambda user: user is not clone and user.op != "output")
