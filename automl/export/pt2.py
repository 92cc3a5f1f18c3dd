"""The `.pt2` format: a `torch.export` program, which PyTorch loads without the model's source."""

import operator
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule

from automl.analysis.survey import survey_of
from automl.analysis.tracing import Axis, input_nodes, quietly
from automl.config.schema import Job
from automl.data.batch import Batch, run_model
from automl.errors import InputError
from automl.export.format import ExportSource, Format, Runner
from automl.methods.cost import Cost, Plan
from automl.methods.space import Space
from automl.models.precision import as_dtype, dtypes_of
from automl.models.seq2seq import generates
from automl.runs.result import MODEL_FOLDER
from automl.task.task import Task
from automl.task.usage import Usage

# The graph is known only once it is exported. These are the most that measured ones took.
_FILE_BYTES, _STEP_BYTES, _TENSOR_BYTES = 8192, 2600, 1500
_STEPS_OF_A_SITE = 16
"""For a quantised activation."""


class Pt2(Format):
    """One archive, in which quantised and masked weights are plain floats."""

    name = "pt2"
    runs_in_torch = True
    path = "model.pt2"
    _graph_bytes: int | None = None

    def adapt(self, job: Job, task: Task) -> Job:
        if generates(task.model) and job.budget.latency and job.latency.format == self.name:
            raise InputError(
                "The speed of a model that generates is that of whole generations, and "
                f"{self.path} holds one pass with no cache. Export it as onnx."
            )
        return job

    def fit(self, job: Job, task: Task, space: Space) -> None:
        """Beside a format that is made for deploying, this one is the reference in PyTorch."""
        if job.budget.limits_exports and set(job.export.formats) == {self.name}:
            graph = survey_of(task).graph
            example = Batch(task.example.inputs).resized(job.export.batch_size or 2)
            tensors = len(task.model.state_dict()) * _TENSOR_BYTES
            self._graph_bytes = _FILE_BYTES + _STEP_BYTES * graph.steps + tensors
            self._graph_bytes += graph.constant_bytes + example.nbytes

    def cost(self, plan: Plan, cost: Cost) -> Cost:
        if self._graph_bytes is None:
            return {}
        weights = plan.weights
        floats = weights.counts @ plan.layout.float_bits[weights.rows] / 8
        added = _STEPS_OF_A_SITE * len(plan.activation_sites) + 2 * weights.is_second.sum()
        others = plan.module_bytes @ plan.module_stays + self._graph_bytes + _STEP_BYTES * added
        return {"bytes": float(floats + others)}

    def write(self, source: ExportSource, folder: Path) -> None:
        source = source.in_own_dtypes()
        program = source.program
        comparison = source.compared_with(partial(run_model, program.module()))
        _refuse_size_one(program, comparison.wrong_at_one(source.free_axes))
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


def _refuse_size_one(program: ExportedProgram, axes: Collection[Axis]) -> None:
    """Torch checks every other size that the trace depends on, and lets a size of 1 pass."""
    graph, aten = program.graph, torch.ops.aten
    with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
        for given in input_nodes(program):
            for dim, free in enumerate(given.meta["val"].shape):
                if not isinstance(free, int) and Axis(dim, free.node.hint) in axes:
                    size = graph.call_function(aten.sym_size.int, (given, dim))
                    holds = graph.call_function(operator.ge, (size, 2))
                    message = f"The model was not exported for a size of 1 along axis {dim}."
                    check = graph.call_function(aten._assert_scalar.default, (holds, message))
                    size.meta["val"], holds.meta["val"], check.meta["val"] = free, free >= 2, None
    program.graph_module.recompile()
