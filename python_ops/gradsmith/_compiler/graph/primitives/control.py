"""Loops. A body is no graph of its own: it is the nodes that depend on the loop's Step.

    v0 = Step(Iota(xs))
    v1 = State(v0, h0)
    v2 = Add(v1, At(xs, v0))
    v3 = Scan(v0, v1, v2, v2, states=1)    # The step, the states, their next values, what it emits.
    v4 = Final(v3, slot=0)                 # h0 + xs[0] + xs[1] + ...
    v5 = Stacked(v3, slot=1)               # The sums on the way.

So a pass that goes from node to node needs to know nothing of loops, and whatever does not change
from step to step is outside the body already. `autodiff` differentiates a loop as a whole.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.axes import SHORT, Axis, Shape, is_short, lengths_of
from gradsmith._compiler.graph.ir import (
    FLOATS,
    INTEGERS,
    Batch,
    Element,
    Graph,
    Node,
    Position,
    Primitive,
    Scope,
    TensorType,
)
from gradsmith._compiler.graph.primitives.common import (
    axis_of,
    checked_flag,
    checked_integer,
    common_type,
    equal_shape,
)
from gradsmith._compiler.graph.primitives.movement import SumLike, Transpose
from gradsmith._compiler.graph.primitives.pointwise import StraightThrough
from gradsmith._compiler.graph.primitives.sources import Iota, Source
from gradsmith._compiler.graph.scalars import reachable


class Control(Primitive, abstract=True):
    since = 2

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return []


@dataclass(frozen=True)
class Step(Control):
    """The position of the current step along the first axis of its operand. A While's has none."""

    # Tells loops apart that are alike otherwise.
    number: int
    reverse: bool

    def infer(self, frame: Node | None = None) -> TensorType:
        checked_integer(self.number, "the number of a loop")
        if checked_flag(self.reverse, "reverse") or frame:
            axis_of(frame, 0)  # type: ignore[arg-type]
        return "int64", ()

    def steps_around(self, node: Node) -> frozenset[Node]:
        return super().steps_around(node) | {node}

    def batch(self, batch: Batch, node: Node) -> Node:
        return self(Iota(1)(batch.value(*node.operands)))


def _require_outside(step: Node, x: Node) -> None:
    if not isinstance(step.primitive, Step) or step in x.steps:
        raise ValueError("a loop needs its Step, and values that are there before it starts")


def _axis_of_steps(step: Node) -> Axis:
    if not step.operands:
        raise ValueError("a While has no axis of steps")
    return step.operands[0].shape[0]


def _swap_first_axes(x: Node) -> Node:
    swap = Transpose((1, 0, *range(2, x.rank)))
    return x.operands[0] if x.primitive == swap else swap(x)


@dataclass(frozen=True)
class State(Control):
    """What the step before has handed on. The first step gets the second operand."""

    slot: int

    is_always_batched = True

    def infer(self, step: Node, initial: Node) -> TensorType:
        checked_integer(self.slot, "the slot")
        _require_outside(step, initial)
        return initial.dtype, initial.shape

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [1]

    def batch(self, batch: Batch, node: Node) -> Node:
        step, initial = node.operands
        return self(batch.value(step), batch.batched(initial))


@dataclass(frozen=True)
class At(Control):
    """`x[step]`, where x has a row for each step."""

    def infer(self, x: Node, step: Node) -> TensorType:
        _require_outside(step, x)
        rows, steps = axis_of(x, 0), _axis_of_steps(step)
        if not rows.join(steps):
            raise ValueError(
                f"a tensor of shape {lengths_of(x.shape)} does not have a row for each of "
                f"{steps.length} steps"
            )
        return x.dtype, x.shape[1:]

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0]

    def batch(self, batch: Batch, node: Node) -> Node:
        x, step = map(batch.value, node.operands)
        return self(_swap_first_axes(x), step)

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        x, step = node.operands
        return (yield x, ((yield step, ()), *position))

    def in_stock_ops(self, tf: Any, x: Any, step: Any) -> Any:
        return x[step]


def require_alike(state: Node, after: Node) -> None:
    if state.dtype != after.dtype:
        raise TypeError(f"a step turns a state of type {state.dtype} into {after.dtype}")
    demand = "of a state, before and after a step, must be equal"
    equal_shape(state.shape, after.shape, state, after, demand)


@dataclass(frozen=True)
class Loop(Control, abstract=True):
    """It has no value of its own: Final, Stacked and Total give its results."""

    states: int

    is_always_batched = True

    def infer(self, step: Node, *others: Node) -> TensorType:
        count = checked_integer(self.states, "the number of states", 0, len(others) // 2)
        states = others[:count]
        found = {x for x in body_of(step, others) if isinstance(x.primitive, State)}
        own = {x for x in found if x.operands[0] is step}
        if not isinstance(step.primitive, Step) or own != set(states) or len(own) < count:
            raise ValueError("a loop needs its Step, and each of its States once")
        for state, after in zip(states, others[count:], strict=False):
            require_alike(state, after)
        return "bool", ()

    def steps_around(self, node: Node) -> frozenset[Node]:
        return super().steps_around(node) - {node.operands[0]}

    def batch(self, batch: Batch, node: Node) -> Node:
        step, *others = node.operands
        return self(batch.value(step), *map(batch.batched, others))


@dataclass(frozen=True)
class Scan(Loop):
    """Takes one step for each position along the axis of its Step."""

    def infer(self, step: Node, *others: Node) -> TensorType:
        _axis_of_steps(step)
        return super().infer(step, *others)


@dataclass(frozen=True)
class While(Loop):
    """Ends after a step in which its last operand holds nowhere. It has no gradient.

    A step must leave an item's state as it is where that does not hold. So the steps that one item
    takes for the sake of others change nothing.
    """

    def infer(self, step: Node, *others: Node) -> TensorType:
        if step.operands or len(others) != 2 * self.states + 1:
            raise ValueError("a While takes a Step with no axis, and emits just its condition")
        common_type(others[-1:], ("bool",))
        return super().infer(step, *others)


@dataclass(frozen=True)
class Parts:
    """The operands of a Loop."""

    step: Node
    states: tuple[Node, ...]
    nexts: tuple[Node, ...]
    emitted: tuple[Node, ...]

    @staticmethod
    def of(loop: Node) -> "Parts":
        if not isinstance(loop.primitive, Loop):
            raise ValueError(f"{loop.primitive.name} is no loop")
        (step, *others), n = loop.operands, loop.primitive.states
        return Parts(step, tuple(others[:n]), tuple(others[n : 2 * n]), tuple(others[2 * n :]))

    @property
    def slots(self) -> tuple[Node, ...]:
        return self.states + self.emitted

    @property
    def is_reversed(self) -> bool:
        return self.step.primitive.attributes["reverse"]


@dataclass(frozen=True)
class Result(Control, abstract=True):
    """A loop's result for one state, or for one emitted value. Those come after the states."""

    slot: int

    is_always_batched = True

    def source(self, loop: Node) -> Node:
        slots = Parts.of(loop).slots
        return slots[checked_integer(self.slot, "the slot", 0, len(slots) - 1)]

    def batch(self, batch: Batch, node: Node) -> Node:
        return self(batch.value(*node.operands))


@dataclass(frozen=True)
class Final(Result):
    """A state after the last step."""

    def infer(self, loop: Node) -> TensorType:
        checked_integer(self.slot, "the slot", 0, len(Parts.of(loop).states) - 1)
        return self.source(loop).dtype, self.source(loop).shape


@dataclass(frozen=True)
class Stacked(Result):
    """A row for each step. That of a state is what the step was given."""

    def infer(self, loop: Node) -> TensorType:
        source = self.source(loop)
        return source.dtype, (_axis_of_steps(loop.operands[0]), *source.shape)

    def batch(self, batch: Batch, node: Node) -> Node:
        return _swap_first_axes(super().batch(batch, node))


@dataclass(frozen=True)
class Total(Result):
    """The sum over all steps."""

    is_inexact = True

    def infer(self, loop: Node) -> TensorType:
        source = self.source(loop)
        _axis_of_steps(loop.operands[0])
        return common_type([source], FLOATS), source.shape


@dataclass(frozen=True)
class Trips(Source):
    """0, 1, 2 and so on, as many as the largest of some counts. Only a loop may run along them."""

    # Whether more would change nothing.
    is_bound: bool

    since = 2
    reads = slice(1)

    def infer(self, counts: Node) -> TensorType:
        checked_flag(self.is_bound, "is_bound")
        common_type([counts], INTEGERS)
        counts.graph.measured.append(Axis(None))
        return "int64", (counts.graph.measured[-1],)

    def batch(self, batch: Batch, node: Node) -> Node:
        if not self.is_bound:
            raise NotImplementedError("the items of a batch would take different numbers of steps")
        return self(batch.value(*node.operands))

    def element(self, scope: Scope, node: Node, position: Position) -> Element:
        yield from ()
        return position[0]

    def in_stock_ops(self, tf: Any, counts: Any) -> Any:
        return tf.range(tf.maximum(tf.reduce_max(counts), 0))


@dataclass(frozen=True)
class PartialSumLike(Primitive):
    """As SumLike, but it keeps all axes, and leaves the long ones for a later SumLike to add up.

    So each item of a loop totals its own share of a parameter's gradient, and waits for no other.
    """

    since = 2
    is_linear = is_inexact = True
    reads = slice(1)

    def infer(self, x: Node, like: Node) -> TensorType:
        SumLike().infer(x, like)
        summed: Shape = (*(Axis(1, fixed=True) for _ in range(x.rank - like.rank)), *like.shape)

        def holds_items(i: int) -> bool:
            """Whether an axis is long, or is a small batch of long rows."""
            fills_a_vector = not is_short(x.shape[i]) or 2 * (x.shape[i].length or 0) >= SHORT
            return fills_a_vector and not all(map(is_short, x.shape[i:]))

        kept = tuple(x.shape[i] if holds_items(i) else summed[i] for i in range(x.rank))
        return x.dtype, summed if x.graph.is_broadcast(kept) else kept

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        return SumLike().gradient(node, upstream, operand)

    def batch(self, batch: Batch, node: Node) -> Node:
        x, like = node.operands
        return self(batch.batched(x), batch.padded(batch.batched(like), x.rank + 1))


def new_step(graph: Graph, frame: Node | None, reverse: bool = False) -> Node:
    """The Step of a loop that is yet to be built."""
    taken = (x.primitive.number for x in graph.nodes if isinstance(x.primitive, Step))
    return graph.add(Step(max(taken, default=-1) + 1, reverse), *filter(None, [frame]))


def first_like(loop: Node) -> Node:
    """The first loop of its graph that differs from this one in nothing but its Steps."""

    def is_same(other: Node) -> bool:
        found, pending = dict[Node, Node](), [(loop, other)]
        while pending:
            x, y = pending.pop()
            if x is y or found.get(x) is y:
                continue
            is_own = (x is loop or x.steps > loop.steps) and x not in found
            if isinstance(x.primitive, Step) and isinstance(y.primitive, Step):
                is_alike = x.primitive.reverse == y.primitive.reverse and y not in found.values()
            else:
                is_alike = x.primitive == y.primitive
            if not (is_own and is_alike and len(x.operands) == len(y.operands)):
                return False
            found[x] = y
            pending += zip(x.operands, y.operands, strict=True)
        return True

    return next(x for x in loop.graph.nodes if x.primitive == loop.primitive and is_same(x))


def body_of(
    step: Node,
    results: Iterable[Node],
    sources: Callable[[Node], Iterable[Node]] = lambda node: node.operands,
) -> list[Node]:
    """What a loop computes anew in each step for these, in order, with the loops inside it."""

    def inside(nodes: Iterable[Node]) -> Iterable[Node]:
        return (node for node in nodes if step in node.steps)

    return reachable(inside(results), lambda node: inside(sources(node)))


def copy_nodes(
    nodes: Iterable[Node], given: dict[Node, Node], add: Callable[..., Node] = Primitive.__call__
) -> dict[Node, Node]:
    """A copy of each, with others in the place of those that are `given`."""
    copies = dict(given)
    for node in nodes:
        if node not in copies:
            copies[node] = add(node.primitive, *(copies.get(x, x) for x in node.operands))
    return copies


def copy_body(
    step: Node,
    results: Sequence[Node],
    given: dict[Node, Node],
    add: Callable[..., Node] = Primitive.__call__,
) -> dict[Node, Node]:
    """A copy of each node of a body, with others `given` for its Step and its States."""
    return copy_nodes(body_of(step, results), {step: step} | given, add)


def is_replayed(node: Node) -> bool:
    """Whether it is the result of a While, with the Scan that takes its steps again."""
    return isinstance(node.primitive, StraightThrough) and all(
        isinstance(x.primitive, Final) and x.dtype == node.dtype for x in node.operands
    )


def without_replays(node: Node) -> Sequence[Node]:
    """The operands that its value needs."""
    return node.operands[is_replayed(node) :]


def counts_of_steps(roots: Iterable[Node]) -> list[Node]:
    """The Trips that a kernel for these must measure."""
    return [x for x in reachable(roots, without_replays) if isinstance(x.primitive, Trips)]
