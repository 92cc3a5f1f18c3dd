"""The work of making the baseline: the original's file, quantised by ONNX Runtime itself."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch

from automl.analysis.layers import Layer
from automl.analysis.tracing import quietly
from automl.data.batch import Batch, tensors_in
from automl.export.onnx import Onnx
from automl.export.registry import Files
from automl.models.precision import Dtypes, dtypes_of
from automl.runs.artifacts import Artifact
from automl.runs.result import Quantiser
from automl.runs.work_results import Exported
from automl.workers.evaluator import Evaluator
from automl.workers.work import Work

_CALIBRATION_SAMPLES = 32
_LARGE_SAMPLE = 2**21
"""Bytes. Calibration holds all of a batch's activations, but some files take no batch of one."""


def quantiser_for(layers: Sequence[Layer]) -> Quantiser:
    """The one that ONNX Runtime recommends: static if convolutions do most of the work."""
    work = [math.prod(each.weight_shape) * each.positions for each in layers]
    convolved = sum(own for each, own in zip(layers, work, strict=True) if each.weight_shape[2:])
    return "quantize_static" if 2 * convolved > sum(work) else "quantize_dynamic"


@dataclass(frozen=True)
class QuantiseOriginal(Work[Exported]):
    """Quantises the original's ONNX files per channel, as a user would in five lines."""

    kind = "baseline"
    result_type = Exported
    uses_device = False
    quantiser: Quantiser
    original: Files

    def key_parts(self) -> list[Any]:
        return [self.quantiser, *self.original.values()]

    def run(self, evaluator: Evaluator) -> Exported:
        try:
            with TemporaryDirectory(prefix="automl-") as folder, _without_logs():
                files = {
                    name: Artifact.of(self._quantised(evaluator, file, Path(folder, Onnx.path)))
                    for name, file in self.original.items()
                }
        except Exception as error:  # The run does not depend on it, whatever went wrong.
            return Exported(flops=None, failures={Onnx.name: type(error).__name__})
        return Exported(flops=None, failures={}, paths={Onnx.name: tuple(files)}, files=files)

    def _quantised(self, evaluator: Evaluator, file: Artifact, path: Path) -> bytes:
        import onnx
        from onnxruntime import quantization as ort

        is_static, content = self.quantiser == "quantize_static", file.read()
        # It folds batch norms and widens half-precision weights, but takes seconds.
        if is_static or dtypes_of(evaluator.original) != Dtypes():
            path.write_bytes(content)
            ort.quant_pre_process(path, path, skip_symbolic_shape=True)
            content = path.read_bytes()
        model = onnx.load_from_string(content)
        del content, model.graph.value_info[:]  # It infers its own shapes, and refuses others.
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT, "MatMulConstBOnly": True}
        options["EnableSubgraph"] = True  # A decoder with a cache has its layers in two branches.
        settings: dict[str, Any] = {"per_channel": True, "extra_options": options}
        if is_static:
            feeds = _feeds(evaluator, model.graph.input)
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            onnx.save(model, path)
            ort.quantize_static(
                path, path, reader, activation_type=ort.QuantType.QUInt8, **settings
            )
        else:
            # Convolutions are faster in float than with a range for each call.
            kinds = ["MatMul", "Attention", "Gather", "LSTM"]
            ort.quantize_dynamic(model, path, op_types_to_quantize=kinds, **settings)
        return path.read_bytes()


def _feeds(evaluator: Evaluator, inputs: Sequence[Any]) -> Iterator[dict[str, Any]]:
    from onnx.helper import tensor_dtype_to_np_dtype

    samples = Batch(evaluator.calibration.slice(0, _CALIBRATION_SAMPLES).inputs)
    is_large = samples.slice(0, 1).nbytes > _LARGE_SAMPLE
    size = evaluator.workload.job.export.batch_size or (1 if is_large else 2)
    for batch in samples.to(torch.device("cpu")).chunks(size):
        arrays = (each.contiguous().numpy() for each in tensors_in(batch.resized(size).inputs))
        yield {
            each.name: array.astype(tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type))
            for each, array in zip(inputs, arrays, strict=True)
        }


@contextmanager
def _without_logs() -> Iterator[None]:
    """The quantiser logs to the root, which gives a program that has no handler one for good."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with quietly():
            yield
    finally:
        logging.root.removeHandler(handler)
