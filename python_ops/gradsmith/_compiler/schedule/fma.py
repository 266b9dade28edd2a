"""Contracts products and sums into FMAs, and takes the gates off products. Both change last bits.

They leave a pinned expression as it is.
"""

from collections.abc import Sequence

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.scalars import Expr, reachable
from gradsmith._compiler.schedule.space import MAX_LISTED

# A gradient's products, which keep a 0 from meeting an infinity.
GATED = ("Up", "Both")


def _is_product(expr: Expr) -> bool:
    return expr.op == "formula" and expr.data in ("Multiply", "Square")


def factors(expr: Expr) -> tuple[Expr, ...] | None:
    """The factors of a plain product that a sum may take in unrounded."""
    return (expr.args[0], expr.args[-1]) if _is_product(expr) and not expr.is_pinned else None


def may_be_unrolled(fold: Expr) -> bool:
    """Whether another kernel may have the same sum with all its terms written out."""
    return all(isinstance(n, int) and n <= MAX_LISTED for n in fold.args[0].extents)


def term_of(fold: Expr) -> tuple[Expr, ...]:
    """What a step adds to a sum: one value, or two factors that are fused with the addition."""
    term = fold.args[1]
    if not fold.data.is_ordered:
        return factors(term) or (term,)
    is_fused = _is_product(term) and not may_be_unrolled(fold)
    return (term.args[0], term.args[-1]) if is_fused else (term,)


def unsigned(value: Expr) -> tuple[int, Expr]:
    is_negative = (value.op, value.data) == ("formula", "Negative")
    return (-1, value.args[0]) if is_negative else (1, value)


def fused(b: Builder, root: Expr) -> Expr:
    """The expression with each sum of a product as one operation."""
    new: dict[Expr, Expr] = {}
    for expr in reachable([root], lambda x: () if x.op == "load" or x.is_pinned else x.args):
        if expr.is_pinned:
            new[expr] = expr
            continue
        args = [new.get(arg, arg) for arg in expr.args]
        new[expr] = b.with_args(expr, args) if args else expr
        for term, other in (args, args[::-1]) if (expr.op, expr.data) == ("formula", "Add") else ():
            sign, product = unsigned(term)
            if pair := factors(product):
                first = pair[0] if sign > 0 else b.make("formula", "real", pair[0], data="Negative")
                new[expr] = b.formula("MultiplyAdd", first, pair[1], other)
    return new[root]


def _passing(expr: Expr) -> range:
    """The arguments whose NaN is either that of the result, or of no account."""
    if expr.is_pinned:
        return range(0)
    if expr.op == "formula" and expr.data in ("Add", "Subtract", "Negative", "Multiply", *GATED):
        return range(len(expr.args))
    if expr.op == "formula" and expr.data.startswith("Gradient<"):
        return range(1)
    return range(1, {"where": 3, "fold": 2}.get(expr.op, 1))


def ungated(b: Builder, root: Expr) -> Expr:
    """The expression with plain products for gated ones. Its value is the same, or else NaN."""
    new: dict[Expr, Expr] = {}
    for expr in reachable([root], lambda x: [x.args[i] for i in _passing(x)]):
        args = [new[x] if i in _passing(expr) else x for i, x in enumerate(expr.args)]
        is_gated = expr.op == "formula" and expr.data in GATED and not expr.is_pinned
        new[expr] = b.formula("Multiply", *args) if is_gated else b.with_args(expr, args)
    return new[root]


def quick_term(b: Builder, value: Expr) -> tuple[int, Sequence[Expr]]:
    """A sign and one or two factors, whose product is the same or else NaN."""
    sign, term = unsigned(ungated(b, value))
    parts = []
    for factor in factors(term) or [term]:
        flip, factor = unsigned(factor)
        sign *= flip
        parts.append(factor)
    return sign, parts
