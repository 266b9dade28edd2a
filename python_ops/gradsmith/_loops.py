"""Loops and running totals. Outside a kernel, each is a kernel of its own."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.formula.formula_kernel import as_kernel, form_as_kernel
from gradsmith._convert import TensorLike
from gradsmith._public import ACTIVE_TRACER, PUBLIC_OPS, public


def _loop(op: str, functions: list[Any], values: list[Any], *options: Any, name: str | None) -> Any:
    # Its states may all be numbers, which would not show it to be inside a kernel.
    if tracer := ACTIVE_TRACER.get():
        return tracer.call(op, *functions, *values, *options)

    def loop(*leaves: Any) -> Any:
        return PUBLIC_OPS[op](*functions, *tf.nest.pack_sequence_as(values, list(leaves)), *options)

    return as_kernel(op, loop)(*tf.nest.flatten(values), name=name)


@public
def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    reverse: bool = False,
    *,
    name: str | None = None,
) -> Any:
    """The states that `state = fn(state, row)` goes through, for each row of `elems`.

    States and elements may be nested. Without an `initializer`, the first row is the first state.
    """
    return _loop("scan", [fn], [elems, initializer], reverse, name=name)


@public
def foldl(
    fn: Callable[[Any, Any], Any], elems: Any, initializer: Any = None, *, name: str | None = None
) -> Any:
    """The last of the states that `scan` gives."""
    return _loop("foldl", [fn], [elems, initializer], name=name)


@public
def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    maximum_iterations: TensorLike = None,
    *,
    name: str | None = None,
) -> Any:
    """Repeats `loop_vars = body(*loop_vars)` as long as `cond(*loop_vars)` holds.

    `cond` may give one boolean for each item, over the leading axes of the states. An item that has
    stopped keeps its state, and its gradient takes just its own steps.
    """
    return _loop("while_loop", [cond, body], [loop_vars, maximum_iterations], name=name)


@public
def cumsum(
    x: TensorLike,
    axis: int = 0,
    exclusive: bool = False,
    reverse: bool = False,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Running sums along `axis`. An `exclusive` one leaves out the element at its own place."""
    return form_as_kernel("cumsum")(x, axis, exclusive, reverse, name=name)


@public
def cumprod(
    x: TensorLike,
    axis: int = 0,
    exclusive: bool = False,
    reverse: bool = False,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Running products along `axis`. Its gradients never divide, so they are right at zeros."""
    return form_as_kernel("cumprod")(x, axis, exclusive, reverse, name=name)
