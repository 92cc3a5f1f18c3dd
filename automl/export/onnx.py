"""The ONNX format, run by ONNX Runtime where that is installed."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from automl.analysis.norms import fold_norms
from automl.analysis.survey import survey_of
from automl.config.schema import Job
from automl.data.batch import Batch, tensors_in
from automl.data.typical import steps_in
from automl.export.format import ExportSource, Format, Runner
from automl.export.loader_files import generating_snippet
from automl.export.onnx_graph import onnx_graph, save_graph
from automl.export.onnx_guards import Guards
from automl.export.onnx_kernels import use_kernels, uses_n_bit
from automl.export.onnx_seq2seq import (
    DECODER,
    ENCODER,
    FOLDER,
    Seq2SeqRunner,
    require_same_steps,
    write_seq2seq,
)
from automl.export.onnx_size import OnnxSize
from automl.export.onnx_speed import speed_up
from automl.export.token_outputs import own_outputs
from automl.methods.cost import Cost, Plan
from automl.methods.method import Slot
from automl.methods.quantisation.onnx_ops import Widened, stand_in
from automl.methods.resolution.method import Resolution
from automl.methods.space import Space
from automl.models.attachments import attachments_of
from automl.models.cloning import share_model
from automl.models.pooling import EMBEDDING, pooling_of
from automl.models.precision import Dtypes, as_dtype, dtype_name, dtypes_of, widen
from automl.models.seq2seq import attends_in_decoder, generates
from automl.runs.result import MODEL_FOLDER
from automl.task.task import Task
from automl.task.usage import Usage

_OWN_INPUT_TYPES = (torch.float16, torch.float64)
"""NumPy has no bfloat16, so the file of such a model takes float32."""


class Onnx(Format):
    """An ONNX file that computes in float32 or in integers, and stores each weight compactly."""

    name = "onnx"
    path = "model.onnx"
    _size: OnnxSize | None = None
    _fill_the_cache: frozenset[str] = frozenset()
    """The layers of a generating model's attention that write into its decoder's cache."""

    def fit(self, job: Job, task: Task, space: Space) -> None:
        if job.budget.limits_exports:
            self._size = OnnxSize(job, task.model, survey_of(task).graph, space)
        if _is_seq2seq(task.model, task.example):
            self._fill_the_cache = frozenset(attends_in_decoder(task.model))

    def why_whole(self, slot: Slot) -> str | None:
        if slot.removes and not self._fill_the_cache.isdisjoint(slot.layers):
            return "optimum's decoder expects a cache for the attention of every layer"
        if self._fill_the_cache and slot.method == Resolution.name:
            return "optimum's encoder takes its input at the model's own size"
        return None

    def path_among(self, files: Collection[str]) -> str:
        return FOLDER if ENCODER in files else self.path

    def holds(self, slot: Slot) -> NDArray[np.bool_]:
        """Any width fits into the next of 2, 4 and 8 bits, but would waste some of a budget."""
        if self._size and slot.rounds:
            is_weight = not slot.name.endswith(":input")
            if is_weight and (fitting := np.isin(slot.values, self._size.widths(slot.name))).any():
                return fitting
        return super().holds(slot)

    def cost(self, plan: Plan, cost: Cost) -> Cost:
        return {"bytes": self._size(plan, cost)} if self._size else {}

    def write(self, source: ExportSource, folder: Path) -> None:
        lowered = self._lowered(source)
        if _is_seq2seq(source.model, source.example):
            return self._write_seq2seq(source, lowered, folder)
        if lowered.traced.free:
            try:
                return self._write(source, lowered, folder)
            except Exception:  # Some operators, such as adaptive pooling, need fixed sizes.
                fixed = source.settings.model_copy(update={"free_axes": False})
                lowered = replace(lowered, settings=fixed)
        return self._write(source, lowered, folder)

    def _write_seq2seq(self, source: ExportSource, lowered: ExportSource, folder: Path) -> None:
        write_seq2seq(lowered.model, source.example, source.settings, _rewrite(source), folder)
        if self.why_not_run() is None:
            runner = self.open(folder, torch.device("cpu"), torch.get_num_threads())
            assert isinstance(runner, Seq2SeqRunner)
            sample = source.example.resized(source.settings.batch_size or 1)
            require_same_steps(runner, source.model, sample)

    def _write(self, source: ExportSource, lowered: ExportSource, folder: Path) -> None:
        """Writes a file that is right at each size that it takes, or raises."""
        program, free = lowered.program, lowered.traced.free
        guards = Guards.of(program)
        graph = onnx_graph(program, source.settings.opset, _rewrite(source))
        guards.add_to(graph)
        save_graph(graph, folder / self.path)
        unproven = list(free)
        if self.why_not_run() is None:
            run = self.open(folder, torch.device("cpu"), torch.get_num_threads())
            comparison = source.compared_with(run)
            if not all(comparison.agrees(axis, size) for axis in free for size in free[axis]):
                raise ValueError("The file's outputs differ from the model's.")
            unproven = comparison.wrong_at_one(lowered.free_axes)
            del run, comparison
        if unproven:
            Guards.against_size_one(program, unproven).add_to(graph)
            save_graph(graph, folder / self.path)

    def _lowered(self, source: ExportSource) -> ExportSource:
        """A copy of the model that traces to ONNX's own operators for what is attached to it."""
        dtypes = dtypes_of(source.model)
        if not attachments_of(source.model) and dtypes == Dtypes():
            return source
        model = share_model(source.model)
        factors = fold_norms(model, source.layers) if attachments_of(model) else {}
        for attachment in attachments_of(model):
            attachment.lower(self.name, model, source.model, factors)
        use_kernels(model, n_bit=_allows_ort_operators(source))
        _keep_half_weights(model, dtypes)
        example = source.example
        if dtypes.usual in _OWN_INPUT_TYPES:
            example = Batch(as_dtype(example.inputs, dtypes.usual))
            model.register_forward_pre_hook(_in_float32, with_kwargs=True, prepend=True)
        return replace(source, model=model, example=example)

    def snippet(self, usage: Usage) -> str:
        if _is_seq2seq(usage.model, usage.example):
            return generating_snippet(usage)
        dtype, array = dtypes_of(usage.model).usual, "x"
        if dtype in _OWN_INPUT_TYPES and usage.takes_floats:
            array = f"x.astype(np.{dtype_name(dtype)}) if x.dtype.kind == 'f' else x"
        given = "inputs.values()" if usage.takes_keywords else "inputs"
        feed = f"{{each.name: {array} for each, x in zip(session.get_inputs(), {given})}}"
        wanted = f'["{EMBEDDING}"]' if pooling_of(usage.model) else "None"
        return (
            "import onnxruntime\n\n"
            f'session = onnxruntime.InferenceSession("{MODEL_FOLDER}/{self.path}")\n'
            f"outputs = session.run({wanted}, {'inputs' if usage.has_tokenizer else feed})"
        )

    def why_not_run(self) -> str | None:
        if find_spec("onnxruntime") is None:
            return (
                "ONNX Runtime is not installed. Run: pip install onnxruntime (or onnxruntime-gpu)"
            )
        return None

    def open(self, folder: Path, device: torch.device, threads: int) -> Runner:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # An idle session would otherwise spin on the cores that other work needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers, on_gpu = ["CPUExecutionProvider"], "CUDAExecutionProvider"
        if device.type == "cuda" and on_gpu in onnxruntime.get_available_providers():
            providers.insert(0, on_gpu)
        session = partial(onnxruntime.InferenceSession, sess_options=options, providers=providers)
        if (folder / ENCODER).exists():
            return Seq2SeqRunner(session(folder / ENCODER), session(folder / DECODER))
        return OnnxRunner(session(folder / self.path))


class OnnxRunner:
    """A session of ONNX Runtime that takes and gives tensors."""

    def __init__(self, session: Any) -> None:
        self._session, self._names = session, [each.name for each in session.get_inputs()]
        types = [each.type for each in session.get_inputs()]
        floats = {"tensor(float16)": torch.float16, "tensor(double)": torch.float64}
        self._dtype = next((floats[each] for each in types if each in floats), torch.float32)
        self._wanted = own_outputs([each.name for each in session.get_outputs()])

    def __call__(self, inputs: Any) -> list[Tensor]:
        return [torch.from_numpy(result) for result in self.bound(inputs)()]

    def bound(self, inputs: Any) -> Callable[[], Any]:
        """A call on these inputs that does only the runtime's own work."""
        if isinstance(inputs, dict) and set(self._names) <= inputs.keys():
            inputs = [inputs[name] for name in self._names]
        tensors = as_dtype(tensors_in(inputs), self._dtype)
        arrays = [tensor.cpu().contiguous().numpy() for tensor in tensors]
        return partial(self._session.run, self._wanted, dict(zip(self._names, arrays, strict=True)))


def _is_seq2seq(model: nn.Module, example: Batch) -> bool:
    return generates(model) and steps_in(example) is not None


def _rewrite(source: ExportSource) -> Callable[[Any], None] | None:
    # A file in float is not worth tying to ONNX Runtime, unless the job says so.
    is_worth = source.settings.ort_operators is True or bool(attachments_of(source.model))
    rewrite = partial(speed_up, ort_operators=is_worth and _allows_ort_operators(source))
    return None if source.is_plain else rewrite


def _allows_ort_operators(source: ExportSource) -> bool:
    """A symmetric model is meant for TensorRT, which has none of ONNX Runtime's own operators."""
    is_symmetric = any(getattr(each, "symmetric", False) for each in attachments_of(source.model))
    is_ruled_out = is_symmetric and source.settings.ort_operators == "auto"
    return not is_ruled_out and uses_n_bit(source.model, source.settings)


def _keep_half_weights(model: nn.Module, dtypes: Dtypes) -> None:
    """Stores matrices in their own half precision, which the runtime widens when it loads them."""
    for name, weight in list(model.named_parameters()):
        stored = dtypes.stored(name, weight.detach())
        # One with a batch norm folded into it no longer fits that type.
        if weight.ndim > 1 and stored.element_size() == 2 and torch.equal(stored.float(), weight):
            stand_in(model, weight, Widened(), stored)
    widen(model)


def _in_float32(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return as_dtype((args, kwargs), torch.float32)
