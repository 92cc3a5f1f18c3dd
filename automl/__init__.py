"""Automatic compression of PyTorch models: pruning and quantisation, searched by an agent.

The names in `__all__` are the public API, as in docs/reference/api.md. Sub-packages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from automl.errors import AutomlError, BudgetError, InputError

if TYPE_CHECKING:
    from automl.api.client import Client, JobStatus
    from automl.api.functions import (
        apply,
        compress,
        demo,
        evaluate,
        inspect,
        load,
        profile,
        report,
        resume,
        search,
        sweep,
        train,
    )
    from automl.api.result import Result, SweepResult

__all__ = [
    "AutomlError",
    "BudgetError",
    "Client",
    "InputError",
    "JobStatus",
    "Result",
    "SweepResult",
    "apply",
    "compress",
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
_MODULES = {"Client": "client", "JobStatus": "client", "Result": "result", "SweepResult": "result"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `automl --help` and Ray's workers start quickly.
    if name not in __all__:
        raise AttributeError(f"module 'automl' has no attribute {name!r}")
    return getattr(import_module(f"automl.api.{_MODULES.get(name, 'functions')}"), name)


def __dir__() -> list[str]:
    return __all__
