"""Rules for operations on several activations: element-wise ones, and attention's products.

A head is an index of a dimension that all operands and the result share. Whatever lies along the
other dimensions is made one unit with it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from automl.methods.channels.flow import Flow, argument, describe, fixed_by, shape_of, varying_dims


class Operand(NamedTuple):
    """An input's label map, if it is tracked, and its shape."""

    labels: Tensor | None
    shape: tuple[int, ...]


def broadcast(flow: Flow, node: Node, operands: Sequence[Operand]) -> Tensor | None:
    """Couples the channels that meet in an element-wise operation, and labels its result."""
    mixed = f"{describe(node)} mixes channels of different axes"
    operands = _without_hindrances(flow, operands, mixed)
    maps = _present(labels for labels, _ in operands)
    rigid = {
        dim
        for labels, shape in operands
        for dim in range(-len(shape), 0)
        if shape[dim] > 1 and (labels is None or labels.shape[dim] == 1)
    }
    if len(_layouts(maps)) == 1 and varying_dims(maps[0]) <= rigid:
        # The frozen labels travel on, so that a stream stays one group.
        flow.units.freeze(maps[0], fixed_by(node))
    else:
        maps = _present(flow.coarsened(labels, rigid, fixed_by(node)) for labels in maps)
    layouts = _layouts(maps)
    unshared = {dim for dims in layouts for dim in dims if not all(dim in e for e in layouts)}
    maps = _present(flow.coarsened(labels, unshared, mixed) for labels in maps)
    for labels in maps[1:]:
        flow.units.join(maps[0], labels, fixed_by(node))
    return maps[0][(None,) * (len(shape_of(node)) - maps[0].ndim)] if maps else None


def _without_hindrances(flow: Flow, operands: Sequence[Operand], reason: str) -> list[Operand]:
    """Where layouts differ, gives up the labels that would only tie the others' heads together.

    Those are frozen already, or lie within a head, as rotary angles do.
    """
    layouts = _layouts(_present(labels for labels, _ in operands))
    has_heads = any(dims > {-1} for dims in layouts)
    kept = []
    for labels, shape in operands:
        if labels is not None and len(layouts) > 1:
            is_frozen = all(map(flow.units.reason, labels.unique().tolist()))
            if is_frozen or (has_heads and varying_dims(labels) == {-1}):
                flow.units.freeze(labels, reason)
                labels = None
        kept.append(Operand(labels, shape))
    return kept


def _layouts(maps: Iterable[Tensor]) -> set[frozenset[int]]:
    return {frozenset(varying_dims(labels)) for labels in maps}


def _present(maps: Iterable[Tensor | None]) -> list[Tensor]:
    return [labels for labels in maps if labels is not None]


def _heads(flow: Flow, node: Node, source: Node, inner: list[int]) -> Operand:
    reason = f"{describe(node)} multiplies it by other activations, and not head by head"
    shape = list(shape_of(source))
    for dim in inner:
        shape[dim] = 1
    return Operand(flow.coarsened(flow.labels(source), inner, reason), tuple(shape))


def _multiplied(flow: Flow, node: Node, operands: list[Operand], flops: int) -> Tensor | None:
    shapes = (getattr(each.meta.get("val"), "shape", ()) for each in node.all_input_nodes)
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        flow.freeze_inputs(node, f"the cost of {describe(node)} depends on the data")
        return None
    heads = broadcast(flow, node, operands)
    if heads is not None:
        flow.products.append((heads, flops / heads.numel()))
    return heads


def added_at(flow: Flow, node: Node) -> Tensor | None:
    """The rule for `index_add`, which puts an expert's rows back: its channels are the sum's."""
    dim, reason, operands = argument(node, 1, "dim"), f"{describe(node)} picks from it", []
    for source in (argument(node, 0, "self"), argument(node, 3, "source")):
        shape = list(shape_of(source))
        shape[dim] = 1
        operands.append(Operand(flow.coarsened(flow.labels(source), [dim], reason), tuple(shape)))
    return broadcast(flow, node, operands)


def attention(flow: Flow, node: Node) -> Tensor | None:
    """The rule for fused attention: a head is one unit across queries, keys and values."""
    query, key, value = (argument(node, *each) for each in enumerate(("query", "key", "value")))
    operands = [_heads(flow, node, query, [-2, -1])]
    for source in (key, value):
        labels, shape = _heads(flow, node, source, [-2, -1])
        if labels is not None and node.kwargs.get("enable_gqa") and labels.shape[-3] > 1:
            labels = labels.repeat_interleave(shape_of(query)[-3] // shape[-3], -3)
        operands.append(Operand(labels, shape))
    if (mask := argument(node, 3, "attn_mask")) is not None:
        operands.append(_heads(flow, node, mask, [-2, -1]))
    scores = math.prod(shape_of(node)[:-1]) * shape_of(key)[-2]
    return _multiplied(flow, node, operands, scores * (shape_of(key)[-1] + shape_of(value)[-1]))


def matrix_product(flow: Flow, node: Node) -> Tensor | None:
    """`baddbmm` has a term to add before its two factors."""
    sources = [each for each in node.args if isinstance(each, Node)]
    if any(len(shape_of(source)) < 2 for source in sources):
        flow.freeze_inputs(node, f"{describe(node)} multiplies it by a vector")
        return None
    operands = [_heads(flow, node, source, [-2, -1]) for source in sources]
    return _multiplied(flow, node, operands, math.prod(shape_of(node)) * shape_of(sources[-2])[-1])


def einsum(flow: Flow, node: Node) -> Tensor | None:
    equation, sources = argument(node, 0, "equation").replace(" ", ""), argument(node, 1, "tensors")
    given, _, result = equation.partition("->")
    terms = given.split(",")
    if len(terms) != 2 or not result or "." in equation or set(terms[0]) <= set(result):
        flow.freeze_inputs(node, f"there is no rule for {describe(node)} of {equation}")
        return None
    shared = set(result).intersection(*terms)
    operands = []
    sizes: dict[str, int] = {}
    for term, source in zip(terms, sources, strict=True):
        sizes |= dict(zip(term, shape_of(source), strict=True))
        inner = [dim for dim, letter in enumerate(term) if letter not in shared]
        labels, _ = _heads(flow, node, source, inner)
        if labels is not None:
            kept = [labels.shape[term.index(each)] if each in shared else 1 for each in result]
            order = [term.index(letter) for letter in result if letter in shared]
            labels = labels.permute(*order, *inner).reshape(kept)
        operands.append(Operand(labels, tuple(sizes[e] if e in shared else 1 for e in result)))
    return _multiplied(flow, node, operands, math.prod(sizes.values()))
