"""Ratio lists: text with one value for each slot, and optional `#` lines that name them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from automl.errors import InputError, did_you_mean
from automl.policies.printed import as_table, plain_numbers
from automl.policies.ratio_table import (
    QUOTED,
    check_commas,
    number_in,
    quote,
    read_table,
    split_cells,
    split_rows,
)
from automl.text import MAX_BYTES, folded, has_more_words, is_summary

FORMAT = 1
MAX_VALUES = 10_000
_TOO_LONG = f"it has more than {MAX_VALUES:,} values. Is it the right file?"
_HEADING = re.compile(r'"?#\s*(format|compress|method|slots)\s*:\s*', re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?)")
# A spreadsheet may start a cell after any separator in a name, and would run it as a formula.
# An apostrophe keeps it text.
_CELL_START = r"(?:^|(?<=[,;\t\n]))"
_FORMULA_START = r"""(?=[-=+@\t'"])"""


def in_order(
    written: Sequence[str], values: Sequence[float], names: Sequence[str], noun: str
) -> list[float]:
    """Reorders `values`, whose names are `written`, to follow `names`. Both sets must agree."""
    spellings = {folded(name): name for name in names} | {name: name for name in names}
    for entry in written:
        if is_summary(entry) and folded(entry) not in spellings:
            raise InputError(f"The list's {entry!r} sums it up and is no {noun}. Remove that row.")
    by_name: dict[str, float] = {}
    for entry, value in zip(written, values, strict=True):
        name = spellings.get(entry, spellings.get(folded(entry)))
        if name is None:
            hint = did_you_mean(entry, names) or " Was it made for another model?"
            raise InputError(f"The list names {entry!r}, which is not a {noun} here.{hint}")
        if name in by_name:
            raise InputError(f"The list names {name} twice. Keep one of them.")
        by_name[name] = value
    if missing := [name for name in names if name not in by_name]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"The list has no entry for {missing[0]}{more}. Give one for each {noun}.")
    return [by_name[name] for name in names]


@dataclass(frozen=True)
class RatioList:
    """A parsed list: its values, and the slot names and method if it states them."""

    values: list[float]
    names: list[str] | None = None
    method: str | None = None
    is_auto: bool = False
    """Whether `compress: auto` picked the methods, and with them some of their settings."""
    is_on_front: bool = False
    """Whether it is a point of a run's trade-off front, and so not meant for that job's budget."""


def format_ratio_list(
    method: str, names: Sequence[str], values: Sequence[str], *, is_auto: bool = False
) -> str:
    head = f"# format: {FORMAT}\n" + "# compress: auto\n" * is_auto
    slots = ",".join(map(_quoted, names))
    return f"{head}# method: {method}\n# slots: {slots}\n{','.join(values)}\n"


def _quoted(name: str) -> str:
    name = re.sub(_CELL_START + _FORMULA_START, "'", name)
    return name if re.fullmatch(r'[^\s,;"]+', name) else quote(name)


def data_lines(text: str) -> dict[int, str]:
    """The lines that are not comments, by number."""
    _check_size(text)
    return _separate_headings(text)[1]


def parse_ratio_list(text: str) -> RatioList:
    """Parses a row, a column or a table. Its length and range are checked against a model later."""
    _check_size(text)
    headings, lines = _separate_headings(as_table(plain_numbers(text)))
    _check_format(_heading_value(headings.get("format", str(FORMAT))))
    bracketed = _strip_brackets(lines)
    rows = split_rows(lines)
    runs_on = len(rows) > 1 and all(lines[row.line].endswith(",") for row in rows[:-1])
    is_plain = all(row.is_numbers for row in rows)
    values, names = read_table(
        rows,
        wrapped=is_plain and (bracketed or (runs_on and not lines[rows[-1].line].endswith(","))),
    )
    if len(values) > MAX_VALUES:
        raise InputError(_TOO_LONG)
    if "slots" in headings:
        names = names or _slot_names(headings["slots"], len(values))
    elif len(rows[-1].cells) == len(values) and "," in lines[rows[-1].line]:
        check_commas(rows[-1])
    if repeated := [name for name, count in Counter(names or ()).items() if count > 1]:
        raise InputError(f"it names {repeated[0]!r} twice. Give each slot one value.")
    method, compress = (_heading_value(headings.get(k, "")).lower() for k in ("method", "compress"))
    return RatioList(values, names, method or None, is_auto=compress == "auto")


def _check_size(text: str) -> None:
    if len(text) > MAX_BYTES:
        raise InputError(f"it is over a list's limit of {MAX_BYTES:,} bytes. Is it the right file?")
    if has_more_words(text, 8 * MAX_VALUES):  # A table has other cells beside its values.
        raise InputError(_TOO_LONG)


def _separate_headings(text: str) -> tuple[dict[str, str], dict[int, str]]:
    """Our `#` lines, whole, and by number the lines that are not comments."""
    headings: dict[str, str] = {}
    lines: dict[int, str] = {}
    numbered = enumerate(text.split("\n"), start=1)
    for number, written in numbered:
        line = written.lstrip(" \t,;\xa0")
        if match := _HEADING.match(line):
            pieces, quotes = [line], line.count('"')
            while quotes % 2 and (following := next(numbered, None)):  # A name with a line break.
                pieces.append(following[1])
                quotes += following[1].count('"')
            if match[1].lower() in headings:
                raise InputError(f"line {number} repeats `# {match[1]}`. Keep one list in a file.")
            headings[match[1].lower()] = "\n".join(pieces)
        elif not line.startswith(("#", '"#', "```")) or _SPREADSHEET_ERROR.match(line):
            # NFKC gives full-width digits and commas, and no-break spaces, their plain forms.
            line = unicodedata.normalize("NFKC", line).replace("\u2212", "-")
            line = re.sub(r" {2,}", " ", line).partition(" # ")[0].strip()
            if line:
                lines[number] = line
    return headings, lines


def _heading_value(line: str) -> str:
    return _HEADING.sub("", line, count=1).strip(' \t,;"')


def _check_format(written: str) -> None:
    number = number_in(written)
    if number is not None and number > FORMAT:
        raise InputError(
            f"it has format {written}, and this version reads up to format {FORMAT}. "
            "Upgrade with: pip install --upgrade automl-compress"
        )
    if number != FORMAT:
        raise InputError(f"{written[:40]!r} is not a format. Write `# format: {FORMAT}`.")


def _strip_brackets(lines: dict[int, str]) -> bool:
    """Unwraps a list as Python, NumPy or JSON prints it, and says whether it was one."""
    last = max(lines, default=0)
    if not last or not (closing := lines[last].rstrip(",; ")).endswith(("]", ")", "}")):
        return False
    for number, line in lines.items():
        if opening := re.match(r"(?:[\w ]+[=:] ?)?(?:[\w.]*\()?[\[({]+|\(", line):
            lines[last] = closing.rstrip("])}")
            lines[number] = lines[number][opening.end() :]
            return True
    return False


def _slot_names(line: str, count: int) -> list[str]:
    """A spreadsheet may have changed the separator, or quoted the line in parts or whole."""
    readings = []
    if first_cell := re.match(rf"{QUOTED}([,;\t]?)", line):
        cells = [cell for cell in split_cells(line, first_cell[1] or ",") if cell]
        cells[0] = _HEADING.sub("", cells[0], count=1)
        readings += [split_cells(",".join(cells), ","), cells]
    else:
        listed = _HEADING.sub("", line, count=1).rstrip(" \t,;")
        readings += [split_cells(listed, delimiter) for delimiter in ",;\t"]
    for names in readings:
        if len(names) == count:
            return [re.sub(f"{_CELL_START}'", "", name) for name in names]
    raise InputError(
        f"its `# slots` line names {max(map(len, readings))} slots but it has {count} values. "
        "Give each slot one value."
    )
