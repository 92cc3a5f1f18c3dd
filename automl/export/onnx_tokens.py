"""Spares an ONNX graph its work on tokens that nothing reads.

A classifier's head takes one token. That choice moves up through every node that treats tokens
one by one, and into the last attention's queries. The outputs stay what they were.
"""

from typing import Any, NamedTuple

import numpy as np

from automl.export.onnx_attention import SKETCH
from automl.export.onnx_editing import Editor, attribute, constant_of, set_sizes, sizes_of

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "Clip", "Cast", "Identity", "Neg"}
    | {"Sqrt", "Reciprocal", "Erf", "Gelu", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "IsNaN"}
    | {"HardSigmoid", "HardSwish"}
)
_ALONG_LAST_AXIS = frozenset({"LayerNormalization", "Softmax"})
_BY_ROW = frozenset({"MatMul", "MatMulInteger", "MatMulNBits"})
_END = np.iinfo(np.int64).max


class _Token(NamedTuple):
    """One index along an axis, which is counted from the last, as broadcasting does."""

    axis: int
    place: int


def drop_unread_tokens(editor: Editor) -> None:
    wanted: dict[tuple[Any, int], _Token] = {}
    """By a node and the number of an input of which it needs one token."""
    narrowed: dict[Any, _Token] = {}
    for node in reversed(editor.graph):
        result = node.outputs[0]
        asked = {wanted.get((use.node, use.idx)) for use in result.uses()}
        token = asked.pop() if len(asked) == 1 and not result.is_graph_output() else None
        if picked := _picked(node):
            wanted[node, 0] = picked
        elif token and (axes := _input_axes(node, token.axis)):
            narrowed[node] = token
            wanted |= {(node, n): token._replace(axis=axis) for n, axis in axes.items()}
    for (node, number), token in wanted.items():
        source = node.inputs[number]
        if node in narrowed and source.producer() not in narrowed:
            node.replace_input_with(number, _sliced(editor, source, token))
        elif node not in narrowed and source.producer() in narrowed:
            _pick_first(editor, node)
    for node, token in narrowed.items():
        if node.op_type == "Reshape":
            shape = np.array(constant_of(node.inputs[1]))
            shape[token.axis] = 1
            node.replace_input_with(1, editor.constant(shape))
        _narrow(node.outputs[0], token)


def _picked(node: Any) -> _Token | None:
    """The token that the node takes out of a sequence, if that is what it does."""
    if node.op_type not in ("Gather", "Slice") or (rank := len(sizes_of(node.inputs[0]))) < 3:
        return None
    given = [constant_of(each) for each in node.inputs[1:]]
    numbers = [int(each.item()) for each in given if each is not None and each.size == 1]
    match node.op_type, numbers if len(numbers) == len(given) else []:
        case "Gather", [place]:
            return _Token(attribute(node, "axis", 0) % rank - rank, place)
        case "Slice", [0, 1, axis] | [0, 1, axis, 1]:
            return _Token(axis % rank - rank, 0)
        case "Slice", [-1, end, axis] | [-1, end, axis, 1] if end == _END:
            return _Token(axis % rank - rank, -1)
    return None


def _pick_first(editor: Editor, node: Any) -> None:
    """A slice of the first or the last token is right as it is."""
    if node.op_type == "Gather":
        node.replace_input_with(1, editor.constant(np.zeros(sizes_of(node.inputs[1]))))


def _input_axes(node: Any, axis: int) -> dict[int, int] | None:
    """Where the tokens of a result's axis lie in each input that has them. None if they mix."""
    kind, result = node.op_type, sizes_of(node.outputs[0])
    shapes = [sizes_of(each) for each in node.inputs]
    if not result or not shapes or (len(shapes[0]) < 2 and kind not in _ELEMENTWISE):
        return None
    if kind in _ELEMENTWISE:
        return _broadcast(node, range(len(shapes)), axis)
    if axis == -1:
        return None
    if kind == "DynamicQuantizeLinear":  # Its range is then that token's own, which is finer.
        return {0: axis}
    if kind in ("QuantizeLinear", "DequantizeLinear"):
        return {0: axis} if node.inputs[1].shape is not None and not shapes[1] else None
    if kind in _ALONG_LAST_AXIS:
        is_last = attribute(node, "axis", -1) in (-1, len(result) - 1)
        return {0: axis} if is_last and not any(e.uses() for e in node.outputs[1:]) else None
    if kind == "ReduceMean":
        axes = constant_of(node.inputs[1]) if len(shapes) == 2 else None
        is_last = axes is not None and axes.tolist() in ([-1], [len(result) - 1])
        return {0: axis} if is_last and attribute(node, "keepdims", 1) else None
    if kind in _BY_ROW:
        is_weight = len(shapes[1]) == 2 or kind == "MatMulNBits"
        return {0: axis} if is_weight or (axis == -2 and len(shapes[1]) > 2) else None
    if kind == SKETCH and axis == -2:
        masks = _broadcast(node, range(3, len(shapes)), axis)
        return None if masks is None else {0: axis} | masks
    if kind == "Transpose" and (order := attribute(node, "perm")):
        return {0: order[axis] - len(order)}
    if kind == "Reshape" and constant_of(node.inputs[1]) is not None:
        count = len(result) + axis + 1
        return {0: count - 1 - len(shapes[0])} if shapes[0][:count] == result[:count] else None
    return None


def _broadcast(node: Any, numbers: range, axis: int) -> dict[int, int] | None:
    axes, size = {}, sizes_of(node.outputs[0])[axis]
    for number in (each for each in numbers if node.inputs[each] is not None):
        if node.inputs[number].shape is None:
            return None
        sizes = sizes_of(node.inputs[number])
        if len(sizes) >= -axis and sizes[axis] != 1:
            if sizes[axis] != size:  # It may turn out to be 1.
                return None
            axes[number] = axis
    return axes


def _sliced(editor: Editor, source: Any, token: _Token) -> Any:
    span = token.place, token.place + 1 or _END, token.axis
    result = editor.add("Slice", source, *(editor.constant([each]) for each in span), like=source)
    _narrow(result, token)
    return result


def _narrow(value: Any, token: _Token) -> None:
    sizes = sizes_of(value)
    sizes[token.axis] = 1
    set_sizes(value, sizes)
