"""Gives a nest with many gated products a quick form with plain ones, which is tried first.

    out0[i0] = Add(Up(v0, v1), v2)      ->      out0[i0] = MultiplyAdd(v0, v1, v2)

The two differ only where the quick form gives a NaN, and then the nest itself runs. That pays in
strips, whose buffers are still in cache.
"""

import dataclasses

from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.fma import GATED, fused, ungated
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Lowered


def add_quick_form(lowered: Lowered, nest: Nest) -> None:
    reads = {buffer for statement in nest.statements for buffer in statement.reads()}
    if not nest.is_in_strips or any(x.action != "store" for x in nest.statements):
        return
    if any(statement.buffer in reads for statement in nest.statements):  # It may run twice.
        return
    b, steps = lowered.builder, {x for one in nest.statements for x in one.expressions()}
    if sum(x.op == "formula" and x.data in GATED for x in steps) >= costs.MANY_GATED:
        statements = [
            one.rewritten(lambda roots: [fused(b, ungated(b, x)) for x in roots])
            for one in nest.statements
        ]
        nest.quick = dataclasses.replace(nest, statements=statements)
