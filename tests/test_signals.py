import signal
import subprocess
import sys
import time

import pytest
from building import noise
from torch import nn

import automl
from automl.signals import deferred_interrupts, sigterm_as_interrupt, uninterrupted


class Terminated(nn.Linear):
    def forward(self, x):
        signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_sigterm_interrupts_a_call_even_in_a_background_job(handlers):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with pytest.raises(KeyboardInterrupt):
        automl.apply(Terminated(4, 2), "uniform", data=noise(4), progress=False)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_programs_own_handlers_get_sigterm_but_not_while_cleaning_up(handlers):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append("as Ctrl-C"))
    with sigterm_as_interrupt():
        with uninterrupted():
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *_: heard.append("its own"))
    with sigterm_as_interrupt():
        signal.raise_signal(signal.SIGTERM)
    assert heard == ["as Ctrl-C", "its own"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_that_lands_in_a_finaliser_still_stops_the_run(handlers, number):
    class Finalised:
        def __del__(self):
            signal.raise_signal(number)

    def run():
        Finalised()
        time.sleep(30)

    with pytest.raises(KeyboardInterrupt), sigterm_as_interrupt():
        run()


def test_a_deferred_interrupt_arrives_after_the_block(handlers):
    done = []

    def run():
        with deferred_interrupts():
            signal.raise_signal(signal.SIGTERM)
            done.append("the block")
        done.append("what follows")

    with pytest.raises(KeyboardInterrupt), sigterm_as_interrupt():
        run()
    assert done == ["the block"]


TERMINATED_WHILE_FORKING = """
import os, signal
from automl.signals import sigterm_as_interrupt
from automl.workers.distributed.embedded import embedded_ray

os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))
try:
    with sigterm_as_interrupt(), embedded_ray(cpus=1, gpus=0):
        print("went on")
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.slow
def test_sigterm_while_ray_forks_its_processes_stops_the_run():
    command = [sys.executable, "-c", TERMINATED_WHILE_FORKING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")
