"""The passes that make a compressed model's ONNX graph faster, and leave its outputs alone."""

from typing import Any

from automl.export.onnx_attention import sketch_attention, write_attention
from automl.export.onnx_editing import (
    Editor,
    attribute,
    constant_of,
    is_float,
    made_by,
    only_reader,
    sizes_of,
)
from automl.export.onnx_tokens import drop_unread_tokens

_MOVES = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice")
"""The operators through which ONNX Runtime carries a quantisation along."""


def speed_up(model: Any, *, ort_operators: bool) -> None:
    """Rewrites an `onnx_ir.Model` in place."""
    editor = Editor(model)
    _drop_idle_nodes(editor)
    _share_smoothing(editor)
    sketch_attention(editor)
    _fix_shapes(editor)
    _order_gelu(editor)
    _pool_means(editor)
    editor.finish()
    drop_unread_tokens(editor)
    write_attention(editor, fused=ort_operators)
    _keep_float_layers(editor)
    if any(editor.nodes("MatMulInteger")):
        _keep_sums_apart(editor)
    editor.finish()


def _drop_idle_nodes(editor: Editor) -> None:
    for node in editor.nodes("Identity", "Reshape"):
        source, result = node.inputs[0], node.outputs[0]
        is_idle = node.op_type == "Identity" or [] != sizes_of(source) == sizes_of(result)
        if is_idle and not result.is_graph_output():
            editor.replace(result, source)
            editor.graph.remove(node, safe=True)


def _order_gelu(editor: Editor) -> None:
    """ONNX Runtime fuses `x * (erf + 1) * 0.5`, and not the exporter's `x * (0.5 * (erf + 1))`."""
    for node in editor.nodes("Erf"):
        raised = only_reader(node.outputs[0], "Add")
        halved = raised and only_reader(raised.outputs[0], "Mul")
        product = halved and only_reader(halved.outputs[0], "Mul")
        is_found = product and product.inputs[1] is halved.outputs[0]
        if is_found and constant_of(half := halved.inputs[0]) is not None:
            result = product.outputs[0]
            whole = editor.add("Mul", product.inputs[0], raised.outputs[0], like=result)
            editor.replace(result, editor.add("Mul", whole, half))


def _keep_float_layers(editor: Editor) -> None:
    """ONNX Runtime would round a float layer between quantised ones itself, with one range.

    A sum of one term hides from it that the layer's input is quantised.
    """
    for node in editor.nodes("Conv", "ConvTranspose", "Gemm"):
        source, weight = node.inputs[:2]
        if _is_dequantised(source) and not _is_dequantised(weight):
            node.replace_input_with(0, editor.add("Sum", source, like=source))


def _is_dequantised(value: Any) -> bool:
    while moved := made_by(value, *_MOVES):
        value = moved.inputs[0]
    return made_by(value, "DequantizeLinear") is not None


def _keep_sums_apart(editor: Editor) -> None:
    """On a CPU, the kernel that would fuse an `Add` and its norm is slower than the two."""
    for node in editor.nodes("LayerNormalization"):
        add = made_by(node.inputs[0], "Add")
        if add and all(constant_of(each) is None for each in add.inputs):
            add.op_type = "Sum"


def _fix_shapes(editor: Editor) -> None:
    """Gives reshapes constant shapes where it can, so that nothing has to compute them."""
    for node in editor.nodes("Reshape"):
        before, after = sizes_of(node.inputs[0]), sizes_of(node.outputs[0])
        if constant_of(node.inputs[1]) is None and after and 0 not in after:
            shape = [
                size if isinstance(size, int) else 0 if [size] == before[axis : axis + 1] else -1
                for axis, size in enumerate(after)
            ]
            if shape.count(-1) <= 1:
                node.replace_input_with(1, editor.constant(shape))
                node.attributes.pop("allowzero", None)


def _share_smoothing(editor: Editor) -> None:
    """Layers that scale one input alike round it once. A norm that only they read scales it."""
    first: dict[tuple[Any, bytes], Any] = {}
    for node in editor.nodes("DynamicQuantizeLinear"):
        scaled = made_by(node.inputs[0], "Mul")
        if scaled and (scales := constant_of(scaled.inputs[1])) is not None and scales.ndim == 1:
            known = first.setdefault((scaled.inputs[0], scales.tobytes()), node)
            for old, new in (
                zip(node.outputs, known.outputs, strict=True) if known is not node else ()
            ):
                editor.replace(old, new)
    editor.finish()
    for node in editor.nodes("LayerNormalization"):
        scaled = only_reader(node.outputs[0], "Mul")
        if scaled and only_reader(scaled.outputs[0], "DynamicQuantizeLinear"):
            scales, *own = map(constant_of, (scaled.inputs[1], *node.inputs[1:]))
            if scales is not None and all(e is not None and e.shape == scales.shape for e in own):
                for number, each in enumerate(own, 1):
                    node.replace_input_with(number, editor.constant(each * scales, scales.dtype))
                editor.replace(scaled.outputs[0], node.outputs[0])


def _pool_means(editor: Editor) -> None:
    """A pool has kernels for the layouts that convolutions run in, and a mean has none.

    Between integer convolutions, that holds only for a pool that takes and gives integers.
    """
    has_integers = any(editor.nodes("QuantizeLinear"))
    for node in editor.nodes("ReduceMean"):
        source, result = node.inputs[0], node.outputs[0]
        axes = constant_of(node.inputs[1]) if len(node.inputs) == 2 else None
        is_pool = axes is not None and sorted(axes % 4) == [2, 3] and len(sizes_of(source)) == 4
        is_integer = made_by(source, "DequantizeLinear") and only_reader(result, "QuantizeLinear")
        is_pool = is_pool and is_float(source) and attribute(node, "keepdims", 1)
        if is_pool and (is_integer or not has_integers):
            editor.replace(result, editor.add("GlobalAveragePool", source))
