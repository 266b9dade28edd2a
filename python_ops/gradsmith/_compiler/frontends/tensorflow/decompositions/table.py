"""How an entry of the table is written.

    @decomposes("ExpandDims")
    def _expand_dims(x: Traced, axis: Ints) -> Traced: ...

It takes the op's inputs in order, and those of its attributes that it names after a `*`. The
annotation of an input says in what form it wants that. An entry raises Unsupported, or any error
of ours, for a case that it does not cover, and the op then stays TensorFlow's. So does an op with
any other attribute off its default.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph.primitives.checks import Check
from gradsmith._compiler.graph.primitives.pointwise import EnsureShape, StraightThrough
from gradsmith._public import ACTIVE_TRACER, PUBLIC_OPS

# An int or a nested list of them, which must be known when the function is traced.
Ints: TypeAlias = Annotated[Any, "ints"]
# The same, but any may also be a `Length`, which comes from a shape at run time.
Lengths: TypeAlias = Annotated[Any, "lengths"]
# What `folding` has made of it if that is anything, and otherwise a Traced.
Folded: TypeAlias = Annotated[Any, "folded"]
# A Python number if it is a scalar that is known, and otherwise a Traced.
Number: TypeAlias = Annotated[Any, "number"]
# A key or a counter of type uint64, as a Traced of type int64 with the same bits.
Bits: TypeAlias = Annotated[Any, "bits"]
# A key or a counter, as the seed that it was made of.
Seed: TypeAlias = Annotated[Any, "seed"]
# Any other input comes as a Traced, or a list of them.


OPEN_BOUND = "has a shape, an axis or a bound that is only known at run time"


class Unsupported(Exception):
    """Its message goes on from the name of an op: "needs an axis that is known"."""


@dataclasses.dataclass(frozen=True)
class Decomposition:
    function: Callable[..., Any]
    # For each input: the word in its annotation, or "traced". Further inputs are traced.
    forms: tuple[str, ...]
    attributes: tuple[str, ...]


TABLE: dict[str, Decomposition] = {}


def decomposes(*op_types: str, attributes_of: str = "") -> Callable[[Any], Any]:
    """The op for a gradient may take the `attributes_of` its forward op, as keywords."""

    def enter(function: Callable[..., Any]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        inputs = [p.annotation for p in parameters if p.kind < p.KEYWORD_ONLY]
        forms = tuple(getattr(annotation, "__metadata__", ["traced"])[0] for annotation in inputs)
        attributes = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        attributes += TABLE[attributes_of].attributes if attributes_of else ()
        TABLE.update(dict.fromkeys(op_types, Decomposition(function, forms, attributes)))
        return function

    return enter


def decompose_all(**functions: Callable[..., Any]) -> None:
    for op_type, function in functions.items():
        decomposes(op_type)(function)


def tracer() -> Tracer:
    return ACTIVE_TRACER.get()


class _Ops:
    """`gs.<name>`, for the public ops and the formulas that are not."""

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        return PUBLIC_OPS.get(name) or (lambda *values: tracer().call(name, *values))


gs: Any = _Ops()


def same_shape(first: Traced, *others: Traced) -> Traced:
    """The first, for an op that does not broadcast."""
    return functools.reduce(functools.partial(first.tracer.add, EnsureShape()), others, first)


def same_batch(a: Traced, b: Traced) -> Traced:
    """The first of two batches of matrices, for an op that does not broadcast those."""
    return same_shape(a, frame(a.tracer, [*b.shape[:-2], *a.shape[-2:]]))


def with_gradient_of(model: Traced, value: Traced) -> Traced:
    """The value, with the gradient of a formula that TensorFlow's rule follows."""
    return value.tracer.add(StraightThrough(), model, value)


def checked(x: Traced, holds: Traced, fault: str) -> Traced:
    return x.tracer.add(Check(fault), x, holds)


def at_least(x: Traced, axis: int, least: int) -> Traced:
    """For an op that raises an error unless this axis is so long."""
    if (length := x.node.shape[axis].known) is None:
        return checked(x, x.tracer.lift(x.shape[axis], "int64") >= least, "misfit")
    if length < least:
        raise Unsupported(f"needs a length of at least {least}")
    return x
