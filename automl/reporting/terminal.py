"""Prints a run's report, or a comparison of runs, with rich."""

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from automl.reporting import formatting as fmt
from automl.reporting import verdict
from automl.reporting.formatting import Cell, Row, Table
from automl.reporting.goal import baseline_table, changes_table, goal_verdict
from automl.reporting.headline import (
    Highlight,
    comparison_table,
    comparison_warnings,
    highlights,
    origin_sentence,
    score_highlight,
)
from automl.reporting.models import delivered_name, side_by_side
from automl.reporting.tables import (
    SlotRow,
    SlotTable,
    files_table,
    front_table,
    frozen_by_reason,
    generation_table,
    run_facts,
    slot_tables,
    text_kinds_table,
    timings_table,
)
from automl.reporting.terms import terms_in
from automl.runs.result import RunResult

_CONTROL_CODES = r"[\x00-\x09\x0b-\x1f\x7f-\x9f]"
_STATUS_COLOURS = {"met": "green", "not proven": "yellow", "missed": "red"}
_UNWRAPPED = 1000
_MOST_SLOTS_IN_FULL = 24
_SLOTS_IN_EXCERPT = 12
_MOST_FROZEN_REASONS = 8
_MOST_FROZEN_NAMES = 4


def plain_text(content: str, style: str = "") -> Text:
    """Text in which neither markup nor escape codes take effect, as names come from files."""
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
            justify="right" if index and not table.is_prose else "left",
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


def print_result(console: Console, result: RunResult) -> None:
    print_title(console, f"automl {result.command}: {result.name}")
    _print_goal(console, result)
    _print_what(console, result)
    _print_verdict(console, result)
    if changes := changes_table(result):
        rows = tuple(tuple(Cell(_encodable(console, c.text)) for c in row) for row in changes.rows)
        print_table(console, replace(changes, rows=rows))
    _print_next_steps(console, result)
    _print_details(console, result)
    # The terms are those of the text as it stands, without code and generated texts.
    copy = Console(file=io.StringIO(), width=_UNWRAPPED)
    for part in (_print_goal, _print_what, _print_verdict, _print_details):
        part(copy, result)
    print_title(console, "Terms")
    terms = terms_in(cast(io.StringIO, copy.file).getvalue(), result.metric).items()
    print_pairs(console, ((plain_text(term), plain_text(text, "dim")) for term, text in terms))


def print_comparison(console: Console, results: Sequence[tuple[str, RunResult]]) -> None:
    """Prints a row for each result. Each comes with its label, such as the run's path."""
    print_table(console, comparison_table(results))
    print_remarks(console, comparison_warnings([result for _, result in results]), notes=())


def _print_question(console: Console, question: str) -> None:
    console.print()
    console.rule(plain_text(question, "bold"), align="left", characters="-", style="dim")


def _encodable(console: Console, text: str) -> str:
    """Data and models may have characters that this terminal cannot show."""
    return text.encode(console.encoding, "replace").decode(console.encoding)


def _print_goal(console: Console, result: RunResult) -> None:
    if (found := goal_verdict(result)) is None:
        return
    console.print(plain_text(f"Goal: {found.goal}."))
    status = plain_text(f"{found.status.capitalize()}. ", f"bold {_STATUS_COLOURS[found.status]}")
    console.print(Text.assemble(status, plain_text(found.text)))
    if baseline := baseline_table(result):
        print_table(console, baseline)


def _print_what(console: Console, result: RunResult) -> None:
    _print_question(console, "What did I get?")
    console.print(plain_text(origin_sentence(result)))
    console.print()
    print_pairs(console, map(_highlight, highlights(result)))
    _print_filled(console, timings_table(result), generation_table(result))


def _print_filled(console: Console, *tables: Table) -> None:
    for table in (each for each in tables if each.rows):
        print_table(console, table)


def _print_verdict(console: Console, result: RunResult) -> None:
    _print_question(console, "Is it good?")
    heading = plain_text(f"{verdict.heading(result)}. ", "bold")
    console.print(Text.assemble(heading, plain_text(verdict.change_sentence(result))))
    console.print()
    print_pairs(console, [_highlight(score_highlight(result))])
    print_remarks(console, verdict.warnings_of(result), notes=())
    _print_filled(console, text_kinds_table(result), files_table(result))


def _print_next_steps(console: Console, result: RunResult) -> None:
    _print_question(console, "What do I do next?")
    if result.generations:
        console.print("Read how the model answers now.")
    for each in result.generations:
        print_title(console, each.prompt)
        texts = {"original": each.original, delivered_name(result): each.best}
        shown = {name: _encodable(console, text) for name, text in texts.items()}
        print_pairs(console, ((plain_text(n, "dim"), plain_text(t)) for n, t in shown.items()))
    console.print(plain_text(verdict.advice(result)))
    for snippet in result.snippets:
        _print_code(console, snippet.title, snippet.code)
    if result.apply_command:
        _print_code(console, "Apply this policy again", result.apply_command)


def _print_details(console: Console, result: RunResult) -> None:
    _print_question(console, "Details")
    print_remarks(console, warnings=(), notes=result.notes)
    for table in (side_by_side(result), *map(_slot_excerpt, slot_tables(result))):
        print_table(console, table)
    _print_frozen(console, frozen_by_reason(result))
    if result.front:
        print_table(console, front_table(result))
    if result.front_command:
        _print_code(console, "Apply a point on the front", result.front_command)
    console.print()
    print_pairs(
        console, ((plain_text(label, "dim"), plain_text(fact)) for label, fact in run_facts(result))
    )


def _print_code(console: Console, title: str, code: str) -> None:
    print_title(console, title)
    # Left for the terminal to wrap, so that it is copied as it is.
    console.print(plain_text(code), soft_wrap=True)


def _highlight(item: Highlight) -> tuple[Text, Text]:
    before = f"{item.before} -> " if item.before else ""
    detail = plain_text(f"  ({item.detail})" if item.detail else "", "dim")
    return plain_text(item.label), Text.assemble(before, (item.value, "bold"), detail)


def _slot_excerpt(table: SlotTable) -> Table:
    """The table of slots, cut to the most reduced ones if it is long."""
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
    print_title(console, "Frozen slots")
    groups = list(frozen.items())
    for reason, names in groups[:_MOST_FROZEN_REASONS]:
        listed = ", ".join(names[:_MOST_FROZEN_NAMES])
        if len(names) > _MOST_FROZEN_NAMES:
            listed += f" and {len(names) - _MOST_FROZEN_NAMES:,} more"
        console.print(plain_text(f"{listed}: {reason}"))
    if others := sum(len(names) for _, names in groups[_MOST_FROZEN_REASONS:]):
        console.print(plain_text(f"And {others:,} more; automl inspect lists them all.", "dim"))
