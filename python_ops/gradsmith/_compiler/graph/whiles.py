"""Turns a `while` loop, as it was written, into the loops that suit it.

If its condition just compares counters with bounds, the number of its steps is known before it
starts. It becomes a Scan, and what it reads at a counter becomes a row for each step.

Any other becomes a While, which counts the steps of each item. For the gradient those steps are
taken again by a Scan.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from gradsmith._compiler.graph.axes import SHORT, join, lengths_of
from gradsmith._compiler.graph.guards import choose, guarded, in_body
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.linear import Atom, Linear, is_scalar_integer, wraps
from gradsmith._compiler.graph.primitives.control import (
    At,
    Final,
    Scan,
    State,
    Trips,
    While,
    body_of,
    copy_body,
    new_step,
    require_alike,
    without_replays,
)
from gradsmith._compiler.graph.primitives.indexing import Gather
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Index, Transpose
from gradsmith._compiler.graph.primitives.pointwise import (
    And,
    Cast,
    Elementwise,
    StraightThrough,
    Where,
)
from gradsmith._compiler.graph.primitives.sources import Constant, Iota, Length, scalar_like

# Each holds while `sign * (first - second) + slack` is positive.
_COMPARISONS = {"Less": (-1, 0), "LessEqual": (-1, 1), "Greater": (1, 0), "GreaterEqual": (1, 1)}
# A counter that starts small and moves by no more than this is taken never to wrap around.
_MAX_SMALL_STRIDE = 16


def new_states(step: Node, initials: Sequence[Node]) -> list[Node]:
    return [State(slot)(step, initial) for slot, initial in enumerate(initials)]


@dataclass
class Draft:
    """A loop as it was traced. Its nodes are only copied, and never run."""

    step: Node
    # The next value of each state.
    nexts: dict[Node, Node]
    condition: Node

    @staticmethod
    def of(
        step: Node,
        nexts: dict[Node, Node],
        condition: Node,
        first: int,
        emitted: Sequence[Node] = (),
        most: Node | None = None,
    ) -> tuple["Draft", list[Node]]:
        """The draft, and what it emits. The body has made the nodes from number `first` on."""
        for state, after in nexts.items():
            require_alike(state, after)
        draft, runs = Draft(step, nexts, condition), None
        if not (counted := Counted.of(draft, most)) or (counted.count.value or 0) <= 0:
            start = draft.initials | {step: step.graph.add(Constant("int64", 0))}
            runs = copy_body(step, [condition], start).get(condition, condition)
            if most:
                runs = And()(runs, Elementwise("Greater")(most, scalar_like(most, 0)))
        results = in_body(step, first, [*nexts.values(), *emitted], runs)
        afters = dict(zip(nexts, results, strict=False))
        return Draft(step, afters, condition), results[len(nexts) :]

    @property
    def changing(self) -> list[Node]:
        return [state for state, after in self.nexts.items() if after is not state]

    @property
    def initials(self) -> dict[Node, Node]:
        return {state: state.operands[1] for state in self.nexts}


def finals_of(draft: Draft, most: Node | None = None) -> list[Node]:
    """The states after the last step, of which there are at `most` so many."""
    counted = Counted.of(draft, most)
    if counted and counted.count.value == 1:  # A loop of one step is its body.
        start = draft.initials | {draft.step: draft.step.graph.add(Constant("int64", 0))}
        copies = copy_body(draft.step, list(draft.nexts.values()), start)
        return [copies.get(after, after) for after in draft.nexts.values()]
    finals = counted.run()[1] if counted else _until_all_stop(draft, most)
    return [finals[state] for state in draft.nexts]


def _until_all_stop(draft: Draft, most: Node | None) -> dict[Node, Node]:
    graph, changing = draft.step.graph, draft.changing
    items = draft.condition.shape
    for state in changing:
        if join(state.shape[: len(items)], items) is None:
            raise ValueError(
                f"a condition of shape {lengths_of(items)} needs those axes at the start of each "
                f"state, and one has the shape {lengths_of(state.shape)}"
            )
    zero = graph.add(Constant("int64", 0))
    if items and not changing:
        raise ValueError("the body changes no state")
    none_taken = zero
    for axis in range(len(items)):
        spaced = Index((*[ALL] * axis, None))(none_taken)
        none_taken = BroadcastLike()(spaced, Iota(axis)(draft.initials[changing[0]]))

    def start(step: Node) -> tuple[list[Node], dict[Node, Node]]:
        states = new_states(step, [draft.initials[state] for state in changing])
        return states, draft.initials | {draft.step: step} | dict(
            zip(changing, states, strict=True)
        )

    def nexts(step: Node, given: dict[Node, Node], is_active: Node) -> list[Node]:
        afters = [draft.nexts[state] for state in changing]
        # A While has no gradient. With the replays of inner loops, each level would double it.
        sources = operator.attrgetter("operands") if step.operands else without_replays
        copies, add = dict(given), guarded(is_active, lambda x: step in x.steps)
        for node in (x for x in body_of(draft.step, afters, sources) if x not in given):
            operands = [copies.get(x, x) for x in sources(node)]
            is_whole = len(operands) == len(node.operands)
            copies[node] = add(node.primitive, *operands) if is_whole else operands[0]
        pairs = zip(changing, afters, strict=True)
        return [choose(is_active, copies.get(after, after), given[x]) for x, after in pairs]

    step = new_step(graph, None)
    states, given = start(step)
    taken = State(len(states))(step, none_taken)
    is_active = copy_body(draft.step, [draft.condition], given).get(
        draft.condition, draft.condition
    )
    if most:
        is_active = And()(is_active, Elementwise("Less")(taken, Cast("int64")(most)))
    counted = Elementwise("Add")(taken, Cast("int64")(is_active))
    loop = While(len(states) + 1)(
        step, *states, taken, *nexts(step, given, is_active), counted, is_active
    )
    *finals, counts = (Final(slot)(loop) for slot in range(len(states) + 1))

    step = new_step(graph, Trips(is_bound=True)(counts))
    states, given = start(step)
    again = Scan(len(states))(step, *states, *nexts(step, given, Elementwise("Less")(step, counts)))
    return draft.initials | {
        state: StraightThrough()(Final(slot)(again), x) if x.is_floating else x
        for slot, (state, x) in enumerate(zip(changing, finals, strict=True))
    }


def _conjuncts(condition: Node) -> list[Node]:
    found, pending = [], [condition]
    while pending:
        if isinstance((node := pending.pop()).primitive, And):
            pending += node.operands
        elif node.primitive != Constant("bool", 1):
            found.append(node)
    return found


def _is_count(value: int | None) -> TypeGuard[int]:
    return value is not None and value >= 0


def _least(graph: Graph, a: Linear, b: Linear) -> Linear:
    if (difference := (a - b).value) is not None:
        return a if (difference, not a.factors) < (0, True) else b
    return Linear.of(Elementwise("Minimum")(a.node(graph), b.node(graph)))


class Counted:
    """A loop whose number of steps is known before it starts.

    If a counter goes down it runs in reverse, so that its positions go the way of its counters.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft, self._graph = draft, draft.step.graph
        # By how much a step moves each counter.
        self._strides: dict[Node, int] = {}
        # The counters that wrap around, as TensorFlow's integers do.
        self._wrapping: set[Node] = set()
        for state in filter(is_scalar_integer, draft.nexts):
            steps = body_of(
                draft.step, [draft.nexts[state]], lambda x: x.operands * (x not in draft.nexts)
            )
            move = Linear.of(draft.nexts[state], [state]) - Linear.of(state)
            if not move.factors and all(x.dtype == state.dtype for x in steps):
                self._strides[state] = move.constant
                self._wrapping.update([state] * any(map(wraps, steps)))
        self._small = {
            state
            for state, stride in self._strides.items()
            if abs(stride) <= _MAX_SMALL_STRIDE and Linear.of(state.operands[1]).is_small()
        }
        self._reverse = any(stride < 0 for stride in self._strides.values())
        self.count = Linear()

    @staticmethod
    def of(draft: Draft, most: Node | None = None) -> "Counted | None":
        counted = Counted(draft)
        counts = [Linear.of(most)] if most else []
        for condition in _conjuncts(draft.condition):
            if not (count := counted._steps_while(condition)):
                return None
            counts.append(count)
        if not counts:
            return None
        counted.count = functools.reduce(functools.partial(_least, draft.step.graph), counts)
        return counted

    def _by_steps(self, value: Linear) -> tuple[Linear, int] | None:
        """What it is in the first step, and what each step adds."""
        start, slope = Linear(value.constant), 0
        for atom, factor in value.factors.items():
            if atom.node in self._strides:
                start += Linear.of(atom.node.operands[1]) * factor
                slope += self._strides[atom.node] * factor
            elif self._draft.step in atom.node.steps:
                return None
            else:
                start += Linear(0, {atom: factor})
        return start, slope

    def _may_wrap_past(self, sides: list[Linear], is_one_by_one: bool) -> bool:
        """Whether a counter could jump over its bound, and over the end of its type with that."""
        moves = [any(atom.node in self._wrapping for atom in side.factors) for side in sides]
        if not any(moves) or all(side.is_small(self._small) for side in sides):
            return False
        return all(moves) or not (is_one_by_one or sides[moves.index(False)].is_small())

    def _steps_while(self, condition: Node) -> Linear | None:
        name = condition.primitive.name
        if name not in _COMPARISONS or not all(map(is_scalar_integer, condition.operands)):
            return None
        sign, slack = _COMPARISONS[name]
        first, second = (Linear.of(x, self._small) for x in condition.operands)
        margin, slope = self._by_steps((first - second) * sign + slack) or (Linear(), 0)
        if self._may_wrap_past([first, second], is_one_by_one=(slope, slack) == (-1, 0)):
            return None
        if slope >= -1:
            return margin if slope == -1 else None
        if not margin.factors:
            return Linear(-(margin.constant // slope))
        dividend, divisor = (x.node(self._graph) for x in (margin - slope - 1, Linear(-slope)))
        return Linear.of(Elementwise("FloorDivide")(dividend, divisor))

    def place(self, index: Node) -> tuple[Linear, int] | None:
        """What an integer is at position 0, and what each position adds, if it moves so."""
        if not is_scalar_integer(index):
            return None
        if isinstance(index.primitive, Where):  # As when an index may count from the end.
            is_negative, _, plain = index.operands
            found = self.place(plain)
            is_test = is_negative.primitive.name == "Less" and is_negative.operands[0] is plain
            if found and is_test and Linear.of(is_negative.operands[1]).value == 0:
                return found if found[1] >= 0 and _is_count(found[0].value) else None
        if (found := self._by_steps(Linear.of(index, self._small))) and self._reverse:
            start, slope = found
            return start + (self.count - 1) * slope, -slope
        return found

    def ends_of(self, value: Linear) -> tuple[int, int] | None:
        """What it is in the first step and in the last, if those are known."""
        start, slope = self._by_steps(value) or (None, 0)
        if start is None or start.value is None or self.count.value is None:
            return None
        return start.value, start.value + slope * max(self.count.value - 1, 0)

    def _frame(self, nodes: Sequence[Node]) -> Node:
        """The positions. Their number comes from an axis if it can, so as not to be compiled in."""
        count, graph = self.count, self._graph
        if not count.factors:
            tables = (x for x in nodes if isinstance(x.primitive, Gather))
            for table, axis in ((x.operands[0], x.primitive.attributes["axis"]) for x in tables):
                is_alike = table.shape[axis].known == count.constant > SHORT
                if is_alike and self._draft.step not in table.steps:
                    return Iota(axis)(table)
        return count.positions(graph) or Trips(is_bound=False)(count.node(graph))

    def _rows(self, gather: Node, frame: Node) -> Node | None:
        """What it gives at each position, if it reads one table at a counter."""
        (table, index, *fill), axis = gather.operands, gather.primitive.attributes["axis"]
        is_invariant = all(self._draft.step not in x.steps for x in (table, *fill))
        if not is_invariant or not (place := self.place(index)):
            return None
        offset, slope = place
        before, after = offset.value, (Linear.of(Length(axis)(table)) - offset - self.count).value
        if slope == 1 and _is_count(before) and _is_count(after) and self._graph.can_return(frame):
            bounds = before or None, -after or None, None
            rows = Index(tuple(bounds if i == axis else ALL for i in range(table.rank)))(table)
        else:
            indices = (offset + Linear(0, {Atom(frame, frame): slope})).node(self._graph)
            rows = gather.primitive(table, BroadcastLike()(indices, frame), *fill)
        order = (axis, *(i for i in range(rows.rank) if i != axis))
        return Transpose(order)(rows) if axis else rows

    def run(self, emitted: Sequence[Node] = ()) -> tuple[Node, dict[Node, Node]]:
        """The Scan, and the final value of each state."""
        draft, graph = self._draft, self._graph
        changing = [state for state in draft.changing if state not in self._strides]
        results = [*(draft.nexts[state] for state in changing), *emitted]
        nodes = body_of(draft.step, results)
        frame = self._frame(nodes)
        step = new_step(graph, frame, self._reverse)

        def counter(state: Node, steps: Linear) -> Node:
            value = Linear.of(state.operands[1]) + steps * self._strides[state]
            may_wrap = state in self._wrapping and state not in self._small
            result = Cast(state.dtype)(value.node(graph, may_wrap))
            return (
                Elementwise("WrapToInt32")(result)
                if may_wrap and state.dtype == "int32"
                else result
            )

        states = new_states(step, [draft.initials[state] for state in changing])
        taken = self.count - 1 - Linear.of(step) if self._reverse else Linear.of(step)
        given = draft.initials | dict(zip(changing, states, strict=True))
        given |= {draft.step: step} | {state: counter(state, taken) for state in self._strides}
        for gather in (node for node in nodes if isinstance(node.primitive, Gather)):
            if rows := self._rows(gather, frame):
                given[gather] = At()(rows, step)
        copies = copy_body(draft.step, results, given)
        loop = Scan(len(states))(step, *states, *(copies.get(x, x) for x in results))

        steps = Elementwise("Maximum")(self.count.node(graph), Linear().node(graph))
        finals = {state: counter(state, Linear.of(steps)) for state in self._strides}
        finals |= {state: Final(slot)(loop) for slot, state in enumerate(changing)}
        return loop, draft.initials | finals
