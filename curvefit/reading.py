"""Reads two columns of numbers from a CSV file, as people and spreadsheets save it."""

import csv
import io
import itertools
import pathlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from bs4.dammit import UnicodeDammit

from curvefit import numerals

MAX_BYTES = 500_000_000
# The layout is judged from this many rows at the top, not counting empty ones and comments.
SAMPLE_ROWS = 200
_SEPARATORS = "\t;,| "
# A spreadsheet's #N/A, #DIV/0! or #### opens a bad row, not a comment.
_COMMENT = re.compile(r"\s*#(?!N/?[AV]\b|[A-Z/0]+[!?]|#+[\t;,|])")


class BadFile(Exception):
    """Its message is one line, for the user."""


@dataclass
class Curve:
    x: np.ndarray
    y: np.ndarray
    x_name: str = "x"
    y_name: str = "y"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def numeric_columns(self) -> list[int]:
        return [i for i, cell in enumerate(self.cells) if numerals.marks_that_fit(cell)]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_curve(
    path: pathlib.Path, columns: Sequence[str] | None = None, decimal: str | None = None
) -> Curve:
    """The curve in a file. `columns` are names, or numbers from 1; `decimal` is "." or ","."""
    text = _read_text(path)
    separator = max(_SEPARATORS, key=lambda candidate: _fitness(text, candidate))
    header, sample = _split_header(list(itertools.islice(_rows(text, separator), SAMPLE_ROWS)))
    chosen = _choose_columns(header, sample, columns)
    width = max(len(header), Counter(len(row.cells) for row in sample).most_common(1)[0][0])

    def data() -> Iterator[Row]:
        return itertools.dropwhile(lambda row: row.line < sample[0].line, _rows(text, separator))

    mark = decimal or _decimal_mark(data(), chosen, separator)
    numbers = (number for row in data() for number in _parse_row(row, chosen, width, mark))
    x, y = np.fromiter(numbers, np.float64).reshape(-1, 2).T
    if x.min() == x.max():
        raise BadFile(f"a curve needs two different values of x, but every row has {x[0]:g}")
    names = [header[i] if i < len(header) else "" for i in chosen]
    return Curve(x, y, names[0] or "x", names[1] or "y")


def _read_text(path: pathlib.Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadFile(error.strerror) from None
    if len(content) > MAX_BYTES:
        raise BadFile(f"it is over the limit of {MAX_BYTES // 10**6} MB")
    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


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
    """How well this separator cuts the rows at the top into numbers."""
    try:
        rows = list(itertools.islice(_rows(text, separator), SAMPLE_ROWS))
    except BadFile:
        return 0
    counts = [(len(row.numeric_columns()), sum(map(bool, row.cells))) for row in rows]
    return sum(1 + numbers / cells for numbers, cells in counts if numbers >= 2)


def _split_header(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The names of the columns, if there are any, and the rows of data. Titles are left out."""
    start = next((i for i, row in enumerate(rows) if len(row.numeric_columns()) >= 2), None)
    if start is None:
        example = f"; line {rows[-1].line} is {' '.join(rows[-1].cells)!r:.60}" if rows else ""
        raise BadFile(f"found no row with two numbers{example}")
    first = rows[start]
    # Rows with a number where the data has one are broken data, which must not pass for titles.
    while start > 0 and _is_broken_data(rows[start - 1], first):
        start -= 1
    above = rows[start - 1].cells if start > 0 else []
    is_header = len(above) >= len(first.cells) and not rows[start - 1].numeric_columns()
    return above if is_header else [], rows[start:]


def _is_broken_data(row: Row, model: Row) -> bool:
    return len(row.cells) <= len(model.cells) and bool(row.numeric_columns())


def _choose_columns(
    header: list[str], sample: list[Row], wanted: Sequence[str] | None
) -> list[int]:
    names = [name.casefold() for name in header]
    counts = Counter(column for row in sample for column in row.numeric_columns())
    numeric = sorted(
        column for column, count in counts.items() if 2 * count >= max(counts.values())
    )
    listing = ", ".join(
        repr(header[i]) if i < len(header) and header[i] else str(i + 1) for i in numeric
    )

    def find(name: str) -> int:
        if name.strip().casefold() in names:
            return names.index(name.strip().casefold())
        if name.isdecimal() and int(name) > 0:
            return int(name) - 1
        raise BadFile(f"there is no column {name!r}; those with numbers are {listing}")

    if wanted:
        return [find(name) for name in wanted]
    if names.count("x") == names.count("y") == 1:
        return [find("x"), find("y")]
    if len(numeric) == 3 and numeric[0] == 0 and header and not header[0]:
        return numeric[1:]  # The row numbers that pandas and R write.
    if len(numeric) > 2:
        raise BadFile(f"the columns {listing} all hold numbers; choose two with --columns X Y")
    if len(numeric) < 2:  # The other is mostly broken, and parsing will say where.
        return sorted(column for column, _ in counts.most_common(2))
    return numeric


def _decimal_mark(rows: Iterable[Row], columns: list[int], separator: str) -> str:
    """The mark that the first telling cell has. 1,234 and 1.234 could each be either."""
    doubtful = None
    for row in rows:
        for cell in map(row.cell, columns):
            marks = numerals.marks_that_fit(cell)
            if len(marks) == 1:
                return marks[0]
            if marks and not doubtful and ("," in cell or "." in cell):
                doubtful = row.line, cell
    usual = "," if separator == ";" else "."
    if doubtful and usual not in doubtful[1]:
        line, cell = doubtful
        raise BadFile(
            f"line {line}: {cell!r} may be a fraction or a whole number; "
            "name the decimal mark with --decimal . or --decimal ,"
        )
    return usual


def _parse_row(row: Row, columns: list[int], width: int, mark: str) -> Iterator[float]:
    if len(row.cells) > width:
        raise BadFile(f"line {row.line}: it has {len(row.cells)} values, where others have {width}")
    for column in columns:
        cell = row.cell(column)
        number = numerals.parse(cell, mark)
        if number is not None:
            yield number
        elif not cell:
            raise BadFile(f"line {row.line}: column {column + 1} is empty")
        elif mark not in (marks := numerals.marks_that_fit(cell)) and marks:
            raise BadFile(f"line {row.line}: {cell!r:.40} does not have the decimal mark {mark!r}")
        else:
            raise BadFile(f"line {row.line}: {cell!r:.40} is not a finite number")
