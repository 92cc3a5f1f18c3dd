"""The rows of tables and text files, copied once into a form that can be read at random."""

import json
import logging
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from automl.config.inputs import DataSettings
from automl.data.annotations import is_tagged_words, sentences_in
from automl.data.chats import chat_fields, chat_text
from automl.data.columns import Columns, choose_columns, find_header, is_labelled_table, is_number
from automl.data.delimited import DelimitedFile
from automl.data.splits import unused_note
from automl.data.spool import Spool
from automl.data.text_files import JSON_LINES, json_objects, text_pieces
from automl.errors import InputError
from automl.text import is_summary

TAGGED = (".conll", ".conllu", ".iob", ".bio")
_PARQUET_ROWS = 256
_PARQUET_ROWS_PROBED = 32
_JSON_ROWS_PROBED = 200
_Rows = Iterator[tuple[str, list[bytes], str | None]]
"""Each row's place in its file, its input cells and its label."""


class Records:
    """The rows of one split: one or two input cells, of text or image bytes, and a label.

    `tokenizer` is called only for conversations, which are kept as its chat template writes them.
    With `apart`, as for an embedding model, each input cell is a row of its own, with no label.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        settings: DataSettings,
        *,
        labelled: bool,
        tokenizer: Callable[[], Any] = lambda: None,
        apart: bool = False,
        lower_case: bool = False,
        given: _Rows | None = None,
    ) -> None:
        self.paths, self.width, self.checksum = paths, 1, 0
        self.has_images = self.has_chats = False
        self._apart, self._lower_case = apart, lower_case
        is_tagged = given is None and _is_tagged(paths[0], settings)
        self.is_prose = not labelled and not is_tagged and _is_prose(paths[0], settings)
        """Whether the files are running text, of which the rows are pieces."""
        self.continuations: set[int] = set()
        """The rows that go on with the text of the row before."""
        self.labels: dict[str, int] = {}
        """Each label as it is written, with its code."""
        self.codes = array("i")
        self.classes: list[str] | None = None
        """What the files say that their label numbers mean."""
        self.label_column: str | None = None
        self.unused_columns: set[str] = set()
        self._skipped: list[str] = []
        self._spool, self._ends = Spool(), array("q", [0])
        for path in paths:
            if given is not None:
                rows = given
            elif (suffix := path.suffix.lower()) == ".parquet":
                rows = self._parquet_rows(path, settings, labelled)
            elif suffix in JSON_LINES:
                rows = self._json_rows(path, settings, labelled, tokenizer)
            elif is_tagged:
                rows = (("", [each.encode()], None) for each in sentences_in(path))
            elif self.is_prose:
                rows = self._prose_rows(path)
            else:
                rows = self._delimited_rows(path, settings, labelled)
            for place, cells, label in rows:
                for row in ([cell] for cell in cells) if apart else [cells]:
                    self._add(row, label, f"{path}, {place}")
        self._spool.finish()
        if 0 < len(self.codes) < len(self):
            raise InputError(f"Only some of {', '.join(map(str, paths))} have labels.")

    @classmethod
    def of_rows(cls, path: Path, rows: _Rows) -> "Records":
        """Rows that another reader has taken from this file."""
        return cls([path], DataSettings(), labelled=True, given=rows)

    def __len__(self) -> int:
        return (len(self._ends) - 1) // self.width

    @property
    def nbytes(self) -> int:
        return self._spool.size

    @property
    def where(self) -> str:
        return str(self.paths[0]) if len(self.paths) == 1 else f"{self.paths[0]} and its shards"

    @property
    def notes(self) -> list[str]:
        return unused_note("Rows without text, or comments,", self._skipped)

    def sizes(self) -> NDArray[np.integer]:
        """The bytes of each row."""
        return np.diff(np.array(self._ends)[:: self.width])

    def column(self, rows: Sequence[int], number: int = 0) -> Iterator[bytes]:
        cells = (row * self.width + number for row in rows)
        return self._spool.read((self._ends[cell], self._ends[cell + 1]) for cell in cells)

    def _add(self, cells: list[bytes], label: str | None, where: str) -> None:
        if not any(cell.strip() for cell in cells):
            if not (self.is_prose or self._apart):
                self._skipped.append(where)
            return
        if label == "":
            raise InputError(f"{where} has no label. Fill it in, or remove the row.")
        if label is not None:
            self.codes.append(self.labels.setdefault(label, len(self.labels)))
        self.width = len(cells)
        for cell in (c.decode().lower().encode() for c in cells) if self._lower_case else cells:
            self._spool.append(cell)
            self._ends.append(self._spool.size)
            self.checksum = zlib.crc32(cell, self.checksum)

    def _chosen(self, columns: Columns, names: Sequence[str] | None) -> None:
        def name(column: int) -> str:
            return repr(names[column]) if names else str(column + 1)

        self.label_column = None if columns.label is None else name(columns.label)
        self.unused_columns.update(map(name, columns.unused))

    def _prose_rows(self, path: Path) -> _Rows:
        first = len(self)
        for piece in text_pieces(path):
            if len(self) > first and piece.encode().strip():
                self.continuations.add(len(self))
            yield "", [piece.encode()], None

    def _json_rows(
        self, path: Path, settings: DataSettings, labelled: bool, tokenizer: Callable[[], Any]
    ) -> _Rows:
        rows = json_objects(path)
        if not (head := list(islice(rows, _JSON_ROWS_PROBED))):
            return
        probed = [row for _, row in head]
        names, columns, is_chat = _json_fields(probed, settings, str(path), labelled, self._apart)
        self._chosen(columns, names)
        inputs = [names[column] for column in columns.inputs]
        label = None if columns.label is None else names[columns.label]
        width = 1 if is_chat or self._apart else len(inputs)
        if len(self) and (is_chat, width) != (self.has_chats, self.width):
            raise InputError(f"{path} has other fields than {self.paths[0]}. Make them alike.")
        self.has_chats = is_chat
        for number, row in chain(head, rows):
            where = f"{path}, line {number}"
            if missing := [name for name in inputs if name not in row]:
                raise InputError(f"{where} has no field {missing[0]!r}. Add it, or remove the row.")
            if is_chat:
                texts = [chat_text(tokenizer(), row, inputs, where)]
            else:
                texts = [_json_text(row[name], name, where) for name in inputs]
            if label is not None and isinstance(row.get(label), list | dict):
                raise InputError(
                    f"{where}: {label} is no single label. Set data.label to a field that holds a "
                    "number or a name, or to false if there is none."
                )
            # JSON can spell half of an emoji, which UTF-8 cannot.
            cells = [text.encode(errors="replace") for text in texts]
            yield f"line {number}", cells, None if label is None else _written(row.get(label))

    def _delimited_rows(self, path: Path, settings: DataSettings, labelled: bool) -> _Rows:
        table = DelimitedFile.open(path)
        if self._apart and table.delimiter != "\t" and _is_prose(path, settings):
            table = replace(table, delimiter=None, quoted=False)  # Commas are part of the text.
        if not (head := table.head()):
            return
        names, skipped = find_header(head, settings, apart=self._apart)
        body = [cells for _, cells in head[skipped:]]
        if not body:
            return
        if skipped and names is None:
            logging.getLogger(__name__).warning(
                "%s: the lines before line %d are taken for a title.", path, head[skipped][0]
            )
        width = len(names) if names else sorted(map(len, body))[len(body) // 2]
        probed = [[cells[n] for cells in body if n < len(cells)] for n in range(width)]
        columns = choose_columns(
            names, probed, settings, str(path), labelled=labelled, apart=self._apart
        )
        self._chosen(columns, names)
        total = None
        for number, (line, cells) in enumerate(table.rows()):
            # Files that were joined repeat their header.
            if number < skipped or cells == names:
                continue
            if len(cells) < width and cells[0][:1] == "#":
                self._skipped.append(f"{path}, line {line}")
                continue
            if len(cells) > width:
                raise InputError(
                    f"{path}, line {line} has {len(cells)} cells and the table has {width}. "
                    f"Put quotes around text that holds {table.delimiter!r}."
                )
            cells = [*cells, *[""] * (width - len(cells))]
            label = None if columns.label is None else cells[columns.label]
            is_new = label is not None and label not in self.labels and is_number(label)
            total = line if is_new and is_summary(cells[columns.inputs[0]]) else None
            yield f"line {line}", [cells[column].encode() for column in columns.inputs], label
        if total is not None:
            raise InputError(f"{path}, line {total} sums the table up and is no sample. Remove it.")

    def _parquet_rows(self, path: Path, settings: DataSettings, labelled: bool) -> _Rows:
        import pyarrow
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
                names, number = file.schema_arrow.names, 0
                first = next(file.iter_batches(_PARQUET_ROWS), None)
                probed = [_probed(each) for each in first.columns] if first else [[]] * len(names)
                columns = choose_columns(
                    names, probed, settings, str(path), labelled=labelled, apart=self._apart
                )
                self._chosen(columns, names)
                inputs = [names[column] for column in columns.inputs]
                label = None if columns.label is None else names[columns.label]
                self.classes = _class_names(file.schema_arrow.metadata, label)
                wanted = [*inputs, *filter(None, [label])]
                for batch in file.iter_batches(_PARQUET_ROWS, columns=wanted):
                    for row in batch.to_pylist():
                        number += 1
                        cells = [self._cell(row[name], path, name) for name in inputs]
                        yield f"row {number}", cells, label and _written(row[label])
        except pyarrow.ArrowException as error:
            raise InputError(f"{path} is truncated or not Parquet ({error}).") from error

    def _cell(self, value: Any, path: Path, column: str) -> bytes:
        if isinstance(value, dict) and "bytes" in value:  # As the datasets library stores images.
            value = value["bytes"] or (path.parent / str(value.get("path"))).read_bytes()
        if isinstance(value, bytes):
            self.has_images = True
            return value
        if value is None or isinstance(value, str):
            return (value or "").strip().encode()
        raise InputError(
            f"The column {column} of {path} holds {type(value).__name__} values. "
            "Set data.columns to a column of text or of image files."
        )


def _probed(column: Any) -> list[Any]:
    """A few of a Parquet column's values, which may each be a photo."""
    return list(column.slice(0, _PARQUET_ROWS_PROBED).to_pylist())


def _is_tagged(path: Path, settings: DataSettings) -> bool:
    """Whether the file is in CoNLL's form, which is read only without its tags."""
    suffix = path.suffix.lower()
    may_be = suffix in (".txt", ".tsv", ".tab") and not settings.pack
    if suffix not in TAGGED and not (may_be and is_tagged_words(path)):
        return False
    if settings.label is not False:
        raise InputError(
            f"{path} has a tag for each word, as CoNLL files do, which only the built-in score of "
            "a transformers model for token classification reads. Set data.label=false to read its "
            "sentences without them, or give a Dataset with a label for each token."
        )
    return True


def _is_prose(path: Path, settings: DataSettings) -> bool:
    if path.suffix.lower() != ".txt" or settings.columns:
        return False
    if settings.pack is None and is_labelled_table(path):
        logging.getLogger(__name__).warning(
            "%s is read as a table. If it is running text, set data.pack=true.", path
        )
        return False
    return settings.pack is not False


def _json_fields(
    head: Sequence[dict[str, Any]], settings: DataSettings, where: str, labelled: bool, apart: bool
) -> tuple[list[str], Columns, bool]:
    """The fields, what each is used for, and whether the inputs are a conversation."""
    names = list(dict.fromkeys(name for row in head for name in row))
    chat = None if settings.columns or apart else chat_fields(names)
    cells = [[row.get(name) for row in head] for name in names]
    chosen = settings.model_copy(update={"columns": chat}) if chat else settings
    columns = choose_columns(names, cells, chosen, where, labelled=labelled, apart=apart)
    first = head[0].get(names[columns.inputs[0]])
    is_chat = chat is not None or (isinstance(first, list) and dict in map(type, first))
    if is_chat:  # The template reads a row's tools.
        columns = replace(columns, unused=tuple(c for c in columns.unused if names[c] != "tools"))
    return names, columns, is_chat


def _json_text(value: Any, name: str, where: str) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    raise InputError(
        f"{where}: {name} holds {json.dumps(value)[:40]}, which is no text. Put it in quotes, or "
        "set data.columns to the field with the text."
    )


def _written(label: Any) -> str:
    if label is None or label != label:  # NaN is how pandas leaves a cell empty.
        return ""
    return str(int(label) if isinstance(label, bool) else label).strip()


def _class_names(metadata: Any, column: str | None) -> list[str] | None:
    try:
        return list(
            map(str, json.loads(metadata[b"huggingface"])["info"]["features"][column]["names"])
        )
    except (KeyError, TypeError, ValueError):
        return None
