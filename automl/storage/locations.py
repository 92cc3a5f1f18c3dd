"""From a path to its store."""

from os import PathLike
from pathlib import Path

from automl.errors import InputError
from automl.storage.local import LocalStore
from automl.storage.store import Store


def open_store(location: str | PathLike[str]) -> Store:
    folder = Path(location).expanduser()
    blocker = next((each for each in (folder, *folder.parents) if each.is_file()), None)
    if blocker is not None:
        raise InputError(f"{blocker} is a file. Give a folder.")
    return LocalStore(folder)
