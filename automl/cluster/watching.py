"""What a job reads while it is tried on the submitter's machine."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from automl.models.user_modules import set_aside_user_modules


@dataclass
class Reads:
    """The files that Python opened, the folders that it listed, and the modules' files."""

    files: set[Path] = field(default_factory=set)
    folders: set[Path] = field(default_factory=set)
    modules: set[Path] = field(default_factory=set)


@contextmanager
def watching_reads() -> Iterator[Reads]:
    """Fills the result during the block. It cannot see a file that compiled code opens itself."""
    reads, is_on = Reads(), True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if not is_on or event not in ("open", "os.listdir", "os.scandir"):
            return
        if isinstance(name := arguments[0], str | bytes | os.PathLike):
            path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100
            if event != "open":
                reads.folders.add(path)
            elif not arguments[2] & os.O_WRONLY:
                reads.files.add(path)

    set_aside_user_modules()  # Or what they read on import would not be read again.
    known = set(sys.modules)
    sys.addaudithook(note)  # Python cannot remove one.
    try:
        yield reads
    finally:
        is_on = False
        new = (module for name, module in list(sys.modules.items()) if name not in known)
        files = (getattr(module, "__dict__", {}).get("__file__") for module in new)
        reads.modules = {Path(os.path.normpath(each)) for each in files if isinstance(each, str)}
