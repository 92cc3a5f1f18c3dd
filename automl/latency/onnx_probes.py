"""A probe as an ONNX file. Its weights are made when it is loaded, so the file is tiny."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from automl.latency.probes import Probe

_OPSET, _IR_VERSION = 18, 9


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: type) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, dtype=dtype), name))
        return name

    def filled(self, shape: tuple[int, ...], value: float, dtype: type) -> str:
        filling = numpy_helper.from_array(np.array([value], dtype=dtype))
        return self.add("ConstantOfShape", self.constant(shape, np.int64), value=filling)

    def grid(self, dtype: type) -> tuple[str, str]:
        return self.constant(0.01, np.float32), self.constant(0, dtype)

    def rounded(self, value: str) -> str:
        grid = self.grid(np.uint8)
        return self.add("DequantizeLinear", self.add("QuantizeLinear", value, *grid), *grid)


def onnx_probe(probe: Probe) -> bytes:
    graph = _Graph()
    settled = graph.rounded if probe.precision == "integer" else str
    source = settled("input")
    total = settled(_layer(graph, probe, source, 1))
    for copy in range(2, probe.copies + 1):
        total = settled(graph.add("Add", settled(_layer(graph, probe, source, copy)), total))
    inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, probe.input_shape)]
    outputs = [helper.make_tensor_value_info(total, TensorProto.FLOAT, None)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, probe.name, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())


def _layer(graph: _Graph, probe: Probe, source: str, copy: int) -> str:
    """Each copy has other weights, or the runtime would compute them all as one."""
    if probe.precision == "float":
        weight = graph.filled(probe.weight_shape, copy / 100, np.float32)
    else:
        codes = graph.filled(probe.weight_shape, copy, np.int8)
        weight = graph.add("DequantizeLinear", codes, *graph.grid(np.int8))
    if probe.kind == "linear":
        return graph.add("Gemm", source, weight, transB=1)
    return graph.add(
        "ConvTranspose" if probe.kind == "transposed" else "Conv",
        source,
        weight,
        group=probe.groups,
        strides=[probe.stride] * len(probe.padding),
        pads=[0 if probe.kind == "transposed" else each for each in probe.padding] * 2,
    )
