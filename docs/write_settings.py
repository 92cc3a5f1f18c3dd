"""Writes reference/settings.md from the job's schema and its attribute docstrings.

python docs/write_settings.py
"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from automl.config.schema import Job
from automl.config.sweep import SweepOptions

PAGE = Path(__file__).parent / "reference" / "settings.md"
_OPENING = """\
# Settings

<!-- Written by docs/write_settings.py. Edit the docstrings in automl/config, and run it. -->

Every key of a [job](commands.md#job-files). On the command line, write `section.key=value`.
A key with no default is unset, as `null` makes it. [Patterns](commands.md#patterns) name layers.
"""
_FURTHER = {
    "model": "See [Models and data](inputs.md#models).",
    "data": "See [Models and data](inputs.md#data).",
    "task": "See [Tasks](tasks.md).",
    "budget": "All hold at once. A number up to 1, or `50%`, is a share of the original, and a "
    "whole number above 100 is a count. A run that misses one [fails](report.md#failures).",
    "channels": "See [Channels](methods.md#channels).",
    "depth": "See [Depth](methods.md#depth).",
    "resolution": "See [Resolution](methods.md#resolution).",
    "tokens": "See [Tokens](methods.md#tokens).",
    "rank": "See [Rank](methods.md#rank).",
    "sparsity": "In a schedule, a whole number is a step, and one with a decimal point a share of "
    "the training. See [Sparsity](methods.md#sparsity).",
    "bits": "See [Bits and codebooks](methods.md#bits-and-codebooks).",
    "latency": "See [Latency](latency.md).",
    "samples": "See [Effort and time](effort.md#what-auto-becomes).",
    "repair": "See [Calibration and repair](../internals/repair.md#kinds-of-repair).",
    "search": "An agent's unset keys have the values in their meanings. See "
    "[The search](../internals/search.md) and [Agents](../internals/agents.md).",
    "finetune": "See [Training](training.md).",
    "workers": "See [Workers](durability.md#workers) and [GPUs](gpus.md).",
    "export": "See [ONNX and `.pt2`](onnx.md) and [transformers and llama.cpp](runtimes.md).",
    "cluster": "See [Running on a cluster](cluster.md#what-is-sent).",
    "sweep": "See [Sweeps](sweeps.md).",
}
_NOUNS = {"integer": "integer", "number": "number", "string": "text", "object": "mapping"}
_BOUNDS = {
    "≥": ("minimum", "ge"),
    ">": ("exclusiveMinimum", "gt"),
    "≤": ("maximum", "le"),
    "<": ("exclusiveMaximum", "lt"),
}


class Setting(NamedTuple):
    """A row of the page."""

    key: str
    takes: str
    default: str
    meaning: str


def meanings(section: type[BaseModel]) -> dict[str, str]:
    """The attribute docstrings of the class itself. Pydantic would parse them at every import."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(section))).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def settings_of(section: type[BaseModel], prefix: str = "") -> Iterator[Setting]:
    """Its keys and those of its subsections. One that has no docstring has an empty meaning."""
    owners = [each for each in reversed(section.__mro__) if each.__module__.startswith("automl.")]
    written = {key: text for owner in owners for key, text in meanings(owner).items()}
    schemas = section.model_json_schema()["properties"]
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel) and prefix:
            yield from settings_of(type(field.default), f"{prefix}{name}.")
        elif prefix or name not in sections():
            meaning = written.get(name, "")
            yield Setting(f"{prefix}{name}", _takes(schemas[name]), _default(field), meaning)


def sections() -> dict[str, type[BaseModel]]:
    """The job's sections by name. The other keys of `sweep` are the job's own."""
    kinds = {name: field.annotation for name, field in Job.model_fields.items()}
    found = {n: k for n, k in kinds.items() if not get_args(k) and issubclass(k, BaseModel)}
    return found | {"sweep": SweepOptions}


def _takes(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", ".join(filter(None, map(_takes, schema["anyOf"])))
    if "$ref" in schema:
        name = next(n for n, kind in sections().items() if schema["$ref"].endswith(kind.__name__))
        return f"the keys of `{name}`"
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_code, schema.get("enum") or [schema["const"]]))
    if schema["type"] == "array":
        return "pair" if "prefixItems" in schema else f"list of {_takes(schema['items'])}"
    if schema["type"] == "boolean":
        return "`true`, `false`"
    bounds = [
        f"{sign} {schema[k]:g}" for sign, keys in _BOUNDS.items() for k in keys if k in schema
    ]
    if "minimum" in schema and "maximum" in schema:
        return f"{schema['minimum']:g} to {schema['maximum']:g}"
    return f"{_NOUNS.get(schema['type'], '')} {' and '.join(bounds)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, {}, []) else _code(value)


def _code(value: Any) -> str:
    """The value as YAML, whose words need no quotes."""
    return "`" + re.sub(r'"([a-z][\w-]*)"', r"\1", json.dumps(value)) + "`"


def _table(settings: Iterable[Setting]) -> str:
    rows = [f"| `{each.key}` | {' | '.join(each[1:])} |\n" for each in settings]
    return "".join(["| key | takes | default | meaning |\n|---|---|---|---|\n", *rows])


def page() -> str:
    parts = [_OPENING, _table(settings_of(Job))]
    bits = set(settings_of(sections()["bits"], "bits."))
    for name, section in sections().items():
        summary = re.sub(r"^`.*`: ", "", inspect.getdoc(section) or "")
        opening = f"{summary[0].upper()}{summary[1:]} {_FURTHER.get(name, '')}".strip()
        rows = [
            each._replace(key=each.key.removeprefix(f"{name}."))
            for each in settings_of(section, f"{name}.")
        ]
        if name == "codebook":
            shared = [each for each in rows if each._replace(key=f"bits.{each.key}") in bits]
            opening += f" As for [`bits`](#bits): {', '.join(f'`{each.key}`' for each in shared)}."
            rows = [each for each in rows if each not in shared]
        parts += [f"## `{name}`\n\n{opening}\n", _table(rows)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
