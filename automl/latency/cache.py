"""The times that this machine has measured before, so that no run measures them again."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from automl.errors import AutomlError
from automl.latency.measure import describe_machine
from automl.runs.latency import Milliseconds
from automl.runs.storage.local import LocalStore
from automl.runs.storage.locations import cache_folder

_VERSION = 2
"""To be raised when a probe of the same name comes to mean other work."""


class TimeCache:
    """Milliseconds by probe, in one file for each processor, runtime, threads and batch size.

    A file is replaced whole. One that is damaged, or that another run overwrites, costs only time.
    """

    def __init__(self, target: Mapping[str, Any]) -> None:
        key = json.dumps([_VERSION, dict(target), describe_machine(target)], sort_keys=True)
        self._name = f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
        self._store = LocalStore(cache_folder() / "latency")

    def read(self) -> dict[str, float]:
        with suppress(AutomlError, ValueError):
            content = self._store.read(self._name) or b"{}"
            return TypeAdapter(dict[str, Milliseconds]).validate_json(content)
        return {}

    def add(self, times: Mapping[str, float]) -> None:
        with suppress(AutomlError):
            self._store.write(self._name, json.dumps({**self.read(), **times}).encode())
