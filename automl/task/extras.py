"""Libraries that only some jobs need."""

import importlib
from types import ModuleType

from automl.errors import InputError


def import_extra(library: str, extra: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise InputError(
            f"{extra or library}: models need {library}, which cannot be imported ({error}). "
            f"Run: pip install 'automl-compress[{extra or library}]'"
        ) from error
