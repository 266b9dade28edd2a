"""Rewrites of a formula that leave fewer operations, at the price of some of its last bits."""

from collections.abc import Sequence

from gradsmith._compiler.graph.scalars import Builder, Expr, reachable

# A gradient's products, which keep a 0 from meeting an infinity.
GATED = ("Up", "Both")


def factors(expr: Expr) -> tuple[Expr, ...] | None:
    """Of a plain product."""
    if expr.op != "formula" or expr.data not in ("Multiply", "Square"):
        return None
    return expr.args[0], expr.args[-1]


def unsigned(value: Expr) -> tuple[int, Expr]:
    is_negative = (value.op, value.data) == ("formula", "Negative")
    return (-1, value.args[0]) if is_negative else (1, value)


def fused(b: Builder, root: Expr) -> Expr:
    """With each sum of a product as one operation."""
    new: dict[Expr, Expr] = {}
    for expr in reachable([root], lambda x: () if x.op == "load" else x.args):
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
    if expr.op == "formula" and expr.data in ("Add", "Subtract", "Negative", "Multiply", *GATED):
        return range(len(expr.args))
    if expr.op == "formula" and expr.data.startswith("Gradient<"):
        return range(1)
    return range(1, {"where": 3, "fold": 2}.get(expr.op, 1))


def ungated(b: Builder, root: Expr) -> Expr:
    """With plain products for the gated ones. Its value is the same, or else NaN."""
    new: dict[Expr, Expr] = {}
    for expr in reachable([root], lambda x: [x.args[i] for i in _passing(x)]):
        args = [new[x] if i in _passing(expr) else x for i, x in enumerate(expr.args)]
        is_gated = expr.op == "formula" and expr.data in GATED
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
