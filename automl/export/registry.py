"""The export formats by name, and what is done with all that a job asks for."""

import errno
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import torch

from automl.errors import AutomlError, InputError
from automl.export.format import ExportSource, Format, Runner
from automl.export.gguf.format import Gguf
from automl.export.hf.format import HuggingFace
from automl.export.onnx import Onnx
from automl.export.pt2 import Pt2
from automl.runs.artifacts import Artifact

_FORMATS = (Pt2, Onnx, HuggingFace, Gguf)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Files = Mapping[str, Artifact]
"""One format's files, by their paths in a run's model folder."""


def format_named(name: str) -> Format:
    return next(each for each in _FORMATS if each.name == name)()


def formats_named(names: Iterable[str]) -> list[Format]:
    return [format_named(name) for name in names]


def write_formats(
    source: ExportSource, formats: Sequence[Format]
) -> tuple[dict[str, Files], dict[str, str]]:
    """The files of each format that could be written and opened, and why the others could not."""
    written: dict[str, Files] = {}
    failures: dict[str, str] = {}
    for each in formats:
        try:
            written[each.name] = _write(each, source)
        except Exception as error:  # Exporters and runtimes have no common error.
            _require_room(error)
            failures[each.name] = _root_cause(error)
    return written, failures


def trace_failures(source: ExportSource, formats: Sequence[Format]) -> dict[str, str]:
    """Why the formats that need a trace could not be written, without writing any."""
    names = [each.name for each in formats if each.is_traced]
    try:
        _ = names and source.program
    except InputError as error:
        return dict.fromkeys(names, _root_cause(error))
    return {}


def _write(export_format: Format, source: ExportSource) -> Files:
    with TemporaryDirectory(prefix="automl-") as name:
        folder = Path(name)
        export_format.write(source, folder)
        if export_format.why_not_run() is None:
            export_format.open(folder, torch.device("cpu"), 1)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {p.relative_to(folder).as_posix(): Artifact.written_by(p.replace) for p in paths}


def open_files(export_format: Format, files: Files, device: torch.device, threads: int) -> Runner:
    """Loads a format's files in its runtime."""
    with TemporaryDirectory(prefix="automl-") as folder:
        for name, file in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(file.read())
        return export_format.open(Path(folder), device, threads)


def _require_room(error: BaseException | None) -> None:
    """A full disk is no fault of a format's, and must leave a run that can still be finished."""
    while error is not None:
        if any(os.strerror(code) in str(error) for code in _NO_ROOM):
            raise AutomlError(
                f"There is no room in {gettempdir()} to export the model. Make some, or set TMPDIR."
            ) from error
        error = error.__cause__ or error.__context__


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None and not isinstance(error, InputError):
        error = error.__cause__
    described = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return described.strip().splitlines()[0]
