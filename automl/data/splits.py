"""Splits: their names, and samples in a fixed random order that are decoded a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from automl.data.batch import Batch
from automl.errors import InputError

PARTS = ("train", "val", "test")
_NAMED = 4
_SYNONYMS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
}


def part_named(name: str) -> str | None:
    """The split that a name such as `dev` or `t10k` stands for, or None."""
    return next((part for part, names in _SYNONYMS.items() if name.lower() in names), None)


def parts_among(names: Iterable[str], where: str) -> dict[str, str]:
    """The written name of each part that is present."""
    found: dict[str, str] = {}
    for name in names:
        if part := part_named(name):
            if part in found:
                raise InputError(f"{where} has both {found[part]} and {name}. Keep one of them.")
            found[part] = name
    return {part: found[part] for part in PARTS if part in found}


class Split(Protocol):
    """Samples that can be read by index, a batch at a time."""

    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        """These samples, ready for the model, on the CPU. `seed` drives random transforms."""
        ...


class Samples(Split, Protocol):
    """One split of a data source, in its stored order."""

    def fingerprint(self) -> str:
        """Changes with the content, but not with where it is kept."""
        ...


def skim(split: Split, indices: Sequence[int]) -> Batch:
    """Checks these samples as cheaply as the split can, and returns what is left to check.

    A split with its own `skim` checks its inputs itself, and returns only the target.
    """
    return getattr(split, "skim", split.batch)(indices)


def origin(split: Split, index: int) -> str:
    """Where a sample is stored, in words."""
    return split.origin(index) if hasattr(split, "origin") else f"sample {index}"


@dataclass(frozen=True, eq=False)
class ClassNames:
    """Classes that the data names and nothing numbers. Its labels are places in `names`."""

    names: list[str]
    codes: NDArray[np.integer]
    """The labels of the source's first split."""
    empty: Sequence[str] = ()
    """Further names, of folders that hold no sample."""


@dataclass(frozen=True)
class DataSource:
    """An opened data source: those of train, val and test that it has, and their preprocessing."""

    parts: dict[str, Samples]
    preprocessing: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)
    """What else the preprocessing needs: a tokenizer's files."""
    label_problem: str | None = None
    """Why the labels that the source has were left out."""
    label_origin: str = "the samples' targets"
    class_names: ClassNames | None = None
    notes: Sequence[str] = ()
    """What of the data is not used, or not used whole."""
    tokenizer: Any = None


@dataclass(frozen=True, eq=False)
class Subset:
    """Some rows of a split, in a fixed order."""

    samples: Split
    rows: NDArray[np.integer]
    ends: tuple[int, ...] = ()
    """Where samples are scored in groups, the counts of first samples that part no group."""

    @classmethod
    def shuffled(cls, samples: Split, seed: Sequence[int]) -> "Subset":
        rows = np.random.default_rng(seed).permutation(len(samples))
        return cls(samples, rows.astype(np.min_scalar_type(len(samples))))

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        return self.samples.batch(self.rows[np.asarray(indices)].tolist(), seed)

    def skim(self, indices: Sequence[int]) -> Batch:
        return skim(self.samples, self.rows[np.asarray(indices)].tolist())

    def origin(self, index: int) -> str:
        return origin(self.samples, int(self.rows[index]))

    def cut(self, count: int) -> tuple["Subset", "Subset"]:
        """The first `count` samples, and the rest."""
        return Subset(self.samples, self.rows[:count]), Subset(self.samples, self.rows[count:])


@dataclass(frozen=True, eq=False)
class Wrapped(ABC):
    """A split whose labels are changed as they are read."""

    samples: Split

    @abstractmethod
    def changed(self, batch: Batch) -> Batch: ...

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        return self.changed(self.samples.batch(indices, seed))

    def skim(self, indices: Sequence[int]) -> Batch:
        return self.changed(skim(self.samples, indices))

    def origin(self, index: int) -> str:
        return origin(self.samples, index)


class Unlabelled(Wrapped):
    """A split without its labels."""

    def changed(self, batch: Batch) -> Batch:
        return replace(batch, target=None)


def whole_count(split: Split, wanted: int) -> int:
    """How many of the split's first samples to score: those wanted, and their groups' others."""
    ends = split.ends if isinstance(split, Subset) else ()
    return next((end for end in ends if end >= wanted), min(wanted, len(split)))


def unused_note(kind: str, names: Iterable[str]) -> list[str]:
    """A note that names the files, arrays or columns which are not read, if there are any."""
    if not (found := sorted(names)):
        return []
    more = f" and {len(found) - _NAMED:,} more" if len(found) > _NAMED else ""
    return [f"{kind} that are not used: {', '.join(found[:_NAMED])}{more}."]


def spread_rows(length: int, count: int) -> list[int]:
    """At most `count` rows drawn at random, the same ones every time."""
    return sorted(np.random.default_rng(0).choice(length, min(length, count), False).tolist())
