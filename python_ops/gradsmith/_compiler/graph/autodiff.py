"""Reverse mode: the gradient of a graph, as another graph.

    def kernel(x0):              def kernel(x0, x1):  # x1 is the upstream gradient.
        v0 = Sin(x0)      ->         v0 = Sin(x0)
        return v0                    v1 = EnsureShape(x1, v0)
                                     v2 = Cos(x0)
                                     v3 = Up(v1, v2)
                                     return v3

The new graph computes the values again, and lowering drops those that it does not read. It holds
for all lengths, as the first does: which axes were broadcast is found out only when it is compiled.
The gradient of a loop is another loop, so every order follows.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from gradsmith._compiler.graph.guards import choose
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.control import (
    At,
    Final,
    PartialSumLike,
    Parts,
    Result,
    Scan,
    Stacked,
    State,
    Total,
    body_of,
    copy_body,
    copy_nodes,
    new_step,
)
from gradsmith._compiler.graph.primitives.custom import steps_after
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterAdd
from gradsmith._compiler.graph.primitives.matrices import MatrixFunction
from gradsmith._compiler.graph.primitives.movement import SumLike, zeros_like
from gradsmith._compiler.graph.primitives.pointwise import (
    Cast,
    Elementwise,
    ElementwiseGradient,
    EnsureShape,
    StraightThrough,
)
from gradsmith._compiler.graph.primitives.sources import Iota, Length, scalar_like
from gradsmith._compiler.graph.primitives.spectra import SpectralGradient
from gradsmith._compiler.graph.saving import is_cut, reused_outputs
from gradsmith._compiler.graph.scalars import reachable

_Edges: TypeAlias = dict[Node, list[Node]]


def gradient(source: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """The gradients of these inputs, for upstream gradients of these outputs.

    The new graph takes the inputs of `source`, its saved values, its `reused_outputs`, and then the
    upstream gradients.
    """
    graph = Graph()
    graph.is_region = source.is_region

    def input_like(node: Node, dtype: str | None = None) -> Node:
        return graph.input(dtype or node.dtype, [None] * node.rank, source.is_open(node))

    values = {node: input_like(node) for node in source.inputs}
    results = source.outputs + source.saved
    types = [x.dtype for x in source.outputs] + source.saved_types()
    kept = [*range(len(source.outputs), len(results)), *reused_outputs(source)]
    copies = {results[i]: input_like(results[i], types[i]) for i in kept}
    seeded = [results[i] for i in outputs]
    upstreams = [input_like(y, types[i]) for i, y in zip(outputs, seeded, strict=True)]
    for node in source.needed():
        if node not in values:
            again = graph.add(node.primitive, *(values[x] for x in node.operands))
            values[node] = node.primitive.for_differentiation(again)
            if isinstance(node.primitive, SpectralGradient):
                values[node] = node.primitive.with_limits(again, pull_back_to)
        if node in copies:
            again, values[node] = values[node], StraightThrough()(values[node], copies[node])
            if isinstance(node.primitive, MatrixFunction | Stacked):  # Gradients ask for these.
                graph.stand_in(again, values[node])

    variables = [values[source.inputs[i]] for i in inputs]
    results = [values[y] for y in seeded]
    seeds = [(y, _like(y, d)) for y, d in zip(results, upstreams, strict=True)]
    found = _backpropagate(graph.needed(results), seeds, set(variables))
    graph.outputs = [found[x] if x in found else zeros_like(x) for x in variables]
    # From the last on, since a cut copies all that lies behind it.
    for node in sorted(filter(is_cut, source.saved), key=lambda x: -x.number):
        given = {values[node]: _like(values[node].operands[0].operands[0], copies[node])}
        cut = copy_nodes(steps_after(values[node], graph.outputs), given)
        graph.outputs = [cut.get(x, x) for x in graph.outputs]
    return graph


def _like(y: Node, given: Node) -> Node:
    return EnsureShape()(given if given.dtype == y.dtype else Cast(y.dtype)(given), y)


def connected_inputs(graph: Graph, outputs: Sequence[int]) -> set[int]:
    """The inputs that a gradient of these outputs can reach."""
    sources, results = sources_of(graph.nodes), graph.outputs + graph.saved
    # The gradient formula stands for a derivative, which `gradient` puts in its place.
    for node in (x for x in graph.nodes if isinstance(x.primitive, ElementwiseGradient)):
        sources[node] = list(node.operands)
    reached = set(reachable((results[i] for i in outputs), sources.__getitem__))
    return {i for i, node in enumerate(graph.inputs) if node in reached}


def sources_of(nodes: Sequence[Node]) -> _Edges:
    """The nodes that the gradient of each goes on to. In a loop these edges lead in circles."""
    sources: _Edges = collections.defaultdict(list)
    for node in nodes:
        primitive = node.primitive
        if isinstance(primitive, Scan):
            loop = Parts.of(node)
            for state, after in zip(loop.states, loop.nexts, strict=True):
                sources[state] += [after] * state.is_floating
        elif node.is_floating and isinstance(primitive, Result):
            (owner,) = node.operands
            sources[node] += [primitive.source(owner)] * isinstance(owner.primitive, Scan)
        elif node.is_floating:
            sources[node] += (node.operands[i] for i in primitive.differentiable_operands(node))
    return sources


def _backpropagate(
    nodes: list[Node], seeds: list[tuple[Node, Node]], variables: set[Node]
) -> dict[Node, Node]:
    """The gradient of each node that depends on a variable, and that a seed depends on."""
    roots = [node for node, _ in seeds]
    sources, users = sources_of(nodes), collections.defaultdict(list)
    for user, used in sources.items():
        for node in used:
            users[node].append(user)
    active = set(reachable(variables, users.__getitem__)) & set(
        reachable(roots, sources.__getitem__)
    )
    # The nodes of a loop that lies within are left to that loop's gradient.
    level = frozenset().union(*(root.steps for root in roots))
    terms = _pull_back([node for node in nodes if node.steps <= level], seeds, active)
    return {node: sum_of(terms[node]) for node in variables if node in terms}


def pull_back_to(x: Node, y: Node, upstream: Node) -> Node | None:
    """The gradient of x, if it has one, for this one of y."""
    later = reachable([y], lambda node: node.operands if node.number > x.number else ())
    return _backpropagate(later, [(y, upstream)], {x}).get(x)


def partial_gradient(
    function: Callable[[Node], Sequence[Node]], x: Node, upstreams: Mapping[int, Node]
) -> Node:
    """The gradient of what a function makes of x, through its argument alone.

    `upstreams` are by the numbers of its results. The nodes are those that `function(x)` has.
    """
    argument = x.graph.placeholder(x)
    results = function(argument)
    seeds = [(results[i], _like(results[i], d)) for i, d in upstreams.items()]
    nodes = steps_after(argument, results)
    found = _backpropagate([argument, *nodes], seeds, {argument}).get(argument) or zeros_like(x)
    return copy_nodes(steps_after(argument, [found]), {argument: x}).get(found, found)


def sum_of(terms: Sequence[Node]) -> Node:
    # Scatters go first, so that they can share a buffer.
    ordered = sorted(terms, key=lambda term: not isinstance(term.primitive, ScatterAdd))
    return functools.reduce(Elementwise("Add"), ordered)


def _pull_back(nodes: list[Node], seeds: Iterable[tuple[Node, Node]], active: set[Node]) -> _Edges:
    """The terms of the gradients of these nodes, and of those that they read."""
    terms: _Edges = collections.defaultdict(list)
    # By loop, the gradient of each of its results.
    upstreams: dict[Node, dict[Node, Node]] = collections.defaultdict(dict)

    def add(pairs: Iterable[tuple[Node, Node]]) -> None:
        for node, term in pairs:
            if node in active:
                terms[node].append(term)

    add(seeds)
    for node in reversed(nodes):
        if node in upstreams:
            add(_loop_gradient(node, upstreams[node], active))
        elif node in terms and isinstance(node.primitive, Result):
            upstreams[node.operands[0]][node] = sum_of(terms[node])
        elif node in terms:
            upstream, primitive = sum_of(terms[node]), node.primitive
            numbers = [
                i for i in primitive.differentiable_operands(node) if node.operands[i] in active
            ]
            add([(node.operands[i], primitive.gradient(node, upstream, i)) for i in numbers])
    return terms


def _history(node: Node, slot: int) -> Node:
    """A state before each step: its values after each step, shifted, if those have been kept."""
    loop = Parts.of(node)
    slots = (len(loop.states) + i for i, x in enumerate(loop.emitted) if x is loop.nexts[slot])
    for after in (Stacked(i)(node) for i in slots):
        if isinstance(after.primitive, StraightThrough):
            steps = Iota(0)(after)
            before = Elementwise("Add")(steps, scalar_like(steps, 1 if loop.is_reversed else -1))
            shifted = Gather(axis=0, batch_dims=0)(after, before, scalar_like(after, 0))
            end = Length(0)(after) if loop.is_reversed else scalar_like(steps, -1)
            has_before = Elementwise("NotEqual")(before, end)
            return choose(has_before, shifted, loop.states[slot].operands[1])
    return Stacked(slot)(node)


def _loop_gradient(
    node: Node, upstreams: dict[Node, Node], active: set[Node]
) -> Iterator[tuple[Node, Node]]:
    """A loop that goes the other way, whose states are the gradients of the first one's.

    Each of its steps computes the body again, from the state that the step had. Whether all those
    states are stored, or just checkpoints, is left to the schedule.
    """
    loop = Parts.of(node)
    back = new_step(node.graph, loop.step.operands[0], reverse=not loop.is_reversed)
    history = {x: At()(_history(node, slot), back) for slot, x in enumerate(loop.states)}
    again = copy_body(loop.step, node.operands, {loop.step: back, **history})
    active.update([copy for x, copy in again.items() if x in active])

    finals, seeds = {}, []
    for result, upstream in upstreams.items():
        source = result.primitive.source(node)  # type: ignore[attr-defined]
        if isinstance(result.primitive, Final):
            finals[source] = upstream
        else:
            each = At()(upstream, back) if isinstance(result.primitive, Stacked) else upstream
            seeds.append((again.get(source, source), each))
    adjoints = {}
    for slot, (state, after) in enumerate(zip(loop.states, loop.nexts, strict=True)):
        if state in active:
            last = finals.get(state) or zeros_like(state.operands[1])
            adjoints[state] = State(slot)(back, last)
            seeds.append((again.get(after, after), adjoints[state]))

    # The nodes of a loop inside this one are left to that loop's gradient.
    level = node.steps | {back}
    body = [x for x in body_of(back, [x for x, _ in seeds]) if x.steps <= level]
    rows = {x for x in body if isinstance(x.primitive, At) and x.operands[1] is back}
    terms = _pull_back([x for x in body if x not in rows], seeds, active)

    nexts = [sum_of(terms.pop(again[x], [zeros_like(y)])) for x, y in adjoints.items()]
    stacked = [(x.operands[0], sum_of(found)) for x, found in terms.items() if x in rows]
    totals = [(x, term) for x, found in terms.items() if back not in x.steps for term in found]
    shares = [
        PartialSumLike()(*term.operands) if isinstance(term.primitive, SumLike) else term
        for _, term in totals
    ]
    emitted = [*(term for _, term in stacked), *shares]
    reverse = Scan(len(adjoints))(back, *adjoints.values(), *nexts, *emitted)

    slots = itertools.count()
    yield from ((state.operands[1], Final(next(slots))(reverse)) for state in adjoints)
    yield from ((x, Stacked(next(slots))(reverse)) for x, _ in stacked)
    yield from ((x, SumLike()(Total(next(slots))(reverse), x)) for x, _ in totals)
