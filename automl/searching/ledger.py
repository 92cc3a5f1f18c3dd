"""A pool that remembers: work that is finished is never done again, even by a later process."""

import threading
from concurrent.futures import Future
from typing import Any, cast

from automl.evaluation.products import Product
from automl.evaluation.work import P, Pool, Work
from automl.records.identity import WORK_FOLDER
from automl.records.record import Record
from automl.storage.journal import Journal
from automl.storage.store import Store

_FILES = f"{WORK_FOLDER}/files"


class _Entry(Record):
    key: str
    product: dict[str, Any]
    files: tuple[str, ...]


class Ledger:
    def __init__(self, pool: Pool, store: Store) -> None:
        self.pool, self._store = pool, store
        self._journal = Journal(store, f"{WORK_FOLDER}/ledger")
        entries = [
            _Entry.parse(line, f"{store.location}'s ledger") for line in self._journal.read()
        ]
        self._entries = {entry.key: entry for entry in entries}
        self._running: dict[str, Future[Any]] = {}
        self._lock = threading.Lock()

    def share(self, study: bytes) -> None:
        self.pool.share(study)

    def submit(self, work: Work[P]) -> Future[P]:
        key, future = work.key(), Future[P]()
        with self._lock:
            if key in self._running:
                return self._running[key]
            if (product := self._recall(key, work.product)) is not None:
                future.set_result(cast(P, product))
                return future
            self._running[key] = future
        self.pool.submit(work).add_done_callback(lambda done: self._settle(key, done, future))
        return future

    def discard_files(self) -> None:
        """Frees the space of a finished run's statistics and candidates."""
        for name in self._store.names(_FILES):
            self._store.delete(name)
        self._journal.merge()

    def _recall(self, key: str, kind: type[Product]) -> Product | None:
        if key not in self._entries:
            return None
        entry = self._entries[key]
        files = {name: self._store.read(f"{_FILES}/{key}.{name}") for name in entry.files}
        if None in files.values():
            return None
        return kind.model_validate({**entry.product, "files": files})

    def _settle(self, key: str, done: Future[P], future: Future[P]) -> None:
        try:
            product = done.result()
            with self._lock:
                self._record(key, product)
                del self._running[key]
        except Exception as error:  # It is raised again in the stage that waits.
            future.set_exception(error)
        else:
            future.set_result(product)

    def _record(self, key: str, product: Product) -> None:
        # The files go first: an entry promises that they are there.
        for name, content in product.files.items():
            self._store.write(f"{_FILES}/{key}.{name}", content)
        entry = _Entry(key=key, product=product.model_dump(), files=tuple(product.files))
        self._journal.append(entry.model_dump_json().encode())
        self._entries[key] = entry
