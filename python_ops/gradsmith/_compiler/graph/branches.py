"""A choice between two branches, by one condition.

A branch that costs next to nothing is computed in any case, and `guards` makes that harmless. Any
other is the body of a loop that takes one step or none, and so is its gradient.
"""

from collections.abc import Sequence

from gradsmith._compiler.graph.guards import guarded, made_since
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import Final, Scan, Trips, copy_nodes, new_step
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, zeros_like
from gradsmith._compiler.graph.primitives.pointwise import Cast, Elementwise, Where
from gradsmith._compiler.graph.primitives.sources import Constant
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
    return list(results) if is_cheap else _run_if(is_taken, made_since(first, results), results)


def _run_if(is_taken: Node, nodes: list[Node], results: Sequence[Node]) -> list[Node]:
    count = Cast("int64")(is_taken)
    step = new_step(count.graph, Trips(is_bound=True)(count))
    own = set(nodes)
    # Whatever it reads comes to depend on the step, so nothing is computed ahead of the loop.
    reads = (x for node in nodes for x in node.operands if x not in own)
    given = {x: BroadcastLike()(x, step) for x in reads if not isinstance(x.primitive, Constant)}
    copies = copy_nodes(nodes, given)
    computed = [x for x in dict.fromkeys(results) if x in own]
    states = new_states(step, list(map(zeros_like, computed)))
    # In a batch, another item may be the reason for the step.
    is_active = Elementwise("Less")(step, count)
    nexts = (Where()(is_active, copies[x], y) for x, y in zip(computed, states, strict=True))
    loop = Scan(len(states))(step, *states, *nexts)
    return [Final(computed.index(x))(loop) if x in own else x for x in results]
