"""Gives a value the precision of its own type, in a kernel that computes in a wider one.

    v0: float32 = Exp(Multiply(x0, x1))    ->    InFloat32<Exp>(RoundToFloat32(Multiply(...)))

All reals of a kernel share one type of register, so that they have equally many lanes. A sum or a
product of float32 values that is rounded from float64 has the bits that float32 gives. A costlier
formula is evaluated in float32 itself.
"""

import ctypes

from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.pointwise import Elementwise, ElementwiseGradient
from gradsmith._compiler.graph.scalars import Expr
from gradsmith._compiler.schedule.costs import is_costly


def in_own_type(b: Builder, node: Node, value: Expr, compute_type: str) -> Expr:
    """The 16-bit types count as float32 here. `RoundToType` says where they round further."""
    if not node.is_floating or compute_type != "float64" or node.dtype == "float64":
        return value
    is_formula = isinstance(node.primitive, Elementwise | ElementwiseGradient)

    def rounded(term: Expr) -> Expr:
        if term.op == "constant":
            return b.constant(ctypes.c_float(float.fromhex(term.data)).value)
        if not node.primitive.is_inexact or str(term.data).startswith("InFloat32"):
            return term
        if is_formula and is_costly(term):
            return b.formula(f"InFloat32<{term.data}>", *term.args)
        return b.formula("RoundToFloat32", term)

    return b.each_term(value, rounded)
