"""What a formula costs on a CPU, in operations on one vector."""

from gradsmith._compiler.graph.scalars import Expr

_CHEAP = {"Add", "Subtract", "Negative", "Abs", "Maximum", "Minimum", "Relu", "Sign", "Floor"}
_CHEAP |= {"Multiply", "Square", "Up", "Both", "MultiplyAdd"}
_CHEAP |= {"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"}
_CHEAP |= {"WrappingAdd", "WrappingSubtract", "WrappingMultiply", "WrapToInt32"}
_CHEAP |= {"RoundToFloat32", "RoundToFloat16", "RoundToBFloat16"}
COSTLY = 16
# One for a small matrix.
ROUTINE = 160


def formula_cost(name: str) -> int:
    """`name` may be that of its gradient, as in `Gradient<Exp, 0>`."""
    return 1 if name.removeprefix("Gradient<").split(",")[0] in _CHEAP else COSTLY


def is_costly(expr: Expr) -> bool:
    return expr.op == "formula" and formula_cost(expr.data) == COSTLY
