"""A probe as a small ONNX file, in an export's operators. Loading it makes its weights."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from automl.latency.probes import Op, Probe
from automl.latency.sketch import Shape

_OPSET, _IR_VERSION = 18, 9
_UNARY = {"relu": "Relu", "sigmoid": "Sigmoid", "hardswish": "HardSwish", "softmax": "Softmax"}
_UNARY |= {"copy": "Neg"}
_STEP, _BLOCK = 0.01, 32


def onnx_probe(probe: Probe) -> bytes:
    graph = _Graph(is_rewritten=any(op.kernel == "dynamic" for op in probe.ops))
    names: list[str] = []
    for op in probe.ops:
        reads = [(names[each], probe.ops[each].shape) for each in op.sources]
        if op.kind == "conv" and op.kernel == "float" and probe.ops[op.sources[0]].kind == "round":
            # As in an export, or the runtime would round the layer itself.
            reads = [(graph.add("Sum", name), shape) for name, shape in reads]
        names.append(graph.operation(op, reads))
    outputs = [_value(names[each], None) for each in probe.outputs]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "probe", graph.inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())


def _value(name: str, shape: Shape | None) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


class _Graph:
    def __init__(self, *, is_rewritten: bool) -> None:
        """With `is_rewritten` it has the forms of `export/onnx_speed.py`, as int8 files do."""
        self._is_rewritten = is_rewritten
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self._weights = 0

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype=dtype), name))
        return name

    def filled(self, shape: Shape, value: float, dtype: type = np.float32) -> str:
        filling = numpy_helper.from_array(np.array([value], dtype=dtype))
        return self.add("ConstantOfShape", self.constant(shape, np.int64), value=filling)

    def reshaped(self, source: str, shape: Shape) -> str:
        return self.add("Reshape", source, self.constant(shape, np.int64))

    def operation(self, op: Op, reads: list[tuple[str, Shape]]) -> str:
        if op.kind == "input":
            self.inputs.append(_value(f"input{len(self.inputs)}", op.shape))
            return str(self.inputs[-1].name)
        (x, shape), others = reads[0], [name for name, _ in reads[1:]]
        match op.kind:
            case "linear":
                return self._linear(op, x)
            case "conv" if op.kernel == "dynamic":
                return self._on_patches(op, x)
            case "conv" | "transposed":
                return self._convolution(op, x)
            case "round":
                grid = self.constant(_STEP), self.constant(0, np.uint8)
                return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *grid), *grid)
            case "reshape":
                return self.reshaped(x, op.shape)
            case "resize":
                sizes = self.constant(op.shape, np.int64)
                return self.add("Resize", x, "", "", sizes, mode="linear")
            case "add" if self._is_rewritten and others:
                return self.add("Sum", x, *others)
            case "add" | "mul":
                return self.add(op.kind.title(), x, *others or [self.constant(0.9)])
            case "product":
                return self.add("MatMul", x, *others)
            case "attention":
                return self._attention(op, x, *others)
        return self._unary(op, x, shape)

    def _unary(self, op: Op, x: str, shape: Shape) -> str:
        match op.kind:
            case "transpose":
                return self._transposed(x, shape, math.gcd(op.depth, shape[-1]))
            case "mean":
                axes = [axis for axis, size in enumerate(shape) if size != op.shape[axis]]
                return self.add(
                    "ReduceMean", x, self.constant(axes, np.int64), noop_with_empty_axes=1
                )
            case "pool":
                window = {"kernel_shape": op.window, "strides": op.stride, "pads": op.padding * 2}
                return self.add("MaxPool", x, **window)
            case "batch_norm":
                return self.add("BatchNormalization", x, *[self.filled(shape[1:2], 0.9)] * 4)
            case "layer_norm":
                return self.add("LayerNormalization", x, *[self.filled(shape[-1:], 0.9)] * 2)
            case "gelu":
                curve = self.add("Erf", self.add("Div", x, self.constant(math.sqrt(2))))
                curve = self.add("Add", curve, self.constant(1))
                if self._is_rewritten:
                    return self.add("Mul", self.add("Mul", x, curve), self.constant(0.5))
                return self.add("Mul", x, self.add("Mul", self.constant(0.5), curve))
            case "silu":
                return self.add("Mul", x, self.add("Sigmoid", x))
            case "hardsigmoid":
                return self.add("HardSigmoid", x, alpha=1 / 6)
        return self.add(_UNARY[op.kind], x)

    def _transposed(self, x: str, shape: Shape, run: int) -> str:
        """As many values change places, in runs of this length, and the shape stays."""
        columns = shape[-1] // run if shape[-1] > run else shape[-2]
        split = (-1, columns, run) if run > 1 else (-1, columns)
        moved = self.add("Transpose", self.reshaped(x, split), perm=[1, 0, 2][: len(split)])
        return self.reshaped(moved, shape)

    def _attention(self, op: Op, queries: str, keys: str, values: str) -> str:
        scale = self.constant(0.35)
        keys = self.add("Transpose", keys, perm=[0, 1, 3, 2])
        scores = self.add("MatMul", self.add("Mul", queries, scale), self.add("Mul", keys, scale))
        if op.is_masked:
            scores = self.add("Add", scores, self.filled((op.shape[2], 1), -1))
        shares = self.add("Softmax", scores)
        if op.is_masked and not self._is_rewritten:  # A row that is masked whole gives zeros.
            shares = self.add("Where", self.add("IsNaN", shares), self.constant(0), shares)
        return self.add("MatMul", shares, values)

    def _weight(self, op: Op, shape: Shape) -> str:
        """Each has another value, or the runtime would keep them all as one."""
        self._weights += 1
        if op.kernel == "float":
            return self.filled(shape, (1 + self._weights / 1e4) / math.prod(op.weight[1:]))
        if op.kernel == "blocks":
            return self.filled(shape, self._weights % 256, np.uint8)
        codes = self.filled(shape, self._weights % 127 + 1, np.int8)
        if op.kernel == "dynamic":
            return codes
        zeros = self.constant(np.zeros(shape[0]), np.int8)
        return self.add("DequantizeLinear", codes, self._steps(shape[0]), zeros, axis=0)

    def _steps(self, count: int, factor: float = 1.0) -> str:
        return self.constant(factor * np.linspace(1e-5, 2e-5, count))

    def _linear(self, op: Op, x: str) -> str:
        outputs, inputs = op.weight
        if op.kernel == "blocks":
            block = max(math.gcd(inputs, 4 * _BLOCK), _BLOCK)
            blocks = math.ceil(inputs / block)
            weight = self._weight(op, (outputs, blocks, block))
            sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": block, "accuracy_level": 4}
            steps = self.filled((outputs, blocks), 1e-5)
            result = self.add("MatMulNBits", x, weight, steps, domain="com.microsoft", **sizes)
        elif op.kernel == "dynamic":
            levels, step, zero = (f"{part}{len(self.nodes)}" for part in ("levels", "step", "zero"))
            self.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], [levels, step, zero]))
            sums = self.add("MatMulInteger", levels, self._weight(op, (inputs, outputs)), zero)
            sums = self.add("Cast", sums, to=TensorProto.FLOAT)
            result = self.add("Mul", sums, self.add("Mul", step, self._steps(outputs)))
        else:
            weight = self._weight(op, op.weight)
            if len(op.shape) == 2:
                return self.add("Gemm", x, weight, self._bias(op), transB=1)
            result = self.add("MatMul", x, self.add("Transpose", weight, perm=[1, 0]))
        return self.add("Add", result, self._bias(op))

    def _on_patches(self, op: Op, x: str) -> str:
        (count, _, rows, columns), (outputs, channels, height, width) = op.shape, op.weight
        places = [0, 0], [rows * height, columns * width], [2, 3]
        x = self.add("Slice", x, *(self.constant(each, np.int64) for each in places))
        x = self.reshaped(x, (count, channels, rows, height, columns, width))
        x = self.add("Transpose", x, perm=[0, 2, 4, 1, 3, 5])
        x = self.reshaped(x, (count, rows, columns, -1))
        product = self._linear(op._replace(weight=(outputs, channels * height * width)), x)
        return self.add("Transpose", product, perm=[0, 3, 1, 2])

    def _bias(self, op: Op) -> str:
        ones = np.ones(op.weight[0])
        if op.kernel != "static":
            return self.constant(0.1 * ones)
        grid = self._steps(len(ones), _STEP), self.constant(0 * ones, np.int32)
        return self.add("DequantizeLinear", self.constant(ones, np.int32), *grid, axis=0)

    def _convolution(self, op: Op, x: str) -> str:
        return self.add(
            "Conv" if op.kind == "conv" else "ConvTranspose",
            x,
            self._weight(op, op.weight),
            self.constant(np.full(op.shape[1], 0.1)),
            group=op.groups,
            strides=op.stride,
            pads=op.padding * 2,
        )
