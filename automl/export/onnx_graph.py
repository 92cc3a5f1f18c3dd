"""Turns a traced model into an ONNX graph, and saves that."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from automl.analysis.tracing import quietly
from automl.data.batch import tensors_in
from automl.export.axes import axis_name
from automl.export.token_outputs import add_token_outputs

LARGEST_FILE = 2**31 - 2**26
"""Of weights in one file: protobuf's limit, less room for the graph."""
_CONVERSIONS = ("to.dtype", "to.device", "to.dtype_layout")
_SYNONYMS = {
    "__and__.Tensor": "bitwise_and.Tensor",
    "__or__.Tensor": "bitwise_or.Tensor",
    "view.default": "reshape.default",
}


def onnx_graph(program: ExportedProgram, opset: int, rewrite: Callable[[Any], None] | None) -> Any:
    """An optimised `onnx_ir.Model`, with named axes and nothing about this machine.

    `rewrite` gets it while all its values still have their shapes.
    """
    from onnxscript.optimizer import optimize_ir

    options: dict[str, Any] = {"output_names": _output_names(program), "opset_version": opset}
    options |= {"optimize": False, "verbose": False}
    exported = None
    with quietly():
        if not any(map(_mutates, program.graph.nodes)):
            with suppress(torch.onnx.OnnxExporterError):  # An operator needs decomposing after all.
                exported = torch.onnx.export(_simplified(program, _Undecomposed), **options)
        exported = exported or torch.onnx.export(_simplified(program, ExportedProgram), **options)
        assert exported is not None
        add_token_outputs(exported.model.graph)
        optimize_ir(exported.model, num_iterations=1, should_fold=_leaves_weights_compact)
    _look_up_before_widening(exported.model.graph)
    _name_axes(exported.model, program)
    if rewrite:
        rewrite(exported.model)
    _shorten_unpacking(exported.model.graph)
    _drop_metadata(exported.model.graph)
    return exported.model


def save_graph(model: Any, path: Path) -> None:
    """Writes one file or, if the weights are too large for that, `NAME.data` beside it."""
    from onnxscript import ir

    size = sum(each.const_value.nbytes for each in model.graph.initializers.values())
    ir.save(model, path, external_data=f"{path.name}.data" if size > LARGEST_FILE else None)


class _Undecomposed(ExportedProgram):
    """A program that the exporter translates as it is.

    The exporter would first trace it twice more, to remove writes in place and the operators that
    it cannot translate. That takes most of its time, and most transformers have neither.
    """

    def run_decompositions(self, *_: Any, **__: Any) -> ExportedProgram:
        return self


def _simplified(program: ExportedProgram, kind: type[ExportedProgram]) -> ExportedProgram:
    """A copy in the exporter's own terms, which relies on no device or layout of memory."""
    graph = copy.deepcopy(program.graph)
    has_writes = any(map(_mutates, graph.nodes))
    for node, given in list(zip(graph.nodes, program.graph.nodes, strict=True)):
        node.name = given.name  # A copy renames one that is called `input`.
        name = str(node.target).removeprefix("aten.")
        if name in _SYNONYMS:
            node.target = attrgetter(_SYNONYMS[name])(torch.ops.aten)
        elif name in _CONVERSIONS and not has_writes:
            node.target, node.args = torch.ops.aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif name.startswith("scaled_dot_product_attention") and kind is ExportedProgram:
            _make_contiguous(node)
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


def _make_contiguous(node: torch.fx.Node) -> None:
    """Decomposing attention changes its result's strides, on which a later view may have relied."""
    with node.graph.inserting_after(node):
        layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
        clone = node.graph.call_function(torch.ops.aten.clone.default, (node,), layout)
    clone.meta = dict(node.meta)
    node.replace_all_uses_with(clone, lambda user: user is not clone and user.op != "output")


def _mutates(node: torch.fx.Node) -> bool:
    """Whether it writes in place, or runs a graph of its own that might."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return node.op == "get_attr"


def _leaves_weights_compact(node: Any) -> bool | None:
    """Packed and half-precision weights are widened when the file is loaded, not in the file."""
    stored = (each.const_value for each in node.inputs if each is not None)
    is_compact = any(t is not None and t.size > 1 and t.dtype.bitwidth in (8, 16) for t in stored)
    return False if is_compact else None


def _look_up_before_widening(graph: Any) -> None:
    """Casts the rows that are read, and not their table, which a runtime might on every call."""
    from onnxscript import ir

    for node in list(graph):
        cast = node.inputs[0].producer() if node.op_type == "Gather" else None
        if cast is None or cast.op_type != "Cast" or not cast.inputs[0].is_initializer():
            continue
        rows = ir.node("Gather", [cast.inputs[0], node.inputs[1]], dict(node.attributes))
        wide, result = ir.node("Cast", rows.outputs, dict(cast.attributes)), node.outputs[0]
        rows.outputs[0].name = f"{result.name}_stored"
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [rows, wide], [result], wide.outputs
        )
        if not cast.outputs[0].uses() and not cast.outputs[0].is_graph_output():
            graph.remove(cast, safe=True)


def _shorten_unpacking(graph: Any) -> None:
    """Drops the names and shapes of the steps that unpack weights: half of a small model's file."""
    fixed = set(graph.initializers.values())
    for value in fixed:
        value.name = re.sub(r"parametrizations\.(\w+)\.0", r"\1", value.name)
    for number, node in enumerate(graph):
        is_fixed = node.inputs and fixed.issuperset(filter(None, node.inputs))
        if is_fixed and len(node.outputs) == 1 and not node.outputs[0].is_graph_output():
            [value] = node.outputs
            node.name, value.name, value.shape, value.type = "", f"_{number}", None, None
            fixed.add(value)


def _output_names(program: ExportedProgram) -> list[str] | None:
    """The keys of a flat dict of outputs, unless an input has taken one."""
    layout = program.call_spec.out_spec
    if layout is None or layout.type is not dict or layout.num_leaves != layout.num_children:
        return None
    names = list(map(str, layout.context))
    return names if set(names).isdisjoint(program.graph_signature.user_inputs) else None


def _name_axes(model: Any, program: ExportedProgram) -> None:
    """Names the free axes. The metadata has the size of each in the job's data, for timing."""
    graph, names = model.graph, dict[str, str]()
    for value, tensor in zip(graph.inputs, tensors_in(program.example_inputs), strict=False):
        for dim, size in enumerate(value.shape):
            if not isinstance(size, int) and str(size) not in names:
                name = axis_name(tensor.ndim, dim)
                # Sizes of one name must be equal, and a translator's two texts need not be.
                name = f"{value.name}_{name}" if dim and name in names.values() else name
                names[str(size)] = name
                model.metadata_props.update({name: str(tensor.shape[dim])} if dim else {})
    for value in (*graph.inputs, *(each for node in graph.all_nodes() for each in node.outputs)):
        if value.shape is not None and not value.shape.is_static():
            value.shape = type(value.shape)([_renamed(size, names) for size in value.shape])


def _renamed(size: Any, names: dict[str, str]) -> Any:
    if isinstance(size, int) or size.value is None:
        return size
    return names.get(size.value) or re.sub(r"\w+", lambda m: names.get(m[0], m[0]), size.value)


def _drop_metadata(graph: Any) -> None:
    """It holds stack traces with this machine's paths, and takes more room than the graph."""
    nodes = list(graph.all_nodes())
    values = (*graph.inputs, *graph.initializers.values(), *(v for n in nodes for v in n.outputs))
    for each in (graph, *nodes, *values):
        each.metadata_props.clear()
