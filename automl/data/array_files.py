"""Files of arrays: NumPy archives, MNIST's IDX files, and CIFAR's batches."""

import codecs
import gzip
import math
import pickle
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from automl.data.arrays import Array, ArrayParts, Rows
from automl.data.splits import part_named
from automl.data.spool import open_member
from automl.errors import InputError

_NPZ_ROLES = {
    "x": ("x", "images", "inputs", "data", "features"),
    "y": ("y", "labels", "targets", "label", "target"),
}
_IDX_NAME = re.compile(r"(?:[^.]*[-_])?([a-z0-9]+)[-_](images|labels)[-.]idx\d-\w+(?:\.gz)?", re.I)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
CIFAR_NAME_FILES = ("batches.meta.txt", "fine_label_names.txt", "batches.meta", "meta")
_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_BYTES = 3 * 32 * 32


def read_npz(path: Path) -> tuple[ArrayParts, list[str]]:
    """Each split's inputs and labels, and the other arrays' names. Large arrays stay on disk."""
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
    parts = {part: (arrays["x", part], arrays.get(("y", part))) for _, part in arrays}
    return parts, [key for key in keys if not _meaning(key)]


def _meaning(key: str) -> tuple[str, str] | None:
    """Reads `x_train`, `X_train`, `train_images` and a bare `x` alike."""
    words = re.split(r"[_ -]", key.lower())
    roles = [role for role, names in _NPZ_ROLES.items() for word in words if word in names]
    parts = [part for word in words if (part := part_named(word))]
    if len(roles) != 1 or len(words) != 1 + len(parts[:1]):
        return None
    return roles[0], parts[0] if parts else "train"


def is_idx_file(name: str) -> bool:
    return _IDX_NAME.fullmatch(name) is not None


def read_idx_folder(folder: Path) -> ArrayParts:
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        match = _IDX_NAME.fullmatch(path.name)
        if match and path.is_file() and (part := part_named(match[1])):
            first = files.setdefault((part, match[2].lower()), path)
            if first.name != path.name.removesuffix(".gz") and first != path:
                raise InputError(f"{folder} has both {first.name} and {path.name}. Keep one set.")
    if not files or any((part, "images") not in files for part, _ in files):
        raise InputError(
            f"{folder} lacks a file of IDX images. Name them train-images-idx3-ubyte and "
            "t10k-images-idx3-ubyte, beside their labels."
        )
    arrays = {key: read_idx(path) for key, path in files.items()}
    return {part: (arrays[part, "images"], arrays.get((part, "labels"))) for part, _ in arrays}


def read_idx(path: Path) -> Array:
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        zero, code, dimensions = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
        values = np.frombuffer(content, _IDX_TYPES[code], offset=4 + 4 * dimensions)
        if zero != 0 or values.size != math.prod(shape):
            raise ValueError("The header does not describe the content.")
    except (ValueError, KeyError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated or not an IDX file. Download it again.") from error
    return values.reshape(shape)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain containers, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): _byte_or_number_type,
            ("numpy.core.multiarray", "_reconstruct"): np.zeros(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
            ("_codecs", "encode"): _latin1_bytes,
        }
        key = (module.replace("._core.", ".core."), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return allowed[key]


def _byte_or_number_type(code: str, align: object = False, copy: object = True) -> np.dtype[Any]:
    if np.dtype(code).kind not in "uif":
        raise pickle.UnpicklingError("it holds an array of objects")
    return np.dtype(code, copy=True)


def _latin1_bytes(text: str, encoding: str) -> bytes:
    return codecs.encode(text, "latin1")


def is_cifar_file(name: str) -> bool:
    return _CIFAR_NAME.fullmatch(name) is not None


def read_cifar_folder(folder: Path) -> tuple[ArrayParts, list[str] | None]:
    """The arrays, and the class names where the folder has them."""
    batches: dict[str, list[tuple[Array, Array]]] = {}
    for path in sorted(folder.iterdir()):
        if is_cifar_file(path.name) and path.is_file():
            part = "test" if path.name.startswith("test") else "train"
            read = _read_binary if path.suffix else _read_pickled
            batches.setdefault(part, []).append(read(path))
    arrays: ArrayParts = {
        part: (np.concatenate([x for x, _ in found]), np.concatenate([y for _, y in found]))
        for part, found in batches.items()
    }
    return arrays, _class_names(folder)


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        return {_text(key): value for key, value in content.items()}
    except Exception as error:  # Damaged pickles raise nearly anything.
        raise InputError(f"{path} is not a CIFAR file: {error}. Download it again.") from error


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


def _read_pickled(path: Path) -> tuple[Array, Array]:
    content = _unpickle(path)
    try:
        labels = content["fine_labels"] if "fine_labels" in content else content["labels"]
        return np.asarray(content["data"]).reshape(-1, *_CIFAR_SHAPE), np.asarray(labels).ravel()
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} lacks CIFAR's data or labels. Download it again.") from error


def _read_binary(path: Path) -> tuple[Array, Array]:
    # CIFAR-100 puts a coarse label before the fine one.
    label_bytes = 1 if "batch" in path.name else 2
    content = np.fromfile(path, np.uint8)
    if content.size % (label_bytes + _CIFAR_BYTES):
        raise InputError(f"{path} is truncated or not a CIFAR file. Download it again.")
    records = content.reshape(-1, label_bytes + _CIFAR_BYTES)
    return records[:, label_bytes:].reshape(-1, *_CIFAR_SHAPE), records[:, label_bytes - 1]


def _class_names(folder: Path) -> list[str] | None:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if (folder / name).is_file():
            return (folder / name).read_text(encoding="latin1").split()
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if (folder / name).is_file():
            return [_text(each) for each in _unpickle(folder / name).get(key, [])] or None
    return None
