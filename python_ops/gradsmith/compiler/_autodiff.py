"""The gradient of a graph, as another graph.

It holds for all lengths, as the graph does: which axes were broadcast is found out only when it is
compiled. Elementwise ops are differentiated by the same formulas and rules as outside a kernel.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradsmith.compiler._axes import is_short
from gradsmith.compiler._graph import Graph, Node
from gradsmith.compiler._primitives import FOLDS, WHOLE
from gradsmith.compiler._traced import Traced
from gradsmith.compiler._tracer import Tracer
from gradsmith.ops._record import RECORDS

# (upstream, result, number of an operand, *operands, **attributes) -> that operand's gradient
Rule: TypeAlias = Callable[..., Traced]

# Their rules are the same as their gradient formulas, and show what they share with their values.
_BY_RULE = {"Add", "Subtract", "Negative", "Multiply", "Up", "Both", "Where", "Exp", "Sin", "Cos"}
# Their gradients do without their operands' values.
_MOVES = {"Index", "Stack", "Concat", "Transpose", "Cast"}
_LINEAR = {"Add", "Subtract", "Negative", "ReduceSum", *_MOVES}


def gradient(source: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """The gradients of these inputs, for upstream gradients of these outputs.

    The new graph takes the inputs of `source`, then its saved values, then the upstream gradients.
    """
    t = Tracer(source.compute_type, limit=math.inf)

    def input_like(node: Node, dtype: str | None = None) -> Traced:
        return t.input(dtype or node.dtype, [None] * len(node.shape))

    values = {node: input_like(node) for node in source.inputs}
    copies = {node: input_like(node, source.saved_type(node)) for node in source.saved}
    upstreams = [input_like(source.outputs[i]) for i in outputs]
    for node in source.needed():
        if node not in values:
            values[node] = _replay(t, node, [values[operand] for operand in node.operands])
        if node in copies:
            values[node] = t.add("Saved", values[node], copies[node])

    sources = [values[source.inputs[i]] for i in inputs]
    results = [values[source.outputs[i]] for i in outputs]
    seeds = [
        (y.node, t.add("Match", d, y, last_only=False))
        for y, d in zip(results, upstreams, strict=True)
    ]
    found = _backward(t, seeds, {x.node for x in sources})
    t.graph.outputs = [(found[x.node] if x.node in found else _zeros_like(x)).node for x in sources]
    return t.graph


def _replay(t: Tracer, node: Node, operands: list[Traced]) -> Traced:
    value = t.add(node.op, *operands, **node.attributes)
    rule = node.op == "Gradient" and RECORDS[node.attributes["of"]].rules[node.attributes["input"]]
    # A gradient formula gives the value, and its rule the next derivative.
    return t.add("Saved", t.add("BroadcastLike", rule(*operands), value), value) if rule else value


def _carriers(node: Node) -> list[int]:
    """The numbers of the operands that a gradient goes to."""
    if node.op in RECORDS and RECORDS[node.op].elementwise:
        first = int(node.op == "Where")
        return [first + i for i, rule in enumerate(RECORDS[node.op].rules) if rule]
    if node.op in ("Stack", "Concat", "Gather", "Rarely", "FloorModulo"):
        return list(range(len(node.operands)))
    return [0] if node.op in _RULES else []


def _backward(t: Tracer, seeds: list[tuple[Node, Traced]], active: set[Node]) -> dict[Node, Traced]:
    nodes = t.graph.needed(node for node, _ in seeds)
    for node in nodes:
        if node.is_floating and any(node.operands[i] in active for i in _carriers(node)):
            active.add(node)
    parts: dict[Node, list[Traced]] = collections.defaultdict(list)
    found: dict[Node, Traced] = {}
    for node, seed in seeds:
        parts[node].append(seed)
    for node in (node for node in reversed(nodes) if node in parts):
        # Scatters go first, so that they can share a buffer.
        ordered = sorted(parts[node], key=lambda part: part.node.op != "ScatterAdd")
        found[node] = functools.reduce(functools.partial(t.add, "Add"), ordered)
        operands = [Traced(t, operand) for operand in node.operands]
        for i in (i for i in _carriers(node) if node.operands[i] in active):
            rule = _RULES.get(node.op, _elementwise)
            part = rule(found[node], Traced(t, node), i, *operands, **node.attributes)
            parts[node.operands[i]].append(part)
    return found


def _add(op: str, *operands: Traced, **attributes: object) -> Traced:
    return operands[0].tracer.add(op, *operands, **attributes)


def _zero(x: Traced) -> Traced:
    return x.tracer.constant(0, x.node.dtype)


def _zeros_like(x: Traced) -> Traced:
    return _add("BroadcastLike", _zero(x), x)


def _elementwise(d: Traced, y: Traced, i: int, *operands: Traced) -> Traced:
    op = y.node.op
    if op in _BY_RULE:
        part = RECORDS[op].rules[i - (op == "Where")](d, *operands)  # type: ignore[misc]
    else:
        part = _add("Gradient", d, *operands, of=op, input=i)
    alone = not any(other.ndim for j, other in enumerate(operands) if j != i)
    return part if alone else _add("SumLike", part, operands[i])


def _modulo(d: Traced, _: Traced, i: int, x: Traced, y: Traced) -> Traced:
    part = d if i == 0 else _add("Both", d, _add("Negative", _add("FloorDivide", x, y)))
    return _add("SumLike", part, (x, y)[i])


def _share(
    d: Traced, y: Traced, x: Traced, axes: tuple[int, ...], only: Traced | None = None
) -> Traced:
    """Ties share the gradient. A NaN equals nothing, and its row's gradient is 0 / 0."""

    def gated(value: Traced) -> Traced:
        return value if only is None else _add("Rarely", only, value)

    ties = _add("Cast", _add("Equal", x, y), dtype=x.node.dtype)
    return gated(_add("Both", d, _add("Divide", ties, _add("ReduceSum", gated(ties), axes=axes))))


def _extremum(d: Traced, y: Traced, _: int, x: Traced, best: Traced, *, largest: bool) -> Traced:
    """Goes straight to the best element, except in the rows where that has an equal."""
    last = {"axis": x.ndim - 1, "batch_dims": x.ndim - 1}
    first, second = best[..., :1], best[..., 1:]
    runner_up = _add("Gather", x, second, _zero(x), **last)
    ahead = _add("Greater" if largest else "Less", y, runner_up)
    clear = _add("Or", ahead, _add("And", _add("Equal", first, second), _add("Equal", y, y)))
    ruler = _add("Positions", x, axis=x.ndim - 1)
    direct = _add("ScatterAdd", _add("Where", clear, d, _zero(d)), first, ruler, **last, drop=True)
    return _add("Add", direct, _share(d, y, x, (x.ndim - 1,), only=_add("Not", clear)))


def _gather(
    d: Traced, _: Traced, i: int, params: Traced, indices: Traced, *fill: Traced, **axes: int
) -> Traced:
    if i == 0:
        ruler = _add("Positions", params, axis=axes["axis"])
        return _add("ScatterAdd", d, indices, ruler, **axes, drop=bool(fill))
    one = d.tracer.constant(1, d.node.dtype)
    filled = _add("Gather", _zeros_like(params), indices, one, **axes)
    return _add("SumLike", _add("Up", filled, d), *fill)


def _scatter_add(
    d: Traced,
    y: Traced,
    i: int,
    _: Traced,
    indices: Traced,
    ruler: Traced,
    *,
    drop: bool,
    **axes: int,
) -> Traced:
    return _add("Gather", d, indices, *[_zero(d)] * bool(drop), **axes)


def _part(d: Traced, y: Traced, i: int, x: Traced, *parts: Traced, axis: int, which: int) -> Traced:
    zeros = (_add("BroadcastLike", _zero(d), part) for part in parts)
    return _add("Concat", *(d if j == which else zero for j, zero in enumerate(zeros)), axis=axis)


def _reshape(
    d: Traced, y: Traced, i: int, x: Traced, *_: Traced, start: int, count: int, **__: object
) -> Traced:
    return _add("ReshapeLike", d, x, start=start, count=count + y.ndim - x.ndim)


def _stack(d: Traced, y: Traced, i: int, *parts: Traced, axis: int) -> Traced:
    return _add("Index", d, key=tuple(i if j == axis else WHOLE for j in range(d.ndim)))


_RULES: dict[str, Rule] = {
    **dict.fromkeys(["Saved", "Match"], lambda d, y, i, *_, **__: d),
    "Cast": lambda d, y, i, x, dtype: _add("Cast", d, dtype=x.node.dtype),
    "Rarely": lambda d, y, i, condition, x: _add("SumLike", _add("Rarely", condition, d), x),
    "BroadcastLike": lambda d, y, i, x, like: _add("SumLike", d, x),
    **dict.fromkeys(
        ["SumLike", "ReduceSum"], lambda d, y, i, x, *_, **__: _add("BroadcastLike", d, x)
    ),
    **dict.fromkeys(["ReduceMax", "ReduceMin"], lambda d, y, i, x, axes: _share(d, y, x, axes)),
    "FloorModulo": _modulo,
    "Extremum": _extremum,
    "Index": lambda d, y, i, x, key: _add("Embed", d, x, key=key),
    "Embed": lambda d, y, i, x, like, key: _add("Index", d, key=key),
    "Transpose": lambda d, y, i, x, order: _add(
        "Transpose", d, order=tuple(map(order.index, range(x.ndim)))
    ),
    **dict.fromkeys(["Reshape", "ReshapeLike"], _reshape),
    "Stack": _stack,
    "Concat": lambda d, y, i, *parts, axis: _add("Part", d, *parts, axis=axis, which=i),
    "Part": _part,
    "Gather": _gather,
    "ScatterAdd": _scatter_add,
}


def worth_saving(graph: Graph) -> list[Node]:
    """The results of long reductions, where the gradient would need them and they are small."""
    nodes = graph.needed(graph.outputs)
    used = set(graph.needed(x for node in nodes if node.op not in _LINEAR for x in node.operands))

    def qualifies(node: Node) -> bool:
        x = node.operands[0]
        axes, kept = (
            ([-1], node.shape[:-1]) if node.op == "Best" else (node.attributes["axes"], node.shape)
        )
        return not all(is_short(x.shape[axis]) for axis in axes) and not graph.is_product(kept)

    return [
        node for node in nodes if node.op in (*FOLDS, "Best") and node in used and qualifies(node)
    ]
