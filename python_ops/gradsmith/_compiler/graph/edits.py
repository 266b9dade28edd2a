"""Finds the values of a step that are a state with a few of its elements changed.

    v1 = State(v0, x0)
    v2 = ScatterReplace(v1, u, i)      # The state, after one edit.
    v3 = Where(p, v2, v1)              # The same edit, if p holds.
    v4 = Add(ScatterAdd(d, j), v3)     # One more, as the gradient of a gather makes it.

A step that hands such a *version* on need not copy the state.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradsmith._compiler.graph.axes import Axis
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import Final, Parts, State
from gradsmith._compiler.graph.primitives.indexing import ScatterAdd, ScatterInto
from gradsmith._compiler.graph.primitives.pointwise import (
    And,
    Cast,
    Elementwise,
    EnsureShape,
    Not,
    StraightThrough,
    Where,
)

_ADD = Elementwise("Add")


class Edit(NamedTuple):
    """A ScatterInto, whose first operand gives just a shape. It counts if the condition holds."""

    scatter: Node
    condition: Node | None = None

    def only_if(self, condition: Node) -> "Edit":
        return Edit(self.scatter, And()(condition, self.condition) if self.condition else condition)


class Version(NamedTuple):
    state: Node
    edits: tuple[Edit, ...] = ()
    # The Final of an inner loop that has edited the state before those.
    inner: Node | None = None

    @property
    def is_edited(self) -> bool:
        return bool(self.edits or self.inner)


def as_edits(x: Node, is_sparse: Callable[[Node], bool]) -> tuple[Edit, ...]:
    """Those that add x to a tensor, if it is a sum of sparse scatters along its first axis."""
    edits, pending = [], [x]
    while pending:
        part = pending.pop()
        if not _has_shape_of(part, x):
            return ()
        if part.primitive == _ADD:
            pending += part.operands
        elif part.primitive == ScatterAdd(0, 0, drop=False) and is_sparse(part):
            updates, indices, _ = part.operands
            edits.append(Edit(ScatterInto()(x, updates, Cast("int64")(indices))))
        else:
            return ()
    return tuple(edits)


def _has_shape_of(x: Node, other: Node) -> bool:
    return x.rank == other.rank and all(map(Axis.is_surely, x.shape, other.shape))


def _either(condition: Node, yes: Version, no: Version) -> Version | None:
    if yes._replace(edits=()) != no._replace(edits=()):
        return None
    pairs = zip(yes.edits, no.edits, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    own = [x.only_if(condition) for x in yes.edits[shared:]]
    own += [x.only_if(Not()(condition)) for x in no.edits[shared:]]
    return yes._replace(edits=(*yes.edits[:shared], *own))


def versions(
    nodes: Iterable[Node],
    is_sparse: Callable[[Node], bool] = bool,
    may_borrow: Callable[[Node, Version], bool] = lambda *_: True,
) -> dict[Node, Version]:
    """Those among some nodes, which are in order.

    `may_borrow` tells whether the loop of a Final, whose steps hand on that version, may work in
    the memory of its initial value.
    """
    found: dict[Node, Version] = {}

    def version_of(node: Node) -> Version | None:
        primitive, read = node.primitive, node.operands[node.primitive.reads]
        if isinstance(primitive, State):
            return Version(node)
        if isinstance(primitive, Final):
            loop = Parts.of(*read)
            state, after = loop.states[primitive.slot], found.get(loop.nexts[primitive.slot])
            before = found.get(state.operands[1])
            if not (before and after and after.state is state) or before.is_edited:
                return None
            return before._replace(inner=node) if may_borrow(node, after) else None
        if not (given := [found[x] for x in read if x in found and _has_shape_of(x, node)]):
            return None
        first = given[0]
        if isinstance(primitive, EnsureShape | StraightThrough):
            return first
        if isinstance(primitive, ScatterInto) and read[0] in found:
            return first._replace(edits=(*first.edits, Edit(node)))
        if isinstance(primitive, Where) and len(given) == 2 and not read[0].rank:
            return _either(read[0], *given)
        if primitive == _ADD and len(given) == 1:
            others = [x for x in read if x not in found and _has_shape_of(x, node)]
            added = as_edits(others[0], is_sparse) if others else ()
            return first._replace(edits=first.edits + added) if added else None
        return None

    for node in (x for x in nodes if x.steps and x.rank):
        if version := version_of(node):
            found[node] = version
    return found
