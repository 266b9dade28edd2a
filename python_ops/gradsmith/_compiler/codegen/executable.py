"""What both forms of kernel end as: source code, and the plan by which the native op runs that.

A plan has one record to a line, with named fields. docs/formats.md lists them.

    plan version=2 kind=nests checks_indices=false
    length least=0 most=9223372036854775807
    input type=float32 shape=n0,3
"""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

PLAN_VERSION = 2
# Marks a nest that does not repay the optimizer's time.
COLD = "/* cold */ "


@dataclasses.dataclass
class Executable:
    plan: str
    source: str
    # What a C++ compiler needs for it, besides the usual flags.
    flags: tuple[str, ...] = ()


class SplitSource(NamedTuple):
    """The source of some nests, taken apart."""

    head: str
    # By their names, which are hashes of their code.
    functions: dict[str, str]
    tail: str

    @staticmethod
    def of(source: str) -> "SplitSource":
        head, *functions, tail = re.split(r"(?m)^(?=GS_NEST\(|}  // namespace)", source)
        return SplitSource(head, {x[len("GS_NEST(") : x.index(")")]: x for x in functions}, tail)

    def units(self, names: Collection[str], most_bytes: int) -> list[list[str]]:
        """These names in groups of about equal size, the hot first, and apart from the cold."""
        found = []
        for is_cold in (False, True):
            alike = (x for x in names if (COLD in self.functions[x]) == is_cold)
            sizes = {name: len(self.functions[name]) for name in alike}
            count = min(math.ceil(sum(sizes.values()) / most_bytes), len(sizes))
            units: list[list[str]] = [[] for _ in range(count)]
            for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
                min(units, key=lambda unit: sum(map(sizes.__getitem__, unit))).append(name)
            found += units
        return found

    def source(self, names: Iterable[str]) -> str:
        return "".join([self.head, *map(self.functions.__getitem__, names), self.tail])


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
