"""A Ray of our own on this machine: loopback only, quiet, and gone when we are."""

import logging
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from automl.environment import environment_variables
from automl.ray_private import (
    in_own_process_groups,
    loopback_address,
    without_api_server,
    without_signal_handlers,
)
from automl.signals import deferred_interrupts, uninterrupted
from automl.workers.distributed.orphan_reaper import end, is_rays, orphan_reaper

QUIET_ENVIRONMENT = {
    # Without this, Ray takes the outward address and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_worker_niceness": "0",
    # Ray's own helpers would each start a thread for every core.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # As the command line sets it.
}


@contextmanager
def embedded_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Runs Ray in this process for the length of the block."""
    with orphan_reaper(), _started(cpus, gpus):
        yield


@contextmanager
def _started(cpus: int, gpus: int) -> Iterator[None]:
    import ray

    before = set(psutil.Process().children(recursive=True))
    _ensure_token()
    try:
        with (
            # Ray forks. An interrupt in the hooks of a fork is dropped, and leaves logging locked.
            deferred_interrupts(),
            environment_variables(QUIET_ENVIRONMENT),
            loopback_address(),
            without_api_server(),
            without_signal_handlers(),
            in_own_process_groups(),
            warnings.catch_warnings(action="ignore"),
        ):
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
        yield
    finally:
        with uninterrupted():
            started = [each for each in _descendants_since(before) if is_rays(each)]
            ray.shutdown()
            end(started)
            psutil.wait_procs(started, timeout=2)


def _ensure_token() -> None:
    """Ray would make the same file, and announce it on the terminal."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return
    path = Path.home() / ".ray" / "auth_token"
    with suppress(OSError):
        path.parent.mkdir(0o700, exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secrets.token_hex(32))


def _descendants_since(before: set[psutil.Process]) -> list[psutil.Process]:
    return [each for each in psutil.Process().children(recursive=True) if each not in before]
