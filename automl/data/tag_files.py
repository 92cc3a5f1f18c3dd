"""Sentences with a tag for each word, from CoNLL, JSON Lines and Parquet files."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from automl.config.inputs import DataSettings
from automl.data.annotations import is_tagged_words
from automl.data.records import TAGGED
from automl.data.text_files import JSON_LINES, json_objects, text_lines
from automl.errors import InputError

_WORD_FIELDS = ("tokens", "words", "token", "word", "sentence", "text")
_TAG_FIELDS = re.compile(r"(?i)tag|label|^ner$|pos$")
_REMARK = re.compile(r"-DOCSTART-|# ?\w+.* = |#(begin|end) document|# new(doc|par)\b")
_ENDS_IN_TAG = re.compile(r'[\s,;|]"?(O|[BIESLU]-\S+)"?$')
_HEADER = {"word", "token", "words", "tokens"}
_PROBED = 1000

Fit = Callable[[Iterable[str]], float]
"""How well a column's tags suit the model. Of several columns, the best is read."""


class Sentence(NamedTuple):
    """Words and their tags, if they have any."""

    line: int
    words: list[str]
    tags: list[str] | None


def has_words(path: Path, settings: DataSettings) -> bool:
    """Whether the file's sentences are split into words, and not plain text."""
    if (suffix := path.suffix.lower()) in (*JSON_LINES, ".parquet"):
        return _word_field(next(_rows(path), (0, {}))[1], settings) is not None
    if suffix not in (".txt", ".tsv", ".tab"):
        return suffix in TAGGED
    return _has_span_tags(path) or is_tagged_words(path)


def _has_span_tags(path: Path) -> bool:
    """Whether most lines end in such a tag. A fault among them is then reported as one."""
    lines = list(filter(None, map(str.strip, islice(text_lines(path), _PROBED))))
    return 2 * sum(_ENDS_IN_TAG.search(each) is not None for each in lines) > len(lines)


def read_sentences(path: Path, settings: DataSettings, fit: Fit) -> list[Sentence]:
    is_listed = path.suffix.lower() in (*JSON_LINES, ".parquet")
    if not (found := (_listed if is_listed else _conll)(path, settings, fit)):
        raise InputError(f"{path} holds no sentences. Fill it or remove it.")
    return found


def _conll(path: Path, settings: DataSettings, fit: Fit) -> list[Sentence]:
    """A word and its tags on each line, and an empty line after each sentence."""
    lines = [(n, e) for n, e in enumerate(text_lines(path), 1) if not _REMARK.match(e)]
    rows = [(number, _cells(line)) for number, line in lines]
    if not (widths := Counter(len(cells) for _, cells in rows if cells)):
        return []
    width = widths.most_common(1)[0][0]
    if width == 1 and _has_span_tags(path):
        raise InputError(f"{path} needs a space or a tab between each word and its tag.")
    blocks = [list(block) for is_full, block in groupby(rows, lambda r: bool(r[1])) if is_full]
    is_numbered = width > 2 and 2 * sum(e[0][1][0] in ("0", "1") for e in blocks) > len(blocks)
    word = _column(settings.columns[0], width, path) if settings.columns else int(is_numbered)
    if len(first := blocks[0][0][1]) == width and first[word].lower() in _HEADER:
        blocks[0] = blocks[0][_TAG_FIELDS.search(first[-1]) is not None :]
    blocks = [[row for row in e if _is_word(*row, width, is_numbered, path)] for e in blocks]
    blocks = [block for block in blocks if block]
    if len(blocks) == 1 and len(blocks[0]) > _PROBED:
        raise InputError(f"{path} is one sentence. Put an empty line after each of its sentences.")
    columns = {
        n: [cells[n] for block in blocks[:_PROBED] for _, cells in block]
        for n in reversed(range(word + 1, width))
    }
    tag = _column(settings.label, width, path) if settings.label else _best(columns, fit)
    return [
        Sentence(
            block[0][0],
            [cells[word] for _, cells in block],
            None if tag is None or settings.label is False else [cells[tag] for _, cells in block],
        )
        for block in blocks
    ]


def _cells(line: str) -> list[str]:
    """Between tabs, a word may hold spaces."""
    line = line.strip()
    cells = [each.strip() for each in line.split("\t")] if "\t" in line else line.split()
    return [each for each in cells if each]


def _is_word(number: int, cells: list[str], width: int, is_numbered: bool, path: Path) -> bool:
    """False for a comment, and for CoNLL-U's lines that stand for several words or none."""
    if len(cells) == width:
        return not (is_numbered and re.fullmatch(r"\d+[-.]\d+|#.*", cells[0]))
    if cells[0].startswith("#"):
        return False
    raise InputError(
        f"{path}, line {number} has {len(cells)} column(s), and most lines have {width}. Each "
        "needs one word and its tags."
    )


def _column(written: str | int, width: int, path: Path) -> int:
    if not (str(written).isdecimal() and 1 <= int(written) <= width):
        raise InputError(f"{path} has no column {written!r}. Give its number, from 1 to {width}.")
    return int(written) - 1


def _best(columns: Mapping[Any, Sequence[str]], fit: Fit) -> Any:
    return max(columns, key=lambda each: fit(columns[each]), default=None)


def _listed(path: Path, settings: DataSettings, fit: Fit) -> list[Sentence]:
    """A list of words and a list of tags in each row."""
    rows = list(_rows(path))
    if not rows or (word := _word_field(rows[0][1], settings)) is None:
        return []
    tag = None if settings.label is False else settings.label or _tag_field(rows, word, fit)
    found = []
    for number, row in rows:
        words, tags = row.get(word), None if tag is None else row.get(str(tag))
        if not isinstance(words, list) or not all(isinstance(each, str) for each in words):
            raise InputError(f"{path}, line {number}: {word} must be a list of words in quotes.")
        if tag is not None and (not isinstance(tags, list) or len(tags) != len(words)):
            raise InputError(
                f"{path}, line {number} has {len(words)} words, and {tag} is no list of as many "
                "tags. Give each word one, or set data.label to the field with the tags."
            )
        if "".join(words).strip():
            found.append(Sentence(number, words, tags and [str(each).strip() for each in tags]))
    return found


def _word_field(row: Mapping[str, Any], settings: DataSettings) -> str | None:
    lists = {name.lower(): name for name, each in row.items() if isinstance(each, list)}
    wanted = [each.lower() for each in settings.columns or _WORD_FIELDS]
    return next((lists[each] for each in wanted if each in lists), None)


def _tag_field(rows: Sequence[tuple[int, dict[str, Any]]], word: str, fit: Fit) -> str | None:
    lists = [row for _, row in rows[:_PROBED]]
    names = dict.fromkeys(n for row in lists for n, e in row.items() if isinstance(e, list))
    others = [name for name in names if name != word]
    named = sorted(filter(_TAG_FIELDS.search, others), key=lambda each: "ner" not in each.lower())
    values = {n: [row[n] for row in lists if isinstance(row.get(n), list)] for n in named or others}
    best: str | None = _best({n: list(map(str, chain(*e))) for n, e in values.items()}, fit)
    return best


def _rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    if path.suffix.lower() != ".parquet":
        yield from json_objects(path)
        return
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            names = _tag_names(file.schema_arrow.metadata)
            rows = chain.from_iterable(each.to_pylist() for each in file.iter_batches(_PROBED))
            for number, row in enumerate(rows, 1):
                named = {n: [own.get(tag, tag) for tag in row[n] or ()] for n, own in names.items()}
                yield number, row | named
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is truncated or not Parquet ({error}).") from error


def _tag_names(metadata: Any) -> dict[str, dict[int, str]]:
    """By column, what its numbers stand for, as the datasets library records it."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        inner = {n: e.get("feature", {}) for n, e in features.items() if isinstance(e, dict)}
        return {n: dict(enumerate(e["names"])) for n, e in inner.items() if "names" in e}
    except (KeyError, TypeError, ValueError):
        return {}
