"""Reading and rewriting an `onnx_ir` graph, for the passes that make a file faster."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

ORT_DOMAIN = "com.microsoft"


class Editor:
    """Adds nodes to a model's graph in any order. `finish` sorts them and drops what is unused."""

    def __init__(self, model: Any) -> None:
        self.model, self.graph = model, model.graph
        self._names = (f"fast{number}" for number in count())
        self._small: dict[tuple[Any, ...], Any] = {}

    def nodes(self, *operators: str) -> Iterator[Any]:
        """The standard nodes of these types, as the graph has them now."""
        return iter([n for n in self.graph if n.op_type in operators and not n.domain])

    def add(self, operator: str, *inputs: Any, like: Any = None, **attributes: Any) -> Any:
        """A new node's result, which has the type and shape of the value `like`."""
        [result] = self.add_many(operator, 1, *inputs, **attributes)
        if like is not None:
            result.type, result.shape = like.type, like.shape
        return result

    def add_many(self, operator: str, results: int, *inputs: Any, **attributes: Any) -> list[Any]:
        from onnxscript import ir

        domain, _, operator = operator.rpartition("::")
        self.graph.opset_imports.setdefault(domain, 1)
        outputs = [ir.Value(name=next(self._names)) for _ in range(results)]
        options: dict[str, Any] = {"domain": domain, "outputs": outputs, "name": outputs[0].name}
        self.graph.append(ir.node(operator, inputs, attributes, **options))
        return outputs

    def constant(self, values: ArrayLike, dtype: Any = np.int64) -> Any:
        from onnxscript import ir

        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes() if array.size < 8 else len(self._small))
        if key not in self._small:
            tensor = ir.tensor(array, name=next(self._names))
            self._small[key] = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(self._small[key])
        return self._small[key]

    def replace(self, old: Any, new: Any) -> None:
        """Has all that reads `old` read `new`. An output of the graph keeps its name."""
        if old.is_graph_output():
            new = self.add("Identity", new, like=old)
            old.name, new.name = next(self._names), old.name
        elif new.shape is None:
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def finish(self) -> None:
        from onnx_ir.passes.common import RemoveUnusedNodesPass

        self.graph.sort()
        RemoveUnusedNodesPass()(self.model)


def made_by(value: Any, *operators: str) -> Any:
    """The node that gives the value, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in operators and not node.domain else None


def only_reader(value: Any, *operators: str) -> Any:
    """The one node that reads the value, if it is one of these standard operators."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].domain:
        return None
    return readers[0] if readers[0].op_type in operators else None


def is_float(value: Any) -> bool:
    return value.dtype is not None and value.dtype.name == "FLOAT"


def constant_of(value: Any) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: Any, name: str, default: Any = None) -> Any:
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


def sizes_of(value: Any) -> list[Any]:
    """Numbers, and names for free sizes; an unknown size equals no other. Empty if unranked."""
    sizes = () if value is None or value.shape is None else value.shape
    return [size if isinstance(size, int) else size.value or object() for size in sizes]


def set_sizes(value: Any, sizes: Sequence[Any]) -> None:
    from onnxscript import ir

    value.shape = ir.Shape([size if isinstance(size, int | str) else None for size in sizes])
