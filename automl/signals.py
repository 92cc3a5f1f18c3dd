"""The signals that stop a run: Ctrl-C, and SIGTERM, with which a scheduler stops a process."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_Handler = Callable[[int, FrameType | None], object] | signal.Handlers
_REPEAT_SECONDS = 0.05


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM do what Ctrl-C does, unless the program has its own use for it."""
    is_free = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    with _handled(signal.SIGTERM, _interrupt), _lost_interrupts_repeated():
        yield


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Holds both signals back to the end of the block, whose code would not survive them."""
    held: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)

    try:
        with _handled(signal.SIGINT, hold), _handled(signal.SIGTERM, hold):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignores both signals, so that a second one does not cut the cleaning up short."""
    with _handled(signal.SIGINT, signal.SIG_IGN), _handled(signal.SIGTERM, signal.SIG_IGN):
        yield


def _interrupt(number: int, frame: FrameType | None) -> None:
    # Ray Tune has a handler of its own for Ctrl-C, and a shell's background job has none.
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)


@contextmanager
def _lost_interrupts_repeated() -> Iterator[None]:
    """Python drops an interrupt that lands in a finaliser, and the run would go on."""
    before, timers = sys.unraisablehook, list[threading.Timer]()

    def hook(lost: "sys.UnraisableHookArgs") -> None:
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            return before(lost)
        # Sent at once, it would land in this hook and be dropped again.
        timers.append(threading.Timer(_REPEAT_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)))
        return timers[-1].start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = before
        for timer in timers:
            timer.join()


@contextmanager
def _handled(number: signal.Signals, handler: _Handler) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # No other gets signals.
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)
