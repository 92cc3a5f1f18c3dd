"""BEIR's layout (Thakur et al., 2021): corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from automl.config.inputs import DataSettings
from automl.data.columns import is_number
from automl.data.delimited import DelimitedFile
from automl.data.layouts import files_under, is_stray, unused_files
from automl.data.queries import Queries
from automl.data.records import Records
from automl.data.splits import PARTS, DataSource, parts_among, spread_rows, unused_note
from automl.data.tables import TableSamples, open_texts
from automl.data.text_files import json_objects
from automl.data.tokens import load_tokenizer
from automl.errors import InputError
from automl.models.conventions import Conventions

_CORPUS, _QUERIES = "corpus.jsonl", "queries.jsonl"
_Judgements = dict[str, dict[str, float]]
"""By query and passage, the relevance."""
_MOST_QUERIES, _MOST_SEARCHED = 2000, 50_000
_CANDIDATES = 50
_K1, _B = 0.9, 0.4
_HEADER = ("query|qid|topic", "corpus|doc|passage|pid", "score|rel|label|grade")


def beir_folder(path: Path) -> Path | None:
    """The folder in this layout that the path is, or wraps as an unpacked archive does."""
    inner = [each for each in path.iterdir() if not is_stray(each.name)] if path.is_dir() else []
    folders = (path, *inner) if len(inner) == 1 else (path,)
    return next((e for e in folders if (e / _CORPUS).is_file() and (e / _QUERIES).is_file()), None)


def open_beir(root: Path, settings: DataSettings, model: Conventions) -> DataSource:
    """Each query with its judged passages. BM25 adds others where none is judged irrelevant."""
    files, queries = _judgement_files(root), dict(_texts(root / _QUERIES))
    judged = {part: _judgements(path) for part, path in files.items()}
    judged = judged or {"test": {query: {} for query in queries}}
    used = {_CORPUS, _QUERIES, *(each.relative_to(root).as_posix() for each in files.values())}
    notes = unused_files(root, set(files_under(root)) - used)
    for part, own in judged.items():
        if len(own) > _MOST_QUERIES:
            notes.append(f"{_MOST_QUERIES:,} of the {len(own):,} {part} queries are used.")
            names = list(own)
            judged[part] = {names[n]: own[names[n]] for n in spread_rows(len(own), _MOST_QUERIES)}
    passages = _passages(root / _CORPUS, judged.values())
    for part, path in files.items():
        notes += _drop_unknown(judged[part], queries, passages, path)
    notes += _add_candidates(judged.values(), queries, passages)
    tables, targets, numbers = {}, {}, {}
    for part, own in judged.items():
        pairs = [(query, passage) for query in own for passage in own[query]]
        rows = ((f"{q}, {p}", [queries[q].encode(), passages[p].encode()], None) for q, p in pairs)
        tables[part] = Records.of_rows(files.get(part, root / _QUERIES), rows)
        numbers[part] = np.repeat(np.arange(len(own)), [len(each) for each in own.values()])
        if files and settings.label is not False:
            targets[part] = np.array([own[q][p] for q, p in pairs], np.float32)
    source = open_texts(tables, targets, None, load_tokenizer(settings, model), settings, model)
    parts = {
        part: Queries(pairs, numbers[part])
        for part, pairs in source.parts.items()
        if isinstance(pairs, TableSamples)
    }
    return replace(source, parts={**parts}, notes=[*notes, *source.notes], label_origin="qrels")


def _judgement_files(root: Path) -> dict[str, Path]:
    found = [each for each in sorted(root.glob("qrels/*")) if not is_stray(each.name)]
    found = found or [each for each in sorted(root.glob("qrels*")) if each.is_file()]
    named = parts_among((each.stem for each in found), str(root / "qrels"))
    if len(found) > 1 and not named:
        raise InputError(f"Name the files in {root / 'qrels'} for a split: {', '.join(PARTS)}.")
    by_stem = {each.stem: each for each in found}
    parts = {part: by_stem[stem] for part, stem in named.items()}
    return parts or dict(zip(["test"], found, strict=False))


def _texts(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's id, and its text after any title."""
    is_empty = True
    for number, row in json_objects(path):
        name, parts = row.get("_id", row.get("id")), [row.get("title") or "", row.get("text")]
        if not isinstance(name, str | int) or not all(isinstance(each, str) for each in parts):
            raise InputError(f'{path}, line {number} needs an "_id", and a "text" in quotes.')
        is_empty, text = False, " ".join(each.strip() for each in map(str, parts)).strip()
        if text:  # JSON can spell half of an emoji, which UTF-8 cannot.
            yield str(name).strip(), text.encode(errors="replace").decode()
    if is_empty:
        raise InputError(f"{path} holds no texts. Fill it.")


def _judgements(path: Path) -> _Judgements:
    """Rows of a query, a passage and the relevance. TREC's have an unused second column."""
    found: _Judgements = {}
    order, header, unread = None, None, None
    for line, written in DelimitedFile.open(path).rows():
        cells = written[0].split() if len(written) == 1 else written
        if cells[0].startswith("#") or cells == header:
            continue
        if not found and (named := _columns(cells)):
            order, header, unread = named, cells, None
            continue
        columns = order or {3: (0, 1, 2), 4: (0, 2, 3)}.get(len(cells))
        if not columns or max(columns) >= len(cells) or not is_number(cells[columns[2]]):
            unread = unread or line  # Above a header, it is a title.
            continue
        query, passage, grade = (cells[column] for column in columns)
        relevance = max(float(grade.replace(",", ".")), 0.0)
        if found.setdefault(query, {}).setdefault(passage, relevance) != relevance:
            raise InputError(f"{path}, line {line} judges {passage} again, and differently.")
    if unread or not found:
        raise InputError(
            f"{path}, line {unread or 1} is no judgement. Each row needs a query's id, a passage's "
            "id and a number, under a header of query-id, corpus-id and score."
        )
    return found


def _columns(cells: list[str]) -> tuple[int, ...] | None:
    """Where the three columns are, if this row is a header."""
    found = tuple(
        next((n for n, cell in enumerate(cells) if re.match(rf"(?i)({names})\D*$", cell)), -1)
        for names in _HEADER
    )
    return found if len(set(found) - {-1}) == len(_HEADER) else None


def _passages(path: Path, splits: Collection[_Judgements]) -> dict[str, str]:
    """The judged passages, and the first others, as a corpus may have millions."""
    wanted = {passage for split in splits for own in split.values() for passage in own}
    found: dict[str, str] = {}
    for name, text in _texts(path):
        if (name in wanted or len(found) < _MOST_SEARCHED) and found.setdefault(name, text) != text:
            raise InputError(f"{path} has two texts with the id {name}. Give each its own.")
    return found


def _drop_unknown(
    judged: _Judgements, queries: Mapping[str, str], passages: Mapping[str, str], path: Path
) -> list[str]:
    lost = set()
    for query, own in list(judged.items()):
        lost |= {name for name in own if name not in passages} if query in queries else {query}
        judged[query] = {name: grade for name, grade in own.items() if name in passages}
        if query not in queries or not judged[query]:
            del judged[query]
    if not judged:
        raise InputError(
            f"{path} judges nothing that {_QUERIES} and {_CORPUS} hold: they lack {min(lost)!r}. "
            "Check the ids, and the order of the columns."
        )
    return unused_note(f"Ids without a text in {path}", lost)


def _add_candidates(
    splits: Collection[_Judgements], queries: Mapping[str, str], passages: Mapping[str, str]
) -> list[str]:
    """Relevant passages alone can be put in no wrong order. Unjudged ones count as irrelevant."""
    short = [(q, own) for split in splits for q, own in split.items() if all(own.values())]
    if not short:
        return []
    names = list(passages)
    rankings = _bm25([queries[query] for query, _ in short], list(passages.values()))
    for (_, own), ranking in zip(short, rankings, strict=True):
        for place in ranking:
            own.setdefault(names[place], 0.0)
    return [
        f"{len(short):,} queries have no passage that is judged irrelevant, and also get the "
        f"{min(_CANDIDATES, len(names))} that BM25 ranks first among {len(names):,}."
    ]


def _bm25(queries: list[str], passages: list[str]) -> Iterator[list[int]]:
    """For each query, the places of its best passages (Robertson and Zaragoza, 2009)."""
    asked = [set(re.findall(r"\w+", each.lower())) for each in queries]
    wanted, lengths = set().union(*asked), np.zeros(len(passages))
    postings = defaultdict[str, list[tuple[int, int]]](list)
    for place, passage in enumerate(passages):
        words = Counter(re.findall(r"\w+", passage.lower()))
        lengths[place] = words.total()
        for word in wanted & words.keys():
            postings[word].append((place, words[word]))
    damping = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1))
    arrays = {word: np.array(each).T for word, each in postings.items()}
    for own in asked:
        scores = np.zeros(len(passages))
        for places, counts in (arrays[word] for word in sorted(own & arrays.keys())):
            rarity = np.log1p((len(passages) - len(places) + 0.5) / (len(places) + 0.5))
            scores[places] += rarity * counts / (counts + damping[places])
        yield np.argsort(-scores, kind="stable")[:_CANDIDATES].tolist()
