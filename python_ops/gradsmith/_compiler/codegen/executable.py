"""What both forms of kernel end as: source code, and the plan by which the native op runs that.

A plan has one record to a line, with named fields. docs/formats.md lists them.

    plan version=1 kind=nests checks_indices=false
    length least=0 most=9223372036854775807
    input type=float32 shape=n0,3
"""

import dataclasses
import math
import re
from typing import Any

PLAN_VERSION = 1
# Marks a nest that does not repay the optimizer's time.
COLD = "/* cold */ "


@dataclasses.dataclass
class Executable:
    plan: str
    source: str
    # What a C++ compiler needs for it, besides the usual flags.
    flags: tuple[str, ...] = ()


def units_of(source: str, most_bytes: int) -> list[str]:
    """Sources that have its nests between them, the hot ones first, and apart from the cold."""
    head, *nests = re.split(r"(?m)^(?=GS_NEST\()", source)
    if len(nests) < 2:
        return [source]
    nests[-1], namespace_end = re.split(r"(?m)^(?=}  // namespace)", nests[-1])
    found = []
    for is_cold in (False, True):
        alike = [nest for nest in nests if (COLD in nest) == is_cold]
        units = [head] * min(math.ceil(sum(map(len, alike)) / most_bytes), len(alike))
        for nest in sorted(alike, key=len, reverse=True):
            units[units.index(min(units, key=len))] += nest
        found += units
    return [unit + namespace_end for unit in found]


class Plan:
    def __init__(self, kind: str, **fields: Any) -> None:
        self.text = ""
        self.add("plan", version=PLAN_VERSION, kind=kind, **fields)

    def add(self, record: str, **fields: Any) -> None:
        """A field that is None is left out."""
        written = (
            f" {key}={_written(value)}" for key, value in fields.items() if value is not None
        )
        self.text += f"{record}{''.join(written)}\n"


def _written(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if type(value) in (list, tuple):
        return ",".join(map(_written, value)) or '""'
    if isinstance(value, str) and not value.isidentifier():
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return str(value)
