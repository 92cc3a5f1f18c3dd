"""Describes what users can depend on, as JSON. A release's description is the snapshot."""

import dataclasses
import inspect

from stored_runs import job, json_command, read_json, read_lines
from typer.main import get_command

import automl
from automl.cli.main import make_app

_SPECIAL_METHODS = ("__str__", "__repr__", "_repr_html_")


def parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """A method's parameters, or None for an attribute."""
    names = [name for name in dir(kind) if not name.startswith("_")]
    names += [name for name in _SPECIAL_METHODS if inspect.isfunction(getattr(kind, name, None))]
    if dataclasses.is_dataclass(kind):
        names += [field.name for field in dataclasses.fields(kind)]
    if kind is automl.Client:  # The only class that users make themselves.
        names.append("__init__")
    found = {name: getattr(kind, name, None) for name in sorted(names)}
    return {name: parameters(m) if inspect.isfunction(m) else None for name, m in found.items()}


def describe_name(name):
    value = getattr(automl, name)
    if not isinstance(value, type):
        return {"parameters": parameters(value)}
    if issubclass(value, Exception):
        return {"exit_status": value.exit_status, "bases": [b.__name__ for b in value.__mro__]}
    return {"members": members(value)}


def commands(command=None, name="automl"):
    command = command or get_command(make_app())
    arguments, options = [], {}
    for each in command.params:
        if each.param_type_name == "argument":
            arguments.append({"required": each.required, "many": each.nargs == -1})
        else:
            facts = {"required": each.required, "flag": each.is_flag, "default": each.default}
            options |= dict.fromkeys([*each.opts, *each.secondary_opts], facts)
    found = {name: {"arguments": arguments, "options": options}}
    for word, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            found |= commands(inner, f"{name} {word}")
    return found


def keys(content, prefix=""):
    """Every `key.path`, with `[]` for the items of a list."""
    if isinstance(content, list):
        return {path for item in content for path in keys(item, f"{prefix}[]")}
    if not isinstance(content, dict):
        return set()
    paths = {f"{prefix}.{key}".lstrip("."): value for key, value in content.items()}
    return set(paths).union(*(keys(value, path) for path, value in paths.items()))


def printed_keys(root):
    runs = [root / "finished" / name for name in ("channels", "mix")]
    printed = {
        "inspect": json_command("inspect", job(root, "mix")),
        "evaluate": json_command("evaluate", job(root, "mix")),
        "report": json_command("report", runs[0]),
        "report of several": json_command("report", *runs),
        # It prints the object that `sweep --json` does, and runs no trial.
        "report of a sweep": json_command("report", root / "stopped" / "sweep"),
    }
    return {name: sorted(keys(content)) for name, content in printed.items()}


def written_keys(run):
    names = ("result.json", "policy.json", "status.json", "model/model.json")
    written = {name: read_json(run / name) for name in names}
    written["episodes.jsonl"] = read_lines(run / "episodes.jsonl")
    return {name: sorted(keys(content)) for name, content in written.items()}
