"""The errors that users see, and the hints that their messages share."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

_NO_MEMORY = re.compile(
    r"out of memory|low on memory|(can't|cannot|failed to|unable to) allocate (memory|\d)"
    r"|not enough memory|STATUS_ALLOC_FAILED|bad_alloc",
    re.IGNORECASE,
)


class AutomlError(Exception):
    """The job failed. The message names the cause and, where there is one, the fix."""

    exit_status = 1
    result: Any = None
    """The `Result` of a run that finished, but without a format or beyond its budget."""


class InputError(AutomlError, ValueError):
    """A job, file or argument cannot be used as given."""

    exit_status = 2


class BudgetError(AutomlError):
    """No policy within the bounds meets the budget, or the delivered model misses it."""

    exit_status = 3


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Most libraries' errors say so only in words."""
    if isinstance(error, AutomlError):
        return False
    # Ray's own error for a worker that it killed has this name too.
    is_named = type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)
    is_wrapped = error.__cause__ is not None and is_out_of_memory(error.__cause__)
    return is_named or is_wrapped or bool(_NO_MEMORY.search(str(error)))


def first_line(error: Exception) -> str:
    """The start of an error's message, or its kind if it has none."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def did_you_mean(written: str, known: Iterable[str], count: int = 1, cutoff: float = 0.6) -> str:
    """A suggestion of the closest known name, after a space; empty when none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(written.lower(), by_lower_case, count, cutoff)
    return f" Did you mean {' or '.join(by_lower_case[name] for name in close)}?" if close else ""


def import_extra(library: str, extra: str | None = None) -> ModuleType:
    """Imports an optional library, or raises an InputError that says how to install it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise InputError(
            f"This job needs {library}, which cannot be imported ({error}). "
            f"Run: pip install 'automl-compress[{extra or library}]'"
        ) from error
