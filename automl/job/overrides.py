"""Settings given as `key.path=value`."""

from collections.abc import Mapping
from typing import Any

from automl.errors import InputError
from automl.job import shapes
from automl.job.schema import Job
from automl.job.tidying import key_text, unknown_key_message
from automl.job.yaml_text import parse_yaml


def parse_override(override: str) -> tuple[list[str], Any]:
    """The keys from the top of the job down, and the value."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise InputError(
            f"{override!r} is not an override. Write key.path=value, such as budget.flops=0.5, "
            "with no spaces around the equals sign."
        )
    keys, annotation = split_key(key, holds_mapping=text.startswith("{"))
    is_yaml = text in ("", "null") or text.startswith(("'", '"'))
    if shapes.is_only_text(annotation) and not is_yaml:
        return keys, text  # A path may hold `#`, `:` or brackets.
    return keys, parse_yaml(text, f"The override of {key}")


def split_key(key: str, holds_mapping: bool) -> tuple[list[str], Any]:
    """The keys from the top of the job down, and the last one's annotation."""
    keys: list[str] = []
    words = key.split(".")
    annotation: Any = Job
    while words:
        fields, values = shapes.fields_of(annotation), shapes.values_of(annotation)
        if fields is not None:
            if words[0] not in fields:
                raise InputError(unknown_key_message(".".join(keys), words[0], list(fields)))
            taken, annotation = 1, fields[words[0]]
        elif values is Any or annotation is Any:
            # Keyword arguments cannot hold a dot, so there it means nesting.
            taken, annotation = 1 if "args" in keys else len(words), Any
        elif values is not None:
            ends_in_field = shapes.fields_of(values) and not holds_mapping and len(words) > 1
            taken, annotation = len(words) - bool(ends_in_field), values
        else:
            setting = ".".join(keys)
            raise InputError(f"{setting} has no keys under it. Write {setting}=VALUE.")
        keys.append(".".join(words[:taken]))
        words = words[taken:]
    return keys, annotation


def with_value(section: Any, keys: list[str], value: Any) -> Any:
    """A copy, as an alias may share the section with another."""
    if not keys:
        return value
    if hasattr(section, "model_dump"):
        section = section.model_dump()
    copy = dict(section) if isinstance(section, Mapping) else {}
    key = next((each for each in copy if key_text(each) == keys[0]), keys[0])
    copy[key] = with_value(copy.get(key), keys[1:], value)
    return copy
