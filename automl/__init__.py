"""Automatic compression of PyTorch models.

The names in `__all__` are the public API. Sub-packages are internal.
"""

from typing import TYPE_CHECKING, Any

from automl.errors import AutomlError, BudgetError, InputError

if TYPE_CHECKING:
    from automl.api.functions import apply, demo, evaluate, inspect, load, report, search, train
    from automl.api.result import Result

__all__ = [
    "AutomlError",
    "BudgetError",
    "InputError",
    "Result",
    "apply",
    "demo",
    "evaluate",
    "inspect",
    "load",
    "report",
    "search",
    "train",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `automl --help` and a bare worker do not pay for the rest.
    if name not in __all__:
        raise AttributeError(f"module 'automl' has no attribute {name!r}")
    from automl.api import functions

    return getattr(functions, name)


def __dir__() -> list[str]:
    return __all__
