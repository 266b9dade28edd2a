"""One element of a node, as a scalar expression in the elements of its operands.

Each rule is a generator: it yields a node and an index, and is sent that element. So a graph of any
depth is lowered without recursion. Nodes that may need a buffer are left to `_lowering`.
"""

import itertools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, TypeAlias

from gradsmith.compiler import _primitives
from gradsmith.compiler._expressions import Builder, Expr, Kind
from gradsmith.compiler._graph import Node
from gradsmith.compiler._space import Index

if TYPE_CHECKING:
    from gradsmith.compiler._lowering import Lowering

Steps: TypeAlias = Generator[tuple[Node, Index], Expr, Expr]
Rule: TypeAlias = Callable[["Lowering", Node, Index], Steps]

RULES: dict[str, Rule] = {}
_ZERO_DIVISOR = 2**63 - 1  # Fault::kZeroDivisor


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def kind_of(dtype: str) -> Kind:
    return "bool" if dtype == "bool" else "int" if dtype in _primitives.INTEGERS else "real"


def number(builder: Builder, kind: Kind, value: float) -> Expr:
    return builder.constant({"bool": bool, "int": int, "real": float}[kind](value))


def operands_at(node: Node, index: Index) -> Generator[tuple[Node, Index], Expr, list[Expr]]:
    values = []
    for operand in node.operands:
        values.append((yield operand, index))
    return values


def _replaced(index: Index, axis: int, entries: Index, count: int = 1) -> Index:
    return index[:axis] + entries + index[axis + count :]


@rule("Constant", "Length", "Range", "Positions")
def _leaf(lowering: "Lowering", node: Node, index: Index) -> Steps:
    yield from ()
    if node.op == "Length":
        return lowering.length(node.operands[0], node.attributes["axis"])
    if node.op != "Constant":
        return index[0]
    value = node.attributes["value"]
    return number(
        lowering.builder, kind_of(node.dtype), float.fromhex(value) if node.is_floating else value
    )


@rule(*_primitives.FORMULAS, *_primitives.INTEGER_FORMULAS)
def apply_formula(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, args = lowering.builder, (yield from operands_at(node, index))
    if node.is_floating:
        return b.formula(node.op, *args)
    if node.op == "Square":
        return b.make("integer", "int", *args, *args, data="Multiply")
    if node.op in ("FloorDivide", "FloorModulo"):

        def is_zero(divisor: Expr) -> Expr:
            zero = b.constant(0)
            return b.where(b.equal(divisor, zero), b.constant(_ZERO_DIVISOR), zero)

        yield from lowering.check(node.operands[1], b.constant(1), is_zero)
    return b.make("integer", "int", *args, data=node.op)


@rule("Gradient")
def _gradient(lowering: "Lowering", node: Node, index: Index) -> Steps:
    name = "Gradient<{of}, {input:d}>".format(**node.attributes)
    return lowering.builder.formula(name, *(yield from operands_at(node, index)))


@rule(*_primitives.COMPARISONS)
def _comparison(lowering: "Lowering", node: Node, index: Index) -> Steps:
    return compare(lowering.builder, node.op, *(yield from operands_at(node, index)))


def compare(builder: Builder, name: str, a: Expr, b: Expr) -> Expr:
    return builder.make("integer" if a.kind == "int" else "compare", "bool", a, b, data=name)


@rule("And", "Or", "Not")
def _connective(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, args = lowering.builder, (yield from operands_at(node, index))
    return b.all_of(*args) if node.op == "And" else b.make(node.op.lower(), "bool", *args)


@rule("Where")
def _where(lowering: "Lowering", node: Node, index: Index) -> Steps:
    return lowering.builder.where(*(yield from operands_at(node, index)))


@rule("Rarely")
def _rarely(lowering: "Lowering", node: Node, index: Index) -> Steps:
    condition, value = yield from operands_at(node, index)
    return lowering.builder.sum_of([(condition, value)])


@rule("Cast")
def _cast(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, kind = lowering.builder, kind_of(node.dtype)
    value = yield node.operands[0], index
    if value.kind == kind:
        return value
    if value.kind == "bool":
        return b.where(value, number(b, kind, 1), number(b, kind, 0))
    if kind == "bool":
        return compare(b, "NotEqual", value, number(b, value.kind, 0))
    return b.make("convert" if kind == "real" else "truncate", kind, value)


@rule("StopGradient", "Match", "BroadcastLike", "Saved")
def _same(lowering: "Lowering", node: Node, index: Index) -> Steps:
    return (yield node.operands[node.op == "Saved"], index)


def _key_axes(
    lowering: "Lowering", node: Node, whole: Node
) -> list[tuple[int | None, int | range]]:
    """For each axis of `whole`: the axis that it becomes, if any, and the steps that it keeps."""
    axes: list[tuple[int | None, int | range]] = []
    extents, places = iter(lowering.space.extents(whole.shape)), itertools.count()
    for entry in node.attributes["key"]:
        if isinstance(entry, int):
            axes.append((None, entry % next(extents)))
            continue
        place = next(places)
        if entry is not None:
            extent = next(extents)
            axes.append((place, -1 if entry == _primitives.WHOLE else range(extent)[slice(*entry)]))
    return axes


@rule("Index")
def _index(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, (x,), entries = lowering.builder, node.operands, []
    for place, kept in _key_axes(lowering, node, x):
        if isinstance(kept, range):
            entries.append(b.shifted(b.times(index[place], b.constant(kept.step)), kept.start))  # type: ignore[index]
        else:
            entries.append(b.constant(kept) if place is None else index[place])
    return (yield x, tuple(entries))


@rule("Embed")
def _embed(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, (x, like) = lowering.builder, node.operands
    inner, conditions = [b.constant(0)] * len(x.shape), []
    for entry, (place, kept) in zip(index, _key_axes(lowering, node, like), strict=True):
        if place is None:
            conditions.append(b.equal(entry, b.constant(kept)))  # type: ignore[arg-type]
        elif isinstance(kept, range):
            direction = b.constant(1 if kept.step > 0 else -1)
            distance = b.times(b.shifted(entry, -kept.start), direction)
            span = b.constant(abs(kept[-1] - kept[0]) + 1 if kept else 0)
            inner[place], rest = b.divided(b.confine(distance, span), b.constant(abs(kept.step)))
            conditions += [b.is_index(distance, span), b.equal(rest, b.constant(0))]
        else:
            inner[place] = entry
    inside = b.all_of(*conditions)
    return b.nothing if inside is b.false else b.where(inside, (yield x, tuple(inner)), b.nothing)


@rule("Transpose")
def _transpose(lowering: "Lowering", node: Node, index: Index) -> Steps:
    order = node.attributes["order"]
    return (yield node.operands[0], tuple(index[order.index(axis)] for axis in range(len(order))))


@rule("Reshape", "ReshapeLike")
def _reshape(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, x = lowering.builder, node.operands[0]
    start, count = node.attributes["start"], node.attributes["count"]
    new = slice(start, start + count + len(node.shape) - len(x.shape))
    position = b.ravel(index[new], lowering.space.extents(node.shape[new]))
    entries = b.unravel(position, lowering.space.extents(x.shape[start : start + count]))
    return (yield x, index[:start] + entries + index[new.stop :])


def _starts(lowering: "Lowering", parts: tuple[Node, ...], axis: int) -> list[int]:
    return [0, *itertools.accumulate(lowering.space.extent(part.shape[axis]) for part in parts)]


@rule("Stack", "Concat")
def _join(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, axis, stacks = lowering.builder, node.attributes["axis"], node.op == "Stack"
    starts = range(len(node.operands) + 1) if stacks else _starts(lowering, node.operands, axis)
    result = None
    for part, (start, stop) in zip(node.operands, itertools.pairwise(starts), strict=True):
        distance, size = b.shifted(index[axis], -start), b.constant(stop - start)
        inside = b.is_index(distance, size)
        if inside is not b.false:
            value = yield (
                part,
                _replaced(index, axis, () if stacks else (b.confine(distance, size),)),
            )
            result = b.where(inside, value, result) if result else value
    return result or number(b, kind_of(node.dtype), 0)


@rule("Part")
def _part(lowering: "Lowering", node: Node, index: Index) -> Steps:
    axis = node.attributes["axis"]
    start = _starts(lowering, node.operands[1:], axis)[node.attributes["which"]]
    entry = lowering.builder.shifted(index[axis], start)
    return (yield node.operands[0], _replaced(index, axis, (entry,)))


@rule("Gather")
def _gather(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, (params, indices, *fill) = lowering.builder, node.operands
    axis, batch_dims = node.attributes["axis"], node.attributes["batch_dims"]
    count, size = len(indices.shape) - batch_dims, lowering.length(params, axis)
    if not fill:
        yield from lowering.check(indices, size)
    otherwise = (yield fill[0], ()) if fill else number(b, kind_of(node.dtype), 0)
    if size is b.constant(0):
        return otherwise
    place = yield indices, index[:batch_dims] + index[axis : axis + count]
    value = yield params, _replaced(index, axis, (b.confine(place, size),), count)
    return b.where(b.is_index(place, size), value, otherwise) if fill else value


@rule("Extremum")
def _extremum(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, (x, best) = lowering.builder, node.operands
    size = lowering.length(x, -1)
    if size is b.constant(0):
        return b.constant(float("-inf" if node.attributes["largest"] else "inf"))
    return (yield x, (*index[:-1], b.confine((yield best, index), size)))


@rule("Search")
def _search(lowering: "Lowering", node: Node, index: Index) -> Steps:
    b, (sequence, values) = lowering.builder, node.operands
    extent = lowering.space.extent(sequence.shape[-1])
    if extent == 0:
        return b.constant(0)
    probe = b.variable((extent,), "probe", (v for entry in index for v in entry.free))
    element = yield sequence, (*index[: len(sequence.shape) - 1], probe)
    # As in TensorFlow's search, which this order of operands also follows for NaN.
    if node.attributes["right"]:
        before = b.make("not", "bool", compare(b, "Less", (yield values, index), element))
    else:
        before = compare(b, "Less", element, (yield values, index))
    return b.make("search", "int", probe, before, b.true, data=(None, None))
