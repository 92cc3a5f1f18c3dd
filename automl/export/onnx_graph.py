"""Turns a traced model into an ONNX graph, and saves that."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from automl.analysis.tracing import quietly
from automl.data.batch import tensors_in
from automl.export.axes import axis_name
from automl.export.onnx_program import for_decomposing, for_translating
from automl.export.token_outputs import add_token_outputs

LARGEST_FILE = 2**31 - 2**26
"""Of weights in one file: protobuf's limit, less room for the graph."""
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def onnx_graph(program: ExportedProgram, opset: int, rewrite: Callable[[Any], None] | None) -> Any:
    """An optimised `onnx_ir.Model`, with named axes and nothing about this machine.

    `rewrite` gets it while all its values still have their shapes.
    """
    options: dict[str, Any] = {"output_names": _output_names(program), "opset_version": opset}
    options |= {"optimize": False, "verbose": False}
    exported = None
    with quietly():
        if (direct := for_translating(program)) is not None:
            with suppress(torch.onnx.OnnxExporterError):  # An operator needs decomposing after all.
                exported = torch.onnx.export(direct, **options)
        exported = exported or torch.onnx.export(for_decomposing(program), **options)
        assert exported is not None
        add_token_outputs(exported.model.graph)
        _optimise(exported.model)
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


def _optimise(model: Any) -> None:
    """onnxscript's optimiser, whose rules do not get to see arithmetic with a constant.

    They take what is close to 0 or 1 for a no-op, and would delete the guard in `x / (y + 1e-8)`.
    """
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules.common import slice_split_rule

    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_leaves_weights_compact)
    hidden = {node: node.op_type for node in model.graph.all_nodes() if _changes_by_a_scalar(node)}
    for node in hidden:
        node.op_type = "Hidden"
    # That rule searches the whole graph at every node, which takes a large one many seconds.
    rules = [each for each in rewriter._DEFAULT_REWRITE_RULES if each is not slice_split_rule]
    rewriter.rewrite(model, rules)
    _keep_constants(model.graph)
    for node, op_type in hidden.items():
        node.op_type = op_type
    optimizer.optimize_ir(model, num_iterations=0)  # Only its tidying.


def _keep_constants(graph: Any) -> None:
    """Rules name a new constant after their input, which pushes any of that name out."""
    for number, value in enumerate(each for node in graph for each in node.inputs):
        if value is not None and value.graph is None and value.const_value is not None:
            value.name = f"{value.name}_{number}"
            graph.register_initializer(value)


def _changes_by_a_scalar(node: Any) -> bool:
    from onnxscript import ir

    if (neutral := _NEUTRAL.get(node.op_type)) is None:
        return False
    constants = map(ir.convenience.get_const_tensor, node.inputs)
    return any(t is not None and t.size == 1 and t.numpy().item() != neutral for t in constants)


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
