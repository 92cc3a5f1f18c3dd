"""Things to time, in no runtime's terms: one layer, one other operation, or a whole stand-in.

A stand-in has the operations, shapes and kernels of a plan's model, and none of its weights. The
runtime fuses it, lays it out and converts between its precisions as it would the exported file.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from automl.analysis.layers import Layer
from automl.latency.sketch import PRODUCTS, Node, Shape
from automl.methods.cost import Plan
from automl.models.edits import factor_shapes, splits_kernel

Kernel = Literal["float", "blocks", "static", "dynamic"]
"""Float; integer weights in blocks; and int8 with fixed ranges, or with each call's own."""

_COPIES, _COPIED_WEIGHTS, _COPIED_WORK, _COPIED_VALUES = 4, 2**20, 2**25, 2**17
_MERGE_STEPS, _MERGE_PASSES = 66, 4
"""As in an exported merge. Texts of several lengths take twice the steps."""


class Op(NamedTuple):
    """One operation of a probe. Beside a `Node`'s kinds, there are `input`, `reshape`, `resize`,
    `round` (to int8 and back), and a layer's own kinds."""

    kind: str
    sources: tuple[int, ...]
    shape: Shape
    """Of its result."""
    weight: Shape = ()
    kernel: Kernel = "float"
    groups: int = 1
    depth: int = 0
    is_masked: bool = False
    window: Shape = ()
    stride: Shape = ()
    padding: Shape = ()


@dataclass(frozen=True)
class Probe:
    """Operations in order, which are all that a time depends on."""

    ops: tuple[Op, ...]
    copies: int = 1
    """Of the thing that is timed. Several share the cost of the call and of changing layouts."""

    @property
    def name(self) -> str:
        return f"{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}.onnx"

    @property
    def outputs(self) -> list[int]:
        read = {source for op in self.ops for source in op.sources}
        return [index for index in range(len(self.ops)) if index not in read]


class Call(NamedTuple):
    """A call of a layer, or of one of its factors."""

    kind: str
    weight: Shape
    groups: int
    shape: Shape
    """Of its input."""
    stride: Shape
    padding: Shape

    @classmethod
    def of(cls, node: Node, layer: Layer, sizes: Sequence[float], share: float) -> "Call":
        """With these first two dimensions of the weight, and this share of the positions."""
        outputs, inputs = int(sizes[0]), int(sizes[1])
        weight = (outputs, inputs, *node.window)
        if layer.kind == "linear":
            rows = max(round(math.prod(node.shape[:-1]) * share), 1)
            shape: Shape = (rows, inputs) if len(node.shape) == 2 else (1, rows, inputs)
            return cls("linear", weight, 1, shape, (), ())
        # Outputs that do not divide into the layer's groups mean that whole groups have gone.
        keeps_groups = layer.kind != "depthwise" and outputs % layer.groups == 0
        groups = layer.groups if keeps_groups else layer.groups * outputs // layer.weight_shape[0]
        groups, is_transposed = math.gcd(max(groups, 1), outputs), layer.kind == "transposed"
        shape = (node.shape[0], outputs if is_transposed else inputs * groups)
        shape += _extents(node, share)
        kind = "transposed" if is_transposed else "conv"
        return cls(kind, weight, groups, shape, node.stride, node.padding)

    @property
    def result(self) -> Shape:
        if self.kind == "linear":
            return (*self.shape[:-1], self.weight[0])
        if self.kind == "conv":
            slid = _slid(self.shape, self.weight[2:], self.stride, self.padding)
            return (self.shape[0], self.weight[0], *slid)
        axes = zip(self.shape[2:], self.weight[2:], self.stride, strict=True)
        extents = ((n - 1) * s + k for n, k, s in axes)
        padded = (max(n - 2 * p, 1) for n, p in zip(extents, self.padding, strict=True))
        return (self.shape[0], self.weight[1] * self.groups, *padded)

    def factors(self, rank: int) -> tuple["Call", "Call"]:
        """A split kernel's last axis goes to the second, with its stride and padding."""
        axes, shapes = len(self.stride), factor_shapes(self.weight, rank)
        kept = axes - splits_kernel(self.weight[2:])
        first = self._replace(
            weight=shapes[0],
            stride=self.stride[:kept] + (1,) * (axes - kept),
            padding=self.padding[:kept] + (0,) * (axes - kept),
        )
        return first, self._replace(
            weight=shapes[1],
            shape=first.result,
            stride=(1,) * kept + self.stride[kept:],
            padding=(0,) * kept + self.padding[kept:],
        )


def _extents(node: Node, share: float) -> Shape:
    extents = node.shape[2:]
    scaled = [max(round(each * share ** (1 / len(extents))), 1) for each in extents]
    least = [k - 2 * p for k, p in zip(node.window, node.padding, strict=True)]
    return tuple(map(max, scaled, least)) if least and share != 1 else tuple(scaled)


def _slid(shape: Shape, window: Shape, stride: Shape, padding: Shape) -> Shape:
    axes = zip(shape[2:], window, stride, padding, strict=True)
    return tuple((n + 2 * p - k) // s + 1 for n, k, s, p in axes)


def _scaled(node: Node, width: float, share: float) -> Shape:
    """The node's shape at these shares of its layer's outputs and positions."""
    first, second, *_ = node.shape
    if node.is_map or len(node.shape) > 3:
        return (first, max(round(second * width), 1), *_extents(node, share**node.power))
    rows = max(round(math.prod(node.shape[:-1]) * share**node.power), 1)
    last = max(round(node.shape[-1] * width), 1)
    return (rows, last) if len(node.shape) == 2 else (1, rows, last)


class _Builder:
    """Joins operations where their shapes fit, and gives one an input of its own where not."""

    def __init__(self, batch_size: int) -> None:
        self.ops: list[Op] = []
        self._batch_size = batch_size
        self._rounded: dict[int, int] = {}

    def probe(self, copies: int = 1) -> Probe:
        size = self._batch_size
        ops = (op._replace(shape=(size * op.shape[0], *op.shape[1:])) for op in self.ops)
        return Probe(tuple(ops), copies)

    def add(self, op: Op) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def fitted(self, source: int | None, shape: Shape) -> int:
        if source is None or math.prod(self.ops[source].shape) != math.prod(shape):
            return self.add(Op("input", (), shape))
        is_same = self.ops[source].shape == shape
        return source if is_same else self.add(Op("reshape", (source,), shape))

    def rounded(self, source: int) -> int:
        if self.ops[source].kind != "round" and source not in self._rounded:
            self._rounded[source] = self.add(Op("round", (source,), self.ops[source].shape))
        return self._rounded.get(source, source)

    def layer(self, call: Call, kernel: Kernel, source: int | None) -> int:
        source = self.fitted(source, call.shape)
        source = self.rounded(source) if kernel == "static" else source
        op = Op(call.kind, (source,), call.result, call.weight, kernel, call.groups)
        return self.add(op._replace(stride=call.stride, padding=call.padding))

    def near(self, source: int | None, shape: Shape, stride: Shape) -> Shape:
        """The source's shape if it has these channels, and extents that a stride rounds alike."""
        given = () if source is None else self.ops[source].shape
        if not stride or len(given) != len(shape) or given[:2] != shape[:2]:
            return shape
        axes = zip(given[2:], shape[2:], stride, strict=True)
        return given if all(abs(a - b) < s and min(a, b) > s for a, b, s in axes) else shape

    def operation(self, node: Node, shape: Shape, sources: Sequence[int]) -> int:
        source, kind = sources[0] if sources else None, node.kind
        if kind in PRODUCTS:
            first, heads, rows, columns = shape
            left = (first, heads, rows, node.depth)
            is_attention = kind == "attention"
            right = (columns, node.depth) if is_attention else (node.depth, columns)
            shapes = [left, *[(first, heads, *right)] * (1 + is_attention)]
            given = [*sources, None, None, None]
            reads = tuple(self.fitted(*pair) for pair in zip(given, shapes, strict=False))
            return self.add(
                Op(kind, reads, left if is_attention else shape, is_masked=node.is_masked)
            )
        if kind == "pool":
            shape = self.near(source, shape, node.stride)
            slid = _slid(shape, node.window, node.stride, node.padding)
            op = Op(kind, (self.fitted(source, shape),), (*shape[:2], *slid), window=node.window)
            return self.add(op._replace(stride=node.stride, padding=node.padding))
        # A transposition keeps its shape here, so what follows it takes the one that it had.
        if (
            source is None
            or not _is_about(self.ops[source].shape, shape)
            or (kind != "transpose" and len(self.ops[source].shape) != len(shape))
        ):
            source = self.fitted(source, shape)
        shape, reads = self.ops[source].shape, (source,)
        if kind == "mean":
            kept = shape[:2] if node.is_map else shape[:-1]
            shape = (*kept, *[1] * (len(shape) - len(kept)))
        elif kind in ("add", "mul") and sources[1:]:
            other = self.ops[sources[1]].shape
            fits = len(other) == len(shape) and other[0] == shape[0]
            fits = fits and all(a in (1, b) for a, b in zip(other, shape, strict=True))
            reads += (sources[1] if fits else self.fitted(sources[1], shape),)
        return self.add(Op(kind, reads, shape, depth=node.depth))


def _is_about(given: Shape, wanted: Shape) -> bool:
    """Whether they differ only as rounding a scaled shape, or a class token, makes them."""
    return math.isclose(math.prod(given), math.prod(wanted), rel_tol=0.3)


def layer_probe(call: Call, kernel: Kernel, batch_size: int) -> Probe:
    """The copies of a convolution share an input and a sum, which is converted only once."""
    weights, builder = math.prod(call.weight), _Builder(batch_size)
    work = weights * batch_size * math.prod(call.result) // call.weight[0]
    copies = max(min(_COPIES, _COPIED_WEIGHTS // weights, _COPIED_WORK // work), 1)
    if call.kind == "linear":
        for _ in range(copies):
            builder.layer(call, kernel, None)
        return builder.probe(copies)
    settled = builder.rounded if kernel == "static" else int
    source = builder.fitted(None, call.shape)
    total = settled(builder.layer(call, kernel, source))
    for _ in range(copies - 1):
        sources = (settled(builder.layer(call, kernel, source)), total)
        total = settled(builder.add(Op("add", sources, call.result)))
    return builder.probe(copies)


def operation_probe(node: Node, batch_size: int) -> Probe:
    builder, values = _Builder(batch_size), batch_size * math.prod(node.shape)
    copies = max(min(2 * _COPIES, _COPIED_VALUES // values), 1)
    for _ in range(copies):
        count = 0 if node.kind in PRODUCTS else len(node.sources[:2])
        builder.operation(
            node, node.shape, [builder.fitted(None, node.shape) for _ in range(count)]
        )
    return builder.probe(copies)


def conversion_probe(shape: Shape, batch_size: int) -> Probe:
    """To int8 and back."""
    builder = _Builder(batch_size)
    builder.rounded(builder.fitted(None, shape))
    return builder.probe()


def merge_probes(shape: Shape, batch_size: int, *, is_padded: bool) -> tuple[Probe, Probe]:
    """A merge of tokens, in two parts: its many small steps, and its passes over the tokens."""
    small, large = _Builder(1), _Builder(batch_size)
    value = small.fitted(None, (1, 1))
    for _ in range(_MERGE_STEPS * (1 + is_padded)):
        value = small.add(Op("copy", (value,), (1, 1)))
    value = large.fitted(None, shape)
    for _ in range(_MERGE_PASSES):
        value = large.add(Op("copy", (value,), shape))
    return small.probe(), large.probe()


def stand_in(
    nodes: Sequence[Node],
    layers: Sequence[Layer],
    plan: Plan,
    kernels: Sequence[Kernel],
    batch_size: int,
) -> Probe:
    """The plan's model. As in an export, a static convolution's result, and its residual sum, are
    held in int8 after any ReLU."""
    builder, values, due = _Builder(batch_size), list[int | None](), set[int]()

    def read(value: int) -> int:
        return builder.rounded(value) if value in due else value

    for node in nodes:
        layer, kernel = layers[node.row], kernels[node.row]
        given = [each for source in node.sources if (each := values[source]) is not None]
        is_idle = node.kind == "add" and len(set(given)) < len(set(node.sources))
        if is_idle or not plan.module_stays[plan.layout.modules.row(node.module)]:
            values.append(given[0] if given else None)
            continue
        sizes, share = plan.sizes[node.row], plan.positions[node.row] / layer.positions
        is_due = bool(given) and given[0] in due
        if node.kind == "layer":
            value, call = read(given[0]) if given else None, Call.of(node, layer, sizes, share)
            if not node.sources and node.is_map and share != 1:  # The file takes the full size.
                whole = builder.fitted(None, Call.of(node, layer, sizes, 1).shape)
                value = builder.add(Op("resize", (whole,), call.shape))
            call = call._replace(shape=builder.near(value, call.shape, call.stride))
            for part in call.factors(rank) if (rank := int(plan.ranks[node.row])) else [call]:
                value = builder.layer(part, kernel, value)
            is_due = kernel == "static" and layer.kind != "linear"
        else:
            width = sizes[layer.output_dim] / layer.weight_shape[layer.output_dim]
            if node.kind == "add" and len(given) > 1 and (is_due := is_due and layer.residual):
                given = list(map(builder.rounded, given))
            elif not (is_due and node.kind in ("relu", "batch_norm")):
                given, is_due = list(map(read, given)), is_due and node.kind == "pool"
            shape = _scaled(node, width if node.is_cut else 1.0, share)
            value = builder.operation(node, shape, given)
        assert value is not None
        values.append(value)
        due.update([value] if is_due else [])
    return builder.probe()
