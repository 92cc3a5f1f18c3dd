"""Makes an ONNX file refuse the input sizes at which its graph is not the model's.

A trace follows one path through the code, and torch records what that path assumed of the sizes
as guards. The exporter drops them, so they are written into the graph here.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import sympy
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from automl.analysis.tracing import Axis, input_nodes

REFUSAL = "the_model_was_not_exported_for_this_input_size"
"""The name of the node that fails, which runtimes put in their message."""
_ASSUMED_LEAST = 2
"""Torch takes every free size to be at least this, and records no guard for that."""
_INT64, _DOUBLE = 7, 11
"""As ONNX numbers its types."""
_ON_INTEGERS = {
    **{name: name for name in ("Add", "Mul", "Min", "Max", "Abs", "And", "Or", "Not")},
    "Equality": "Equal",
    "LessThan": "LessOrEqual",
    "StrictLessThan": "Less",
    "GreaterThan": "GreaterOrEqual",
    "StrictGreaterThan": "Greater",
    "PowByNatural": "Pow",
    "Pow": "Pow",
}
_ON_FLOATS = {
    "ToFloat": "Identity",
    "FloatTrueDiv": "Div",
    "IntTrueDiv": "Div",
    "FloatPow": "Pow",
    "TruncToInt": "Floor",  # Sizes are not negative.
    "FloorToInt": "Floor",
    "CeilToInt": "Ceil",
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}

Place = tuple[int, int]
"""An input's index, and one of its axes."""


class Guards(NamedTuple):
    """Conditions on a program's input sizes, and where each size is read."""

    conditions: list[Any]
    places: dict[sympy.Symbol, Place]

    @classmethod
    def of(cls, program: ExportedProgram) -> "Guards":
        """Call it before translating, which adds guards that only choose among torch's kernels."""
        guards, examples, shapes = cls([], {}), dict[sympy.Symbol, int](), None
        for place, size in _free_sizes(program):
            symbol, shapes = size.node.expr, size.node.shape_env
            if symbol.is_Symbol and symbol not in examples:
                examples[symbol] = size.node.hint
            else:  # ONNX does not check that sizes of one name are equal.
                symbol = sympy.Dummy(integer=True)
                guards.conditions.append(sympy.Eq(symbol, size.node.expr))
            guards.places[symbol] = place
        guards.conditions.extend(_recorded(shapes, examples) if examples else ())
        return guards

    @classmethod
    def against_size_one(cls, program: ExportedProgram, axes: Collection[Axis]) -> "Guards":
        places = {
            sympy.Dummy(integer=True): place
            for place, size in _free_sizes(program)
            if Axis(place[1], size.node.hint) in axes
        }
        return cls([size >= _ASSUMED_LEAST for size in places], places)

    def add_to(self, model: Any) -> None:
        """Makes an `onnx_ir.Model` check them. Raises ValueError if ONNX cannot express one."""
        if self.conditions:
            _require(model.graph, self.conditions, self.places)


def _free_sizes(program: ExportedProgram) -> Iterator[tuple[Place, Any]]:
    for index, node in enumerate(input_nodes(program)):
        for dim, size in enumerate(node.meta["val"].shape):
            if not isinstance(size, int) and size.node.expr.free_symbols:
                yield (index, dim), size


def _recorded(shapes: Any, examples: dict[sympy.Symbol, int]) -> Iterator[Any]:
    """A range for each size, and the guards that those ranges do not imply."""
    asserted = (each for group in shapes.deferred_runtime_asserts.values() for each in group)
    recorded = dict.fromkeys(shapes.replace(each.expr) for each in (*shapes.guards, *asserted))
    # The others are about tensors' values.
    guards = [g for g in recorded if not any(map(shapes.is_unbacked_symint, g.free_symbols))]
    ranges = {}
    for size in examples:
        known = shapes.var_to_range[size]
        own = [each for each in guards if size in each.free_symbols]
        least = max(int(known.lower), _ASSUMED_LEAST)
        while least < examples[size] and not _hold(own, examples | {size: least}):
            least += 1
        ranges[size] = ValueRanges(least, known.upper)
        if least > _ASSUMED_LEAST:
            yield size >= least
        if known.upper.is_Integer:
            yield size <= known.upper
    yield from (each for each in guards if not _is_implied(each, ranges))


def _is_implied(guard: Any, ranges: dict[sympy.Symbol, Any]) -> bool:
    # Bounds see that `w < w * h` holds only once it is `w * (1 - h) < 0`.
    forms = [guard]
    if guard.is_Relational and all(side.is_integer for side in guard.args):
        forms.append(guard.func(sympy.factor(guard.lhs - guard.rhs), 0))
    return any(bound_sympy(each, ranges).lower is sympy.true for each in forms)


def _hold(guards: Sequence[Any], sizes: dict[sympy.Symbol, int]) -> bool:
    values = {size: sympy.Integer(value) for size, value in sizes.items()}
    try:
        return all(each.xreplace(values) == sympy.true for each in guards)
    except ZeroDivisionError:
        return False


def _require(graph: Any, conditions: Sequence[Any], places: dict[sympy.Symbol, Place]) -> None:
    """Passes an input through a reshape whose shape can be looked up only if all of these hold."""
    given = next(each for each in reversed(graph.inputs) if each.uses() and each.shape.rank())
    readers, builder = list(given.uses()), _Builder(graph, places)
    holds = builder.fold("And", [builder.condition(each) for each in conditions])
    row = builder.node("Cast", builder.node("Not", holds), to=_INT64)
    same_shape = builder.constant(np.zeros((1, given.shape.rank()), np.int64))
    shape = builder.node("Gather", same_shape, row)
    shape.producer().name = f"{REFUSAL}_{len(graph)}"
    checked = builder.node("Reshape", given, shape)
    checked.type, checked.shape = given.type, given.shape
    graph.insert_before(graph[0], builder.nodes)
    for reader, index in readers:
        reader.replace_input_with(index, checked)


class _Builder:
    """Translates formulas of the inputs' sizes into nodes."""

    def __init__(self, graph: Any, places: dict[sympy.Symbol, Place]) -> None:
        self._graph, self._places = graph, places
        self._known: dict[tuple[Any, type], Any] = {}
        self._dtype: type = np.int64
        self.nodes: list[Any] = []

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        from onnxscript import ir

        name = f"size{len(self._graph) + len(self.nodes)}"
        self.nodes.append(ir.node(operator, inputs, attributes, name=name))
        self.nodes[-1].outputs[0].name = name
        return self.nodes[-1].outputs[0]

    def constant(self, values: Any) -> Any:
        from onnxscript import ir

        return self.node("Constant", value=ir.tensor(values))

    def fold(self, operator: str, values: Sequence[Any]) -> Any:
        return reduce(lambda left, right: self.node(operator, left, right), values)

    def condition(self, formula: Any) -> Any:
        """In integers where it can be, as some runtimes compute shapes in nothing else."""
        parts = list(sympy.preorder_traversal(formula))
        has_floats = any(
            type(each).__name__ in _ON_FLOATS or (each.is_Number and not each.is_Integer)
            for each in parts
        )
        self._dtype = np.float64 if has_floats else np.int64
        return self._value(formula)

    def _value(self, formula: Any) -> Any:
        if (key := (formula, self._dtype)) not in self._known:
            self._known[key] = self._translated(formula)
        return self._known[key]

    def _translated(self, formula: Any) -> Any:
        if formula.is_Number:
            return self.constant(np.array(float(formula), self._dtype))
        if formula in self._places:
            index, dim = self._places[formula]
            shape = self.node("Shape", self._graph.inputs[index], start=dim, end=dim + 1)
            size = self.node("Squeeze", shape)
            return size if self._dtype is np.int64 else self.node("Cast", size, to=_DOUBLE)
        kind, values = type(formula).__name__, [self._value(each) for each in formula.args]
        if kind == "Unequality":
            return self.node("Not", self.node("Equal", *values))
        if kind in ("Mod", "PythonMod", "FloorDiv", "CleanDiv"):
            rest = self.node("Mod", *values, fmod=int(self._dtype is np.float64))
            if kind.endswith("Mod"):
                return rest
            return self.node("Div", self.node("Sub", values[0], rest), values[1])
        if (operator := (_ON_INTEGERS | _ON_FLOATS).get(kind)) is None:
            raise ValueError(f"The model's path depends on a size through {formula}.")
        return self.fold(operator, values) if len(values) > 1 else self.node(operator, *values)
