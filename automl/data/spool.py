"""Data too large for memory, kept in a temporary file and read at random."""

import math
import os
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from automl.errors import InputError

MEMORY_BYTES = 32 * 2**20
_CHUNK_BYTES = 2**22
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A zip member's, which ends in the lengths of its name and its extra field."""


class Spool:
    """An append-only store of bytes that moves to a temporary file when it grows large.

    The file lasts as long as this object does.
    """

    def __init__(self) -> None:
        self._held = bytearray()
        self._path: Path | None = None
        self._start = self.size = 0

    @classmethod
    def within(cls, path: Path, start: int) -> "Spool":
        """The part of an existing file from `start` on."""
        spool = cls()
        spool._path, spool._start = path, start
        return spool

    def append(self, piece: bytes) -> None:
        self._held += piece
        self.size += len(piece)
        if len(self._held) > MEMORY_BYTES:
            if self._path is None:
                with _needing_room():
                    handle, name = tempfile.mkstemp(prefix="automl-data-")
                os.close(handle)
                self._path = Path(name)
                weakref.finalize(self, _remove, self._path, os.getpid())
            self.finish()

    def finish(self) -> None:
        """Writes what is still in memory to the file, if there is one. Call it before reading."""
        if self._path is None:
            return
        with _needing_room(), self._path.open("ab") as file:
            file.write(self._held)
        self._held = bytearray()

    def read(self, spans: Iterable[tuple[Any, Any]]) -> Iterator[bytes]:
        if self._path is None:
            yield from (bytes(self._held[start:stop]) for start, stop in spans)
            return
        with self._path.open("rb") as file:
            for start, stop in spans:
                file.seek(self._start + int(start))
                yield file.read(int(stop - start))


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The data cannot be unpacked into {tempfile.tempdir} ({error.strerror}). "
            "Set TMPDIR to a folder with room for it."
        ) from error


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child's end is not the run's.
        path.unlink(missing_ok=True)


@dataclass(frozen=True, eq=False)
class StoredArray:
    """A read-only array in a spool, indexed by rows."""

    content: Spool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        rows = range(len(self))[rows] if isinstance(rows, slice) else list(map(int, rows))
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = bytearray().join(self.content.read((r * step, (r + 1) * step) for r in rows))
        return np.frombuffer(content, self.dtype).reshape(len(rows), *self.shape[1:])


def open_member(path: Path, archive: zipfile.ZipFile, name: str) -> StoredArray | None:
    """An array of an .npz file without loading it; None for one that is better read whole."""
    entry = archive.getinfo(name)
    if entry.file_size <= MEMORY_BYTES:
        return None
    with archive.open(entry) as member:
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, by_columns, dtype = read(member)
        if by_columns or dtype.kind not in "buif" or len(shape) < 2:
            return None
        if entry.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as file:
                file.seek(entry.header_offset)
                skipped = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(30)))
            start = entry.header_offset + skipped + member.tell()
            while member.read(_CHUNK_BYTES):  # Checks the checksum.
                pass
            return StoredArray(Spool.within(path, start), shape, dtype)
        unpacked = Spool()
        while chunk := member.read(_CHUNK_BYTES):
            unpacked.append(chunk)
        unpacked.finish()
        return StoredArray(unpacked, shape, dtype)
