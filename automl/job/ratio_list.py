"""Ratio lists: one value for each slot, as we write them and as people save them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from automl.errors import InputError
from automl.job.cells import QUOTED, check_commas, number_in, split_cells, split_rows
from automl.job.ratio_table import read_table
from automl.job.text import read_text

FORMAT = 1
MAX_VALUES = 10_000
_HEADING = re.compile(r'"?#\s*(format|method|slots)\s*:\s*', re.IGNORECASE)
_SEPARATORS = (",", ";", r"\t")
# A spreadsheet would run a name that starts so as a formula; an apostrophe keeps it text.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "'")


@dataclass(frozen=True)
class RatioList:
    values: list[float]
    names: list[str] | None = None
    method: str | None = None


def format_ratio_list(method: str, names: Sequence[str], values: Sequence[str]) -> str:
    slots = ",".join(map(_quoted, names))
    return f"# format: {FORMAT}\n# method: {method}\n# slots: {slots}\n{','.join(values)}\n"


def _quoted(name: str) -> str:
    name = f"'{name}" if name.startswith(_FORMULA_STARTS) else name
    return name if re.fullmatch(r'[^\s,;"]+', name) else '"' + name.replace('"', '""') + '"'


def read_ratio_list(path: str | Path) -> RatioList:
    """Checks neither the number of values nor their upper range: those depend on the model."""
    text = read_text(path)
    try:
        return _parse(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _parse(text: str) -> RatioList:
    headings, lines = _separate_headings(text)
    _check_format(_heading_value(headings.get("format", str(FORMAT))))
    bracketed = _strip_brackets(lines)
    rows = split_rows(lines)
    if sum(len(row.cells) for row in rows) > 10 * MAX_VALUES:
        raise InputError(f"it has more than {MAX_VALUES:,} values. Is it the right file?")
    runs_on = len(rows) > 1 and all(lines[row.line].endswith(",") for row in rows[:-1])
    is_plain = all(row.is_numbers for row in rows)
    values, names = read_table(
        rows,
        wrapped=is_plain and (bracketed or (runs_on and not lines[rows[-1].line].endswith(","))),
    )
    if len(values) > MAX_VALUES:
        raise InputError(f"it has more than {MAX_VALUES:,} values. Is it the right file?")
    if "slots" in headings:
        names = names or _slot_names(headings["slots"], len(values))
    elif len(rows[-1].cells) == len(values) and "," in lines[rows[-1].line]:
        check_commas(rows[-1])
    if repeated := [name for name, count in Counter(names or ()).items() if count > 1]:
        raise InputError(f"it names {repeated[0]!r} twice. Give each slot one value.")
    return RatioList(values, names, _heading_value(headings.get("method", "")).lower() or None)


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
        elif not line.startswith(("#", '"#', "```")):
            line = line.replace("\xa0", " ").replace("\u202f", " ").replace("\u2212", "-")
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
        readings += [split_cells(listed, separator) for separator in _SEPARATORS]
    for names in readings:
        if len(names) == count:
            return [name.removeprefix("'") for name in names]
    raise InputError(
        f"its `# slots` line names {max(map(len, readings))} slots but it has {count} values. "
        "Give each slot one value."
    )
