"""Tags of words in any scheme (IO, IOB1, BIO, BIOES, BILOU), as the outputs of a model."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from automl.errors import import_extra
from automl.text import folded

OUTSIDE = "O"
_SPAN = re.compile(r"(?i)([BIESLUM])[-_](.+)")
_PLACES = {"L": "E", "U": "S", "M": "I"}
_SHORT = {
    "person": "per",
    "location": "loc",
    "organization": "org",
    "organisation": "org",
    "miscellaneous": "misc",
}


class Entity(NamedTuple):
    kind: str
    first: int
    last: int


def plain(tag: str) -> str:
    """The tag as seqeval reads it, with one spelling for its kind. `PERSON` becomes `I-per`."""
    if tag in ("O", "o"):
        return OUTSIDE
    place, kind = found.groups() if (found := _SPAN.fullmatch(tag)) else ("I", tag)
    kind = re.sub(r"[\s_-]", "", folded(kind))
    return f"{_PLACES.get(place.upper(), place.upper())}-{_SHORT.get(kind, kind)}"


def entities_in(tags: Sequence[str]) -> list[Entity]:
    """The entities that `plain` tags mark, as CoNLL's own scoring finds them."""
    library = import_extra("seqeval.metrics.sequence_labeling", "tagging")
    return [Entity(*each) for each in library.get_entities(list(tags))]


@dataclass(frozen=True)
class Tagset:
    """The names of a tagger's outputs."""

    names: tuple[str, ...]

    @cached_property
    def tags(self) -> list[str]:
        return list(map(plain, self.names))

    @property
    def marks_entities(self) -> bool:
        """False where every word has a class of its own, such as its part of speech."""
        return OUTSIDE in self.tags and len(self.tags) > 1

    def has(self, tag: str) -> bool:
        return plain(tag)[1:] in self._kinds

    def fit(self, tags: Iterable[str]) -> float:
        """The share of the tags, other than O, that it has."""
        marked = [each for each in tags if plain(each) != OUTSIDE]
        return sum(map(self.has, marked)) / len(marked) if marked else 0.5

    def numbers(self, tags: Sequence[str]) -> list[int]:
        """The outputs that mark the same words, in this model's scheme. It must have the tags."""
        tags = list(map(plain, tags))
        if not self.marks_entities:
            return [self._number(tag[2:], f"{tag[0]}BIES") for tag in tags]
        numbers = [self._outputs[OUTSIDE]] * len(tags)
        for kind, first, last in entities_in(tags):
            numbers[first : last + 1] = [self._number(kind, "IBES")] * (last + 1 - first)
            numbers[last] = self._number(kind, "EIBS")
            numbers[first] = self._number(kind, "SBIE" if first == last else "BISE")
        return numbers

    @cached_property
    def _outputs(self) -> dict[str, int]:
        return {tag: number for number, tag in reversed(list(enumerate(self.tags)))}

    @cached_property
    def _kinds(self) -> set[str]:
        return {tag[1:] for tag in self.tags}

    def _number(self, kind: str, places: str) -> int:
        """The first of these places in an entity for which the model has an output."""
        tags = (f"{place}-{kind}" for place in places)
        return next(self._outputs[tag] for tag in tags if tag in self._outputs)
