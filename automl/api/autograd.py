"""Calibration, repair and training need autograd, whatever mode the caller is in."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def with_autograd() -> Iterator[None]:
    # A caller that has not imported torch is in no mode, and need not wait for it.
    torch = sys.modules.get("torch")
    with torch.inference_mode(False) if torch else nullcontext():
        yield
