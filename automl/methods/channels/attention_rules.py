"""Rules for products of two activations, in which only whole heads can go.

A head is an index of a dimension that all operands and the result share. Whatever lies along the
other dimensions is made one unit with it.
"""

import math

from torch import Tensor
from torch.fx import Node

from automl.methods.channels.broadcasting import Operand, broadcast
from automl.methods.channels.flow import Flow, argument, describe, shape_of


def _heads(flow: Flow, node: Node, source: Node, inner: list[int]) -> Operand:
    reason = f"{describe(node)} multiplies it by other activations, and not head by head"
    shape = list(shape_of(source))
    for dim in inner:
        shape[dim] = 1
    return Operand(flow.coarsened(flow.labels(source), inner, reason), tuple(shape))


def _multiplied(flow: Flow, node: Node, operands: list[Operand], flops: int) -> Tensor | None:
    heads = broadcast(flow, node, operands)
    if heads is not None:
        flow.products.append((heads, flops / heads.numel()))
    return heads


def attention(flow: Flow, node: Node) -> Tensor | None:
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
