"""Bringing what people write to the form that the schema expects."""

import os
from collections.abc import Mapping
from typing import Any

from automl.errors import InputError
from automl.job import shapes
from automl.job.schema import Job
from automl.job.suggestions import did_you_mean
from automl.job.yaml_text import Written


def tidy(value: Any, annotation: Any, key: str = "") -> Any:
    """Refuses unknown keys and booleans for numbers, and leaves other mistakes to pydantic."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if annotation is Any:
        return plain(value)
    if isinstance(value, Mapping):
        return _tidy_mapping(value, annotation, key)
    items = shapes.items_of(annotation)
    if value is not None and shapes.is_only_list(annotation):
        value = _as_list(value, items)
    if items is not None and isinstance(value, list | tuple):
        return [tidy(item, items, f"{key}[{index}]") for index, item in enumerate(value)]
    return _tidy_scalar(value, annotation, key)


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.value if isinstance(value, Written) else value


def key_text(key: Any) -> str:
    return key.text if isinstance(key, Written) else str(key)


def _as_list(value: Any, items: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, str) and shapes.choices_of(items):
        return value.replace(",", " ").split()
    return [value]


def _tidy_mapping(mapping: Mapping[Any, Any], annotation: Any, key: str) -> Any:
    fields, values = shapes.fields_of(annotation), shapes.values_of(annotation)
    if fields is None and values is None:
        return plain(mapping)
    tidied = {}
    for written, value in mapping.items():
        name = key_text(written)
        if fields is not None and name not in fields:
            raise InputError(unknown_key_message(key, name, list(fields)))
        inner = values if fields is None else fields[name]
        is_map = shapes.fields_of(inner) is not None or shapes.values_of(inner) is not None
        if value is None and is_map and type(None) not in shapes.alternatives(inner):
            value = {}
        tidied[name] = tidy(value, inner, f"{key}.{name}" if key else name)
    return tidied


def _tidy_scalar(value: Any, annotation: Any, key: str) -> Any:
    if isinstance(value, Written) and shapes.is_only_text(annotation):
        return value.text
    value = plain(value)
    choices = shapes.choices_of(annotation)
    if isinstance(value, bool):
        if bool in shapes.alternatives(annotation) or any(each is value for each in choices):
            return value
        if choices or {int, float} & set(shapes.alternatives(annotation)):
            wanted = ["a number"] if {int, float} & set(shapes.alternatives(annotation)) else []
            options = " or ".join([*wanted, *map(str, choices)])
            raise InputError(f"{key} must be {options}, not {str(value).lower()}.")
    if isinstance(value, str):
        return next((each for each in choices if str(each).lower() == value.strip().lower()), value)
    return value


def unknown_key_message(section: str, name: str, known: list[str]) -> str:
    key = f"{section}.{name}" if section else name
    everywhere = list(shapes.dotted_keys(Job))
    if key in everywhere:
        return f"{key} is written with a dot. In a file, indent each key under its section."
    prefix = f"{section}." if section else ""
    close_here = did_you_mean(name, known).replace("mean ", f"mean {prefix}", 1)
    elsewhere = [each for each in everywhere if each.rpartition(".")[2] == name.lower()]
    if elsewhere and name.lower() not in known:
        hint = f" Did you mean {' or '.join(elsewhere)}?"
    else:
        hint = close_here or _close_elsewhere(name, everywhere)
    return f"{key} is not a setting." + (hint or f" The keys there are {', '.join(known)}.")


def _close_elsewhere(name: str, everywhere: list[str]) -> str:
    close = [
        each for each in everywhere if did_you_mean(name, [each.rpartition(".")[2]], cutoff=0.8)
    ]
    return f" Did you mean {' or '.join(close)}?" if close else ""
