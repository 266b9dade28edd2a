"""Rewrites of a formula that leave fewer operations, at the price of some of its last bits."""

from gradsmith._compiler.graph.scalars import Builder, Expr, reachable


def factors(expr: Expr) -> tuple[Expr, ...] | None:
    """Of a plain product."""
    if expr.op != "formula" or expr.data not in ("Multiply", "Square"):
        return None
    return expr.args[0], expr.args[-1]


def fused(b: Builder, root: Expr) -> Expr:
    """With each sum of a product as one operation."""
    new: dict[Expr, Expr] = {}
    for expr in reachable([root], lambda x: () if x.op == "load" else x.args):
        args = [new.get(arg, arg) for arg in expr.args]
        new[expr] = b.with_args(expr, args) if args else expr
        for term, other in (args, args[::-1]) if (expr.op, expr.data) == ("formula", "Add") else ():
            if pair := factors(term):
                new[expr] = b.formula("MultiplyAdd", *pair, other)
    return new[root]


def _passing(expr: Expr) -> range:
    """The arguments whose NaN is either that of the result, or of no account."""
    if expr.op == "formula" and expr.data in ("Add", "Subtract", "Negative", "Multiply", "Up"):
        return range(len(expr.args))
    if expr.op == "formula" and expr.data.startswith("Gradient<"):
        return range(1)
    return range(1, {"where": 3, "fold": 2}.get(expr.op, 1))


def ungated(b: Builder, root: Expr) -> Expr:
    """With plain products for `Up`. Its value is the same, or else NaN."""
    new: dict[Expr, Expr] = {}
    for expr in reachable([root], lambda x: [x.args[i] for i in _passing(x)]):
        args = [new[x] if i in _passing(expr) else x for i, x in enumerate(expr.args)]
        is_gated = (expr.op, expr.data) == ("formula", "Up")
        new[expr] = b.formula("Multiply", *args) if is_gated else b.with_args(expr, args)
    return new[root]
