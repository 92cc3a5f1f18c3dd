"""Tracing only two of the blocks that are built alike, and copying their nodes for the others.

The graph is for reading: a block's number may be a constant in it, and a copy keeps the original's.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_flatten

from automl.analysis.tracing import module_of, trace
from automl.data.batch import Batch
from automl.errors import InputError
from automl.models.cloning import named_tensors
from automl.models.hf_config import block_traits

_TRACED = 2
"""Their operations must agree, as a first block may do more than the rest."""


class _Calls:
    """Stands in for blocks' `forward`, and leaves marks in the graph that no model uses.

    A call that is traced has one at its start and one at its end. One that is skipped is one mark.
    """

    def __init__(self) -> None:
        self.marks: list[tuple[str, list[int]]] = []
        """Each one's block and, if that is skipped, the marks that start the calls like it."""
        self._traced: dict[Hashable, list[int]] = {}
        self._held: list[Any] = []  # So that no id is used twice.

    def run(
        self, name: str, kind: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        leaves, layout = tree_flatten((args[1:], kwargs))
        is_plain = all(isinstance(each, Tensor | int | float | str | None) for each in leaves)
        if not (args and isinstance(args[0], Tensor) and is_plain):  # A cache may be written to.
            return forward(*args, **kwargs)
        self._held += leaves
        others = (id(each) if isinstance(each, Tensor) else repr(each) for each in leaves)
        like = self._traced.setdefault((kind, str(args[0].shape), str(layout), *others), [])
        if len(like) == _TRACED:
            return self._marked(args[0], name, like)
        start = len(self.marks)
        result = forward(self._marked(args[0], name, []), *args[1:], **kwargs)
        if not (isinstance(result, Tensor) and result.shape == args[0].shape):
            return result
        like.append(start)
        return self._marked(result, name, [])

    def _marked(self, tensor: Tensor, name: str, like: list[int]) -> Tensor:
        self.marks.append((name, like))
        return torch.alias_copy(tensor)


def trace_repeating(model: nn.Module, example: Batch) -> ExportedProgram:
    """What `trace` gives, in a time that hardly grows with the model's depth."""
    calls = _Calls()
    if blocks := dict(_repeated(model)):
        # Blocks that turn out to differ, or to hand on more than their result, are all traced.
        with suppress(InputError, KeyError, ValueError), ExitStack() as stack:
            for name, kind in blocks.items():
                block = model.get_submodule(name)
                vars(block)["forward"] = partial(calls.run, name, kind, block.forward)
                stack.callback(vars(block).pop, "forward")
            return _filled_in(trace(model, example), calls.marks)
    return trace(model, example)


def _repeated(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The outermost modules that have enough siblings like them, each with how it is built."""
    children = dict(module.named_children())
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = {
        name: repr((block_traits(child), {key: each.shape for key, each in tensors.items()}))
        for name, child in children.items()
        if is_stack and "forward" not in vars(child) and (tensors := named_tensors(child))
    }
    counts = Counter(kinds.values())
    for name, child in children.items():
        if name in kinds and counts[kinds[name]] > _TRACED and list(child.children()):
            yield prefix + name, kinds[name]
        else:
            yield from _repeated(child, f"{prefix}{name}.")


def _filled_in(program: ExportedProgram, calls: list[tuple[str, list[int]]]) -> ExportedProgram:
    """Puts a copy of a traced call's nodes in the place of each that was skipped."""
    graph, signature = program.graph, program.graph_signature
    marks = [node for node in graph.nodes if node.target is torch.ops.aten.alias_copy.default]
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    stored = {names[n.name]: n for n in graph.find_nodes(op="placeholder") if n.name in names}
    for mark, (name, like) in zip(marks, calls, strict=True):
        if not like:
            continue
        first, body = (_between(marks[index], marks[index + 1]) for index in like)
        start, end, source = marks[like[-1]], marks[like[-1] + 1], calls[like[-1]][0]
        is_closed = {user for node in body for user in node.users} <= {*body, end}
        if not is_closed or [node.target for node in first] != [node.target for node in body]:
            raise ValueError("the blocks differ")
        copies = {start: mark.all_input_nodes[0]} | {
            node: stored[name + key.removeprefix(source)]
            for key, node in stored.items()
            if key.startswith(f"{source}.")
        }
        with graph.inserting_before(mark):
            for node in body:
                copies[node] = graph.node_copy(node, partial(_copy_of, copies))
                inner = module_of(node).removeprefix(module_of(start))
                copies[node].meta["nn_module_stack"] = {"": (module_of(mark) + inner, "")}
        mark.args = (copies[end.all_input_nodes[0]],)
    for mark in marks:
        mark.replace_all_uses_with(mark.all_input_nodes[0])
        graph.erase_node(mark)
    return program


def _between(start: Node, end: Node) -> list[Node]:
    nodes = [start.next]
    while nodes[-1] is not end:
        nodes.append(nodes[-1].next)
    return nodes[:-1]


def _copy_of(copies: Mapping[Node, Node], node: Node) -> Node:
    return copies.get(node, node)
