"""Automatic compression of PyTorch models.

The names in `__all__` are the public API. Sub-packages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from automl.errors import AutomlError, BudgetError, InputError

if TYPE_CHECKING:
    from automl.api.client import Client, JobStatus
    from automl.api.functions import (
        apply,
        demo,
        evaluate,
        inspect,
        load,
        profile,
        report,
        resume,
        search,
        train,
    )
    from automl.api.result import Result
    from automl.api.sweeps import SweepResult, sweep

__all__ = [
    "AutomlError",
    "BudgetError",
    "Client",
    "InputError",
    "JobStatus",
    "Result",
    "SweepResult",
    "apply",
    "demo",
    "evaluate",
    "inspect",
    "load",
    "profile",
    "report",
    "resume",
    "search",
    "sweep",
    "train",
]
_HOMES = {"Client": "client", "JobStatus": "client", "SweepResult": "sweeps", "sweep": "sweeps"}


def __getattr__(name: str) -> Any:
    # On first use, so that `automl --help` and a bare worker do not pay for the rest.
    if name not in __all__:
        raise AttributeError(f"module 'automl' has no attribute {name!r}")
    return getattr(import_module(f"automl.api.{_HOMES.get(name, 'functions')}"), name)


def __dir__() -> list[str]:
    return __all__
