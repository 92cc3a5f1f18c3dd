"""Named files that appear whole or not at all."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from automl.errors import AutomlError


class StorageError(AutomlError):
    """The storage could not be read or written. What it already holds is intact."""


class Store(ABC):
    location: str

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The sorted paths of all files under a folder, from the store's root."""

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Whether there is a file or a folder of this name."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps other processes from writing; raises InputError if one already is."""

    def append(self, name: str, content: bytes) -> bool:
        """Adds to the end of a file. False if this storage cannot."""
        return False


class MemoryStore(Store):
    location = "memory"

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def read(self, name: str) -> bytes | None:
        return self._files.get(name)

    def write(self, name: str, content: bytes) -> None:
        self._files[name] = content

    def names(self, folder: str = "") -> list[str]:
        return sorted(name for name in self._files if not folder or name.startswith(f"{folder}/"))

    def exists(self, name: str) -> bool:
        return name in self._files or bool(self.names(name))

    def delete(self, name: str) -> None:
        self._files.pop(name, None)

    def exclusive(self) -> AbstractContextManager[None]:
        return nullcontext()


@contextmanager
def explained(action: str, location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = "the disk is full. Free some space"
        else:
            cause = f"{(error.strerror or str(error)).rstrip('.')}. Check the path and your access"
        raise StorageError(f"Cannot {action} {location}: {cause}.") from error
