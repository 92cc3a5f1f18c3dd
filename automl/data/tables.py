"""Text or images in CSV, TSV and Parquet files, and text in JSON Lines and plain files."""

import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from automl.config.inputs import DataSettings
from automl.data.arrays import Array
from automl.data.batch import Batch
from automl.data.columns import label_values, numbered_by, warn_of_misspelt_labels
from automl.data.image_files import decoded, fitted_pixels, require_readable
from automl.data.layouts import is_about_the_data, is_stray
from automl.data.pixels import ImageTransform
from automl.data.records import TAGGED, Records
from automl.data.sequences import PackedSamples, TokenStream, usual_length
from automl.data.splits import (
    PARTS,
    ClassNames,
    DataSource,
    Samples,
    part_named,
    spread_rows,
    unused_note,
)
from automl.data.text_files import JSON_LINES
from automl.data.tokens import TextTransform, load_tokenizer
from automl.errors import InputError
from automl.models.conventions import Conventions

TABLE_EXTENSIONS = (".csv", ".tsv", ".tab", ".parquet")
TEXT_EXTENSIONS = (*JSON_LINES, ".txt", *TAGGED)
_IMAGES_PROBED = 32


@dataclass(frozen=True, eq=False)
class TableSamples:
    """One split of a table, tokenised or decoded a batch at a time."""

    records: Records
    targets: Array | None
    decoder: TextTransform | ImageTransform

    def __len__(self) -> int:
        return len(self.records)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        if isinstance(self.decoder, TextTransform):
            batch = self.decoder.batch(self.records, indices)
        else:
            batch = Batch(decoded(self.decoder, _images(self.records, indices)))
        if self.targets is None:
            return batch
        return Batch(batch.inputs, torch.from_numpy(self.targets[np.asarray(indices)]))

    def skim(self, indices: Sequence[int]) -> Batch:
        if isinstance(self.decoder, ImageTransform):
            require_readable(self.decoder, _images(self.records, indices))
        if self.targets is None:
            return Batch(())
        return Batch((), torch.from_numpy(self.targets[np.asarray(indices)]))

    def origin(self, index: int) -> str:
        return f"sample {index + 1} of {self.records.where}"

    def fingerprint(self) -> str:
        labels = 0 if self.targets is None else zlib.crc32(self.targets.tobytes())
        return f"{len(self)} {self.records.checksum} {labels}"


def tables_in(folder: Path) -> dict[str, list[Path]]:
    """Each split's files, such as `sst2_dev.tsv`, `test-00000.parquet` or `train/*.parquet`."""
    found = _files_by_split(folder, TABLE_EXTENSIONS)
    unnamed = found.pop("", [])
    parts = found or ({"train": unnamed} if unnamed else {})
    for paths in parts.values():
        # Numbered shards are one table; train.csv beside train.parquet is probably a copy.
        if len({re.sub(r"\d+", "", path.name) for path in paths}) > 1:
            raise InputError(
                f"{folder} holds {paths[0].name} and {paths[1].name}. Keep one table for each of "
                "train, val and test, named so, or set data.source to one file."
            )
    return {part: parts[part] for part in PARTS if part in parts}


def texts_in(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Each split's JSON Lines or .txt files, from the first of these folders that has any.

    Files that are named for a split come before others, which are all for training.
    """
    fallback: list[Path] = []
    for folder in folders:
        found = _files_by_split(folder, TEXT_EXTENSIONS)
        unnamed = [each for each in found.pop("", ()) if not is_about_the_data(each.name)]
        if found:
            return {part: _of_one_kind(found[part]) for part in PARTS if part in found}
        fallback = fallback or unnamed
    return {"train": _of_one_kind(fallback)} if fallback else {}


def _files_by_split(folder: Path, extensions: Sequence[str]) -> dict[str, list[Path]]:
    """Those whose name gives no split are under the empty name."""
    found: dict[str, list[Path]] = {}
    inner = [each for each in folder.iterdir() if each.is_dir() and part_named(each.name)]
    for path in sorted(path for each in (folder, *inner) for path in each.iterdir()):
        if path.suffix.lower() in extensions and not is_stray(path.name):
            words = re.split(r"[\W_]+", path.stem) if path.parent == folder else [path.parent.name]
            found.setdefault(next(filter(None, map(part_named, words)), ""), []).append(path)
    return found


def _of_one_kind(paths: list[Path]) -> list[Path]:
    if other := next((p for p in paths if p.suffix.lower() != paths[0].suffix.lower()), None):
        raise InputError(
            f"{other.parent} holds {paths[0].name} and {other.name}, which may be the same text. "
            "Keep one kind of file for each split, or set data.source to one file."
        )
    return paths


def open_tables(
    paths: Mapping[str, Sequence[Path]], settings: DataSettings, model: Conventions
) -> DataSource:
    labelled, apart = not model.predicts_next_token, model.targets == "none"
    if settings.pack and labelled:
        raise InputError(
            "data.pack is for a transformers model that predicts the next token. Remove it."
        )
    tokenizer = cache(partial(load_tokenizer, settings, model))
    read = partial(Records, labelled=labelled, apart=apart, lower_case=model.lower_case)
    tables = {part: read(each, settings, tokenizer=tokenizer) for part, each in paths.items()}
    for records in tables.values():
        if len(records) == 0:
            raise InputError(f"{records.paths[0]} holds no samples. Fill it or remove it.")
    # Benchmarks publish a test split whose labels are missing or all -1.
    known = {part: each for part, each in tables.items() if each.labels.keys() - {"-1"}}
    bare = [each.where for part, each in tables.items() if known and part not in known]
    tables = known or tables
    targets, classes = _targets(tables, settings, model)
    first = next(iter(tables.values()))
    if first.has_images:
        probes = _images(first, spread_rows(len(first), _IMAGES_PROBED))
        pixels, shape = fitted_pixels(ImageTransform.of(model.filled(settings)), probes)
        source = DataSource(
            {part: TableSamples(each, targets.get(part), pixels) for part, each in tables.items()},
            pixels.describe(shape, classes),
        )
    else:
        source = open_texts(tables, targets, classes, tokenizer(), settings, model)
    columns = set().union(*(each.unused_columns for each in tables.values()))
    notes = [
        *unused_note("Files without labels", bare),
        *unused_note(f"Columns of {first.where}", () if settings.columns else columns),
        *(note for each in tables.values() for note in each.notes),
        *source.notes,
    ]
    origin = f"column {first.label_column}" if targets else "the text's own next tokens"
    unnumbered = None
    if targets and classes and not (settings.classes or model.classes or first.classes):
        unnumbered = ClassNames(classes, next(iter(targets.values())))
    return replace(source, notes=notes, label_origin=origin, class_names=unnumbered)


def open_texts(
    tables: Mapping[str, Records],
    targets: Mapping[str, Array],
    classes: list[str] | None,
    tokenizer: Any,
    settings: DataSettings,
    model: Conventions,
) -> DataSource:
    """The texts of these tables, tokenised."""
    if settings.mean or settings.std or settings.size:
        raise InputError("data.mean, data.std and data.size are for images, and this is text.")
    streams = {
        part: TokenStream(records, tokenizer)
        for part, records in tables.items()
        if model.predicts_next_token and _is_packed(records, settings)
    }
    padded = {part: records for part, records in tables.items() if part not in streams}
    usual = usual_length(streams.values()) if streams else None
    text, notes = TextTransform.fitted(tokenizer, list(padded.values()), settings, model, usual)
    parts: dict[str, Samples] = {
        part: PackedSamples.of(streams[part], text)
        if part in streams
        else TableSamples(records, targets.get(part), text)
        for part, records in tables.items()
    }
    notes += [note for stream in streams.values() for note in stream.notes]
    preprocessing = {"length": text.length, "classes": classes}
    return DataSource(parts, preprocessing, text.files(), notes=notes, tokenizer=tokenizer)


def _is_packed(records: Records, settings: DataSettings) -> bool:
    if settings.pack is not None:
        return settings.pack
    is_json = records.paths[0].suffix.lower() in JSON_LINES
    return records.is_prose or (is_json and not records.has_chats)


def _images(records: Records, rows: Sequence[int]) -> list[tuple[io.BytesIO, str]]:
    cells = zip(rows, records.column(rows), strict=True)
    return [(io.BytesIO(cell), f"in row {row + 1} of {records.where}") for row, cell in cells]


def _targets(
    tables: Mapping[str, Records], settings: DataSettings, model: Conventions
) -> tuple[dict[str, Array], list[str] | None]:
    written = {label for records in tables.values() for label in records.labels}
    if not written - {"-1"}:
        return {}, settings.classes or model.classes
    first = next(iter(tables.values()))
    classes = settings.classes or model.classes
    if not classes and (classes := label_values(written, None, str(first.paths[0]))[1]):
        warn_of_misspelt_labels(_label_counts(tables.values()), str(first.paths[0]))
    targets = {part: _numbered(records, classes) for part, records in tables.items()}
    is_real = any(each.dtype.kind == "f" for each in targets.values())
    targets = {p: each.astype(np.float32 if is_real else np.int64) for p, each in targets.items()}
    return targets, classes or first.classes


def _label_counts(tables: Iterable[Records]) -> Counter[str]:
    counts = Counter[str]()
    for records in tables:
        counts.update(map(list(records.labels).__getitem__, records.codes))
    return counts


def _numbered(records: Records, classes: list[str] | None) -> Array:
    values = label_values(records.labels, classes, str(records.paths[0]))[0]
    own = {str(number): name for number, name in enumerate(records.classes or ())}
    # The file may number the same classes in another order than the model does.
    if values.keys() <= own.keys() and (places := numbered_by(classes, list(own.values()))):
        values = {label: places[own[label]] for label in values}
    return np.array([values[label] for label in records.labels])[np.array(records.codes)]
