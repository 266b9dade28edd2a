"""Settles the order of atomics whose old values lead to a real result.

    slot = atomic_add(count[0], 1)          for turn in range(threads):
    kept[slot] = x[i]               ->          if thread == turn:
                                                    slot = atomic_add(count[0], 1)
                                                barrier()
                                            kept[slot] = x[i]

A gradient runs the kernel again, and each thread must then get the slot that it had before. So
threads take turns. On the CPU they do that anyway, between two barriers.
"""

from gradsmith._compiler.loops.expressions import THREAD, THREADS, Variable, apply
from gradsmith._compiler.loops.operators import LONG
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import (
    Array,
    Atomic,
    Barrier,
    Body,
    If,
    Program,
    Statement,
    counting,
    holds,
    read_anywhere,
    rewritten,
    walk,
)


def order_dependent(body: Body) -> set[Array]:
    """The arrays whose atomics could give something else in another order."""
    read = read_anywhere(body)
    atomics = [s for s in walk(body) if isinstance(s, Atomic)]
    operations = {(s.array, s.operation) for s in atomics}
    return {
        s.array
        for s in atomics
        if s.target in read
        or s.operation.endswith("exchange")
        or any(array is s.array and other != s.operation for array, other in operations)
    }


def deciding_reals(program: Program) -> set[Array]:
    """The arrays under atomics on which a real result depends."""
    if not holds(program.body, Atomic):
        return set()
    reals = [x for x in program.parameters if x.type.kind == "f"]
    return order_dependent(simplified(program.body, reals))


def in_turns(body: Body, arrays: set[Array], in_gangs: bool) -> Body:
    def ordered(s: Statement) -> Body:
        if not isinstance(s, Atomic) or s.array not in arrays:
            return [s]
        if in_gangs:
            return [Barrier(), s, Barrier()]
        turn = Variable("turn", LONG)
        own = If(apply("equal", THREAD, turn), [s])
        return [Barrier(), *counting(turn, THREADS, [own, Barrier()])]

    return rewritten(body, ordered) if arrays else body
