"""The transcripts of a folder's clips: in metadata files, LibriSpeech's lists, or beside each."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from automl.data.delimited import DelimitedFile
from automl.data.text_files import JSON_LINES, json_objects, text_lines
from automl.errors import InputError
from automl.text import folded

_TABLES = (".csv", ".tsv", *JSON_LINES)
_FILE_COLUMNS = ("filename", "audiofilename", "audiofilepath", "file", "path", "audio")
_TEXT_COLUMNS = ("transcription", "transcript", "text", "sentence", "normalizedtext")
_LIST = ".trans.txt"

Row = tuple[int, str, str]
"""A line's number, the clip that it names, and its transcript."""


def read_transcripts(
    root: Path, files: Sequence[str], clips: Sequence[str], column: str | None
) -> tuple[dict[str, str], set[str]]:
    """Each clip's transcript, where it has one, and the files that held them.

    All names are paths from the root. `column` is the one that the job names.
    """
    by_name = {_key(clip): clip for clip in clips}
    by_stem = {_key(_stem(clip)): clip for clip in clips}
    texts, used = dict[str, str](), set[str]()
    for name in files:
        path = root / name
        if path.stem.lower() == "metadata" and path.suffix.lower() in _TABLES:
            rows = _table_rows(path, column)
        elif name.lower().endswith(_LIST):
            rows = _listed_rows(path)
        else:
            continue
        for line, written, text in rows:
            target = path.parent / written.strip().replace("\\", "/")
            key = _key(Path(os.path.relpath(target, root)).as_posix())
            if (clip := by_name.get(key) or by_stem.get(key)) is None:
                raise InputError(
                    f"{path}, line {line} names {written!r}, which is no audio file there. "
                    "Give each clip's path from that file's folder."
                )
            if texts.setdefault(clip, text := " ".join(text.split())) != text:
                raise InputError(f"{path}, line {line} gives {written} a second transcript.")
            used.add(name)
    for name in (each for each in files if each.lower().endswith(".txt")):
        clip = by_stem.get(key := _key(_stem(name))) or by_name.get(key)
        if clip is not None and clip not in texts:
            texts[clip] = " ".join("".join(text_lines(root / name)).split())
            used.add(name)
    return {clip: text for clip, text in texts.items() if text}, used


def _key(name: str) -> str:
    """macOS and Windows spell an accented name differently."""
    return unicodedata.normalize("NFC", name)


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, folded(name)))


def _listed_rows(path: Path) -> Iterator[Row]:
    for line, written in enumerate(text_lines(path), 1):
        if words := written.split():
            yield line, words[0], " ".join(words[1:])


def _table_rows(path: Path, column: str | None) -> Iterator[Row]:
    if path.suffix.lower() not in JSON_LINES:
        yield from _delimited_rows(path, column)
        return
    for line, row in json_objects(path):
        names, where = list(row), f"{path}, line {line}"
        if (columns := _columns(names, column, where)) is None:
            continue
        clip, text = (row[names[each]] for each in columns)
        if not isinstance(clip, str) or not isinstance(text, str | None):
            raise InputError(f"{where}: the file's name and its transcript must both be text.")
        if text is not None:
            yield line, clip, text


def _delimited_rows(path: Path, column: str | None) -> Iterator[Row]:
    rows = DelimitedFile.open(path).rows()
    headers = (cells for _, cells in rows if set(map(_plain, cells)) & set(_FILE_COLUMNS))
    names = next(headers, [])
    if (columns := _columns(names, column, str(path))) is None:
        return
    for line, cells in (each for each in rows if each[1] != names):
        if len(cells) > len(names):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, and the header {len(names)}. "
                "Put a transcript that holds the delimiter in double quotes."
            )
        clip, text = (cells[each] if each < len(cells) else "" for each in columns)
        if text:
            yield line, clip, text


def _columns(names: Sequence[str], column: str | None, where: str) -> tuple[int, int] | None:
    """The places of the file's name and of its transcript. None if it only lists the files."""
    keys = list(map(_plain, names))
    clip = next((keys.index(each) for each in _FILE_COLUMNS if each in keys), None)
    if clip is None:
        raise InputError(
            f"{where} has no file_name column. Name the columns file_name and transcription."
        )
    wanted = _TEXT_COLUMNS if column is None else (_plain(column),)
    text = next((keys.index(each) for each in wanted if each in keys), None)
    if text is None and column is not None and column.isdecimal() and int(column) <= len(keys):
        text = int(column) - 1
    if text is None and (column is not None or len(keys) > 1):
        raise InputError(
            f"{where} has no column {column or 'transcription'!r} ({', '.join(names)}). "
            "Set data.label to the transcripts' column, or to false if there are none."
        )
    return None if text is None else (clip, text)
