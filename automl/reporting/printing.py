"""Text, tables and remarks on a terminal. Users' names are never read as markup."""

import re
from collections.abc import Iterable, Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from automl.reporting.table import Cell, Table

_CONTROL_CODES = r"[\x00-\x09\x0b-\x1f\x7f-\x9f]"


def plain_text(content: str, style: str = "") -> Text:
    """Names come from files, so neither markup nor escape codes in them may take effect."""
    return Text(re.sub(_CONTROL_CODES, lambda code: ascii(code[0])[1:-1], content), style=style)


def print_title(console: Console, title: str) -> None:
    console.print()
    console.print(plain_text(title, "bold"))


def print_pairs(console: Console, pairs: Iterable[tuple[Text, Text]]) -> None:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold")
    grid.add_column(overflow="fold")
    for pair in pairs:
        grid.add_row(*pair)
    console.print(grid)


def print_remarks(console: Console, warnings: Sequence[str], notes: Sequence[str]) -> None:
    remarks = [
        *((Text("Warning", "bold yellow"), plain_text(warning, "bold")) for warning in warnings),
        *((Text("Note", "dim"), plain_text(note)) for note in notes),
    ]
    if remarks:
        console.print()
        print_pairs(console, remarks)


def print_table(console: Console, table: Table) -> None:
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
        header_style="",
        border_style="dim",
    )
    for index, heading in enumerate(table.header):
        # Folding, unlike the default ellipsis, never drops a character.
        grid.add_column(
            plain_text(heading),
            justify="right" if index else "left",
            overflow="fold",
            style="bold" if index == table.stressed_column else "",
        )
    for row in table.rows:
        grid.add_row(*map(_cell, row))
    print_title(console, table.title)
    console.print(grid)
    if table.caption:
        console.print(plain_text(table.caption, "dim"))


def _cell(cell: Cell) -> Text:
    text = plain_text(cell.text)
    return Text.assemble(text, "\n", plain_text(cell.aside, "dim")) if cell.aside else text
