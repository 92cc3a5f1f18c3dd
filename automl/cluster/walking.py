"""The files in a folder, as they are sent. What git ignores is sent like the rest."""

from collections.abc import Iterator
from pathlib import Path

from automl.errors import InputError


def files_under(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, and leaves out hidden files, bytecode and virtual environments."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:
        try:
            entries = sorted(path.iterdir())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check it.") from error
        for entry in entries:
            if not entry.name.startswith(".") and not _is_generated(entry):
                yield from files_under(entry, above | {real})


def _is_generated(path: Path) -> bool:
    return path.is_dir() and (path.name == "__pycache__" or (path / "pyvenv.cfg").exists())
