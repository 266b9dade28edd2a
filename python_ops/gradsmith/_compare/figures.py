"""What `compare` has found, and how that prints."""

import dataclasses
import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith._runtime.toolchains import CORES

# A smaller ratio is within the noise of a short timing.
_LEAST_GAIN = 1.1


@dataclasses.dataclass
class Figures:
    """Of one path. Times are in seconds, and what has not been measured is None."""

    name: str
    each_call: float | None = None
    first_call: float | None = None
    # From `tf.function`'s results and variables, after one call from the same state.
    difference: float | None = None
    has_other_draws: bool = False
    failure: str | None = None

    def cells(self) -> list[str]:
        if self.each_call is None:
            return [self.name, f"fails: {self.failure}"]
        difference = "other random numbers" * self.has_other_draws
        if self.difference is not None:
            difference = f"{self.difference:.0e}".replace("e-0", "e-") if self.difference else "0"
        return [self.name, _duration(self.each_call), f"{self.first_call:.1f} s", difference]


class Share(NamedTuple):
    fraction: float
    what: str
    where: str


@dataclasses.dataclass(repr=False)
class Comparison:
    label: str
    graph: Figures
    xla: Figures
    ours: Figures
    shares: Sequence[Share]

    @property
    def speedup(self) -> float | None:
        """Over the faster of the other two, unless its result is of another shape or not finite."""
        paths = (x for x in (self.graph, self.xla) if x.difference != math.inf)
        others = [x.each_call for x in paths if x.each_call]
        return min(others) / self.ours.each_call if others and self.ours.each_call else None

    def _rows(self) -> list[list[str]]:
        title = f"{self.label}, on {CORES} core{'s' * (CORES != 1)}"
        head = [title, "each call", "first call", "largest difference"]
        return [head, *(x.cells() for x in (self.graph, self.xla, self.ours))]

    def _remarks(self) -> list[str]:
        if not (self.speedup and self.ours.each_call):
            return []
        lines = ["gs.accelerate gains nothing here. gs.explain tells what it leaves, and why."]
        if self.speedup >= _LEAST_GAIN:
            lines = [f"gs.accelerate is {self.speedup:.1f} times as fast as the best other path."]
        if self.shares:
            width = max(len(x.what) for x in self.shares)
            lines += ["", f"Where the {_duration(self.ours.each_call)} go:"]
            lines += [
                f"{x.fraction:5.0%}  {x.what:{width}}  {x.where}".rstrip() for x in self.shares
            ]
        return lines

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(row[0]) for row in rows)
        layouts = {2: "{:{width}}   {}", 4: "{:{width}}   {:>9}   {:>10}   {}"}
        table = (layouts[len(row)].format(*row, width=width).rstrip() for row in rows)
        return "\n".join([*table, "", *self._remarks()]).rstrip()

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            spans = [1] * (len(cells) - 1) + [5 - len(cells)]
            pairs = zip(map(html.escape, cells), spans, strict=True)
            return "<tr>" + "".join(f'<{tag} colspan="{n}">{x}</{tag}>' for x, n in pairs) + "</tr>"

        head, *body = self._rows()
        table = "".join([row(head, "th"), *(row(cells, "td") for cells in body)])
        remarks = html.escape("\n".join(self._remarks()))
        return f"<table>{table}</table><pre>{remarks}</pre>"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
