"""A run in a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from automl.errors import InputError
from automl.storage.store import Store, explained

_LOCK_FILE = ".lock"
_PARTIAL = ".partial"


class LocalStore(Store):
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        self.location = str(self.folder)

    def read(self, name: str) -> bytes | None:
        with explained("read", str(self.folder / name)):
            try:
                return (self.folder / name).read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def write(self, name: str, content: bytes) -> None:
        path = self.folder / name
        partial = path.with_name(f".{path.name}{_PARTIAL}")
        with explained("write", str(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                _write_through(partial, "wb", content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def append(self, name: str, content: bytes) -> bool:
        path = self.folder / name
        with explained("write", str(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            length = path.stat().st_size if path.exists() else 0
            try:
                _write_through(path, "ab", content)
            except OSError:
                os.truncate(path, length)
                raise
        return True

    def names(self, folder: str = "") -> list[str]:
        paths = (self.folder / folder).rglob("[!.]*")
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())

    def exists(self, name: str) -> bool:
        return (self.folder / name).exists()

    def delete(self, name: str) -> None:
        with explained("delete", str(self.folder / name)):
            (self.folder / name).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):  # It goes only if that left it empty.
                (self.folder / name).parent.rmdir()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        lock = FileLock(self.folder / _LOCK_FILE, blocking=False)
        with explained("write to", self.location):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(
                    f"Another process is working on {self.location}. Wait for it or stop it."
                ) from None
        try:
            yield
        finally:
            lock.release()


def _write_through(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
