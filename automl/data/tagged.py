"""A tagger's data: sentences whose words have their tag at their first token."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from automl.config.inputs import DataSettings
from automl.data.batch import Batch
from automl.data.layouts import files_under, is_stray, unused_files
from automl.data.loading import open_path
from automl.data.records import Records
from automl.data.splits import DataSource, unused_note
from automl.data.tables import TableSamples, open_texts, tables_in, texts_in
from automl.data.tag_files import Sentence, has_words, read_sentences
from automl.data.tag_schemes import Tagset
from automl.data.tokens import NO_TARGET, TextTransform, load_tokenizer
from automl.errors import InputError
from automl.models.conventions import Conventions

_WITHOUT = "or set data.label=false to do without labels"


@dataclass(frozen=True, eq=False)
class TaggedSentences(TableSamples):
    """One split. A sentence is stored as its words with spaces between them."""

    words: NDArray[np.integer]
    """[word, 3]: the characters at which it starts and ends, and its tag."""
    firsts: NDArray[np.integer]
    """Each sentence's first word, and then the number of words."""

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        assert isinstance(self.decoder, TextTransform)
        tokens = self.decoder.tokenizer(
            [each.decode() for each in self.records.column(indices)],
            truncation=True,
            padding="max_length",
            max_length=self.decoder.length,
            return_offsets_mapping=True,
            return_tensors="np",
        )
        target = np.full(tokens["input_ids"].shape, NO_TARGET)
        for row, index in enumerate(indices):
            starts, ends, tags = self.words[self.firsts[index] : self.firsts[index + 1]].T
            # A token may start with the space before its word, so its end tells whose it is.
            token_ends = tokens["offset_mapping"][row, :, 1]
            owners = np.searchsorted(ends, token_ends).clip(max=len(ends) - 1)
            places = np.flatnonzero(token_ends > starts[owners])
            words, firsts = np.unique(owners[places], return_index=True)
            target[row, places[firsts]] = tags[words]
        return Batch(self.decoder.batch(self.records, indices).inputs, torch.from_numpy(target))

    def skim(self, indices: Sequence[int]) -> Batch:
        return Batch(())

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} {zlib.crc32(self.words.tobytes())}"


def open_tagged(path: Path, settings: DataSettings, model: Conventions) -> DataSource:
    """Files of words and tags. Any others are read as plain text."""
    files = _files(path)
    if not any(has_words(each, settings) for paths in files.values() for each in paths):
        source = open_path(path, settings, model)
        if any(getattr(each, "targets", None) is not None for each in source.parts.values()):
            raise InputError(
                f"{path} has a label for each row, and the model tags each word. Give a CoNLL "
                f"file, or JSON Lines with lists of tokens and tags, {_WITHOUT}."
            )
        return source
    tagset = Tagset(tuple(model.classes or settings.classes or ()))
    read = {
        part: [(each, read_sentences(each, settings, tagset.fit)) for each in paths]
        for part, paths in files.items()
    }
    # Benchmarks publish a test split without its tags.
    known = {part: own for part, own in read.items() if all(e[0].tags for _, e in own)}
    notes = unused_note("Splits without tags", read.keys() - (known or read).keys())
    if path.is_dir():
        used = {each.relative_to(path).as_posix() for own in files.values() for each in own}
        notes += unused_files(path, set(files_under(path)) - used)
    tables = {part: _records(own) for part, own in (known or read).items()}
    classes = list(tagset.names) or None
    source = open_texts(tables, {}, classes, load_tokenizer(settings, model), settings, model)
    source = replace(source, notes=[*notes, *source.notes], label_origin="its words' tags")
    return _with_tags(source, known, tagset, settings) if known else source


def _files(path: Path) -> Mapping[str, Sequence[Path]]:
    if not path.is_dir():
        return {"train": [path]}
    inner = [each for each in path.iterdir() if not is_stray(each.name)]
    found = tables_in(path) or texts_in([path])
    return found or (_files(inner[0]) if len(inner) == 1 and inner[0].is_dir() else {})


def _records(files: Sequence[tuple[Path, list[Sentence]]]) -> Records:
    # JSON can spell half of an emoji, which UTF-8 cannot.
    rows = (
        (f"line {each.line}", [" ".join(each.words).encode(errors="replace")], None)
        for _, sentences in files
        for each in sentences
    )
    return Records.of_rows(files[0][0], rows)


def _with_tags(
    source: DataSource,
    read: Mapping[str, Sequence[tuple[Path, list[Sentence]]]],
    tagset: Tagset,
    settings: DataSettings,
) -> DataSource:
    parts = {}
    for part, files in read.items():
        sentences = [(path, each) for path, own in files for each in own]
        words = []
        for path, each in sentences:
            sizes = np.array([len(word) for word in each.words])
            ends = (sizes + 1).cumsum() - 1
            numbers = _numbers(each.tags or [], tagset, settings, f"{path}, from line {each.line}")
            words.append(np.stack([ends - sizes, ends, numbers], 1).astype(np.int32))
        texts = source.parts[part]
        assert isinstance(texts, TableSamples)
        firsts = np.cumsum([0, *map(len, words)])
        parts[part] = TaggedSentences(
            texts.records, None, texts.decoder, np.concatenate(words), firsts
        )
    return replace(source, parts={**parts})


def _numbers(tags: list[str], tagset: Tagset, settings: DataSettings, where: str) -> list[int]:
    are_numbers = all(re.fullmatch(r"\d+", each) for each in tags)
    if are_numbers and not tagset.names:
        return list(map(int, tags))
    if are_numbers and not all(map(tagset.has, tags)):
        # Data sets and the models that were trained on them often number their tags differently.
        if max(map(int, tags)) >= len(names := settings.classes or ()):
            raise InputError(
                f"{where}: the tags are numbers, up to {max(map(int, tags))}. List the name of "
                f"each, from 0, in data.classes, {_WITHOUT}."
            )
        tags = [names[int(each)] for each in tags]
    if not tagset.names:
        raise InputError(
            f"{where}: the tags are names, and the model does not name its outputs. List those "
            f"in order in data.classes, {_WITHOUT}."
        )
    if odd := [each for each in tags if not tagset.has(each)]:
        raise InputError(
            f"{where}: the model has no tag like {odd[0][:40]!r}. Its own are "
            f"{', '.join(tagset.names[:20])}. Rename it, {_WITHOUT}."
        )
    return tagset.numbers(tags)
