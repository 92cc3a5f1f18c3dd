"""What went wrong on a run's workers: each error in full, and the warnings that follow."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from automl.environment import without_values
from automl.errors import AutomlError
from automl.runs.state import ERRORS_FILE
from automl.runs.storage.store import MemoryStore, StorageError, Store
from automl.runs.storage.uris import without_secrets

_MOST_BYTES = 2**20
_ACTIVITIES = {
    "calibrate": "Calibrating",
    "screen": "Scoring a candidate",
    "round": "Rounding a layer",
    "build": "Building a model",
    "draft": "Building a model",
    "tune": "Fine-tuning",
    "export": "Exporting",
    "scorefile": "Scoring an exported file",
    "baseline": "Making the baseline",
    "time": "Timing",
}


def activity(kind: str) -> str:
    """What a message calls a `Work.kind`."""
    return _ACTIVITIES.get(kind, "Scoring")


class WorkerLog:
    """Writes each failed try to the run's errors.log, and keeps warnings for its report.

    `hidden` names environment variables whose values must not be stored. Any thread may call it.
    """

    def __init__(self, store: Store | None = None, hidden: Iterable[str] = ()) -> None:
        self._store = store or MemoryStore()
        self._hidden = {name: os.environ.get(name, "") for name in hidden}
        self._lock = threading.Lock()
        self._has_errors = False
        self.warnings: list[str] = []
        self.given_up: dict[str, str] = {}
        """By kind of work: why the last piece that failed every try did so."""

    @property
    def pointer(self) -> str:
        """A sentence that says where the errors are, after a space; empty if they are nowhere."""
        if not self._has_errors or isinstance(self._store, MemoryStore):
            return ""
        return f" Each error is in {self._store.locate(ERRORS_FILE)}."

    def record(self, what: str, cause: str, details: str) -> None:
        entry = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC  {what} failed: {cause}\n{details}\n\n"
        # A run does not depend on its log. If the storage stays broken, its own writes say so.
        with self._lock, suppress(StorageError):
            whole = (self._store.read(ERRORS_FILE) or b"") + self._cleaned(entry).encode()
            self._store.write(ERRORS_FILE, whole[-_MOST_BYTES:])
            self._has_errors = True

    def give_up(self, kind: str, cause: str) -> str:
        """Notes that a piece of work will not be tried again. Returns the cause, fit to store."""
        self.given_up[kind] = self._cleaned(cause)
        return self.given_up[kind]

    def warn(self, text: str) -> None:
        """Says it now, unless it has been said, and again in the report."""
        with self._lock:
            if text not in self.warnings:
                self.warnings.append(text)
                logging.getLogger(__name__).warning(text)

    def failures(self) -> list[str]:
        """A sentence for each kind of work that was given up."""
        return [
            f"{activity(kind)} failed on every try: {cause.rstrip('.')}."
            for kind, cause in self.given_up.items()
        ]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds to an error that ends the run what failed before it, and where to read more."""
        try:
            yield
        except AutomlError as error:
            causes = zip(self.failures(), self.given_up.values(), strict=True)
            unsaid = " ".join(text for text, cause in causes if cause not in str(error))
            if note := f"{unsaid}{self.pointer}".strip():
                error.args = (f"{str(error).rstrip('.')}. {note}",)
            raise

    def _cleaned(self, text: str) -> str:
        return without_secrets(without_values(text, self._hidden))
