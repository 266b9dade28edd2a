"""Tells a spreadsheet's rows of totals and means from the points that they sum up."""

import re

import numpy as np

from curvefit.table import Row

_LABEL = re.compile(
    r"(?:(?:grand|sub|overall)[ -]?)?(?:totals?|sums?|means?|averages?|avg)(?: .*)?[.:]?"
    r"|(?:median|min|minimum|maximum|count|variance|std|st(?:d|andard)?\.? ?dev(?:iation)?)[.:]?",
    re.I,
)
# With fewer points above it, a row is their sum too easily: 1, 2, 3.
_MIN_POINTS = 4
# What rounding for display may do to a sum or a mean, in standard deviations of its column.
_ROUNDING = 0.005


def is_labelled(row: Row, first: Row, follows_one: bool) -> bool:
    """A column that has such a word in the `first` row too just holds kinds of points."""
    for column, cell in enumerate(row.cells):
        # By itself, Max is a name.
        is_label = _LABEL.fullmatch(cell) or (follows_one and cell.lower().strip(".:") == "max")
        if is_label and not _LABEL.fullmatch(first.cell(column)):
            return True
    return False


def count_at_end(x: np.ndarray, y: np.ndarray) -> int:
    """How many of the last points are the sum or the mean of the others, whatever their labels."""
    points = np.stack([x / (np.abs(x).max() or 1), y / (np.abs(y).max() or 1)])

    def sum_up(start: int, stop: int) -> bool:
        above = points[:, :start]
        known = np.stack([above.sum(1), above.mean(1)])
        misses = np.abs(points.T[start:stop, None] - known)
        return bool((misses <= _ROUNDING * above.std(1)).all(2).any(1).all())

    for start in range(max(len(x) - 2, _MIN_POINTS), len(x)):
        # In a series that doubles, each point is about the sum of those before it.
        if sum_up(start, len(x)) and not sum_up(start - 1, start):
            return len(x) - start
    return 0
