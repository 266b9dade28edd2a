"""Has a long nest call its costly formulas and its routines, or it would take minutes to compile.

v1 = Exp(v0)      ->      v1 = call Exp(v0)
"""

from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import walk
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Lowered


def outline(lowered: Lowered, nest: Nest) -> None:
    items = (item for part in nest.parts for item, _ in walk(part.prologue + part.body))
    steps = [item for item in items if isinstance(item, Expr)]
    routines = [x for x in steps if x.op == "routine"]
    are_long = sum(len(x.args[-1].args) for x in routines) > costs.MAX_INLINED_ELEMENTS
    # Behind a quick form, a nest seldom runs.
    outlines = bool(nest.quick) or sum(map(costs.is_long_code, steps)) > costs.MAX_INLINED
    for part in (nest, *nest.parts):
        part.outlines = outlines
        part.outlined_routines = sorted({x.data for x in routines if are_long})
