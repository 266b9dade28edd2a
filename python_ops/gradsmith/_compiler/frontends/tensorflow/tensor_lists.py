"""The TensorArrays that a loop writes, as tensors with a row for each element."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.graph import batching
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.linear import Linear
from gradsmith._compiler.graph.primitives.control import Parts, Stacked, Total
from gradsmith._compiler.graph.primitives.indexing import Gather
from gradsmith._compiler.graph.primitives.movement import ALL, BroadcastLike, Concat, Index
from gradsmith._compiler.graph.primitives.pointwise import Cast, Elementwise, Where
from gradsmith._compiler.graph.primitives.reductions import ReduceSum
from gradsmith._compiler.graph.primitives.sources import Length, scalar_like
from gradsmith._compiler.graph.whiles import Counted, Draft
from gradsmith._tf.control_flow import maker_of

# The most rows before and after those that the loop writes.
_MAX_MARGIN = 16


@dataclasses.dataclass
class Write:
    op: tf.Operation
    index: Node
    value: Node
    # Whether later steps read it, by how many steps ago it was written.
    is_read_back: bool = False


def _as_row(x: Node) -> Node:
    return Index((None, *[ALL] * x.rank))(x)


def contents_of(
    tensor_list: tf.Tensor, lift: Callable[[tf.Tensor], Node]
) -> tuple[Linear, list[tuple[Linear, Node]]]:
    """The size of a list, and the elements that have been set."""
    op, writes = maker_of(tensor_list), []
    while op and op.type == "TensorListSetItem":
        writes.append((Linear.of(lift(op.inputs[1])), lift(op.inputs[2])))
        op = maker_of(op.inputs[0])
    if not op or op.type != "TensorListReserve":
        raise Unsupported("writes to a TensorArray that is not new")
    return Linear.of(lift(op.inputs[1])), writes[::-1]


def _whole_list(rows: Node, first: Linear, end: Linear, write: Write, initial: Any) -> Node:
    """With the elements before `first` and from `end` on, which are zeros unless they were set."""
    size, elements = initial
    before, after = first.value, (size - end).value
    if write.op.get_attr("resize_if_index_out_of_bounds") and size.value is not None:
        last = max((index.value or 0 for index, _ in elements), default=-1)
        after = 0 if before is not None and max(size.value, last + 1) <= before else after
    if before is None or after is None or not {before, after} <= set(range(_MAX_MARGIN)):
        raise Unsupported("writes only a part of a TensorArray")
    zeros = BroadcastLike()(scalar_like(rows, 0), ReduceSum((0,))(Cast("int32")(rows)))
    head, tail = [zeros] * before, [zeros] * after
    for index, value in elements:
        if index.value in range(before):
            head[index.value] = _as_row(value)
        elif (index - end).value in range(after):
            tail[(index - end).value] = _as_row(value)
        else:
            raise Unsupported("writes over an element of a TensorArray")
    whole = Concat(0)(*head, rows, *tail) if head or tail else rows
    # TensorFlow has refused a list that is too short for an element that was set.
    is_long_enough = (not tail or (not head and tail[0] is not zeros)) and zeros not in head[-1:]
    count = end - first
    if is_long_enough or (count.constant >= 0 if count.value is None else count.value >= 0):
        return whole
    # With fewer than no steps, the two margins overlap.
    if not (places := size.positions(rows.graph)):
        raise Unsupported("writes only a part of a TensorArray")
    overlap = Elementwise("Maximum")((count * -1).node(rows.graph), scalar_like(places, 0))
    is_head = Elementwise("Less")(places, scalar_like(places, before))
    return Gather(0, 0)(whole, Where()(is_head, places, Elementwise("Add")(places, overlap)))


def _results(loop: Node) -> list[Node]:
    """Steps that hand nothing on are a batch."""
    parts = Parts.of(loop)
    if not parts.states:
        try:
            return batching.over_steps(parts.step, parts.emitted)
        except NotImplementedError:
            pass
    return [Stacked(len(parts.states) + i)(loop) for i in range(len(parts.emitted))]


def _in_last_step(loop: Parts, value: Node) -> Node:
    """The value in the last step, and zeros in any other."""
    last = Linear() if loop.is_reversed else Linear.of(Length(0)(*loop.step.operands)) - 1
    is_last = Elementwise("Equal")(loop.step, last.node(value.graph))
    return Where()(is_last, value, scalar_like(value, 0))


def written_lists(
    draft: Draft,
    writes: Sequence[Any],
    initials: Sequence[tf.Tensor],
    lift: Callable[[tf.Tensor], Node],
) -> tuple[list[Node], list[Node]]:
    """The final states, and the rows of each list."""
    if not (counted := Counted.of(draft)):
        raise Unsupported("writes a TensorArray, and its number of steps is not known at its start")
    contents = [contents_of(initial, lift) for initial in initials]
    places = [x for write in writes if (x := counted.place(write.index)) and x[1] in (0, 1)]
    if len(places) < len(writes):
        raise Unsupported("writes a TensorArray other than at its counter")
    plain, finals = counted.run([write.value for write in writes])
    # One loop gives all results, or its steps and its gradient's would be taken once for each.
    parts = Parts.of(plain)
    slopes = {slope for x, (_, slope) in zip(writes, places, strict=True) if x.is_read_back}
    if slopes and (0 in slopes or parts.is_reversed):
        raise Unsupported("reads a TensorArray that it does not write from front to back")
    pairs = zip(parts.emitted, places, strict=True)
    emitted = (x if slope else _in_last_step(parts, x) for x, (_, slope) in pairs)
    loop = plain.primitive(parts.step, *parts.states, *parts.nexts, *emitted)
    finals = {k: x.primitive(loop) if x.operands == (plain,) else x for k, x in finals.items()}
    lists = []
    for number, (rows, write) in enumerate(zip(_results(loop), writes, strict=True)):
        first, slope = places[number]
        rows = rows if slope else _as_row(Total(len(parts.states) + number)(loop))
        end = first + (counted.count if slope else 1)
        lists.append(_whole_list(rows, first, end, write, contents[number]))
    return [finals[state] for state in draft.nexts], lists
