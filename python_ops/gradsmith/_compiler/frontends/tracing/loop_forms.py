"""The forms of loops and of running totals. See `forms`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tracing.forms import form, full_like, position_of
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph import whiles
from gradsmith._compiler.graph.guards import in_body
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import At, Final, Scan, Stacked, new_step
from gradsmith._compiler.graph.primitives.movement import Transpose
from gradsmith._compiler.graph.primitives.pointwise import Cast
from gradsmith._compiler.graph.primitives.reductions import Recurrence
from gradsmith._compiler.graph.primitives.sources import Iota, Length


def _nodes(t: Tracer, structure: Any) -> list[Node]:
    return [t.own(t.lift(leaf)) for leaf in tf.nest.flatten(structure)]


def _packed(t: Tracer, structure: Any, nodes: Sequence[Node]) -> Any:
    return tf.nest.pack_sequence_as(structure, [Traced(t, node) for node in nodes])


def _nexts(t: Tracer, result: Any, structure: Any, states: Sequence[Node]) -> list[Node]:
    """What a step has returned. A number takes the type of its state."""
    try:
        tf.nest.assert_same_structure(structure, result, check_types=False)
    except (TypeError, ValueError):
        outlines = (tf.nest.map_structure(lambda _: "x", one) for one in (structure, result))
        given, found = (repr(outline).replace("'", "") for outline in outlines)
        raise ValueError(f"a step is given the states {given}, and returns {found}") from None
    pairs = zip(tf.nest.flatten(result), states, strict=True)
    return [t.own(t.lift(leaf, state.dtype)) for leaf, state in pairs]


def _scan_loop(
    t: Tracer, function: Callable[[Any, Any], Any], elems: Any, initial: Any, reverse: bool
) -> tuple[Node, range]:
    """The Scan, which emits each state after each step, and the slots of its states."""
    tables = _nodes(t, elems)
    step = new_step(t.graph, Iota(0)(tables[0]), bool(reverse))
    states = whiles.new_states(step, _nodes(t, initial))
    rows = _packed(t, elems, [At()(table, step) for table in tables])
    first, runs = len(t.graph.nodes), None
    result = t.call_back(function, _packed(t, initial, states), rows)
    if not tables[0].shape[0].known:
        runs = Cast("bool")(Length(0)(tables[0]))
    nexts = in_body(step, first, _nexts(t, result, initial, states), runs)
    return Scan(len(states))(step, *states, *nexts, *nexts), range(len(states))


def _with_initial(t: Tracer, elems: Any, initial: Any, reverse: bool) -> tuple[Any, Any]:
    """For want of one, the first row is the initial state."""
    elems = tf.nest.map_structure(t.lift, elems)
    tables = tf.nest.flatten(elems)
    if not tables or not all(table.ndim for table in tables):
        raise ValueError("elems must be tensors with a row for each step")
    if initial is not None:
        return elems, initial
    if tables[0].node.shape[0].length == 0:
        raise ValueError("elems without rows need an initializer")
    first, rest = (-1, slice(-1)) if reverse else (0, slice(1, None))
    return tuple(tf.nest.map_structure(lambda x, key=key: x[key], elems) for key in (rest, first))


@form("scan")
def _scan(t: Tracer, function: Any, elems: Any, initializer: Any, reverse: bool) -> Any:
    elems, initial = _with_initial(t, elems, initializer, reverse)
    loop, slots = _scan_loop(t, function, elems, initial, reverse)
    stacked = _packed(t, initial, [Stacked(len(slots) + slot)(loop) for slot in slots])

    def with_first(first: Traced, rest: Traced) -> Traced:
        return t.call("concat", [rest, first[None]] if reverse else [first[None], rest], 0)

    return tf.nest.map_structure(with_first, initial, stacked) if initializer is None else stacked


@form("foldl")
def _foldl(t: Tracer, function: Any, elems: Any, initializer: Any) -> Any:
    elems, initial = _with_initial(t, elems, initializer, reverse=False)
    loop, slots = _scan_loop(t, function, elems, initial, reverse=False)
    return _packed(t, initial, [Final(slot)(loop) for slot in slots])


@form("while_loop")
def _while_loop(t: Tracer, cond: Any, body: Any, loop_vars: Any, maximum_iterations: Any) -> Any:
    if not isinstance(loop_vars, list | tuple) or not tf.nest.flatten(loop_vars):
        raise TypeError(f"loop_vars must be a list or tuple of states, not {loop_vars!r:.60}")
    most = None if maximum_iterations is None else t.lift(maximum_iterations)
    if most is not None and (most.ndim or not most.dtype.is_integer):
        raise TypeError(f"maximum_iterations must be one integer, not {maximum_iterations!r:.60}")
    step = new_step(t.graph, None)
    states = whiles.new_states(step, _nodes(t, loop_vars))
    arguments = _packed(t, loop_vars, states)

    condition = t.lift(t.call_back(cond, *arguments))
    if not condition.dtype.is_bool:
        raise TypeError(f"cond must return booleans, not {condition.node.dtype}")
    first = len(t.graph.nodes)
    result = t.call_back(body, *arguments)
    if len(loop_vars) == 1 and not (isinstance(result, list | tuple) and len(result) == 1):
        result = [result]
    nexts = dict(zip(states, _nexts(t, result, loop_vars, states), strict=True))
    limit = None if most is None else t.own(most)
    draft, _ = whiles.Draft.of(step, nexts, t.own(condition), first, most=limit)
    return _packed(t, loop_vars, whiles.finals_of(draft, limit))


def running(
    combine: Callable[[Traced, Traced], Traced],
    identity: int,
    x: Traced,
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> Traced:
    """Running sums if the identity is 0, and products if it is 1."""
    if x.node.is_floating:
        operands = (x, full_like(x, -0.0)) if identity else (full_like(x, 1), x)
        before = x.tracer.add(Recurrence(axis, reverse, identity), *operands)
    else:
        before = folded_before(combine, identity, x, axis, reverse)
    return before if exclusive else combine(before, x)


def folded_before(
    combine: Callable[[Traced, Traced], Traced],
    identity: float,
    x: Traced,
    axis: int,
    reverse: bool,
) -> Traced:
    """For each element, the fold of those before it along an axis, by a loop."""
    t, to_front = x.tracer, Transpose((axis, *(i for i in range(x.ndim) if i != axis)))
    rows = t.add(to_front, x)
    start = full_like(t.call("reduce_max", rows, 0, False), identity)
    loop, _ = _scan_loop(t, combine, rows, start, reverse)
    return t.add(Transpose(to_front.inverse), Traced(t, Stacked(0)(loop)))


def _cumulative(
    op: str, identity: int, t: Tracer, x: Any, axis: Any, exclusive: bool, reverse: bool
) -> Traced:
    x, combine = t.lift(x), functools.partial(t.call, op)
    return running(combine, identity, x, position_of(axis, x), bool(exclusive), bool(reverse))


form("cumsum")(functools.partial(_cumulative, "add", 0))
form("cumprod")(functools.partial(_cumulative, "multiply", 1))
