"""Results in the terminal."""

import re
from collections.abc import Iterable, Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from automl.records.result import RunResult
from automl.reporting import formatting as fmt
from automl.reporting.comparison import comparison_table, comparison_warnings
from automl.reporting.delivery import delivery_tables, run_facts
from automl.reporting.headline import highlights, origin_sentence
from automl.reporting.models import side_by_side
from automl.reporting.slots import SlotRow, SlotTable, frozen_by_reason, slot_tables
from automl.reporting.table import Cell, Row, Table

_CONTROL_CODES = r"[\x00-\x09\x0b-\x1f\x7f-\x9f]"
_MOST_SLOTS_IN_FULL = 24
_SLOTS_IN_EXCERPT = 12
_MOST_FROZEN_REASONS = 8
_MOST_FROZEN_NAMES = 4


def print_result(console: Console, result: RunResult) -> None:
    _print_headline(console, result)
    _print_remarks(console, result.warnings, result.notes)
    excerpts = map(_slot_excerpt, slot_tables(result))
    for table in (side_by_side(result), *excerpts):
        _print_table(console, table)
    _print_frozen(console, frozen_by_reason(result))
    for table in delivery_tables(result):
        _print_table(console, table)
    console.print()
    _print_pairs(console, ((_text(label, "dim"), _text(fact)) for label, fact in run_facts(result)))
    if result.apply_command:
        _print_title(console, "Apply this policy")
        # Left for the terminal to wrap, so that it is copied as one line.
        console.print(_text(result.apply_command), soft_wrap=True)


def print_comparison(console: Console, results: Sequence[tuple[str, RunResult]]) -> None:
    """Each result comes with its label, such as the run's path."""
    _print_table(console, comparison_table(results))
    _print_remarks(console, comparison_warnings([result for _, result in results]), notes=())


def _text(content: str, style: str = "") -> Text:
    """Names come from files, so neither markup nor escape codes in them may take effect."""
    return Text(re.sub(_CONTROL_CODES, lambda code: ascii(code[0])[1:-1], content), style=style)


def _print_title(console: Console, title: str) -> None:
    console.print()
    console.print(_text(title, "bold"))


def _print_pairs(console: Console, pairs: Iterable[tuple[Text, Text]]) -> None:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold")
    grid.add_column(overflow="fold")
    for pair in pairs:
        grid.add_row(*pair)
    console.print(grid)


def _print_headline(console: Console, result: RunResult) -> None:
    _print_title(console, f"automl {result.command}: {result.name}")
    console.print(_text(origin_sentence(result)))
    console.print()
    lines = []
    for item in highlights(result):
        before = f"{item.before} -> " if item.before else ""
        detail = f"  ({item.detail})" if item.detail else ""
        line = Text.assemble(before, (item.value, "bold"), (detail, "dim"))
        lines.append((_text(item.label), line))
    _print_pairs(console, lines)


def _print_remarks(console: Console, warnings: Sequence[str], notes: Sequence[str]) -> None:
    remarks = [
        *((Text("Warning", "bold yellow"), _text(warning, "bold")) for warning in warnings),
        *((Text("Note", "dim"), _text(note)) for note in notes),
    ]
    if remarks:
        console.print()
        _print_pairs(console, remarks)


def _print_table(console: Console, table: Table) -> None:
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
            _text(heading),
            justify="right" if index else "left",
            overflow="fold",
            style="bold" if index == table.stressed_column else "",
        )
    for row in table.rows:
        grid.add_row(*map(_cell, row))
    _print_title(console, table.title)
    console.print(grid)
    if table.caption:
        console.print(_text(table.caption, "dim"))


def _cell(cell: Cell) -> Text:
    text = _text(cell.text)
    return Text.assemble(text, "\n", _text(cell.aside, "dim")) if cell.aside else text


def _slot_excerpt(table: SlotTable) -> Table:
    rows, caption = table.rows, ""
    if len(rows) > _MOST_SLOTS_IN_FULL:
        deepest = sorted(range(len(rows)), key=lambda at: rows[at].share(rows[at].kept))
        caption = f"The {_SLOTS_IN_EXCERPT} most reduced of {len(rows):,} slots; "
        caption += "ratios.txt has them all."
        rows = tuple(rows[at] for at in sorted(deepest[:_SLOTS_IN_EXCERPT]))
    header = ("slot", "full", *table.baselines, table.delivered, "kept")
    return Table(table.title, header, tuple(map(_slot_row, rows)), caption, len(header) - 2)


def _slot_row(row: SlotRow) -> Row:
    values = (row.full, *row.baselines.values(), row.kept)
    kept = "frozen" if row.frozen else fmt.share(row.kept, row.full)
    return (Cell(row.name), *(Cell(f"{value:,}") for value in values), Cell(kept))


def _print_frozen(console: Console, frozen: dict[str, list[str]]) -> None:
    if not frozen:
        return
    _print_title(console, "Frozen slots")
    groups = list(frozen.items())
    for reason, names in groups[:_MOST_FROZEN_REASONS]:
        listed = ", ".join(names[:_MOST_FROZEN_NAMES])
        if len(names) > _MOST_FROZEN_NAMES:
            listed += f" and {len(names) - _MOST_FROZEN_NAMES:,} more"
        console.print(_text(f"{listed}: {reason}"))
    if others := sum(len(names) for _, names in groups[_MOST_FROZEN_REASONS:]):
        console.print(_text(f"And {others:,} more; automl inspect lists them all.", "dim"))
