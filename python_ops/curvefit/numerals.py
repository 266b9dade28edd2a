"""Numbers as people write them, with either decimal mark and with separators of thousands."""

import math
import re


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)"
    return re.compile(
        rf"[-+\u2212]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?(?<!,)"
    )


_SPACERS = " '\u00a0\u2009\u202f\u2019"
_THOUSANDS = {".": "," + _SPACERS, ",": "." + _SPACERS}
_PATTERNS = {mark: _pattern(mark, others) for mark, others in _THOUSANDS.items()}
_TO_PLAIN = {
    mark: str.maketrans(mark + "\u2212", ".-", others) for mark, others in _THOUSANDS.items()
}


def marks_that_fit(text: str) -> list[str]:
    """The decimal marks under which `text` is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]


def parse(text: str, mark: str) -> float | None:
    """The finite number that `text` is under this decimal mark, if any."""
    if not _PATTERNS[mark].fullmatch(text):
        return None
    value = float(text.translate(_TO_PLAIN[mark]))
    return value if math.isfinite(value) else None
