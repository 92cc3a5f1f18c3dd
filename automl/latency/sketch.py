"""The work of one forward pass, reduced to the few kinds of operation that decide its time."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from automl.analysis.counting import on_one_input
from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.layers import LAYER_OPERATIONS, Layer
from automl.data.batch import Batch
from automl.methods.cost import Plan

Shape = tuple[int, ...]

PRODUCTS = ("attention", "product")
_KINDS = {
    "add": "add radd iadd sub rsub isub masked_fill where",
    "mul": "mul rmul imul div truediv itruediv pow",
    "relu": "relu relu6 hardtanh clamp",
    "gelu": "gelu",
    "silu": "silu mish",
    "sigmoid": "sigmoid tanh exp erf elu softplus",
    "hardswish": "hardswish",
    "hardsigmoid": "hardsigmoid leaky_relu prelu",
    "softmax": "softmax log_softmax",
    "batch_norm": "batch_norm",
    "layer_norm": "layer_norm rms_norm group_norm instance_norm normalize",
    "mean": "mean sum amax adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    "pool": "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d",
    "transpose": "transpose permute movedim swapaxes",
    "attention": "scaled_dot_product_attention",
    "product": "matmul bmm mm",
    "same": "view reshape flatten unflatten squeeze unsqueeze contiguous clone detach to float "
    "type_as expand expand_as getitem get dropout",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_OPAQUE_WIDTH = 256


@dataclass(frozen=True)
class Node:
    """A layer's call or another operation, with the layer whose width and positions it follows."""

    kind: str
    """`layer`, one of `_KINDS`, or `copy` for any other that passes once over its values."""
    sources: tuple[int, ...]
    """The nodes that it reads, the largest first."""
    shape: Shape
    """Of what it reads; for a copy or a product, of what it gives; for attention, of the scores."""
    row: int
    module: str
    is_map: bool
    """Whether channels are the second axis, and not the last."""
    is_cut: bool = True
    """Whether it has the channels of that layer's output."""
    power: int = 1
    """Of the layer's positions, to which its work is proportional."""
    depth: int = 0
    """The length of a product's sums, or of the runs that a transposition keeps together."""
    is_masked: bool = False
    window: Shape = ()
    stride: Shape = ()
    padding: Shape = ()


def sketch_of(
    model: nn.Module, layers: Sequence[Layer], whole: Plan, example: Batch, typical: Batch
) -> list[Node]:
    """The nodes of a pass over one typical input, or over the example if the model needs that."""
    nodes: list[Node] = []
    with suppress(Exception):  # Models refuse a length in every possible way.
        nodes = _Sketcher(model, layers).nodes_of(typical)
    if len({node.row for node in nodes if node.kind == "layer"}) < len(layers):
        nodes = _Sketcher(model, layers).nodes_of(example)
    return nodes + _opaque_products(nodes, layers, whole)


def _opaque_products(nodes: Sequence[Node], layers: Sequence[Layer], whole: Plan) -> list[Node]:
    """Plain products in place of those that a pass does not show, such as an LSTM's."""
    names, flops = whole.layout.modules.names, whole.module_flops.copy()
    flops[[whole.layout.modules.row(each.module) for each in nodes if each.kind in PRODUCTS]] = 0
    first = next(node for node in nodes if node.kind == "layer")
    layer, width = layers[first.row], _OPAQUE_WIDTH
    if layer.kind == "linear":
        flops *= math.prod(first.shape[:-1]) * layer.calls / layer.positions
    product = partial(Node, "product", (), row=first.row, is_map=True, is_cut=False, depth=width)
    counts = np.rint(flops / width**2).astype(int).tolist()
    pairs = zip(names, counts, strict=True)
    return [product((1, 1, count, width), module=name) for name, count in pairs if count > 0]


class _Sketcher:
    def __init__(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        self._model, self._layers = model, layers
        self._rows = {id(model.get_parameter(e.weight_name)): row for row, e in enumerate(layers)}
        self._nodes: list[Node] = []
        self._made: dict[Step, int] = {}
        self._tokens: dict[int, int] = {}

    def nodes_of(self, example: Batch) -> list[Node]:
        flow, self._samples = on_one_input(partial(Dataflow.of, self._model), example)
        for step in flow.steps:
            known = [each for each in step.sources if each in self._made]
            known.sort(key=lambda each: (-each.output.numel(), -self._made[each]))
            sources = tuple(self._made[each] for each in known)
            if node := self._node(step, sources, known[0].output if known else None):
                self._made[step] = len(self._nodes)
                self._nodes.append(node)
            elif sources and step.output.is_floating_point():
                self._made[step] = sources[0]
        return self._nodes

    def _node(self, step: Step, sources: tuple[int, ...], read: Tensor | None) -> Node | None:
        module, output = step.modules[-1] if step.modules else "", step.output
        if step.operation in LAYER_OPERATIONS and id(step.arguments[1]) in self._rows:
            return self._layer(step, sources)
        if step.operation == "embedding":
            return Node("copy", (), self._shape(output), 0, module, is_map=False, is_cut=False)
        kind = _KIND_OF.get(step.operation.strip("_"), "copy")
        if kind == "same" or read is None or not output.is_floating_point() or not read.numel():
            return None
        main = self._nodes[sources[0]]
        tokens = self._tokens.get(main.row, 0)
        is_square = read.ndim > 2 and not main.is_map and read.shape[-2:] == (tokens, tokens)
        node = Node(kind, sources, self._shape(read), main.row, module, main.is_map, main.is_cut)
        node = replace(node, power=2 if is_square else 1)
        if kind in PRODUCTS:
            return self._product(step, node, tokens)
        if kind == "transpose":
            return replace(node, depth=output.shape[-1] if output.stride()[-1:] == (1,) else 1)
        if kind == "pool":
            window, extents = (
                step.options.get("kernel_size", step.options.get(1, 2)),
                read.shape[2:],
            )
            window = (window,) * len(extents) if isinstance(window, int) else tuple(window)
            if len(window) == len(extents):
                pairs = zip(extents, output.shape[2:], strict=True)
                stride = tuple(max(round(before / after), 1) for before, after in pairs)
                padding = _padding(extents, output.shape[2:], window, stride)
                return replace(node, window=window, stride=stride, padding=padding, is_map=True)
        elif kind != "copy":
            return node
        larger = output if output.numel() > read.numel() else read
        return replace(node, kind="copy", shape=self._shape(larger))

    def _layer(self, step: Step, sources: tuple[int, ...]) -> Node:
        read, row = step.arguments[0], self._rows[id(step.arguments[1])]
        layer = self._layers[row]
        self._tokens[row] = read.shape[-2] if layer.kind == "linear" and read.ndim > 2 else 0
        node = Node(
            "layer", sources[:1], self._shape(read), row, layer.name, layer.kind != "linear"
        )
        if layer.kind == "linear":
            return node
        window, module = layer.weight_shape[2:], self._model.get_submodule(layer.name)
        shape = node.shape if read.ndim > len(window) + 1 else (1, *read.shape)
        sides = [shape[2:], tuple(step.output.shape[-len(window) :])]
        before, after = reversed(sides) if layer.kind == "transposed" else sides
        stride: Any = module.stride
        padding = _padding(before, after, window, stride)
        return replace(node, shape=shape, window=window, stride=tuple(stride), padding=padding)

    def _product(self, step: Step, node: Node, tokens: int) -> Node:
        left, right = step.arguments[:2]
        rows = left.shape[-2] if left.ndim > 1 else 1
        columns = right.shape[-2] if node.kind == "attention" else step.output.shape[-1:].numel()
        heads = max(left.shape[:-2].numel() // self._samples, 1)
        power = 2 if [rows, columns, left.shape[-1]].count(tokens) > 1 else 1
        shape = (1, heads, rows, columns)
        node = replace(node, shape=shape, depth=left.shape[-1], power=power, is_map=False)
        return replace(node, is_masked=len(step.arguments) > 3)

    def _shape(self, tensor: Tensor) -> Shape:
        first, *others = tensor.shape if tensor.ndim > 1 else (1, tensor.numel())
        return (max(first // self._samples, 1), *others)


def _padding(before: Sequence[int], after: Sequence[int], window: Shape, stride: Shape) -> Shape:
    axes = zip(before, after, window, stride, strict=True)
    return tuple(min(max(math.ceil(((m - 1) * s + k - n) / 2), 0), k - 1) for n, m, k, s in axes)


def without_folded_norms(nodes: Sequence[Node], layers: Sequence[Layer]) -> list[Node]:
    """The nodes, less each batch norm that ONNX Runtime gets as a part of the layer before it."""
    kept, moved = list[Node](), list[int]()
    for node in nodes:
        before = nodes[node.sources[0]] if node.sources else node
        if node.kind == "batch_norm" and before.kind == "layer" and layers[node.row].norm:
            moved.append(moved[node.sources[0]])
        else:
            moved.append(len(kept))
            kept.append(replace(node, sources=tuple(moved[each] for each in node.sources)))
    return kept
