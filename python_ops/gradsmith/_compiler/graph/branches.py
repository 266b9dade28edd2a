"""A choice between two branches, by one condition.

A branch that costs next to nothing is computed in any case, and `guards` makes that harmless. Any
other is the body of a loop that takes one step or none, and so is its gradient.
"""

from collections.abc import Sequence

from gradsmith._compiler.graph.guards import guarded, made_since
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import (
    Final,
    Scan,
    Step,
    Trips,
    copy_nodes,
    new_step,
)
from gradsmith._compiler.graph.primitives.indexing import ScatterInto
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Index, zeros_like
from gradsmith._compiler.graph.primitives.pointwise import Cast, Elementwise, Where
from gradsmith._compiler.graph.primitives.sources import Constant, Iota, Range, scalar_like
from gradsmith._compiler.graph.whiles import new_states


def branch(
    is_taken: Node, first: int, results: Sequence[Node], is_cheap: bool, may_be_batched: bool
) -> list[Node]:
    """The results of a branch that has made the nodes from number `first` on, if it is taken.

    One that is jumped over needs guards only if it `may_be_batched` with items that take it.
    """
    if is_cheap or may_be_batched:
        copies = copy_nodes(made_since(first, results), {}, guarded(is_taken))
        results = [copies.get(x, x) for x in results]
    if is_cheap:
        return list(results)
    # An edit stays outside the jump, which would copy the whole of its tensor.
    edits = sorted({x for y in results for x in _edits_up_to(y, first)}, key=lambda x: x.number)
    inside = [x for x in (*results, *(y for x in edits for y in x.operands[1:])) if x not in edits]
    jumped = _run_if(is_taken, made_since(first, inside), inside)
    copies = copy_nodes(edits, dict(zip(inside, jumped, strict=True)))
    return [copies[x] for x in results]


def _edits_up_to(node: Node, first: int) -> list[Node]:
    """The scatters that make it of a tensor from before the node numbered `first`, if any do."""
    edits = []
    while node.number >= first and isinstance(node.primitive, ScatterInto):
        edits.append(node)
        node = node.operands[0]
    return edits if node.number < first or not node.operands else []


def _zeros_for(x: Node, reads: Sequence[Node]) -> Node:
    """With its shape taken from those if it can be, so that the graph need not keep its makers."""
    zeros = scalar_like(x, 0)
    for axis in x.shape:
        alike = ((i, y) for y in reads for i, a in enumerate(y.shape) if a is axis)
        if found := next(alike, None):
            places = Iota(found[0])(found[1])
        elif axis.root.fixed and axis.known is not None:
            places = x.graph.add(Range(axis.known))
        else:
            return zeros_like(x)
        zeros = BroadcastLike()(Index((*[ALL] * zeros.rank, None))(zeros), places)
    return zeros


def _run_if(is_taken: Node, nodes: list[Node], results: Sequence[Node]) -> list[Node]:
    count = Cast("int64")(is_taken)
    step = new_step(count.graph, Trips(is_bound=True)(count))
    own = set(nodes)
    # Whatever it reads comes to depend on the step, so nothing is computed ahead of the loop.
    reads = list(dict.fromkeys(x for node in nodes for x in node.operands if x not in own))
    given = {
        x: BroadcastLike()(x, step) for x in reads if not isinstance(x.primitive, Constant | Step)
    }
    copies = copy_nodes(nodes, given)
    computed = [x for x in dict.fromkeys(results) if x in own]
    states = new_states(step, [_zeros_for(x, reads) for x in computed])
    # In a batch, another item may be the reason for the step.
    is_active = Elementwise("Less")(step, count)
    nexts = (Where()(is_active, copies[x], y) for x, y in zip(computed, states, strict=True))
    loop = Scan(len(states))(step, *states, *nexts)
    return [Final(computed.index(x))(loop) if x in own else x for x in results]
