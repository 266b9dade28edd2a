"""Dates as people write them. pandas reads them; this decides whether the day comes first."""

import re
from collections.abc import Sequence

import numpy as np

from gradsmith_extras import pd

ORDERS = ("dmy", "mdy")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
_YEAR_LAST = r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(?:\d\d){1,2}"
_DAYS = [
    _YEAR_LAST,
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d{4}[-/]\d\d",
    rf"(?:\d\d?\.?[- ]?)?{_MONTH}[- ]?(?:\d\d?,? )?\d{{4}}",
    rf"\d\d?[- ]{_MONTH}[- ]\d\d",
]
_DATE = re.compile(rf"(?:{'|'.join(_DAYS)})(?:(?:t|,? +){_CLOCK})?", re.IGNORECASE)
_TIME = re.compile(_CLOCK, re.IGNORECASE)
_TWO_NUMBERS = re.compile(_YEAR_LAST)


def is_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text))


def is_time(text: str) -> bool:
    return bool(_TIME.fullmatch(text))


def order_of(texts: Sequence[str]) -> str | None:
    """The order in the first date that reads in just one way, or None if that leaves a doubt."""
    is_in_doubt = False
    for match in filter(None, map(_TWO_NUMBERS.match, texts)):
        first, mark, second = int(match[1]), match[2], int(match[3])
        if max(first, second) > 12:
            return "dmy" if first > 12 else "mdy"
        is_in_doubt |= mark != "." and first != second  # Where dots are used, the day comes first.
    return None if is_in_doubt else "dmy"


def parse(texts: Sequence[str], order: str) -> np.ndarray:
    """Days since 1970, in UTC where a zone is given, or NaN for what is no date."""

    def with_year_first(match: re.Match[str]) -> str:
        day, month = (match[1], match[3]) if order == "dmy" else (match[3], match[1])
        year = match[0][match.end(3) + 1 :].strip()
        # As strptime has it, 69 is 1969 and 68 is 2068.
        century = "" if len(year) == 4 else "19" if year >= "69" else "20"
        return f"{century}{year}-{month:0>2}-{day:0>2}"

    # Told the order itself, pandas would still take the other wherever that is the only one to fit.
    dates = [_TWO_NUMBERS.sub(with_year_first, x, 1) if _TWO_NUMBERS.match(x) else x for x in texts]
    times = pd.to_datetime(
        [x if is_date(x) else "" for x in dates], format="mixed", errors="coerce", utc=True
    )
    return np.asarray(
        (times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1), np.float64
    )
