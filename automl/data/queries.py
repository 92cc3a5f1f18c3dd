"""A reranker's data: pairs of a query and a passage, which are split and scored by query."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from automl.config.schema import MOST_CALIBRATION
from automl.data.batch import Batch
from automl.data.loading import Data
from automl.data.splits import DataSource, Split, Subset, Wrapped
from automl.data.tables import TableSamples

_Numbers = NDArray[np.integer]
_FEWEST_PASSAGES = 2
_FEWEST_QUERIES = 10
"""Of a table. Fewer do not fill three splits."""
_MIXED = 8
"""So many queries have their pairs mixed, so that the first few pairs are not all of one."""


@dataclass(frozen=True, eq=False)
class Queries:
    """One split whose samples are queries, so that no cut parts a query's passages."""

    pairs: TableSamples
    numbers: _Numbers
    """The query of each pair, counted from 0."""

    def __len__(self) -> int:
        return int(self.numbers.max()) + 1

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        return self.pairs.batch(np.flatnonzero(np.isin(self.numbers, indices)).tolist(), seed)

    def fingerprint(self) -> str:
        return self.pairs.fingerprint()


@dataclass(frozen=True, eq=False)
class _Pairs(Wrapped):
    """Pairs whose batches say which query each belongs to."""

    numbers: _Numbers

    def changed(self, batch: Batch) -> Batch:
        return batch

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        groups = torch.from_numpy(self.numbers[np.asarray(indices)]).long()
        return replace(self.samples.batch(indices, seed), groups=groups)


def by_query(source: DataSource) -> DataSource:
    """A table's pairs by their first text, if that recurs as a query does. Else the source."""
    parts: dict[str, Queries] = {}
    for part, pairs in source.parts.items():
        if not isinstance(pairs, TableSamples) or pairs.records.width != 2:
            return source
        seen: dict[bytes, int] = {}
        texts = pairs.records.column(range(len(pairs)))
        parts[part] = Queries(pairs, np.array([seen.setdefault(e, len(seen)) for e in texts]))
    queries = sum(map(len, parts.values()))
    if sum(len(each.pairs) for each in parts.values()) < _FEWEST_PASSAGES * queries:
        return source
    if queries < _FEWEST_QUERIES:
        note = f"The pairs have only {queries} first texts, too few to score rankings by query."
        return replace(source, notes=[*source.notes, note])
    return replace(source, parts={**parts})


def in_pairs(data: Data) -> Data:
    """Splits of queries as splits of their pairs, which are what the model runs on."""
    if not (isinstance(data.train, Subset) and isinstance(data.train.samples, Queries)):
        return data
    train = _pairs_of(data.train, len(data.train))
    return replace(
        data,
        train=train,
        calibration=train.cut(max(len(data.calibration), MOST_CALIBRATION))[0],
        reward=_pairs_of(data.reward, _MIXED),
        test=_pairs_of(data.test, 2 * _MIXED),
    )


def _pairs_of(split: Split, mixed: int) -> Subset:
    assert isinstance(split, Subset)
    queries = split.samples
    assert isinstance(queries, Queries)
    turns = np.full(len(queries), -1)
    turns[split.rows] = np.arange(len(split)) // mixed
    rows = np.random.default_rng(0).permutation(np.flatnonzero(turns[queries.numbers] >= 0))
    rows = rows[np.argsort(turns[queries.numbers[rows]], kind="stable")]
    ends = np.bincount(turns[queries.numbers[rows]]).cumsum()
    return Subset(_Pairs(queries.pairs, queries.numbers), rows, tuple(ends.tolist()))
