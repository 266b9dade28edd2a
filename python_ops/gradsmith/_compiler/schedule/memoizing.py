"""Memoizes a loop that looks for ties, so that a run of equal rows takes it once.

    for i0 in n0:                               for i0 in n0:
        v0 = in0[i0]                                v0 = in0[i0]
        for i1 in n1 if tmp0[i0]:      ->           for i1 in n1 if tmp0[i0]:  # memoized
            v1 += f(v0, in1[i1])                        v1 += f(v0, in1[i1])

Such a loop is rare, but for padding: that makes thousands of rows equal, and so ties them all.
ops_cc/loops/memos.h keeps the results, and scales what the loop scatters by the length of the run.
"""

from gradsmith._compiler.graph.scalars import LOOPS, Expr, operands
from gradsmith._compiler.schedule.blocks import Loop, members_of
from gradsmith._compiler.schedule.program import Nest
from gradsmith._compiler.schedule.statements import Lowered
from gradsmith._compiler.schedule.strides import SAME

# Of these formulas, the sign of a zero can change only that of a zero.
_BLIND_TO_SIGNED_ZEROS = {"Add", "Subtract", "Negative", "Multiply", "MultiplyAdd", "Up", "Both"}
_BLIND_TO_SIGNED_ZEROS |= {"Maximum", "Minimum", "Gradient<Abs, 0>"}


def _is_pure(loop: Loop, steps: list[Expr], nest: Nest) -> bool:
    """Whether it only adds up, and reads nothing that changes meanwhile."""
    written = {statement.buffer.actual for statement in nest.statements if statement.buffer}
    return (
        all(x.op == "for" or Loop.is_sum(x) for x in loop.members)
        and all(x.op == "accumulate" or x.kind != "other" for x in steps)
        and not any(x.op in (*LOOPS, "carry") for x in steps)
        and not any(x.op == "load" and x.data.actual in written for x in steps)
    )


def _ignores_sign_of_zero(value: Expr, steps: list[Expr]) -> bool:
    """Rows that a mask has multiplied by 0 differ in just that."""
    signed = {value}
    for x in (x for x in steps if not signed.isdisjoint(x.args)):
        if x.op == "where" or (x.op == "formula" and x.data in _BLIND_TO_SIGNED_ZEROS):
            signed.add(x)
        elif x.op not in ("compare", "accumulate") and x.data not in ("Square", "Abs"):
            return False
    return value.kind == "real"


def memoize(lowered: Lowered, nest: Nest) -> None:
    for block, strides, around in () if nest.tile_rows else nest.lanes.blocks():
        variables = (around[-1].variable,) if around else nest.grid * (block is nest.body)
        if not variables or variables[-1].data.role == "probe":
            continue
        row = {*variables, *(x for item in block for x in members_of(item))}
        for loop in (x for x in block if isinstance(x, Loop) and x.is_rare):
            steps = [x for item in loop.body for x in members_of(item)]
            read = [loop.guard, *(member.args[1] for member in loop.members)]
            read += (y for x in steps for y in operands(x)[: 2 if x.op == "accumulate" else None])
            key = [x for x in dict.fromkeys(read) if x in row]
            # An index that moves with the rows makes them all differ.
            indices = [x for x in key if x.kind not in ("real", "bool")]
            moves = any(strides.get(x, SAME) != SAME or variables[-1] in x.free for x in indices)
            if loop.variable.is_long and not moves and _is_pure(loop, steps, nest):
                loop.memo_key = {x: _ignores_sign_of_zero(x, steps) for x in key}
