"""The `.pt2` format: a `torch.export` program, which PyTorch loads without the model's source."""

from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule

from automl.analysis.tracing import quietly
from automl.data.batch import Batch, run_model
from automl.export.format import ExportSource, Format, Runner
from automl.export.usage import Usage
from automl.models.precision import as_dtype, dtypes_of
from automl.runs.result import MODEL_FOLDER


class Pt2(Format):
    """One archive, in which quantised and masked weights are plain floats."""

    name = "pt2"
    path = "model.pt2"

    def write(self, source: ExportSource, folder: Path) -> None:
        program = source.in_own_dtypes().program
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                node.meta.pop("stack_trace", None)  # It has the model's paths and lines of source.
        with quietly(), (folder / self.path).open("wb") as file:
            torch.export.save(program, file)

    def snippet(self, usage: Usage) -> str:
        return (
            f'import torch\n\nmodel = torch.export.load("{MODEL_FOLDER}/{self.path}").module()\n'
            f"outputs = model({usage.torch_arguments})"
        )

    def why_not_run(self) -> None:
        return None

    def open(self, folder: Path, device: torch.device, threads: int) -> Runner:
        with quietly():
            program = torch.export.load(folder / self.path)
            if device.type != "cpu":
                program = move_to_device_pass(program, device)
            module = program.module()
        dtype = dtypes_of(module).usual

        def run(inputs: Any) -> Any:
            outputs = run_model(module, as_dtype(Batch(inputs).to(device).inputs, dtype))
            return as_dtype(outputs, torch.float32)

        return run
