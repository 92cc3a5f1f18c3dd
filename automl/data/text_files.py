"""Plain text and JSON Lines files, read a piece at a time."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from automl.errors import InputError
from automl.text import encoding_of

JSON_LINES = (".jsonl", ".ndjson")
_PIECE = 2**15


def text_pieces(path: Path) -> Iterator[str]:
    """The file's text in pieces that end with a line, unless that line is very long."""
    with _opened(path) as file:
        line = 1
        while piece := file.read(_PIECE) + file.readline(_PIECE):
            yield _without_marks(piece, path, line)
            line += piece.count("\n")


def text_lines(path: Path) -> Iterator[str]:
    with _opened(path, is_quiet=True) as file:
        yield from (_without_marks(line, path, number) for number, line in enumerate(file, 1))


def json_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and the object of each line that is not empty."""
    advice = 'Each line must be one whole JSON object, such as {"text": "..."}.'
    with _opened(path) as file:
        for number, written in enumerate(file, 1):
            if not (line := _without_marks(written, path, number).rstrip()):
                continue
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 ", "").partition(" (char")[0]
                raise InputError(
                    f"{path}, line {number} is not JSON ({cause}). {advice}"
                ) from error
            if not isinstance(row, dict):
                raise InputError(f"{path}, line {number} holds no object. {advice}")
            yield number, row


def _opened(path: Path, *, is_quiet: bool = False) -> TextIO:
    with path.open("rb") as file:
        encoding = encoding_of(file)
    if encoding is None:
        raise InputError(f"{path} is not text, or its encoding is unknown. Save it in UTF-8.")
    if not (is_quiet or encoding.startswith("utf")):
        logging.getLogger(__name__).warning(
            "%s is not UTF-8, and is read as Windows-1252. If it is neither, save it in UTF-8.",
            path,
        )
    return path.open(encoding=encoding)


def _without_marks(text: str, path: Path, first_line: int) -> str:
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise InputError(f"{path}, line {line} is not text: it has a zero byte. Save it in UTF-8.")
    # Files that were joined have their start and end marks in the middle.
    return text.replace("\ufeff", "").replace("\x1a", "")
