"""Attention in an ONNX graph: found in the exporter's many nodes, and written with the fewest.

In between it is one node, `SKETCH`, over [batch, head, token, channel].
"""

from typing import Any

import numpy as np

from automl.export.onnx_editing import (
    ORT_DOMAIN,
    Editor,
    attribute,
    constant_of,
    is_float,
    made_by,
    only_reader,
    set_sizes,
    sizes_of,
)

SKETCH = "SketchedAttention"
_HEADS_FIRST, _LAST_TWO, _PARTS_FIRST = [0, 2, 1, 3], [0, 1, 3, 2], [2, 0, 3, 1, 4]


def sketch_attention(editor: Editor) -> None:
    """Finds each `softmax(scale * queries @ keys.T + mask) @ values`."""
    splits: dict[Any, list[Any]] = {}
    for softmax in editor.nodes("Softmax"):
        shares, scores, mask = softmax.outputs[0], softmax.inputs[0], None
        if add := made_by(scores, "Add"):
            scores, mask = add.inputs
        scores, scale = _unscaled(scores)
        shares = _after_idle_check(shares, mask)
        first, second = made_by(scores, "MatMul"), only_reader(shares, "MatMul")
        if not (first and second and second.inputs[0] is shares and is_float(second.outputs[0])):
            continue
        (queries, own), (turned, other) = map(_unscaled, first.inputs)
        keys, values = _unturned(editor, turned), second.inputs[1]
        is_last = attribute(softmax, "axis", -1) in (-1, 3)
        if is_last and all(len(sizes_of(each)) == 4 for each in (queries, keys, values)):
            parts = [_split_early(editor, each, splits) for each in (queries, keys, values)]
            result = editor.add(SKETCH, *parts, mask, scale=scale * own * other)
            editor.replace(second.outputs[0], result)
            for old, new in zip((queries, keys, values), parts, strict=True):
                _share(editor, old, new)


def _share(editor: Editor, old: Any, new: Any) -> None:
    """Has what else reads queries or keys, as a merge of tokens does, take the same short way."""
    if old is not new:
        editor.replace(old, new)
    for reader in new.consumers():
        if reader.op_type == "Transpose" and (order := attribute(reader, "perm")):
            editor.replace(reader.outputs[0], _transposed(editor, new, order))


def _unscaled(value: Any) -> tuple[Any, float]:
    if node := made_by(value, "Mul", "Div"):
        factor = constant_of(node.inputs[1])
        if factor is not None and factor.size == 1 and factor.ndim <= 1 and factor.item():
            return node.inputs[0], factor.item() ** (1 if node.op_type == "Mul" else -1)
    return value, 1.0


def _is_finite(mask: Any) -> bool:
    """Whether it is a choice between two finite numbers, as the exporter makes of a boolean one."""
    where = made_by(mask, "Where")
    numbers = [constant_of(each) for each in where.inputs[1:]] if where else [None]
    return all(n is not None and n.ndim == 0 and np.isfinite(n) for n in numbers)


def _after_idle_check(shares: Any, mask: Any) -> Any:
    """The exporter replaces NaN in rows that are masked whole, which a finite mask never gives."""
    readers = {each.op_type: each for each in shares.consumers()}
    if len(shares.consumers()) == 2 and readers.keys() == {"IsNaN", "Where"} and _is_finite(mask):
        condition, _, otherwise = readers["Where"].inputs
        if condition is readers["IsNaN"].outputs[0] and otherwise is shares:
            return readers["Where"].outputs[0]
    return shares


def _unturned(editor: Editor, turned: Any) -> Any:
    """The keys, given them with their last two axes swapped."""
    if (node := made_by(turned, "Transpose")) and len(order := attribute(node, "perm", [])) == 4:
        return _transposed(editor, node.inputs[0], [order[axis] for axis in _LAST_TWO])
    # The exporter joins the batch and the heads, swaps, and parts them again by the keys' shape.
    outer = made_by(turned, "Reshape")
    swap = outer and made_by(outer.inputs[0], "Transpose")
    inner = swap and attribute(swap, "perm") == [0, 2, 1] and made_by(swap.inputs[0], "Reshape")
    if not inner or len(sizes := sizes_of(inner.inputs[0])) != 4:
        return None
    is_swap = sizes_of(turned) == [sizes[axis] for axis in _LAST_TWO]
    is_swap = is_swap and sizes_of(inner.outputs[0])[1:] == sizes[2:]
    return inner.inputs[0] if is_swap or _is_shaped_by(outer, inner.inputs[0]) else None


def _is_shaped_by(reshape: Any, keys: Any) -> bool:
    """Whether the new shape is three slices of the keys' own, which only the exporter writes."""
    joined = made_by(reshape.inputs[1], "Concat")
    slices = [made_by(each, "Slice") for each in joined.inputs] if joined else []
    shapes = [made_by(each.inputs[0], "Shape") for each in slices if each]
    return len(slices) == 3 and any(each and each.inputs[0] is keys for each in shapes)


def _transposed(editor: Editor, value: Any, order: list[int]) -> Any:
    """One transposition at most, however many led here."""
    while (earlier := made_by(value, "Transpose")) and (its := attribute(earlier, "perm")):
        value, order = earlier.inputs[0], [its[axis] for axis in order]
    if order == sorted(order):
        return value
    result, sizes = editor.add("Transpose", value, like=value, perm=order), sizes_of(value)
    if sizes:
        set_sizes(result, [sizes[axis] for axis in order])
    return result


def _split_early(editor: Editor, part: Any, splits: dict[Any, list[Any]]) -> Any:
    """Where one layer gives queries, keys and values, parts them before their heads are moved."""
    squeeze = made_by(part, "Squeeze")
    taken = squeeze and made_by(squeeze.inputs[0], "Slice")
    moved = taken and made_by(taken.inputs[0], "Transpose")
    heads = moved and attribute(moved, "perm") == _PARTS_FIRST and made_by(*moved.inputs, "Reshape")
    if not heads or sizes_of(part) != sizes_of(moved.outputs[0])[1:]:
        return part
    joined, sizes, start = heads.inputs[0], sizes_of(heads.outputs[0]), constant_of(taken.inputs[1])
    if start is None or start.size != 1 or not all(isinstance(each, int) for each in sizes[2:]):
        return part
    if not (sizes and _has_heads(joined, [*sizes[:2], sizes[2] * sizes[3], sizes[4]])):
        return part
    if joined not in splits:
        splits[joined] = editor.add_many("Split", sizes[2], joined, axis=-1, num_outputs=sizes[2])
    own = splits[joined][start.item()]
    own.type = joined.type
    set_sizes(own, [*sizes[:2], sizes[3] * sizes[4]])
    by_head = editor.add("Reshape", own, editor.constant([0, 0, *sizes[3:]]), like=own)
    set_sizes(by_head, [*sizes[:2], *sizes[3:]])
    return _transposed(editor, by_head, _HEADS_FIRST)


def _has_heads(joined: Any, sizes: list[Any]) -> bool:
    """Whether [batch, token, head, channel] of these sizes is only another view of `joined`."""
    is_fixed = len(sizes) == 4 and all(isinstance(size, int) for size in sizes[2:])
    return is_fixed and sizes_of(joined) == [*sizes[:2], sizes[2] * sizes[3]]


def write_attention(editor: Editor, *, fused: bool) -> None:
    """Replaces each sketch: by ONNX Runtime's kernel if `fused` and it fits, or standard nodes."""
    for node in editor.nodes(SKETCH):
        if not (fused and _fuse(editor, node)):
            queries, keys, values, mask = (*node.inputs, None)[:4]
            scores = editor.add("MatMul", queries, _transposed(editor, keys, _LAST_TWO))
            scores = editor.add(
                "Mul", scores, editor.constant(attribute(node, "scale"), np.float32)
            )
            scores = scores if mask is None else editor.add("Add", scores, mask)
            shares = editor.add("Softmax", scores, axis=-1)
            editor.replace(node.outputs[0], editor.add("MatMul", shares, values))


def _fuse(editor: Editor, node: Any) -> bool:
    """The kernel takes and gives [batch, token, channel], and a mask with all its tokens."""
    *parts, mask = (*node.inputs, None)[:4]
    joined = [_before_heads(each) for each in parts]
    back = only_reader(node.outputs[0], "Transpose")
    flat = (
        back and attribute(back, "perm") == _HEADS_FIRST and only_reader(*back.outputs, "Reshape")
    )
    queries, keys, values = map(sizes_of, parts)
    if not (flat and all(each is not None for each in joined)):
        return False
    is_alike = queries[:2] == keys[:2] and keys == values
    if not (is_alike and _has_heads(flat.outputs[0], [queries[axis] for axis in _HEADS_FIRST])):
        return False
    if mask is not None and sizes_of(mask)[2:] != [queries[2], keys[2]]:
        if sizes_of(mask)[2:] != [1, keys[2]]:
            return False
        mask = editor.add("Expand", mask, _column(editor, joined[0], queries[2]))
    inputs = joined if mask is None else [*joined, None, None, mask]
    options = {"num_heads": queries[1], "scale": attribute(node, "scale")}
    result = editor.add(f"{ORT_DOMAIN}::MultiHeadAttention", *inputs, **options)
    editor.replace(flat.outputs[0], result)
    return True


def _column(editor: Editor, joined: Any, tokens: Any) -> Any:
    """The shape [token, 1]."""
    if isinstance(tokens, int):
        return editor.constant([tokens, 1])
    count = editor.add("Shape", joined, start=1, end=2)
    return editor.add("Concat", count, editor.constant([1]), axis=0)


def _before_heads(part: Any) -> Any:
    moved = made_by(part, "Transpose")
    heads = moved and attribute(moved, "perm") == _HEADS_FIRST and made_by(*moved.inputs, "Reshape")
    is_view = heads and _has_heads(heads.inputs[0], sizes_of(heads.outputs[0]))
    return heads.inputs[0] if is_view else None
