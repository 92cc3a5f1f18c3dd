"""Opens a path or a URI as a store, or downloads what it names."""

import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from shutil import copyfileobj
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from automl.config.inputs import is_uri
from automl.errors import InputError
from automl.runs.storage.local import LocalStore
from automl.runs.storage.store import Store, explained
from automl.runs.storage.uris import connect, refuse_credentials
from automl.runs.storage.versions import read_one_version

_STREAMS = 8


def open_store(location: str | os.PathLike[str]) -> Store:
    folder = local_path(location)
    if folder is None:
        from automl.runs.storage.remote import RemoteStore  # pyarrow loads slowly.

        return RemoteStore(os.fspath(location))
    blocker = next((each for each in (folder, *folder.parents) if each.is_file()), None)
    if blocker is not None:
        raise InputError(f"{blocker} is a file. Give a folder.")
    return LocalStore(folder)


def local_path(location: str | os.PathLike[str]) -> Path | None:
    """The path that a location names; None if it is not on this machine."""
    text = os.fspath(location)
    if not is_uri(text):
        return Path(text).expanduser()
    refuse_credentials(text)
    if not text.lower().startswith("file://"):
        return None
    parts = urlsplit(text)
    if parts.netloc not in ("", "localhost"):
        raise InputError(f"{text} names a host. Write file:///absolute/path, with three slashes.")
    return Path(url2pathname(parts.path))


def download(location: str | os.PathLike[str], suffix: str = "") -> Path:
    """A local copy, cached for each version. Of a folder, only the files that end in `suffix`."""
    if (path := local_path(location)) is not None:
        return path
    uri = os.fspath(location)
    filesystem, root = connect(uri)
    with explained("download", uri):
        files = _files_at(filesystem, root, suffix)
        if not files:
            raise InputError(f"There is nothing at {uri}. Check the URI.")
        version = [(name, each.size, each.mtime_ns) for name, each in sorted(files.items())]
        copy = (
            cache_folder()
            / "downloads"
            / hashlib.sha256(repr((uri, version)).encode()).hexdigest()[:24]
        )
        if not copy.exists():
            _copy_whole(filesystem, files, copy)
    return copy / root.rpartition("/")[2]


def cache_folder() -> Path:
    """The user's folder for what can be fetched or measured again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "automl"


def _files_at(filesystem: Any, root: str, suffix: str) -> dict[str, Any]:
    """The files at or under `root`, by their paths from the folder that holds it."""
    from pyarrow.fs import FileSelector

    found = [filesystem.get_file_info(root)]
    if not found[0].is_file:
        found = filesystem.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
    above = root.lstrip("/").rpartition("/")[0]
    files = {
        each.path.lstrip("/").removeprefix(above).lstrip("/"): each
        for each in found
        if each.is_file and each.path.endswith(suffix)
    }
    # An object's key can be anything, and must not lead out of the copy.
    return {name: each for name, each in files.items() if ".." not in Path(name).parts}


def _copy_whole(filesystem: Any, files: dict[str, Any], copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copy.parent, prefix=".partial-") as scratch:
        partial = Path(scratch) / "copy"

        def fetch(name: str) -> None:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            read_one_version(filesystem, files[name].path, lambda file: _save(file, partial / name))

        with ThreadPoolExecutor(_STREAMS) as threads:
            list(threads.map(fetch, files))
        with suppress(OSError):  # Another process may have made the same copy meanwhile.
            partial.rename(copy)
        copy.stat()


def _save(source: Any, path: Path) -> None:
    with path.open("wb") as target:
        copyfileobj(source, target, 2**24)
