"""Reads a curve from a CSV file, as people and spreadsheets save it."""

import argparse
import array
import pathlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from curvefit import dates, numerals, summaries
from curvefit.table import BadFile, Row, Table, is_gap
from gradsmith_extras import bs4

MAX_BYTES = 500_000_000


@dataclass
class Curve:
    x: np.ndarray
    y: np.ndarray
    x_name: str = "x"
    y_name: str = "y"
    x_unit: str = ""
    y_unit: str = ""
    # Then it counts days since 1970, as Matplotlib does.
    x_is_date: bool = False
    # The line numbers of the rows that lack x or y.
    skipped_lines: Sequence[int] = field(default_factory=list)
    # And those of the rows of totals, means and the like.
    summary_lines: Sequence[int] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=pathlib.Path,
        help="a CSV file of x and y (default: a built-in curve)",
    )
    add("--columns", metavar=("X", "Y"), nargs=2, help="by name, or by number from 1")
    add("--decimal", metavar="MARK", choices=[".", ","], help="for a file that leaves it in doubt")
    add("--dates", type=str.lower, choices=dates.ORDERS, help="likewise: day first, or month first")


def read_as_asked(arguments: argparse.Namespace) -> Curve:
    """For a program with the arguments above. It tells of skipped rows, and exits on a bad file."""
    try:
        curve = read_curve(arguments.file, arguments.columns, arguments.decimal, arguments.dates)
    except BadFile as error:
        sys.exit(f"{arguments.file}: {error}")
    kinds = {"with a gap": curve.skipped_lines, "of totals or means": curve.summary_lines}
    for kind, lines in kinds.items():
        if count := len(lines):
            s, listed = "s" * (count > 1), ", ".join(map(str, lines[:5])) + ", ..." * (count > 5)
            print(f"skipped {count:,} row{s} {kind} (line{s} {listed})", file=sys.stderr)
    return curve


def read_curve(
    path: pathlib.Path,
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
) -> Curve:
    """The curve in a file. `columns` are names, or numbers from 1; `decimal` is "." or ","."""
    table = Table(_read_text(path))
    dated = _columns_with(table, dates.is_date)
    across, up = chosen = _choose_columns(table, columns, dated)
    if up in dated:
        raise BadFile(f"column {up + 1} holds dates, which can only be x")
    mark = decimal or _decimal_mark(table, chosen)

    skipped: list[int] = []
    totals: list[int] = []
    lines, xs, ys, days = array.array("q"), array.array("d"), array.array("d"), []
    for row in _whole_rows(table, chosen, skipped, totals):
        lines.append(row.line)
        ys.append(_number(row, up, mark))
        if across in dated:
            time = row.cell(across + 1)  # Which often has a column of its own.
            days.append(f"{row.cell(across)} {time}" if dates.is_time(time) else row.cell(across))
        else:
            xs.append(_number(row, across, mark))
    x, y = _days(days, lines, date_order) if days else np.array(xs), np.array(ys)
    if not len(x):
        raise BadFile(f"no row has both column {across + 1} and column {up + 1}")
    if count := summaries.count_at_end(x, y):
        x, y, totals = x[:-count], y[:-count], sorted([*totals, *lines[-count:]])
    if x.min() == x.max():
        only = days[0] if days else f"{x[0]:g}"
        raise BadFile(f"a curve needs two different values of x, but every row has {only}")

    # Split at its spaces, a time of day takes a column that the header does not have.
    named = [i - (i > across and len(table.names.cells) < table.width) for i in chosen]
    x_name, y_name = (table.names.cell(i) or usual for i, usual in zip(named, "xy", strict=True))
    x_unit, y_unit = ("" if is_gap(unit := table.units.cell(i)) else unit for i in named)
    return Curve(x, y, x_name, y_name, x_unit, y_unit, bool(days), skipped, totals)


def _read_text(path: pathlib.Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadFile(error.strerror) from None
    if len(content) > MAX_BYTES:
        raise BadFile(f"it is over the limit of {MAX_BYTES // 10**6} MB")
    return bs4.UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def _columns_with(table: Table, is_of_kind: Callable[[str], object]) -> list[int]:
    """The columns in which most cells, gaps aside, are of a kind."""
    votes: Counter[int] = Counter()
    for row in table.sample:
        for column, cell in enumerate(row.cells):
            votes[column] += 0 if is_gap(cell) else 1 if is_of_kind(cell) else -1
    return sorted(column for column, vote in votes.items() if vote > 0)


def _choose_columns(table: Table, wanted: Sequence[str] | None, dated: list[int]) -> list[int]:
    names = [name.casefold() for name in table.names.cells]
    counts = Counter(column for row in table.sample for column in row.value_columns())
    full = sorted(i for i, count in counts.items() if 2 * count >= max(counts.values()))
    listing = ", ".join(repr(name) if (name := table.names.cell(i)) else str(i + 1) for i in full)

    def find(name: str) -> int:
        if name.strip().casefold() in names:
            return names.index(name.strip().casefold())
        if name.isdecimal() and 0 < int(name) <= table.width:
            return int(name) - 1
        raise BadFile(f"there is no column {name!r}; those with numbers are {listing}")

    if wanted:
        return [find(name) for name in wanted]
    if names.count("x") == names.count("y") == 1:
        return [find("x"), find("y")]
    if len(full) == 3 and full[0] == 0 and names and not names[0] and 0 not in dated:
        full = full[1:]  # The row numbers that pandas and R write.
    if len(numeric := [i for i in full if i not in dated]) == 2:
        return numeric
    if len(full) > 2:
        raise BadFile(f"the columns {listing} all hold numbers; choose two with --columns X Y")
    # With fewer than two, the other is mostly gaps, or else parsing will say where it is broken.
    pair = full if len(full) == 2 else [column for column, _ in counts.most_common(2)]
    return sorted(pair, key=lambda column: (column not in dated, column))


def _decimal_mark(table: Table, columns: list[int]) -> str:
    """The mark that the first telling cell has. 1,234 and 1.234 could each be either."""
    doubtful = None
    for row in table.rows():
        for cell in map(row.cell, columns):
            marks = numerals.marks_that_fit(cell)
            if len(marks) == 1:
                return marks[0]
            if marks and not doubtful and ("," in cell or "." in cell):
                doubtful = row.line, cell
    usual = "," if table.separator == ";" else "."
    if doubtful and usual not in doubtful[1]:
        line, cell = doubtful
        raise BadFile(
            f"line {line}: {cell!r} may be a fraction or a whole number; "
            "name the decimal mark with --decimal . or --decimal ,"
        )
    return usual


def _whole_rows(
    table: Table, columns: list[int], skipped: list[int], totals: list[int]
) -> Iterator[Row]:
    """The lines of the others go into `skipped`, or into `totals` if their labels say so."""
    # Between spaces a gap leaves no trace, and shifts the cells after it.
    least = len(_columns_with(table, numerals.marks_that_fit)) * (table.separator == " ")
    is_total = False
    for row in table.rows():
        if is_total := summaries.is_labelled(row, table.sample[0], follows_one=is_total):
            totals.append(row.line)
            continue
        if (count := len(row.cells)) > table.width:
            raise BadFile(
                f"line {row.line}: it has {count} values, where others have {table.width}"
            )
        if count < least or is_gap(row.cell(columns[0])) or is_gap(row.cell(columns[1])):
            skipped.append(row.line)
        else:
            yield row


def _number(row: Row, column: int, mark: str) -> float:
    cell = row.cell(column)
    if (number := numerals.parse(cell, mark)) is not None:
        return number
    if mark not in (marks := numerals.marks_that_fit(cell)) and marks:
        raise BadFile(f"line {row.line}: {cell!r:.40} does not have the decimal mark {mark!r}")
    raise BadFile(f"line {row.line}: {cell!r:.40} is not a finite number")


def _days(texts: list[str], lines: Sequence[int], order: str | None) -> np.ndarray:
    if not (order := order or dates.order_of(texts)):
        raise BadFile(
            f"line {lines[0]}: no date tells whether {texts[0]!r:.40} has the day or the month "
            "first; choose with --dates dmy or --dates mdy"
        )
    days = dates.parse(texts, order)
    for bad in np.flatnonzero(np.isnan(days))[:1]:
        rule = f" (the others have the {'day' if order == 'dmy' else 'month'} first)"
        fits_otherwise = np.isfinite(
            [dates.parse(texts[bad : bad + 1], x) for x in dates.ORDERS]
        ).any()
        raise BadFile(
            f"line {lines[bad]}: {texts[bad]!r:.40} is not a date{rule * int(fits_otherwise)}"
        )
    return days
