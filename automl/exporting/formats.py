"""Each exported format: how it is written, and how it is run without this package."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from automl.analysis.layers import Layer
from automl.analysis.norms import fold_norms
from automl.analysis.tracing import quietly, trace
from automl.job.schema import ExportFormat, ExportSettings
from automl.space.attachments import attachments_of
from automl.task.batch import Batch, run_model, tensors_in
from automl.task.cloning import clone_model

Runner = Callable[[Any], Any]
"""Takes a batch's inputs and gives the outputs."""


@dataclass(frozen=True)
class Source:
    """A model to export. It is traced once, however many formats want the trace."""

    model: nn.Module
    layers: Sequence[Layer]
    example: Batch
    settings: ExportSettings

    @property
    def blank(self) -> Batch:
        """The example is stored in the files, so it is zeros and not the user's data."""
        return self.example.resized(self.settings.batch_size or 2).map(torch.zeros_like)

    @cached_property
    def program(self) -> ExportedProgram:
        return trace(self.model, self.blank, any_batch_size=self.settings.batch_size is None)


def _write_pt2(source: Source) -> bytes:
    buffer, program = io.BytesIO(), source.program
    with quietly():
        torch.export.save(program, buffer)
    return buffer.getvalue()


def _open_pt2(content: bytes, device: torch.device, threads: int) -> Runner:
    with quietly():
        program = torch.export.load(io.BytesIO(content))
        module = (
            program if device.type == "cpu" else move_to_device_pass(program, device)
        ).module()
    return lambda inputs: run_model(module, Batch(inputs).to(device).inputs)


def _write_onnx(source: Source) -> bytes:
    if attachments_of(source.model):
        model = clone_model(source.model)
        folded = fold_norms(model, source.layers)
        for attachment in attachments_of(model):
            attachment.prepare_onnx(model, source.model, folded)
        source = replace(source, model=model)
    program = source.program
    with quietly():
        exported = torch.onnx.export(program, opset_version=source.settings.opset, verbose=False)
    assert exported is not None
    proto = exported.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    first = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if first and dim.dim_param == first:
                dim.dim_param = "batch"
    return bytes(proto.SerializeToString())


def _open_onnx(content: bytes, device: torch.device, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    providers = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, "CUDAExecutionProvider")
    session = onnxruntime.InferenceSession(content, options, providers)
    names = [each.name for each in session.get_inputs()]

    def run(inputs: Any) -> list[Tensor]:
        arrays = [tensor.cpu().contiguous().numpy() for tensor in tensors_in(inputs)]
        results = session.run(None, dict(zip(names, arrays, strict=True)))
        return [torch.from_numpy(result) for result in results]

    return run


@dataclass(frozen=True)
class Format:
    file: str
    write: Callable[[Source], bytes]
    open: Callable[[bytes, torch.device, int], Runner]


def format_named(name: ExportFormat) -> Format:
    return {
        "pt2": Format("model.pt2", _write_pt2, _open_pt2),
        "onnx": Format("model.onnx", _write_onnx, _open_onnx),
    }[name]
