"""NumPy archives with x_train, y_train, x_val, y_val, x_test and y_test."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from automl.errors import InputError
from automl.task.sources.arrays import ArrayParts, Rows
from automl.task.sources.parts import part_named
from automl.task.sources.stored_array import open_member

_ROLES = {
    "x": ("x", "images", "inputs", "data", "features"),
    "y": ("y", "labels", "targets", "label", "target"),
}


def read_npz(path: Path) -> ArrayParts:
    arrays: dict[tuple[str, str], Rows] = {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            keys = list(archive)
            assert archive.zip is not None
            for key in keys:
                meaning = _meaning(key)
                if meaning in arrays:
                    raise InputError(f"{path} has two arrays for {'_'.join(meaning)}. Keep one.")
                if meaning:
                    name = f"{key}.npy" if f"{key}.npy" in archive.zip.namelist() else key
                    large = open_member(path, archive.zip, name)
                    arrays[meaning] = archive[key] if large is None else large
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds pickled objects, and loading those could run code. "
                "Save plain arrays, with samples of one shape."
            ) from error
        raise InputError(f"{path} is truncated or not an .npz file. Save it again.") from error
    if not arrays or any(("x", part) not in arrays for _, part in arrays):
        raise InputError(
            f"{path} holds {', '.join(keys) or 'nothing'}. Name its arrays x_train and y_train, "
            "and if you have them x_val, y_val, x_test and y_test."
        )
    return {part: (arrays["x", part], arrays.get(("y", part))) for _, part in arrays}


def _meaning(key: str) -> tuple[str, str] | None:
    """Reads `x_train`, `X_train`, `train_images` and a bare `x` alike."""
    words = re.split(r"[_ -]", key.lower())
    roles = [role for role, names in _ROLES.items() for word in words if word in names]
    parts = [part for word in words if (part := part_named(word))]
    if len(roles) != 1 or len(words) != 1 + len(parts[:1]):
        return None
    return roles[0], parts[0] if parts else "train"
