"""The device that work runs on, and how it computes there."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from automl.config.execution import WorkerSettings
from automl.config.schema import Job
from automl.errors import InputError
from automl.models.upcasting import held

_MOST_THREADS = 8
_WEIGHTS_SHARE = 1 / 3
"""Of a GPU's memory, which must also hold a candidate, the moments and a block's activations."""
_NO_DETERMINISTIC_KERNEL = " does not have a deterministic implementation"


def gpu_or_cpu() -> tuple[torch.device, str | None]:
    """For a process that has been given a GPU: that, or the CPU and a warning that says why."""
    if (cause := _why_no_gpu()) is None:
        return torch.device("cuda", torch.cuda.current_device()), None
    return torch.device("cpu"), (
        f"A GPU stands idle and its work runs on the CPU, as torch {torch.__version__} cannot use "
        f"it: {cause.strip().splitlines()[0].rstrip('.')}. Install a build of torch that fits the "
        "GPU and its driver, or set workers.gpus_per_worker=0."
    )


def _why_no_gpu() -> str | None:
    try:
        # `is_available` is true also of a GPU that is too old for this build's kernels.
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").add_(1).item()
    except (AssertionError, RuntimeError) as error:  # A build for the CPU asserts.
        return str(error)
    return None


def offloads(model: nn.Module, job: Job, device: torch.device) -> bool:
    """Whether the model's weights stay in host memory. Training needs them on the device."""
    workers = job.workers
    if device.type != "cuda" or job.training_steps:
        return False
    if workers.offload != "auto":
        return workers.offload
    share = 1 if workers.gpus_per_worker == "auto" else min(workers.gpus_per_worker, 1)
    weights = sum(held(each).nbytes for each in model.parameters())
    return weights > _WEIGHTS_SHARE * share * torch.cuda.mem_get_info(device)[1]


def usable_processors() -> int:
    """The processors that this process may run on, up to as many as a runtime gains from."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_THREADS)


@contextmanager
def cuda_arithmetic(settings: WorkerSettings) -> Iterator[None]:
    """Applies `workers.deterministic` and `workers.precision` to torch's kernels, for a block."""
    with ExitStack() as undo:
        if settings.precision == "float32":
            # By default, cuDNN multiplies float32 with a 10-bit mantissa.
            # After setting the newer flags, `cudnn.flags` would raise, and models call it.
            cudnn = torch.backends.cudnn
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        if settings.deterministic:
            undo.enter_context(_deterministic())
        yield


@contextmanager
def _deterministic() -> Iterator[None]:
    was_on, cudnn = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn
    only_warned, was_timing = torch.is_deterministic_algorithms_warn_only_enabled(), cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    cudnn.benchmark = False
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(_NO_DETERMINISTIC_KERNEL)
        if not found:
            raise
        raise InputError(
            f"torch has no deterministic kernel for {operation}. Set workers.deterministic=false."
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.benchmark = was_timing
