"""Finds a table's header and its input and label columns, and turns labels into numbers."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from automl.config.inputs import DataSettings
from automl.data.delimited import DelimitedFile, NumberedRow
from automl.errors import InputError, did_you_mean
from automl.text import folded

_INPUTS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("texta", "textb"), ("text1", "text2")),
    *(("image",), ("img",), ("text",), ("sentence",), ("review",), ("content",), ("tweet",)),
    *(("comment",), ("message",), ("body",), ("document",)),
)
_PAIRS = (("anchor", "positive"), ("query", "passage"), ("query", "answer"), ("question", "answer"))
_QUERIES = tuple(
    (query, passage)
    for query in ("query", "question", "anchor")
    for passage in ("passage", "document", "doc", "context", "text", "positive", "answer")
)
"""A reranker's pairs. An answer may also be a label, such as yes or no."""
_LABELS = ("label", "labels", "target", "class", "finelabel", "sentiment", "category", "y")
_ROW_NUMBERS = ("", "id", "idx", "index", "unnamed0", "indexlevel0")
_NO_VALUE = ("na", "nan", "null", "none", "inf")
_TITLE_ROWS = 10
_NAME_WORDS = 3
# Signs that tell classes apart are not among it, as in C++, C#, A-, <5, $$ and 1.5x.
_PUNCTUATION = re.compile(
    r"(?<=[^\W\d])-(?=[^\W\d])|(?<!\d)[.,]|[.,](?!\d)|"
    r"""[\s_;:!?"'`*()\[\]\u00ad\u200b-\u2026\u3002]"""
)
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|(?<!\S)\W*[^\W\d_]\S*")
"""Two letters count as one in scripts without spaces."""
_TEXT_WORDS = 3
_RARE, _MOST_COMPARED = 10, 300
_TEXT_SHARE = 0.25
"""A column shorter than this share of the longest holds labels or scores."""


@dataclass(frozen=True)
class Columns:
    """The positions of a table's input columns and of its label column."""

    inputs: tuple[int, ...]
    label: int | None
    unused: tuple[int, ...]


def _key(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def find_header(
    head: Sequence[NumberedRow], settings: DataSettings, *, apart: bool = False
) -> tuple[list[str] | None, int]:
    """The names of the columns, if the file has them, and how many rows precede the samples."""
    widths = sorted(len(cells) for _, cells in head)
    is_wide = widths[len(widths) // 2] > 1
    first = next(row for row, (_, cells) in enumerate(head) if len(cells) > 1 or not is_wide)
    given = [each for each in (*(settings.columns or ()), settings.label) if isinstance(each, str)]
    known = {*map(_key, given), *(name for names in _INPUTS for name in names), *_LABELS}
    pairs = _PAIRS if apart else (each for each in _QUERIES if each[1] != "positive")
    known |= {name for names in pairs for name in names}
    for row, (_, cells) in enumerate(head[: first + _TITLE_ROWS][first:], first):
        count = sum(_key(cell) in known for cell in cells)
        # Further down, one such word may be a sample.
        if count > 1 or (count and row == first and not _recurs(cells, head[row + 1 :], known)):
            return cells, row + 1
    cells, below = head[first][1], [cells for _, cells in head[first + 1 :]]
    # A first sample with a faulty label must be reported, and not pass for a header.
    could_be_names = all(len(e.split()) <= _NAME_WORDS and _key(e) not in _NO_VALUE for e in cells)
    for column, cell in enumerate(cells if is_wide and could_be_names else ()):
        values = [each[column] for each in below if column < len(each)]
        if len(values) >= 10 * len(set(values)) > 0 and cell not in values and not is_number(cell):
            return cells, first + 1
        if values and all(map(is_number, values)) and not is_number(cell):
            return cells, first + 1
    # Single words above a column of sentences, none of which recurs as a label would.
    are_words = all(len(_WORD.findall(cell)) == 1 for cell in cells) and len(below) > 1
    if is_wide and are_words and not any(set(cells) & set(each) for each in below):
        columns = zip(*(each for each in below if len(each) == len(cells)), strict=True)
        if sum(map(holds_texts, columns)) > 1:
            return cells, first + 1
    return None, first


def holds_texts(cells: Sequence[object]) -> bool:
    """Whether a column holds free text, and not labels, scores or ids."""
    texts = [cell[:200] for cell in cells if isinstance(cell, str) and cell]
    words = sum(len(_WORD.findall(text)) for text in texts) / max(len(texts), 1)
    # A class may have a name of several words too, but it recurs.
    is_varied = 2 * len(set(texts)) > len(texts)
    return words >= (_TEXT_WORDS if is_varied else 2 * _TEXT_WORDS)


def _recurs(cells: list[str], below: Sequence[NumberedRow], known: set[str]) -> bool:
    """Whether a row's header-like words also occur below it, as a class named `comment` would."""
    words = {cell for cell in cells if _key(cell) in known}
    return any(words & set(others) and others != cells for _, others in below)


def is_labelled_table(path: Path) -> bool:
    """Whether a text file is a table with labels, and not running text.

    Its first rows must be equally wide, and have a usual header or a column of numbers or classes.
    """
    try:
        table = DelimitedFile.open(path)
        rows = [cells for _, cells in table.head()] if table.delimiter else []
    except InputError:
        return False
    width = sorted(map(len, rows))[len(rows) // 2] if rows else 0
    even = [cells for cells in rows if len(cells) == width]
    if width < 2 or len(even) < 0.9 * len(rows):
        return False
    if {*map(_key, even[0])} & {*_LABELS, *(name for names in _INPUTS for name in names)}:
        return True
    return any(
        all(map(is_number, cells))
        or (2 * len(set(cells)) <= len(cells) and all(len(e.split()) == 1 for e in cells))
        for cells in zip(*even[1:], strict=True)
    )


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", cell) is not None


def choose_columns(
    names: Sequence[str] | None,
    cells: Sequence[Sequence[object]],
    settings: DataSettings,
    where: str,
    *,
    labelled: bool,
    apart: bool = False,
) -> Columns:
    """Chooses the input and label columns: by the job's settings, by usual names, or by content.

    `cells` are the first ones of each column. Two columns of free text are a pair. With
    `apart`, for an embedding model, each text column gives its own samples and there is no label.
    """
    keys = [_key(name) for name in names or ()]
    lengths = [sum(len(str(cell)) for cell in each if cell is not None) for each in cells]
    listed = ", ".join(names) if names else f"{len(lengths)} without names"

    def find(written: str | int, setting: str) -> int:
        if isinstance(written, str) and _key(written) in keys:
            return keys.index(_key(written))
        if str(written).isdecimal() and 1 <= int(written) <= len(lengths):
            return int(written) - 1
        hint = did_you_mean(str(written), names or ())
        raise InputError(f"data.{setting}: {where} has no column {written!r} ({listed}).{hint}")

    takes_pairs = labelled and not apart
    labelled = takes_pairs and settings.label is not False
    label = find(settings.label, "label") if labelled and settings.label else None
    if label is None:
        label = next((keys.index(name) for name in _LABELS if name in keys), None)
    numbering = {column for column, key in enumerate(keys) if key in _ROW_NUMBERS}
    free = [column for column in range(len(lengths)) if column not in (label, *numbering)]
    texts = [column for column in free if holds_texts(cells[column])]
    known = _usual_inputs(keys, texts, apart)
    if settings.columns:
        inputs = tuple(find(each, "columns") for each in settings.columns)
    elif guessed := known or _likely_inputs(free, texts, lengths, label, apart):
        inputs = guessed
    else:
        raise InputError(
            f"It is not clear which column of {where} is the input ({listed}). "
            "Set data.columns and data.label to their names, or their numbers from 1."
        )
    others = [column for column in free if column not in inputs]
    is_text = _key(names[inputs[0]]) not in ("image", "img") if names else True
    if takes_pairs and is_text and not settings.columns and (lost := set(others) & set(texts)):
        raise InputError(
            f"Column {min(lost) + 1} of {where} holds text too ({listed}), and would be left out. "
            "Set data.columns to the input's column, or to two for a pair of texts."
        )
    others = [column for column in others if column not in texts]
    if labelled and label is None and others:
        if len(others) > 1:
            raise InputError(
                f"It is not clear which column of {where} is the label ({listed}). "
                "Set data.label to its name or its number from 1, or to false if there is none."
            )
        label = others[0]
    unused = tuple(column for column in free if column not in (*inputs, label))
    return Columns(inputs, label if labelled else None, unused)


def _usual_inputs(keys: Sequence[str], texts: Sequence[int], apart: bool) -> tuple[int, ...]:
    is_answer_a_label = not apart and "answer" in keys and keys.index("answer") not in texts
    usable = set(keys) - ({"answer"} if is_answer_a_label else set())
    usual = (*(_PAIRS if apart else _QUERIES), *_INPUTS)
    return tuple(map(keys.index, next((each for each in usual if set(each) <= usable), ())))


def _likely_inputs(
    free: Sequence[int],
    texts: Sequence[int],
    lengths: Sequence[int],
    label: int | None,
    apart: bool,
) -> tuple[int, ...]:
    if apart and free:
        longest = max(lengths[column] for column in free)
        return tuple(column for column in free if lengths[column] >= _TEXT_SHARE * longest)
    if len(texts) == 2:
        return tuple(texts)
    if len(free) == 1 or (len(free) == 2 and label is None):
        return (max(free, key=lengths.__getitem__),)
    return ()


def numbered_by(classes: Sequence[str] | None, written: Collection[str]) -> dict[str, int] | None:
    """Each label's index among the classes, in any letter case; None if one is missing."""
    for spelling in (str, folded):
        places = {spelling(name): place for place, name in enumerate(classes or ())}
        if all(spelling(each) in places for each in written):
            return {each: places[spelling(each)] for each in written}
    return None


def label_values(
    written: Collection[str], classes: list[str] | None, where: str
) -> tuple[dict[str, int] | dict[str, float], list[str] | None]:
    """The number that each written label stands for, and the class names if there are any."""
    if numbers := numbered_by(classes, written):
        return numbers, classes
    if all(map(is_number, written)):
        values = {each: float(each.replace(",", ".")) for each in written}
        if not all(value.is_integer() for value in values.values()):
            return values, None
        if classes and len(classes) > 1 and max(values.values()) >= len(classes):
            raise InputError(
                f"{where} has the label {max(values.values()):g}, and there are {len(classes)} "
                "classes. Number them from 0, or list the labels in order in data.classes."
            )
        return {each: int(value) for each, value in values.items()}, classes
    if classes is None and not any(map(is_number, written)):
        _refuse_stray_punctuation(written, where)
        classes = sorted({folded(each): each for each in sorted(written)}.values(), key=str.lower)
        return numbered_by(classes, written) or {}, classes
    odd = min(written, key=lambda e: (bool(numbered_by(classes, [e])), is_number(e), e))
    known = "numbers, as the others are" if classes is None else ", ".join(classes[:8])
    raise InputError(
        f"{where} has the label {odd[:60]!r}, and the classes are {known}. Correct it, or list "
        "the data's own names in data.classes, in the order of the model's outputs."
    )


def _refuse_stray_punctuation(labels: Collection[str], where: str) -> None:
    """Refuses a label such as `positive.` beside `positive`, which would become another class."""
    spellings: dict[str, str] = {}
    for label in sorted(labels, key=lambda each: (len(each), each)):
        bare = _PUNCTUATION.sub("", folded(label)) or label
        if folded(first := spellings.setdefault(bare, label)) != folded(label):
            raise InputError(
                f"{where} has the labels {first!r} and {label!r}. Correct one or, if "
                "they are two classes, list all the classes in data.classes."
            )


def warn_of_misspelt_labels(counts: Mapping[str, int], where: str) -> None:
    """Names a rare label that is nearly a frequent one, such as `postive`."""
    words = {label: count for label, count in counts.items() if not re.search(r"\d", label)}
    for label, count in words.items() if len(words) <= _MOST_COMPARED else ():
        usual = (each for each in words if words[each] >= _RARE * count)
        others = [each for each in usual if folded(each) != folded(label)]
        if hint := did_you_mean(label, others, cutoff=0.85):
            logging.getLogger(__name__).warning(
                "%s: the label %r, of %d sample(s), is taken for a class of its own.%s",
                *(where, label, count, hint),
            )
