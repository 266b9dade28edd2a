"""Has a nest call its costly formulas and its routines, which take long to compile.

    v1 = Exp(v0)      ->      v1 = call Exp(v0)

That is for those which seldom run, and for all of a long nest, which would else take minutes.
"""

from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.blocks import walk
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Lowered


def outline(lowered: Lowered, nest: Nest) -> None:
    items = (item for part in nest.parts for item, _ in walk(part.prologue + part.body))
    steps = [item for item in items if isinstance(item, Expr)]
    formulas = list(filter(costs.code_length, steps))
    is_long = sum(map(costs.code_length, formulas)) > costs.MAX_INLINED
    # Behind a quick form, a nest seldom runs. A prologue runs once, but for each thread of a GPU.
    is_spared = nest.is_cold or nest.quick or is_long
    once = set() if lowered.gpu else {x for x in nest.prologue if isinstance(x, Expr)}
    inlined = {x.data for x in formulas if not (is_spared or x in once)}
    routines = [x for x in steps if x.op == "routine"]
    are_long = sum(len(x.args[-1].args) for x in routines) > costs.MAX_INLINED_ELEMENTS
    for part in (nest, *nest.parts):
        part.outlined_formulas = frozenset(x.data for x in formulas) - inlined
        part.outlined_routines = sorted({x.data for x in routines if are_long})
