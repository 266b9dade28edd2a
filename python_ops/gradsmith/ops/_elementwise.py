"""Makes native ops of the table in `_compiler/elementwise.py`, and public functions of those."""

from collections.abc import Callable

import tensorflow as tf

from gradsmith._compiler.elementwise import FORMULAS, Formula
from gradsmith._convert import TensorLike, as_mask, floats
from gradsmith._public import PUBLIC_OPS, public, public_with, publish
from gradsmith._tf.records import RECORDS, Record


def _function_of(formula: Formula) -> Callable[..., tf.Tensor]:
    op, stock = formula.name, formula.stock(tf)
    kernel = Record(formula.op_type, stock, *formula.derivatives, elementwise=True).kernel

    def unary(x: TensorLike, *, name: str | None = None) -> tf.Tensor:
        return kernel(*floats(op, x), name)

    def binary(x: TensorLike, y: TensorLike, *, name: str | None = None) -> tf.Tensor:
        return kernel(*floats(op, x, y), name)

    if not formula.doc:
        return lambda *values: kernel(*floats(op, *values))
    functions: dict[int, Callable[..., tf.Tensor]] = {1: unary, 2: binary}
    return publish(functions[formula.arity], op, formula.doc, kernel)


for _formula in FORMULAS.values():
    if _formula.native:
        _formula.on_tensors = _function_of(_formula)

# The ops that the table makes public. The others have arguments of their own, and follow.
PLAIN_OPS = {formula.name: PUBLIC_OPS[formula.name] for formula in FORMULAS.values() if formula.doc}


@public_with(RECORDS["Atan2"].kernel)
def atan2(y: TensorLike, x: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The angle of the point (`x`, `y`), in [-pi, pi]."""
    return RECORDS["Atan2"].kernel(*floats("atan2", y, x), name)


@public_with(RECORDS["Polygamma"].kernel)
def polygamma(a: TensorLike, x: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The derivative of order `a` of `digamma`. It is NaN unless `a` is one of 0, 1, ..., 170."""
    return RECORDS["Polygamma"].kernel(*floats("polygamma", a, x), name)


@public
def clip_by_value(
    t: TensorLike,
    clip_value_min: TensorLike,
    clip_value_max: TensorLike,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Brings `t` within the bounds. A value on a bound keeps its gradient."""
    tensors = floats("clip_by_value", t, clip_value_min, clip_value_max)
    return RECORDS["ClipByValue"].kernel(*tensors, name)


@public
def gaussian(
    x: TensorLike, mu: TensorLike = 0, sigma: TensorLike = 1, *, name: str | None = None
) -> tf.Tensor:
    """The density of the normal distribution. It is NaN unless `sigma` is positive."""
    if isinstance(mu, int | float) and isinstance(sigma, int | float) and (mu, sigma) == (0, 1):
        return RECORDS["StandardGaussian"].kernel(*floats("gaussian", x), name)
    return RECORDS["Gaussian"].kernel(*floats("gaussian", x, mu, sigma), name)


@public
def where(
    condition: TensorLike, x: TensorLike = None, y: TensorLike = None, *, name: str | None = None
) -> tf.Tensor:
    """`x` where `condition` holds, and `y` elsewhere. The branch not taken poisons no gradient.

    Without `x` and `y` this is `tf.where`, and gives the positions where `condition` holds.
    """
    if x is None and y is None:
        return tf.where(condition, name=name)
    mask = as_mask("where", "condition", condition)
    return RECORDS["Where"].kernel(mask, *floats("where", x, y), name)


FORMULAS["Where"].on_tensors = where
