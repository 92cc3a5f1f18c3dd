"""Caching of work: what is finished is never done again, even by a later process."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, cast

from automl.runs.artifacts import Artifact
from automl.runs.state import FILES_FOLDER, LEDGER_JOURNAL
from automl.runs.storage.store import Journal, Store
from automl.runs.work_results import CacheEntry, WorkResult
from automl.workers.work import Pool, R, Work, WorkFailed, completed


class Cache(Protocol):
    """Where a `CachingPool` keeps its entries."""

    files: Store
    """Holds the results' files."""

    def find(self, work: Work[Any]) -> CacheEntry | None: ...

    def add(self, entry: CacheEntry) -> None: ...


class Ledger:
    """A run's own cache: a journal with a line for each finished piece of work."""

    def __init__(self, store: Store, *, retry_failures: bool = False) -> None:
        self.files, self._journal = store.child(FILES_FOLDER), Journal(store, LEDGER_JOURNAL)
        origin = f"{store.location}'s ledger"
        entries = [CacheEntry.parse(line, origin) for line in self._journal.read()]
        self._entries = {e.key: e for e in entries if e.failure is None or not retry_failures}
        self._appending = threading.Lock()

    def find(self, work: Work[Any]) -> CacheEntry | None:
        return self._entries.get(work.key())

    def add(self, entry: CacheEntry) -> None:
        with self._appending:
            self._journal.append(entry.model_dump_json().encode())
        self._entries[entry.key] = entry


class SharedCache:
    """A cache for several searches. Each entry is a file of its own, so they need no lock."""

    def __init__(self, store: Store) -> None:
        self.files = store

    def find(self, work: Work[Any]) -> CacheEntry | None:
        name = f"{work.key()}.json"
        content = self.files.read(name)
        return CacheEntry.parse(content, self.files.locate(name)) if content else None

    def add(self, entry: CacheEntry) -> None:
        if entry.failure is None:  # It may have been this search's own bad luck.
            self.files.write(f"{entry.key}.json", entry.dump())


class CachingPool:
    """A pool that looks in a cache first, and stores there what another pool then computes.

    The files of the results that it returns are read from the cache, so the caller holds none.
    """

    def __init__(self, pool: Pool, cache: Cache) -> None:
        self._pool, self._cache = pool, cache
        self._running: dict[str, Future[Any]] = {}
        self._lock = threading.Lock()

    def share(self, stats: Artifact) -> None:
        self._pool.share(stats)

    def has(self, work: Work[Any]) -> bool:
        return self._cache.find(work) is not None or self._pool.has(work)

    def submit(self, work: Work[R]) -> Future[R]:
        key, future = work.key(), Future[R]()
        with self._lock:
            if key in self._running:
                return self._running[key]
            entry = self._cache.find(work)
            if entry is not None and entry.failure is not None:
                future.set_exception(WorkFailed(entry.failure))
                return future
            if entry is not None and (result := self._load(work, entry)) is not None:
                return completed(result)
            self._running[key] = future
        self._pool.submit(work).add_done_callback(partial(self._finish, work, future))
        return future

    def _finish(self, work: Work[R], future: Future[R], done: Future[R]) -> None:
        """Passes an outcome on, but only once it has been stored."""
        try:
            if work.caches_failure and isinstance(done.exception(), WorkFailed):
                self._cache.add(CacheEntry(key=work.key(), failure=str(done.exception())))
            result = self._save(work.key(), done.result()) if work.caches_result else done.result()
        except Exception as error:  # It is raised again in the stage that waits.
            future.set_exception(error)
        else:
            with self._lock:
                del self._running[work.key()]
            future.set_result(result)

    def _save(self, key: str, result: R) -> R:
        # The files go first, as the entry promises that they are there.
        files = {n: file.saved(self._cache.files, f"{key}.{n}") for n, file in result.files.items()}
        digests = {name: (file.digest, file.size) for name, file in files.items()}
        self._cache.add(CacheEntry(key=key, product=result.model_dump(), files=digests))
        return result.model_copy(update={"files": files})

    def _load(self, work: Work[R], entry: CacheEntry) -> R | None:
        """None if one of its files is gone."""
        store, paths = self._cache.files, {name: f"{entry.key}.{name}" for name in entry.files}
        if not all(map(store.exists, paths.values())):
            return None
        files = {n: Artifact.in_store(store, path, *entry.files[n]) for n, path in paths.items()}
        result: WorkResult = work.result_type.model_validate(entry.product | {"files": files})
        return cast(R, result)
