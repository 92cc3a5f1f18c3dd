"""Reading whatever was given as a policy, before the model is loaded."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from automl.errors import InputError, did_you_mean
from automl.policies.dialects.dialect import ForeignPolicy
from automl.policies.dialects.registry import DIALECTS, dialect_named
from automl.policies.ratio_list import RatioList, parse_ratio_list
from automl.runs.policy import DIALECTS_FOLDER, POLICY_FILE, PolicyFile
from automl.runs.record import require_few_containers
from automl.runs.result import FRONT_FOLDER
from automl.text import read_text

MAX_POLICY_BYTES = 64 * 2**20
"""A policy file lists every kept channel, and a log every episode."""

PolicyArgument = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]
GivenPolicy = PolicyFile | RatioList | ForeignPolicy | Literal["uniform"]

_WRITTEN_OUT = re.compile(r"\s*(?:\[|[-\d.]+%?\s*[,;]|\w+\s*=)")


def read_given_policy(given: PolicyArgument, dialect: str | None = None) -> GivenPolicy:
    """Parses a file, a run folder, a list as text or Python objects, or `uniform`."""
    kind = None if dialect is None else dialect_named(dialect)
    if isinstance(given, str) and given.lower() == "uniform":
        if kind:
            raise InputError("`uniform` is in no dialect. Leave the dialect out, or give a list.")
        return "uniform"
    if not isinstance(given, str | os.PathLike):
        return _from_objects(given, kind)
    # Unlike Path.exists, this takes a text too long to be a file's name.
    if isinstance(given, str) and _WRITTEN_OUT.match(given) and not os.path.lexists(given):
        return _parsed(given, "The policy (there is no file of that name)", kind)
    path = Path(given).expanduser()
    if path.is_dir():
        path /= f"{DIALECTS_FOLDER}/{kind.name}.txt" if kind else POLICY_FILE
    elif isinstance(given, str) and not path.exists() and did_you_mean(given, ["uniform"], 1, 0.8):
        raise InputError(f"There is no file {given}. Did you mean uniform?")
    if path.absolute().parent.name == DIALECTS_FOLDER:
        # Read as a ratio list, a run's own file could fit the slots and mean something else.
        kind = kind or DIALECTS.get(path.stem)
    policy = _parsed(read_text(path, MAX_POLICY_BYTES), str(path), kind)
    if isinstance(policy, RatioList) and path.absolute().parent.name == FRONT_FOLDER:
        return replace(policy, is_on_front=True)
    return policy


def _from_objects(given: Any, kind: type[ForeignPolicy] | None) -> GivenPolicy:
    if isinstance(given, Mapping):
        if kind is None:
            return PolicyFile.from_content(dict(given), "The policy")
        if "slots" not in given:
            return _parsed(",".join(f"{k}={v}" for k, v in given.items()), "The policy", kind)
    try:
        if kind is None:
            return RatioList([_ratio(each) for each in given])
        text = json.dumps(given, default=lambda each: each.tolist())
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"A policy is a file, `uniform` or a list of numbers: {error}.") from None
    return _parsed(text, "The policy", kind)


def _ratio(given: Any) -> float:
    if not 0 <= (ratio := float(given)) < math.inf:
        raise ValueError(f"{ratio:g} is not a number from 0 up")
    return ratio


def _parsed(text: str, origin: str, kind: type[ForeignPolicy] | None) -> GivenPolicy:
    is_policy_file = text.lstrip().startswith("{") and '"format"' in text
    require_few_containers(text, origin)
    try:
        if not is_policy_file:
            return kind.parse(text) if kind else _ratio_list(text)
        if kind:
            raise InputError("it is automl's own policy file. Leave out the dialect.")
        with suppress(json.JSONDecodeError, RecursionError):  # PolicyFile says what is wrong.
            json.loads(text, object_pairs_hook=_refuse_repeats, parse_int=str)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    return PolicyFile.parse(text, origin)


def _ratio_list(text: str) -> RatioList:
    signs = {
        r"(?i)best[ _]policy:": "a log: name its dialect, amc or haq",
        r"_(?:sparsity|step|map) ?=": "TensorFlow's settings: name the dialect tf-pruning",
        r"\[ ?\[ ?-?\d+, ?-?\d+ ?\],": "pairs of bits: name the dialect haq",
    }
    if sign := next((each for each in signs if re.search(each, text)), None):
        raise InputError(f"this is no ratio list, but looks like {signs[sign]} (--dialect).")
    return parse_ratio_list(text)


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f'"{key}" is set twice in one object. Keep one.')
