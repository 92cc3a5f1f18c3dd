"""References to large files, such as weights, that pass between the stages of a run."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, Self

from safetensors import SafetensorError

from automl.runs.storage.store import StorageError, Store

_LARGE_BYTES = 32 * 2**20


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, SafetensorError) and "I/O error" not in str(error):
            raise
        raise StorageError(
            f"A temporary file cannot be written in {gettempdir()} ({error}). Make room there, or "
            "set TMPDIR to another folder."
        ) from error


class Artifact:
    """A file's content by reference: its digest, its size and a way to read it.

    Artifacts are compared by digest, so the content is hashed once and read only where it is used.
    Pickling one, as sending it to a worker does, takes the content along.
    """

    def __init__(self, digest: str, size: int, read: Callable[[], bytes]) -> None:
        self.digest, self.size, self.read = digest, size, read

    @classmethod
    def of(cls, content: bytes, digest: str | None = None) -> Self:
        """An artifact that holds its content: in memory, or if it is large in a temporary file."""
        if len(content) >= _LARGE_BYTES:
            return cls.written_by(lambda path: path.write_bytes(content), digest)
        return cls(digest or hashlib.sha256(content).hexdigest(), len(content), lambda: content)

    @classmethod
    def written_by(cls, write: Callable[[Path], object], digest: str | None = None) -> Self:
        """An artifact of the file that `write` makes, without a copy in memory if it is large."""
        with (
            _needing_room(),
            TemporaryDirectory(prefix="automl-", ignore_cleanup_errors=True) as folder,
        ):
            write(path := Path(folder, "artifact"))
            if (size := path.stat().st_size) < _LARGE_BYTES:
                return cls.of(path.read_bytes(), digest)
            # Open and without a name, it goes when this process does, however that ends.
            file, lock = path.open("rb", buffering=0), threading.Lock()

        def read() -> bytes:
            with lock:
                file.seek(0)
                return file.readall()

        weakref.finalize(read, file.close)
        return cls(digest or hashlib.file_digest(file, "sha256").hexdigest(), size, read)

    @classmethod
    def in_store(cls, store: Store, name: str, digest: str, size: int) -> Self:
        """An artifact that reads a stored file whenever its content is needed."""

        def read() -> bytes:
            if (content := store.read(name)) is None or len(content) != size:
                raise StorageError(f"{store.locate(name)} was removed or changed during the run.")
            return content

        return cls(digest, size, read)

    def saved(self, store: Store, name: str) -> "Artifact":
        """Writes the content, and returns an artifact that no longer holds it."""
        store.write(name, self.read())
        return Artifact.in_store(store, name, self.digest, self.size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Artifact) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Artifact({self.digest})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact.of, (self.read(), self.digest)
