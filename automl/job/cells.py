"""Splitting lines of numbers and names into cells, whichever separators they use."""

import re
from dataclasses import dataclass
from decimal import Decimal

from automl.errors import InputError

QUOTED = r'"(?:[^"]|"")*"'
_NUMBER = re.compile(
    r"([-+]?(?:(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[-+]?\d{1,3})?|nan|inf|infinity))\s*(%?)", re.I | re.A
)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+(?:e[-+]?\d+)?%?", re.I)
_SPACES = r",?\s+(?!%)"


def number_in(cell: str) -> float | None:
    match = _NUMBER.fullmatch(cell.strip().removeprefix("'").removesuffix("'"))
    if match is None:
        return None
    # Through Decimal, 7% is exactly the float 0.07.
    return (
        float(Decimal(match[1].replace(",", ".")).scaleb(-2))
        if match[2]
        else float(match[1].replace(",", "."))
    )


def split_cells(line: str, separator: str) -> list[str]:
    """Splits at a regular expression, outside CSV quotes. Empty cells at the end are dropped."""
    cells, start = [], 0
    for match in re.finditer(rf"{QUOTED}|(?P<cut>{separator})", line):
        if match["cut"]:
            cells.append(line[start : match.start()].strip())
            start = match.end()
    cells.append(line[start:].strip())
    while cells and cells[-1] in ("", '""'):
        cells.pop()
    return [cell[1:-1].replace('""', '"') if re.fullmatch(QUOTED, cell) else cell for cell in cells]


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    spaced: bool
    """Split at spaces, so the cells may be the words of a title."""

    @property
    def is_numbers(self) -> bool:
        return all(number_in(cell) is not None for cell in self.cells if cell)


def split_rows(lines: dict[int, str]) -> list[Row]:
    """`lines` are by number. Rows with no cells are left out."""
    decimal_commas = _has_decimal_commas(lines)
    rows = [_split_row(number, line, decimal_commas) for number, line in lines.items()]
    return [row for row in rows if row.cells]


def _has_decimal_commas(lines: dict[int, str]) -> bool:
    """For lines that no semicolon or tab settles, such as a column of `0,5`."""
    words = [word for line in lines.values() for word in split_cells(line, rf"[;\t]|{_SPACES}")]
    numeric = [word for word in words if re.fullmatch(r"[-.,%eE+]*\d[-\d.,%eE+]*", word)]
    with_comma = [word for word in numeric if "," in word.rstrip(",")]
    if len(numeric) < 2 or any("." in word for word in numeric):
        return False
    wholes = [word.partition(",")[0] for word in with_comma]
    if len(wholes) > 2 and wholes == [str(index) for index in range(len(numeric))]:
        return False  # Numbered rows, as pandas writes them.
    return all(_DECIMAL_COMMA.fullmatch(word.rstrip(",")) for word in with_comma) and any(
        re.search(r"^-?0,|[%eE]", word) for word in with_comma
    )


def _split_row(number: int, line: str, decimal_commas: bool) -> Row:
    line = line.strip(" \t;,")
    bare = re.sub(QUOTED, "", line)
    if ";" in bare:
        separator = ";"
    elif "\t" in bare and ",\t" not in bare:
        separator = r"\t"
    elif "," in bare and not decimal_commas:
        separator = ","
    else:
        separator = rf"\s*[:=]\s+|\s*=\s*|{_SPACES}"
    cells = split_cells(line, separator)
    if (
        len(cells) == 1
        and cells[0] != line
        and number_in(cells[0]) is None
        and _all_numbers(cells[0])
    ):
        # A spreadsheet that did not split the line quotes it whole.
        return _split_row(number, cells[0], decimal_commas)
    return Row(number, cells, spaced=len(separator) > 2)


def _all_numbers(text: str) -> bool:
    return all(number_in(word) is not None for word in re.split(r"[,;\s]+", text) if word)


def check_commas(row: Row) -> None:
    """Refuses `0,5,0,75`, where commas are both the separator and the decimal mark."""
    if not all(cell.isdigit() for cell in row.cells) or row.spaced:
        return
    for whole, fraction in zip(row.cells, row.cells[1:], strict=False):
        if whole == "0" and fraction not in ("0", "1"):
            raise InputError(
                f"line {row.line}: 0,{fraction} could be one number or two. "
                "Write decimal points, or separate the numbers with semicolons."
            )
