"""Labels in forms that no built-in task scores: boxes, masks, and a tag for each word."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path, PurePosixPath

from automl.data.text_files import text_lines

_SIDECARS = (".txt", ".xml", ".json", ".mat", ".npy")
_LISTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml")
_BYTES_PROBED, _LISTS_PROBED, _LINES_PROBED = 2**20, 20, 400
_SPAN_TAG = re.compile(r"[BIESLU]-\S+")


def annotation_of(root: Path, images: Sequence[str], others: Collection[str]) -> str | None:
    """One of the other files that labels the images: by having an image's name, or listing some."""
    stems = {PurePosixPath(name).stem for name in images} if others else set()
    paths = [PurePosixPath(name) for name in sorted(others)]
    for path in paths:
        if path.suffix.lower() in _SIDECARS and path.stem in stems:
            return str(path)
    for path in islice((each for each in paths if each.suffix.lower() in _LISTS), _LISTS_PROBED):
        with (root / path).open(encoding="latin1") as file:
            words = set(re.findall(r"[\w-]+", file.read(_BYTES_PROBED).replace("\0", "")))
        if len(words & stems) >= min(len(stems), 5):
            return str(path)
    return None


def is_tagged_words(path: Path) -> bool:
    """Whether a file is in CoNLL's form: a word and its tags on each line, a sentence a block."""
    blocks = list(_blocks(islice(text_lines(path), _LINES_PROBED)))
    rows = [row for block in blocks for row in block]
    width = sorted(map(len, rows))[len(rows) // 2] if rows else 0
    even = [row for row in rows if len(row) == width]
    if width < 2 or len(even) < 0.95 * len(rows):
        return False
    tags = [column for column in zip(*even, strict=True) if 2 * len(set(column)) <= len(column)]
    has_spans = any("O" in each and any(map(_SPAN_TAG.fullmatch, each)) for each in tags)
    are_capitals = any(2 * sum(map(str.isupper, each)) > len(each) for each in tags)
    return has_spans or (are_capitals and len(blocks) > 2 and len(rows) > 2 * len(blocks))


def sentences_in(path: Path) -> Iterator[str]:
    """The sentences of a file in CoNLL's form, without their tags."""
    for block in _blocks(text_lines(path)):
        is_numbered = block[0][0] == "1" and len(block[0]) > 2  # As in CoNLL-U.
        yield " ".join(row[1 if is_numbered and row[1:] else 0] for row in block)


def _blocks(lines: Iterator[str]) -> Iterator[list[list[str]]]:
    kept = (e.split() for e in lines if not re.match(r"-DOCSTART-|# \w+.* = ", e))
    return (list(rows) for has_words, rows in groupby(kept, bool) if has_words)
