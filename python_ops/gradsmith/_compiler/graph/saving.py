"""Chooses the values that the forward op hands to its gradient, which computes the rest again."""

import math

from gradsmith._compiler.graph.axes import is_short, lengths_of
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.contraction import Contraction, is_of_pairs
from gradsmith._compiler.graph.primitives.control import Parts, Result, Stacked
from gradsmith._compiler.graph.primitives.custom import (
    CustomGradient,
    Upstream,
    needs_whole_upstream,
)
from gradsmith._compiler.graph.primitives.indexing import Gather
from gradsmith._compiler.graph.primitives.matrices import MatrixFunction, is_on_large_matrices
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.reductions import (
    ArgSort,
    ArgTopK,
    Extremum,
    Reduce,
    ReduceMax,
    ReduceMin,
    ReduceSum,
)

# A product of so few terms is computed again, in cache, faster than it is written and read.
MAX_REPEATED_TERMS = 24
# The same for a sum for each pair, which also costs the forward op a second pass.
_MAX_REPEATED_TERMS_OF_A_PAIR = 48
# With more pairs, memory matters more than time.
_MAX_SAVED_PAIRS = 1 << 24


def _helps_the_gradient(node: Node) -> bool:
    if isinstance(node.primitive, Stacked):
        return node.primitive.source(*node.operands) in Parts.of(*node.operands).nexts
    iterates = isinstance(node.primitive, MatrixFunction) and node.primitive.iterates
    return iterates or is_on_large_matrices(node)


def is_cut(saved: Node) -> bool:
    """Whether a higher order goes back through this saved value, and not through its original.

    So all orders add their upstream gradients in one tensor, before a custom gradient meets them.
    """
    return isinstance(saved.primitive, CustomGradient)


def reused_outputs(graph: Graph) -> list[int]:
    """The numbers of those that serve as saved values, since they are there anyway."""
    return [
        i
        for i, node in enumerate(graph.outputs)
        if _helps_the_gradient(node) and node.dtype == graph.compute_type
        if node not in graph.saved + graph.outputs[:i]
    ]


def _is_wide_contraction(node: Node) -> bool:
    """Whether it sums many terms for each of not too many pairs. Its lengths must be known."""
    if not isinstance(node.primitive, ReduceSum) or not node.is_floating:
        return False
    pairs, terms = (math.prod(n or 0 for n in lengths_of(x.shape)) for x in (node, *node.operands))
    return 0 < pairs <= _MAX_SAVED_PAIRS and terms > pairs * _MAX_REPEATED_TERMS_OF_A_PAIR


def _used_whole(graph: Graph) -> set[Node]:
    """The nodes that reach an output by a way that does not pick a few of their elements."""
    found = set(graph.outputs)
    for node in reversed(graph.nodes):
        picks = isinstance(node.primitive, Gather | ArgTopK | Extremum | ReduceMax | ReduceMin)
        if node in found and not picks:
            found.update(node.operands[node.primitive.reads])
    return found


def _is_costly(node: Node) -> bool:
    primitive = node.primitive
    if isinstance(primitive, MatrixProduct):
        terms = node.operands[0].shape[not primitive.transpose_a].length
        return terms is None or terms > MAX_REPEATED_TERMS
    if isinstance(primitive, Contraction):
        return not is_of_pairs(node)
    if isinstance(primitive, ArgSort) or is_on_large_matrices(node):
        return True
    if isinstance(primitive, Reduce):
        axes, kept = primitive.axes, node.shape
    elif isinstance(primitive, ArgTopK):
        axes, kept = (-1,), node.shape[:-1]
    else:
        return False
    is_long = not all(is_short(node.operands[0].shape[axis]) for axis in axes)
    return is_long and not node.graph.is_broadcast(kept)


def worth_saving(graph: Graph, *, with_pairs: bool = False) -> list[Node]:
    """The small results of loops, iterations and long reductions that the gradient would need.

    `with_pairs` adds wide contractions, which are not small. Their limit holds at the lengths that
    the graph has now, and so for each item if it is batched later.
    """
    nodes = graph.needed(graph.outputs)
    read = (x for node in nodes if not node.primitive.is_linear for x in node.operands)
    used = set(graph.needed(read))
    # What a custom gradient makes of its upstream has no value yet.
    pending: set[Node] = set()
    for node in nodes:
        inherits = not isinstance(node.primitive, CustomGradient) and pending.intersection(
            node.operands
        )
        if inherits or isinstance(node.primitive, Upstream):
            pending.add(node)
    used -= pending

    computed = graph.readers(graph.outputs)
    pairs = set(filter(_is_wide_contraction, _used_whole(graph))) if with_pairs else set()

    def is_costly(node: Node) -> bool:
        if isinstance(node.primitive, Result):
            return node.operands[0] in computed and node.dtype != "bool"
        return node in pairs or (node in computed and _is_costly(node))

    saved = [node for node in nodes if node in used and is_costly(node)]
    for node in (node for node in nodes if node in computed):
        if isinstance(node.primitive, MatrixFunction) and not graph.is_broadcast(node.shape):
            saved += node.primitive.factors(node.operands[0])
    saved += filter(needs_whole_upstream, (node for node in nodes if node not in pending))
    reused = [graph.outputs[i] for i in reused_outputs(graph)]
    return [node for node in dict.fromkeys(saved) if graph.can_return(node) and node not in reused]
