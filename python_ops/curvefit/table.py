"""Finds the table in a file: its separator, its header, and where its rows of data begin."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from curvefit import dates, numerals

# The layout is judged from this many rows at the top, not counting empty ones and comments.
SAMPLE_ROWS = 200
_SEPARATORS = "\t;|, "
# A spreadsheet's #N/A, #DIV/0! or #### opens a row of data, not a comment.
_COMMENT = re.compile(r"\s*#(?!N/?[AV]\b|[A-Z/0]+[!?]|#+[\t;,|])")
_GAP = re.compile(r"|#?n[/.]?[av]\.?|<na>|-?nan|nat|null|none|missing|[-\u2013\u2014.?]|--+", re.I)
_SYMBOL = (
    r"[pnu\u00b5\u03bcmcdhkMG]?(?:[smgAKVWJNFHTlL\u03a9]|Hz|Pa|Wh|eV|mol|bar|rad|[Oo]hm)|C|h|d"
    r"|%|[\u00b0\u00ba] ?[CF]?|deg[CF]?|dB[Am]?|min|hr|yr|m?sec|ppm|ppb|rpm|psi|ft|in|lb|mph"
    r"|a\.u\.|[$\u20ac\u00a3]|USD|EUR|(?i:[a-z]*(?:second|met(?:er|re)|gram|volt|watt)s?)"
    r"|(?i:minutes|hours|days|years|degrees|percent|counts|kelvin|celsius)"
)
_UNIT = re.compile(
    rf"[\[(].*[\])]|(?:1/)?(?:(?:{_SYMBOL})(?:\^?-?\d|[\u00b2\u00b3])?[/*\u00b7 ]?){{1,4}}"
)


class BadFile(Exception):
    """Its message is one line, for the user."""


def is_gap(cell: str) -> bool:
    return bool(_GAP.fullmatch(cell))


class Row(NamedTuple):
    line: int
    cells: list[str]

    def value_columns(self) -> list[int]:
        """The columns with a number or a date."""
        cells = enumerate(self.cells)
        return [i for i, cell in cells if numerals.marks_that_fit(cell) or dates.is_date(cell)]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    def __init__(self, text: str) -> None:
        self._text = text
        self.separator = max(_SEPARATORS, key=lambda candidate: _fitness(text, candidate))
        top = list(itertools.islice(_rows(text, self.separator), SAMPLE_ROWS))
        start, model = _start_of_data(top)
        self.sample = top[start:]
        self.names, self.units = _header(top[:start], model)
        whole = (len(row.cells) for row in self.sample if len(row.value_columns()) >= 2)
        self.width = max(len(self.names.cells), Counter(whole).most_common(1)[0][0])

    def rows(self) -> Iterator[Row]:
        first = self.sample[0].line
        return itertools.dropwhile(lambda row: row.line < first, _rows(self._text, self.separator))


def _rows(text: str, separator: str) -> Iterator[Row]:
    lines: Iterable[str] = io.StringIO(text, newline=None)
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    lines = ("" if _COMMENT.match(line) else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    first_line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(first_line, cells)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise BadFile(f"line {first_line}: {error}; is a quotation mark left open?") from None


def _fitness(text: str, separator: str) -> float:
    """How well this separator cuts the rows at the top into values."""
    try:
        rows = list(itertools.islice(_rows(text, separator), SAMPLE_ROWS))
    except BadFile:
        return 0
    counts = [(len(row.value_columns()), sum(map(bool, row.cells))) for row in rows]
    # Commas and spaces also occur inside cells, so they earn less where they leave text behind.
    is_sure = separator not in ", "
    return sum(1 + (1 if is_sure else values / cells) for values, cells in counts if values >= 2)


def _start_of_data(rows: list[Row]) -> tuple[int, Row]:
    """Its position, and the first row that is whole."""
    start = next((i for i, row in enumerate(rows) if len(row.value_columns()) >= 2), None)
    if start is None:
        example = f"; line {rows[-1].line} is {' '.join(rows[-1].cells)!r:.60}" if rows else ""
        raise BadFile(f"found no row with two numbers{example}")
    model = rows[start]

    def is_broken_data(row: Row) -> bool:
        """Which must not pass for a title."""
        is_data = row.value_columns() or all(is_gap(row.cell(i)) for i in model.value_columns())
        return len(row.cells) <= len(model.cells) and bool(is_data) and not _are_units(row)

    def is_title(row: Row) -> bool:
        return len(row.cells) == 1 and not row.value_columns() and not is_gap(row.cells[0])

    while start > 0 and is_broken_data(rows[start - 1]) and not is_title(rows[start - 1]):
        start -= 1
    return start, model


def _are_units(row: Row) -> bool:
    given = [cell for cell in row.cells if not is_gap(cell) and cell != "1"]
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in given)
    return 2 * units >= len(given) > 0 and not any(map(numerals.marks_that_fit, given))


def _header(above: list[Row], model: Row) -> tuple[Row, Row]:
    """The names of the columns and their units, each empty if there are none."""

    def are_names(row: Row) -> bool:
        filled = sum(not dates.is_time(cell) for cell in model.cells)
        return len(row.cells) >= filled and not row.value_columns()

    nothing = Row(0, [])
    names, last = [nothing, nothing, *above][-2:]
    if are_names(names) and _are_units(last):
        return names, last
    return (last if are_names(last) else nothing), nothing
