"""Chooses the states of loops that are edited where they lie, so that a step costs what it touches.

    repeat n2 in n0:
        tmp1 = f(tmp0[i], tmp0[j])       # All that reads the state comes first,
        tmp0[k] = tmp1                   # and the edits come last.

A tape then holds the elements that each step has picked, in place of the state.
"""

import math
from collections.abc import Callable, Sequence

from gradsmith._compiler.graph.axes import is_short, lengths_of
from gradsmith._compiler.graph.edits import Edit, Version, as_edits, versions
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import Parts, Stacked, State, body_of
from gradsmith._compiler.graph.primitives.indexing import Gather, ScatterReplace
from gradsmith._compiler.graph.primitives.pointwise import EnsureShape
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.storage import Storage
from gradsmith._compiler.schedule.updates import is_forwarded


def _size(node: Node) -> int:
    """In the call at hand."""
    return math.prod(n or 1 for n in lengths_of(node.shape))


class EditedStates:
    """It fills in the scope's `versions`."""

    def __init__(self, scope: Storage, readers: dict[Node, list[Node]]) -> None:
        self._scope, self._readers = scope, readers
        nodes = sorted(readers, key=lambda node: node.number)
        scope.versions = self._versions = versions(nodes, self._is_sparse, self._may_borrow)

    def _is_sparse(self, scatter: Node) -> bool:
        is_long = not is_short(scatter.shape[0]) and scatter.dtype == self._scope.compute_type
        return is_long and _size(scatter) > costs.SPARSE * _size(scatter.operands[0])

    def _may_borrow(self, final: Node, after: Version) -> bool:
        """If nothing else reads the initial value, and the loop is run just once."""
        (loop,), reader, initial = final.operands, after.state, after.state.operands[1]
        while isinstance(initial.primitive, EnsureShape) and self._readers[initial] == [reader]:
            reader, initial = initial, initial.operands[0]
        stacked = (x.primitive for x in self._readers[loop] if isinstance(x.primitive, Stacked))
        is_taped = any(x.slot < len(Parts.of(loop).states) for x in stacked)
        # A state is an operand of its own loop too.
        is_only = isinstance(initial.primitive, State) and len(self._readers[initial]) == 2
        return is_only and not is_taped and self._gains(after)

    def _gains(self, after: Version) -> bool:
        def suits(x: Node) -> bool:
            if is_forwarded(x):  # Among short axes, it would only tie the items of a loop together.
                return not all(map(is_short, x.shape[: len(x.operands) - 2]))
            return isinstance(x.primitive, ScatterReplace) or x.dtype == self._scope.compute_type

        return after.is_edited and all(suits(x.scatter) for x in after.edits)

    def of(self, loop: Parts, state: Node) -> Version | None:
        """What a step hands on, if the state is edited in place."""
        after = self._versions.get(loop.nexts[loop.states.index(state)])
        return after if after and after.state is state and self._gains(after) else None

    def of_total(self, term: Node) -> Sequence[Edit]:
        """Those that add a step's term to its total, if it is sparse."""
        return as_edits(term, self._is_sparse) if term.rank else ()

    def picks(
        self, node: Node, state: Node, twins: Callable[[Sequence[Node]], list[dict[Node, Node]]]
    ) -> list[Node] | None:
        """The gathers by which gradients read an edited state. None if one reads it otherwise.

        `twins` gives, for each gradient, the nodes by which that computes some values again.
        """
        loop = Parts.of(node)
        if not (after := self.of(loop, state)) or after.inner:
            return None
        body = [x for x in body_of(loop.step, node.operands) if x.steps <= node.steps | {loop.step}]
        own = {x for x in body if x in self._versions and self._versions[x].state is state}
        gathers = [x for x in body if isinstance(x.primitive, Gather) and x.operands[0] in own]
        found = twins([*own, *gathers])
        for again in found:
            readers = (y for x in own for y in self._readers.get(again[x], ()))
            if not set(again.values()).issuperset(readers):
                return None
        return [x for x in gathers if any(again[x] in self._readers for again in found)]
