"""Finds the Repeats whose items have nothing to do with each other.

    repeat n2 in n0:                            parallel for i0 in n1:
        parallel for i0 in n1:          ->          repeat n2 in n0:
            tmp0[..., i0] = f(tmp0[..., i0])            tmp0[..., i0] = f(tmp0[..., i0])

Such a Repeat becomes one nest, in which a thread takes some items through all the steps. Any other
is run by the host, which shares each step among the threads.
"""

from collections.abc import Iterator

from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.space import MAX_LISTED
from gradsmith._compiler.schedule.statements import Buffer, Repeat, Statement, flattened


def _is_long(variable: Expr) -> bool:
    return any(not isinstance(extent, int) or extent > MAX_LISTED for extent in variable.extents)


def _accesses(statement: Statement) -> Iterator[tuple[Buffer, Expr]]:
    yield from ((x.data, x.args[0]) for x in statement.expressions() if x.op == "load")
    if statement.buffer:
        yield from ((statement.buffer, entry.at) for entry in statement.entries)


def independent_items(repeat: Repeat) -> tuple[Expr, ...] | None:
    """The variables of its items. None if a step has other long loops, or needs the host."""
    statements = [x for x in flattened(repeat.body) if not isinstance(x, Repeat)]
    if any(not isinstance(x, Statement) or x.action in ("scatter", "contract") for x in statements):
        return None
    written = {x.buffer for x in statements if x.buffer}
    loops = dict.fromkeys(loop for x in statements for loop in x.loops)
    # For each variable and buffer, the axes along which every access has that variable.
    axes = {(v, buffer): set(range(len(buffer.extents))) for v in loops for buffer in written}
    for buffer, index in (access for x in statements for access in _accesses(x)):
        for variable in loops if buffer in written else ():
            axes[variable, buffer] &= {i for i, entry in enumerate(index.args) if entry is variable}

    def is_item(variable: Expr) -> bool:
        is_owner = all(axes[variable, buffer] for buffer in written)
        return is_owner and not variable.is_serial

    long = [v for v in loops if _is_long(v)]
    if not all(map(is_item, long)):
        return None
    return tuple(long or filter(is_item, loops))
