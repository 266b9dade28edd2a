"""Slices that move with the counter of a loop, as `x[i * size : (i + 1) * size]` does.

TensorFlow cuts such a slice short at the end of its axis. It is a gather of one length only if
that never happens, which the loop must prove once its steps have been counted.
"""

from typing import NamedTuple

from gradsmith._compiler.frontends.tensorflow.decompositions.table import (
    OPEN_BOUND,
    Unsupported,
    gs,
)
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.linear import Linear
from gradsmith._compiler.graph.whiles import Counted


class MovingSlice(NamedTuple):
    start: Linear
    last_start: int

    def require_inside(self, loop: Counted | None) -> None:
        starts = loop.ends_of(self.start) if loop else None
        if starts is None or not 0 <= min(starts) <= max(starts) <= self.last_start:
            raise Unsupported("has a slice that may reach past an end of its axis")


def taken(x: Traced, axis: int, bounds: slice) -> Traced:
    noted, length = x.tracer.moving_slices, x.node.shape[axis].known
    is_open = bounds.start is None or bounds.stop is None
    if noted is None or length is None or is_open or bounds.step:
        raise Unsupported(OPEN_BOUND)
    first, end = (x.tracer.lift(bound, "int64") for bound in (bounds.start, bounds.stop))
    start, stop = (Linear.of(bound.node, may_wrap=False) for bound in (first, end))
    if (size := (stop - start).value) is None or size < 1:
        raise Unsupported(OPEN_BOUND)
    noted.append(MovingSlice(start, length - size))
    return gs.gather(x, gs.cast(first, "int64") + gs.range(size, dtype="int64"), axis=axis)
