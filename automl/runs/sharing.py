"""Keeps the maker's paths and secrets out of what is meant for others: `model/` and reports."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from automl.config.inputs import is_uri, split_callable, split_library
from automl.runs.migrations import FORMAT
from automl.runs.model_card import CARD_FILE, SOURCE_FILE, ModelCard
from automl.runs.result import MODEL_FOLDER

_NAME = r"""[^\s/\\'"`,;:()<>]+"""
_PATH = re.compile(
    rf"(?<![\w./:<-])(?:file://)?(?P<top>~|/{_NAME}|[A-Za-z]:)"
    rf"(?:[/\\]+{_NAME}(?: {_NAME}){{0,2}}(?=[/\\]))*[/\\]+(?P<name>{_NAME})"
)
_HOMES = ("/home", "/Users")
_SECRET_KEY = re.compile(
    r"(^|[_-])((api)?key|token|secret|pass(word|wd)?|pwd|auth(orization)?|credentials?)$", re.I
)
_SECRET_VALUE = re.compile(r"[A-Za-z0-9]{20}|[0-9a-f-]{32}|://")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_PRIVATE_CONFIG_KEYS = ("token", "use_auth_token", "hf_token", "name_or_path", "_name_or_path")


def shared_text(text: str) -> str:
    """The text with each file named without its folders, and with no token of the hub."""

    def name(path: re.Match[str]) -> str:
        # A class may be called /people/person.
        top = path["top"]
        is_real = not top.startswith("/") or top in _HOMES or os.path.isdir(top)  # noqa: PTH112
        is_home = Path(path[0]).parent.as_posix() in _HOMES or Path(path[0]) == Path.home()
        return "~" if is_home else path["name"] if is_real else path[0]

    return _HUB_TOKEN.sub("hf_...", _PATH.sub(name, text))


def shared_config(config: Any) -> Any:
    """A library's settings, without those that say where it was loaded from, or as whom."""
    if not isinstance(config, Mapping):
        return config
    return {
        key: shared_config(value)
        for key, value in config.items()
        if not (isinstance(value, str) and (key in _PRIVATE_CONFIG_KEYS or _is_private(value)))
    }


def _is_private(value: str) -> bool:
    """Whether it is a path or a token, and not a template or a prompt that holds one."""
    return bool(_PATH.match(value) or _HUB_TOKEN.match(value)) and shared_text(value) != value


def shared_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files of a tokenizer, a processor or a model, with `shared_config` for each config."""
    shared = dict(files)
    for name in filter(re.compile(r".*config[^/]*\.json").fullmatch, files):
        if (kept := shared_config(config := json.loads(files[name]))) != config:
            shared[name] = f"{json.dumps(kept, indent=2)}\n".encode()
    return shared


def shared_card(card: ModelCard) -> ModelCard:
    """The card with its source's name alone, and without the arguments that may be private."""
    source = card.source
    if not split_library(source) or shared_text(source) != source:
        where, name = split_callable(source.partition("://")[2] or source) or (source, "")
        file = re.split(r"[/\\]", where.partition("?")[0].rstrip("/"))[-1]
        name = name or (source.rpartition(":")[2] if is_uri(source) and ".py?" in source else "")
        source = f"{file}:{name}" if name else file
    withheld = [key for key, value in card.args.items() if _may_be_private(key, value)]
    changes = {
        "format": FORMAT,
        "source": source,
        "args": _without_private(card.args),
        "withheld": tuple(dict.fromkeys([*card.withheld, *withheld])),
        "preprocessing": shared_config(card.preprocessing),
        "transformers": shared_config(card.transformers),
    }
    return card.model_copy(update=changes)


def _may_be_private(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        inner = any(_may_be_private(str(name), each) for name, each in value.items())
        return inner or bool(_SECRET_KEY.search(key))
    if isinstance(value, list | tuple):
        return any(_may_be_private(key, each) for each in value)
    return isinstance(value, str) and bool(
        _SECRET_KEY.search(key)
        or _SECRET_VALUE.search(value)
        or value.startswith(("/", "..", "~"))
        or shared_text(value) != value
    )


def _without_private(args: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_private(value) if isinstance(value, Mapping) else value
        for key, value in args.items()
        if not _may_be_private(str(key), {} if isinstance(value, Mapping) else value)
    }


def card_files(card: ModelCard) -> dict[str, bytes]:
    """By their paths in a run: the card to share, and the whole one where loading needs it."""
    shared = shared_card(card)
    is_enough = card.transformers or (shared.source, shared.args) == (card.source, card.args)
    private = {} if is_enough else {SOURCE_FILE: card.dump()}
    return {f"{MODEL_FOLDER}/{CARD_FILE}": shared.dump(), **private}
