"""A decoder's two graphs as the branches of one `If`, which share their inputs and weights."""

import hashlib
from typing import Any

import numpy as np

BRANCH = "use_cache_branch"
_LEAST_SHARED = 64
"""Smaller constants stay in their branch, as shape inference does not look outside it."""


def merged(first: Any, later: Any) -> Any:
    """One `onnx_ir.Model` from two, which it uses up.

    `later` has all the inputs of `first`. Of the outputs that it lacks, it gives empty ones.
    """
    from onnxscript import ir

    def outer(value: Any, name: str) -> Any:
        sizes = _declared(name, list(value.shape), first.graph.inputs[0].shape[0])
        return ir.Value(name=name, type=value.type, shape=ir.Shape(sizes))

    inputs = {each.name: outer(each, each.name) for each in later.graph.inputs}
    outputs = [outer(each, each.name) for each in first.graph.outputs]
    given = {each.name: each for each in later.graph.outputs}
    later.graph.outputs.clear()
    later.graph.outputs.extend(given.get(e.name) or _empty(later.graph, e.name) for e in outputs)
    weights: dict[Any, Any] = {}
    for prefix, model in (("first", first), ("later", later)):
        _make_branch(model.graph, prefix, inputs, weights)
    flag = ir.val(BRANCH, ir.DataType.BOOL, [1])
    branches = {"then_branch": later.graph, "else_branch": first.graph}
    graph = ir.Graph(
        [*inputs.values(), flag],
        outputs,
        nodes=[ir.node("If", [flag], branches, outputs=outputs, name="decoder")],
        initializers=list(weights.values()),
        opset_imports={**first.graph.opset_imports, **later.graph.opset_imports},
        name="decoder",
    )
    return ir.Model(graph, ir_version=first.ir_version)


def _declared(name: str, sizes: list[Any], batch: Any) -> list[Any]:
    """Before there is a cache, callers pass an empty one of whatever shape they think it has."""
    batch = batch if isinstance(batch, int) else "batch_size"
    if name.endswith((".key", ".value")):
        return [batch, *(f"{name}_{axis}" for axis in ("heads", "length", "size"))]
    if name in ("input_ids", "logits"):
        return [batch, "decoder_sequence_length", *sizes[2:]]
    return [batch, *(each if isinstance(each, int) else f"{name}_length" for each in sizes[1:])]


def _empty(graph: Any, name: str) -> Any:
    from onnxscript import ir

    nothing = ir.tensor(np.zeros((0, 1, 0, 1), np.float32))
    graph.append(node := ir.node("Constant", [], {"value": nothing}, name=name))
    [value] = node.outputs
    value.name, value.dtype = name, ir.DataType.FLOAT
    return value


def _make_branch(graph: Any, prefix: str, inputs: dict[str, Any], weights: dict[Any, Any]) -> None:
    """Has it read the outer inputs and weights, and gives the rest names of their own."""
    from onnxscript import ir

    for value in list(graph.inputs):
        value.replace_all_uses_with(inputs[value.name])
    graph.inputs.clear()
    for value in list(graph.initializers.values()):
        if (tensor := value.const_value).size < _LEAST_SHARED:
            value.name = f"{prefix}.{value.name}"
            continue
        key = (tensor.dtype, tuple(tensor.shape), hashlib.sha256(tensor.tobytes()).digest())
        if key not in weights:
            name = f"{value.name}.{len(weights)}"
            weights[key] = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
        value.replace_all_uses_with(weights[key])
        graph.initializers.pop(value.name)
    graph.name = prefix
    for number, node in enumerate(graph):
        node.name = f"{prefix}{number}"
        for place, value in enumerate(node.outputs):
            value.name = f"{node.name}.{place}"
    for value in graph.outputs:
        value.shape = None
