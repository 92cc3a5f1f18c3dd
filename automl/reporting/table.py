"""A table of finished text. The terminal and the page lay out the same ones."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""
    """Shown quietly below the text."""


Row = tuple[Cell, ...]


@dataclass(frozen=True)
class Table:
    """The first column holds names and the others figures."""

    title: str
    header: tuple[str, ...]
    rows: tuple[Row, ...]
    caption: str = ""
    stressed_column: int | None = None
