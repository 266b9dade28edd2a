"""Chooses the values that get a buffer, because fusing would compute them again and again.

    v0 = Exp(x1)                                 for i0 in n1:
    v1 = Multiply(x0[:, None], v0)      ->           tmp0[i0] = Exp(in1[i0])
    return ReduceSum(v1, axes=(1,))              for i1 in n0, i0 in n1:
                                                     out0[i1] += Multiply(in0[i1], tmp0[i0])

An element is computed again for each step of an axis that it is broadcast along, for each of the
slices or picks that read it, in each pass over the data between two reductions, and in each step of
a loop that it does not depend on.
"""

import collections
import math
from collections.abc import Container, Sequence, Set
from typing import TypeAlias

from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.common import ByRoutine
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.control import At, Loop, PartialSumLike, Result, State
from gradsmith._compiler.graph.primitives.indexing import (
    Gather,
    ScatterAdd,
    ScatterInto,
    SearchSorted,
)
from gradsmith._compiler.graph.primitives.matrices import is_in_registers, is_on_large_matrices
from gradsmith._compiler.graph.primitives.movement import (
    ALL,
    Concat,
    Index,
    IndexAdjoint,
    Regroup,
    Stack,
    SumLike,
)
from gradsmith._compiler.graph.primitives.pointwise import Elementwise, ElementwiseGradient
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.reductions import ArgTopK, Recurrence, Reduce
from gradsmith._compiler.graph.primitives.windows import Windows, WindowsAdjoint
from gradsmith._compiler.graph.scalars import reachable
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.costs import COSTLY, ROUTINE, formula_cost
from gradsmith._compiler.schedule.products import COPIES
from gradsmith._compiler.schedule.space import Space
from gradsmith._compiler.schedule.storage import Storage
from gradsmith._compiler.schedule.updates import is_forwarded

# The steps that go into one element, each with its cost. A step that is shared counts once.
_Work: TypeAlias = dict[object, int]
_IN_PLACE = (Regroup, Elementwise, ElementwiseGradient, *COPIES)


class _Uses:
    def __init__(
        self, graph: Graph, space: Space, roots: Sequence[Node], edited: Container[Node]
    ) -> None:
        self._space, self._edited = space, edited
        self.readers = graph.readers(roots)
        self.nodes = [node for node in graph.nodes if node in self.readers]
        self._rank = {node: space.long_axes(node.shape) for node in self.nodes}

        # How many sweeps along a long axis each must wait for, and after how many it is needed.
        depth: dict[Node, int] = {}
        for node in self.nodes:
            waits = (depth[x] for x in node.operands[node.primitive.reads])
            depth[node] = max(waits, default=0) + self.sweeps(node)
        self.passes: dict[Node, set[int]] = collections.defaultdict(set)
        for node in roots:
            self.passes[node].add(depth[node])
        for node in reversed(self.nodes):
            for x in node.operands[node.primitive.reads]:
                if isinstance(node.primitive, Loop):  # It stores each as soon as it can.
                    self.passes[x].add(depth[x])
                else:
                    self.passes[x] |= {depth[node] - 1} if self.sweeps(node) else self.passes[node]

        # The nodes whose elements reach, in their places, a reshape that splits an axis.
        self._split_later: set[Node] = set()
        for node in reversed(self.nodes):
            is_in_place = isinstance(node.primitive, _IN_PLACE) and not self.sweeps(node)
            if self._added_axes(node) > 0 or (is_in_place and node in self._split_later):
                self._split_later.update(node.operands[node.primitive.reads])

        # The nodes whose windows are added up again, so that each tap has a step of its own.
        self._overlapped: set[Node] = set()
        for node in reversed(self.nodes):
            has_taps = node in self._overlapped and space.taps(node.shape)
            if has_taps or isinstance(node.primitive, WindowsAdjoint):
                self._overlapped.update(node.operands[node.primitive.reads])

    def _added_axes(self, node: Node) -> int:
        """By a reshape. Those of length 1 do not count."""
        if not isinstance(node.primitive, Regroup):
            return 0
        after, before = (self._space.extents(x.shape) for x in (node, node.operands[0]))
        return len(after) - after.count(1) - len(before) + before.count(1)

    def is_regrouped(self, node: Node) -> bool:
        """Whether its axes are merged and then split anew, as between the stages of a butterfly."""
        return any(self._added_axes(x) < 0 and x in self._split_later for x in self.readers[node])

    def is_long(self, node: Node) -> bool:
        return self._rank[node] > 0

    def is_long_join(self, node: Node) -> bool:
        """Whether it concatenates along an axis that is not unrolled."""
        join = node.primitive
        return isinstance(join, Concat) and self._space.long_axes((node.shape[join.axis],)) > 0

    def sweeps(self, node: Node) -> bool:
        """Whether it runs along a long axis, and so has a buffer or a loop of its own."""
        if isinstance(node.primitive, Reduce | SumLike | PartialSumLike | ArgTopK):
            return self._rank[node] < self._rank[node.operands[0]]
        if is_on_large_matrices(node) or node in self._edited:
            return True
        if is_forwarded(node):
            return False
        stored = MatrixProduct | Contraction | ScatterAdd | ScatterInto | Recurrence | ByRoutine
        return isinstance(node.primitive, stored | State | Loop | Result)

    def share_shifted(self, node: Node) -> float:
        """If it reads its operand at other places along a long axis, how much of it, and else 0."""
        if isinstance(sliding := node.primitive, Windows):
            # What a contraction reads through windows is computed once, and stored.
            reads = (self.share_shifted(x) or not self.sweeps(x) for x in self.readers[node])
            return max(reads, default=1) * sliding.size / sliding.stride
        if isinstance(sliding, WindowsAdjoint):
            return 1
        if not isinstance(node.primitive, Index | IndexAdjoint):
            return 0
        entries = (entry for entry in node.primitive.key if entry is not None)
        shares = [
            len(range(n)[slice(*entry)]) / n if isinstance(n, int) else 1 / abs(entry[2] or 1)
            for entry, n in zip(entries, self._space.extents(node.operands[-1].shape), strict=True)
            if isinstance(entry, tuple) and entry != ALL and not self._space.is_short(n)
        ]
        return 0 if not shares else math.prod(shares) if isinstance(node.primitive, Index) else 1

    def picks_of_each(self, node: Node) -> float:
        """How often a gather or a search takes each element, in the call at hand or else once."""

        def picks(reader: Node) -> float:
            if not isinstance(reader.primitive, Gather | SearchSorted):
                return 0
            axis = reader.primitive.attributes.get("axis", -1)
            if reader.operands[0] is not node or self._space.is_short(
                self._space.extent(node.shape[axis])
            ):
                return 0
            taken, table = (lengths_of(x.shape) for x in (reader, node))
            if None in (*taken, *table):
                return 1
            return max(math.prod(filter(None, taken)) / math.prod(filter(None, table)), 1)

        return max(map(picks, self.readers[node]), default=0)

    def is_block_of_draws(self, node: Node) -> bool:
        """Whether it has random words side by side, which a reader of one would all compute."""
        is_merged = all(isinstance(x.primitive, Regroup) for x in self.readers[node])
        if not (isinstance(node.primitive, Stack) and is_merged):
            return False
        formulas = reachable(
            node.operands, lambda x: x.operands * (x.rank == node.rank - 1 and not self.sweeps(x))
        )
        return any(x.primitive.name == "Philox" and x.rank for x in formulas)

    def is_broadcast(self, node: Node) -> bool:
        def width(x: Node) -> int:
            return self._rank[x] + len(self._space.taps(x.shape)) * (x in self._overlapped)

        readers = (x for x in self.readers[node] if not isinstance(x.primitive, Windows))
        return any(
            width(x) > width(node) for x in readers if not isinstance(x.primitive, Contraction)
        )

    def is_flattened(self, node: Node) -> bool:
        """Whether a reader merges its axes, and would have to divide each index."""
        return any(
            isinstance(x.primitive, Regroup) and x.rank < node.rank for x in self.readers[node]
        )

    def is_invariant(self, node: Node) -> bool:
        """Whether each step of a loop reads all of it."""
        readers = (x for x in self.readers[node] if not isinstance(x.primitive, At | State))
        return any(reader.steps > node.steps for reader in readers)


def worth_storing(scope: Storage, roots: Sequence[Node], factors: Set[Node]) -> set[Node]:
    """`factors` are those of matrix products, which are stored in any case."""
    graph, space = scope.graph, scope.space
    edited = {node for node, version in scope.versions.items() if version.edits}
    # Between such products, a buffer stays in cache.
    in_several_passes = COSTLY if factors else costs.STORE_FOR_LATER_PASSES
    # What belongs to a channel lies along the lanes, and no loop could hoist it.
    if_broadcast = 1 if space.has_images else costs.STORE_IF_BROADCAST
    uses, stored = _Uses(graph, space, roots, edited), set()
    work: dict[Node, _Work] = {}
    # The nodes that are computed from windows, with no buffer between.
    sliding: set[Node] = set()
    for node in uses.nodes:
        steps = work[node] = {}
        if not uses.sweeps(node):
            for x in node.operands[node.primitive.reads]:
                # What is shifted shares no step with the same value in its old place.
                steps.update(
                    {(node, k): c for k, c in work[x].items()}
                    if uses.share_shifted(node)
                    else work[x]
                )
        if isinstance(node.primitive, Elementwise | ElementwiseGradient):
            steps[node] = formula_cost(node.primitive.op_type)
        elif isinstance(node.primitive, Reduce) and not uses.sweeps(node):
            steps[node] = costs.STORE_IF_BROADCAST
        elif isinstance(node.primitive, Reduce) and graph.is_broadcast(node.shape):
            steps[node] = COSTLY  # It gets no buffer, so each of its readers runs its loop.
        elif isinstance(node.primitive, WindowsAdjoint) and node.primitive.overlap > 1:
            steps[node] = node.primitive.overlap
        elif is_in_registers(node):
            steps[node] = ROUTINE
        elif uses.is_long_join(node):
            steps[node] = costs.JOINED * (len(node.operands) - 1)
        is_sliding = isinstance(node.primitive, Windows | WindowsAdjoint)
        if is_sliding or (sliding.intersection(node.operands) and not uses.sweeps(node)):
            sliding.add(node)
        cost = sum(steps.values())
        if cost > costs.STORE_FOR_LATER_PASSES:  # The cap keeps the pass linear.
            work[node] = {node: costs.STORE_FOR_LATER_PASSES}

        readers, passes = uses.readers[node], uses.passes[node]
        shares = list(map(uses.share_shifted, readers))
        places = sum(shares) + (not all(shares))
        picks = uses.picks_of_each(node)
        is_repeated = (
            (uses.is_broadcast(node) and cost >= if_broadcast)
            or ((places - 1) * cost >= costs.STORE_IF_SHIFTED)
            # Each step of a value that is picked has about one more operand to gather.
            or (picks * cost + (picks - 1) * len(steps) * costs.GATHER >= costs.STORE_IF_SHIFTED)
            or (cost >= costs.STORE_IF_BROADCAST and uses.is_regrouped(node))
        )
        is_for_later = cost >= in_several_passes and any(uses.passes[x] < passes for x in readers)
        is_hoisted = cost >= costs.STORE_IF_BROADCAST and uses.is_invariant(node)
        gains = is_hoisted or ((is_repeated or is_for_later) and uses.is_long(node))
        gains &= not (node in sliding and space.taps(node.shape))
        must = node in factors or uses.is_block_of_draws(node)
        must |= node in sliding and uses.is_flattened(node)
        if must or (gains and not graph.is_broadcast(node.shape)):
            stored.add(node)
            sliding.discard(node)
            # Strips compute an activation again, so what follows from it still costs that much.
            is_activation = space.has_images and steps.get(node) == COSTLY
            if must or is_hoisted or is_repeated or not is_activation:
                work[node] = {}
    return stored
