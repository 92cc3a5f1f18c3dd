"""Opens probes and exported files for timing, in the runtime that a job names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from automl.config.execution import LatencySettings
from automl.data.batch import Batch
from automl.data.typical import steps_in, unpadded
from automl.errors import InputError
from automl.export.format import Runner, Stepper
from automl.export.onnx import OnnxRunner
from automl.export.registry import format_named
from automl.latency.measure import Run, describe_machine, open_onnx
from automl.latency.onnx_probes import onnx_probe
from automl.latency.probes import Probe
from automl.latency.torch_probes import torch_probe
from automl.models.seq2seq import DECODER_IDS
from automl.runs.latency import LatencyTarget, Machine


def target_of(settings: LatencySettings) -> LatencyTarget:
    return LatencyTarget.model_validate(settings.model_dump())


def is_this_machine(machine: Machine, settings: LatencySettings) -> bool:
    """Whether times that are measured here can be compared with those of `machine`."""
    if format_named(settings.format).why_not_run() is not None:
        return False
    return machine == Machine.model_validate(describe_machine(settings.model_dump()))


def require_device(settings: LatencySettings) -> None:
    """Raises `InputError` unless this machine has the runtime and the device to time."""
    if reason := format_named(settings.format).why_not_run():
        raise InputError(f"Latency is measured on the {settings.format} file, and {reason}")
    if settings.device != "cpu" and not _has_gpu(settings.runtime):
        raise InputError(
            f"latency.device is cuda, and {settings.runtime} has no GPU on this machine. Run "
            "`automl profile` on one that has, and give its table as latency.table."
        )


def _has_gpu(runtime: str) -> bool:
    if runtime == "torch" or not torch.cuda.is_available():
        return torch.cuda.is_available()
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def calls_on(runner: Runner, batches: Sequence[Batch], device: torch.device) -> list[Run]:
    """A call on each batch, as something to time.

    A model that generates makes a whole generation. Texts are padded only to the longest of their
    batch, unless the runner needs one length.
    """

    def bound(batch: Batch) -> Run:
        inputs = batch.to(device).inputs
        call = runner.bound(inputs) if isinstance(runner, OnnxRunner) else partial(runner, inputs)
        if isinstance(runner, Stepper) and (steps := steps_in(batch)):
            call = partial(_generate, runner, inputs, steps)
        return _finished(call, device)

    try:
        for call in (calls := [bound(unpadded(each)) for each in batches]):
            call()
    except Exception:  # A file of one length refuses others, with no common error.
        return [bound(each) for each in batches]
    return calls


def _generate(runner: Stepper, inputs: Any, steps: int) -> None:
    """A whole generation of the sample's own tokens, so that no model gains by stopping early."""
    step = runner.steps(inputs)
    for tokens in inputs[DECODER_IDS][:, :steps].T:
        if (logits := step(tokens)) is not None:
            logits.argmax(1)


def open_probe(settings: LatencySettings, probe: Probe) -> Run:
    if settings.runtime == "onnxruntime":
        return open_onnx(onnx_probe(probe), settings.model_dump())
    device = torch.device(settings.device)
    return _finished(torch_probe(probe, device), device)


def _finished(work: Callable[[], object], device: torch.device) -> Run:
    @torch.inference_mode()
    def run() -> None:
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return run
