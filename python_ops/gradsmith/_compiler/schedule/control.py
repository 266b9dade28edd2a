"""Lowers loops to Repeats, whose states lie in buffers.

    v1 = State(v0, x1)                       for i0 in n1: tmp0[0, i0] = in1[i0]
    v2 = Add(v1, At(x0, v0))         ->      repeat n2 in n0:
    v3 = Scan(v0, v1, v2, states=1)              for i0 in n1:
                                                     tmp0[(n2 + 1) % 2, i0] = tmp0[n2 % 2, i0] + ...

A step leads from one *boundary* to the next, and boundary p lies before position p.

A gradient goes the other way, and needs the state of each step. So the steps are cut into *chunks*.
The pass that gives the loop's results keeps a checkpoint of each, and the whole of the last on a
*tape*, which the gradient reads. Each earlier chunk is then taken again onto the tape. If all
states are small, there is just one chunk, and no step is taken twice. A tape also holds what spares
the gradient the deep products of each step (see taping.py).
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gradsmith._compiler.graph.axes import MAX_LENGTH, Shape
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.ir import Element, Node, Position
from gradsmith._compiler.graph.primitives.common import kind_of
from gradsmith._compiler.graph.primitives.control import (
    At,
    Final,
    Parts,
    Stacked,
    Total,
    body_of,
    copy_body,
)
from gradsmith._compiler.graph.primitives.reductions import ReduceMax
from gradsmith._compiler.graph.scalars import Expr, Extent
from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.edited_states import EditedStates
from gradsmith._compiler.schedule.products import Products
from gradsmith._compiler.schedule.state_buffers import StateBuffers
from gradsmith._compiler.schedule.statements import Buffer, Entry, Measure, Repeat, Span, Statement
from gradsmith._compiler.schedule.storage import Body, Steps, Storage, requested
from gradsmith._compiler.schedule.taping import last_costly_values
from gradsmith._compiler.schedule.updates import update


def _read_for(loop: Parts, sources: Iterable[Node]) -> list[Node]:
    """The nodes of its body that go into these, in this step or in one before."""
    nexts = dict(zip(loop.states, loop.nexts, strict=True))
    return body_of(
        loop.step, sources, lambda x: [nexts[x]] if x in nexts else x.operands[x.primitive.reads]
    )


def _source(result: Node) -> Node:
    return result.primitive.source(*result.operands)  # type: ignore[attr-defined]


def _is_history(node: Node, readers: list[Node]) -> bool:
    """Whether it holds a loop's states, just for another loop that goes the other way."""
    if not isinstance(node.primitive, Stacked) or len(readers) != 1:
        return False
    loop, (reader,) = Parts.of(*node.operands), readers
    return (
        isinstance(reader.primitive, At)
        and _source(node) in loop.states
        and reader.operands[1].primitive.attributes["reverse"] != loop.is_reversed
    )


@dataclasses.dataclass
class _Tape:
    """What one run of a loop has left for its gradient."""

    loop: Parts
    count: Extent
    # The number of steps in a chunk.
    size: Extent
    checkpoints: StateBuffers
    rows: StateBuffers
    # Beside the state that a step was given, what comes of its deep products, and what it has
    # picked from a state that is edited in place.
    products: StateBuffers
    shared: dict[Node, Callable[[Position], Expr]]
    # Whether the rows still hold the last chunk.
    is_fresh: bool = True


class Loops:
    """`readers` has those of each node that the `roots` need."""

    def __init__(
        self,
        scope: Storage,
        readers: dict[Node, list[Node]],
        roots: Sequence[Node],
        products: Products,
    ) -> None:
        self._scope, self._readers, self._products = scope, readers, products
        self._histories = {x for x, found in readers.items() if _is_history(x, found)} - set(roots)
        self._tapes: dict[tuple[Body, Node], _Tape] = {}
        self._shared: dict[Parts, list[Node]] = {}
        self._edited = EditedStates(scope, readers)
        # For the state of an inner loop, the buffer of the outer one's in which it works.
        self._lent: dict[Node, Buffer] = {}

    def result(self, node: Node, index: Position) -> Element:
        """The first result that is asked for runs the loop for all that will be."""
        (loop,) = node.operands
        yield from self._run(loop, list(dict.fromkeys([node, *self._results(loop)])))
        return self._scope.body.given[node](index)

    def _results(self, loop: Node) -> list[Node]:
        return [x for x in self._readers.get(loop, ()) if x not in self._histories]

    def _needs_tape(self, history: Node) -> bool:
        return (
            history in self._histories
            and history not in self._scope.home(history).given
            and _source(history) not in self._shared_states(Parts.of(*history.operands))
        )

    def measure(self, shape: Shape) -> Steps:
        """Has the lengths in it measured, if they need to be."""
        scope, zero = self._scope, self._scope.builder.constant(0)
        for trips in filter(None, (scope.space.measured.get(axis.root) for axis in shape)):
            if trips not in (home := scope.home(trips)).buffers:
                (counts,), buffer = trips.operands, Buffer("int64", ())
                most = yield ReduceMax(tuple(range(counts.rank)))(counts), (zero,) * counts.rank
                home.buffers[trips] = [buffer]
                home.statements += [
                    Statement("store", buffer, (), [scope.entry(buffer, (), most)]),
                    Measure(scope.extent(trips.shape[0]), buffer),
                ]

    def _is_long(self, node: Node) -> bool:
        return not all(map(self._scope.space.is_short, self._scope.extents(node.shape)))

    def _shared_states(self, loop: Parts) -> list[Node]:
        """The states that no item owns, such as a time. They get a loop of their own, since they
        would tie all items together."""
        if not loop.step.operands or not any(map(self._is_long, loop.slots)):
            return []
        if loop not in self._shared:
            reads = ((x, _read_for(loop, [x])) for x in loop.states if not self._is_long(x))
            self._shared[loop] = [x for x, nodes in reads if not any(map(self._is_long, nodes))]
        return self._shared[loop]

    def _split_states(self, node: Node, sources: Sequence[Node]) -> Steps:
        """The states that these need: those to compute, and the Stacked of the shared ones."""
        loop, home = Parts.of(node), self._scope.home(node)
        needed, shared = _read_for(loop, sources), self._shared_states(loop)
        states = [x for x in loop.states if x in needed]
        if set(sources) <= set(shared):
            return states, {}
        stacked = {x: Stacked(loop.states.index(x))(node) for x in states if x in shared}
        with self._scope.inside(home):
            yield from self._run(node, [x for x in stacked.values() if x not in home.given])
        readers = {state: home.given[x] for state, x in stacked.items()}
        return [x for x in states if x not in shared], readers

    def _run(self, node: Node, results: list[Node], for_tape: bool = False) -> Steps:
        scope, b, loop = self._scope, self._scope.builder, Parts.of(node)
        results, shared_states = (
            [x for x in results if x not in scope.body.given],
            self._shared_states(loop),
        )
        of_shared = [x for x in results if _source(x) in shared_states]
        is_main = for_tape or len(of_shared) < len(results)
        if of_shared and is_main:
            yield from self._run(node, of_shared)
        if not (results := [x for x in results if x not in scope.body.given]) and not for_tape:
            return
        is_scan, zero = bool(loop.step.operands), b.constant(0)
        frame = loop.step.operands[0].shape[:1] if is_scan else ()
        yield from self.measure(frame)
        (count,) = scope.extents(frame) or [MAX_LENGTH]
        first, last = _ends(loop, zero, b.length(count))

        records = is_main and (scope.body, node) not in self._tapes
        histories = [x for x in self._readers.get(node, ()) if records and self._needs_tape(x)]
        recorded = [_source(x) for x in histories if x not in results]
        sources = [*map(_source, results), *(() if is_scan else loop.emitted)]
        states, shared = yield from self._split_states(node, sources + recorded)
        needed = set(_read_for(loop, recorded))
        taped = [x for x in states if x in needed]
        untaped = [x for x in states if x not in needed]
        rows: StateBuffers = yield from self._start(loop, untaped, first)
        added = [x for x in results if isinstance(x.primitive, Total)]
        # The engine adds a product to a plain buffer by itself.
        sums = {x: scope.temporary(x) for x in added if self._products.sums_rows(_source(x))}
        edits = {x: found for x in added if (found := self._edited.of_total(_source(x)))}
        sums |= {x: scope.temporary(x) for x in edits}
        totals = StateBuffers(scope, (x for x in added if x not in sums), 1, lambda _: zero)
        stacked = {x: scope.temporary(x) for x in results if isinstance(x.primitive, Stacked)}
        yield from totals.write(zero, lambda *_: _constant(b.constant(0.0)))
        for buffer in sums.values():
            scope.clear(buffer)

        def add_to_total(total: Node, index: Position) -> Element:
            return b.formula("Add", totals.read(total, zero, index), (yield _source(total), index))

        def emit(position: Expr) -> Steps:
            yield from totals.write(zero, add_to_total)
            for total, buffer in sums.items():
                for edit in edits.get(total, ()):
                    scope.statements.extend((yield from update(scope, edit, buffer, tuple)))
                yield from () if total in edits else self._products.add_to(buffer, _source(total))
            for result, buffer in stacked.items():
                source = _source(result)
                element = functools.partial(requested, source)
                yield from scope.fill(buffer, source, element, lambda index: (position, *index))
            if not is_scan:
                yield from self._signal(*loop.emitted)

        steps = functools.partial(self._steps, loop, shared, emit=emit)
        holders = dict.fromkeys(states, rows)
        if taped:
            tape = self._tapes[scope.body, node] = self._new_tape(node, taped, count, shared)
            yield from self._record(
                tape, lambda span, own: steps(span, [rows, own], kept=tape.products)
            )
            holders.update((state, tape.checkpoints) for state in taped)
        elif reads := self._history_reads(loop, sources):
            yield from self._play_back(reads, lambda span, read: steps(span, [rows], read))
        else:
            yield from steps(Span(0, count, count), [rows])

        for x in results:
            if isinstance(x.primitive, Final):
                # The last step of a While changes nothing, so both rows have its result.
                reader = functools.partial(
                    holders[_source(x)].read, _source(x), last if is_scan else zero
                )
            elif x in totals.buffers:
                reader = functools.partial(totals.read, x, zero)
            else:
                reader = functools.partial(scope.load, (sums | stacked)[x], kind_of(x.dtype))
            scope.body.given[x] = reader

    def _start(self, loop: Parts, states: list[Node], boundary: Expr) -> Steps:
        """Two rows that take turns, with the initial values."""
        b, weights = self._scope.builder, self._products.weights
        in_place = [x for x in states if self._edited.of(loop, x)]
        rows = StateBuffers(
            self._scope, states, 2, lambda x: b.divided(x, b.constant(2))[1], in_place, weights
        )
        lent = {x: self._lent.pop(x) for x in states if x in self._lent}
        rows.buffers |= lent
        yield from rows.write(boundary, lambda x, at: requested(x.operands[1], at), list(lent))
        return rows

    def _edit(self, loop: Parts, rows: StateBuffers, state: Node, boundary: Expr) -> Steps:
        """Gives the statements that make a step's edits."""
        scope, after, statements = self._scope, self._edited.of(loop, state), []
        assert after
        if after.inner:  # Asking for any element of it runs that loop.
            yield after.inner, (scope.builder.constant(0),) * state.rank
        place = functools.partial(rows.position, state, boundary)
        for edit in after.edits:
            statements += yield from update(scope, edit, rows.buffers[state], place)
        return statements

    def _steps(
        self,
        loop: Parts,
        shared: dict[Node, Callable[[Position], Expr]],
        span: Span,
        holders: Sequence[StateBuffers],
        tape: dict[Node, Callable[[Expr, Position], Expr]] | None = None,
        emit: Callable[[Expr], Steps] | None = None,
        kept: StateBuffers | None = None,
    ) -> Steps:
        """What is `kept` goes beside the states of the last holder, as each step finds them."""
        scope, b = self._scope, self._scope.builder
        body = Body(loop.step, scope.body)
        counter = scope.space.counter(body.depth)
        position = b.length(counter)
        before, after = _ends(loop, position, b.shifted(position, 1))
        body.given[loop.step] = lambda _: position
        for rows in holders:
            body.given |= {x: functools.partial(rows.read, x, before) for x in rows.buffers}
        for state, read in shared.items():
            body.given[state] = lambda index, read=read: read((position, *index))  # type: ignore[misc]
        for node, read_tape in (tape or {}).items():
            body.given[node] = functools.partial(read_tape, position)

        nexts = dict(zip(loop.states, loop.nexts, strict=True))
        edited = [(rows, state) for rows in holders for state in rows.in_place]
        for rows, state in edited:
            if (version := self._edited.of(loop, state)) and version.inner:
                self._lent[_source(version.inner)] = rows.buffers[state]
        with scope.inside(body):
            for rows in holders:
                for buffer in (x for x in rows.buffers.values() if x.extents[0] == 2):
                    buffer.takes_turns = counter
                yield from rows.write(after, lambda x, at: requested(nexts[x], at), rows.in_place)
            yield from emit(position) if emit else ()
            yield from kept.with_rows(holders[-1].row_of).write(before, requested) if kept else ()
            edits = []  # They come last, since all else reads the states as they were.
            for rows, state in edited:
                edits += yield from self._edit(loop, rows, state, after)
            body.statements += edits
        repeat = Repeat(counter, span, 1, loop.is_reversed, body.statements)
        scope.statements.append(dataclasses.replace(repeat, is_while=not loop.step.operands))

    def _signal(self, condition: Node) -> Steps:
        scope, b = self._scope, self._scope.builder
        loops, indices = scope.space.cover(scope.extents(condition.shape))
        entries = []
        for index in indices:
            entries.append(Entry(b.constant(0), (yield condition, index), b.true))
        if entries:
            scope.statements.append(Statement("signal", None, loops, entries))

    def _history_reads(self, loop: Parts, sources: Sequence[Node]) -> list[Node]:
        """The At nodes by which it reads the states of one other loop, if those need a tape."""
        rows = (x for x in _read_for(loop, sources) if isinstance(x.primitive, At))
        reads = [x for x in rows if x.operands[1] is loop.step and self._needs_tape(x.operands[0])]
        return [x for x in reads if x.operands[0].operands == reads[0].operands[0].operands]

    def _twins(self, node: Node, back: Node, values: Sequence[Node]) -> dict[Node, Node]:
        """For these values of a loop's body, the nodes by which a gradient computes them again."""
        loop = Parts.of(node)
        given = {x: At()(Stacked(slot)(node), back) for slot, x in enumerate(loop.states)}
        copies = copy_body(loop.step, values, {loop.step: back, **given})
        return {x: copies[x] for x in values}

    def _all_twins(self, node: Node, values: Sequence[Node]) -> list[dict[Node, Node]]:
        histories = (x for x in self._readers[node] if self._needs_tape(x))
        backs = dict.fromkeys(self._readers[x][0].operands[1] for x in histories)
        return [self._twins(node, back, values) for back in backs]

    def _worth_taping(self, node: Node, states: list[Node]) -> list[Node]:
        """The values of these states' steps that spare a gradient the deep products in them."""
        loop = Parts.of(node)
        own = [x for x in _read_for(loop, states) if x.steps == loop.step.steps | node.steps]
        sums, read = self._products.costly_sums(own), set[Node]()
        for twins in self._all_twins(node, own) if sums else ():
            again = set(twins.values())
            read.update(x for x in own if not again.issuperset(self._readers.get(twins[x], ())))
        return last_costly_values(own, sums, read)

    def _new_tape(self, node: Node, states: list[Node], count: Extent, shared: Any) -> _Tape:
        scope, b, space = self._scope, self._scope.builder, self._scope.space
        loop, products = Parts.of(node), self._worth_taping(node, states)
        longer = (costs.TAPE_OF_PRODUCTS,) * bool(products)
        twins = functools.partial(self._all_twins, node)
        picks = {x: y for x in states if (y := self._edited.picks(node, x, twins)) is not None}
        products += (x for found in picks.values() for x in found)
        in_rows = [x for x in states + products if x not in picks] or states
        rough_size = StateBuffers(scope, in_rows, 1, lambda x: x).rough_size
        length = b.length(size := space.derived("chunk", (count, *rough_size), longer))

        def number_of(boundary: Expr) -> Expr:
            return b.divided(b.plus(boundary, b.shifted(length, -1)), length)[0]

        room = space.derived("sum", (count, size, size), (size,), offset=-1)
        checkpoints = StateBuffers(scope, states, room, number_of)
        boundaries = space.derived("sum", (size, 1))
        rows = StateBuffers(scope, states, boundaries, lambda x: x, in_place=list(picks))
        kept = StateBuffers(scope, products, boundaries, lambda x: x)
        return _Tape(loop, count, size, checkpoints, rows, kept, shared)

    @contextlib.contextmanager
    def _chunks(self, tape: _Tape, reverse: bool) -> Iterator[tuple[Span, Expr, Expr]]:
        """Lowers the body of a loop over them. It gives one's steps, and its two boundaries."""
        scope, b = self._scope, self._scope.builder
        start = b.length(counter := scope.space.counter(scope.body.depth + 1))
        end = _least(b, b.plus(start, b.length(tape.size)), b.length(tape.count))
        with scope.inside(Body(None, scope.body)) as chunk:
            yield Span(counter, tape.size, tape.count), start, end
        whole = Span(0, tape.count, tape.count)
        scope.statements.append(Repeat(counter, whole, tape.size, reverse, chunk.statements))

    def _record(self, tape: _Tape, steps: Callable[[Span, StateBuffers], Steps]) -> Steps:
        b, loop, count = self._scope.builder, tape.loop, self._scope.builder.length(tape.count)
        first = _ends(loop, b.constant(0), count)[0]
        yield from tape.checkpoints.write(first, lambda x, index: requested(x.operands[1], index))
        with self._chunks(tape, loop.is_reversed) as (span, start, end):
            # Before the last chunk, two rows take turns and so stay in cache. The mask is 1 or -1.
            more = _least(b, start if loop.is_reversed else b.minus(count, end), b.constant(1))
            mask = b.shifted(b.times(more, b.constant(2)), -1)
            rows = tape.rows.with_rows(
                lambda x: b.make("integer", "int", b.minus(x, start), mask, data="BitwiseAnd")
            )
            entry, exit_ = _ends(loop, start, end)
            yield from rows.copy(tape.checkpoints, entry)
            yield from steps(span, rows)
            yield from tape.checkpoints.copy(rows, exit_)

    def _play_back(self, reads: list[Node], steps: Callable[[Span, Any], Steps]) -> Steps:
        scope, b = self._scope, self._scope.builder
        (node,) = reads[0].operands[0].operands
        if ((home := scope.home(node)), node) not in self._tapes:
            with scope.inside(home):
                yield from self._run(node, self._results(node), for_tape=True)
        tape, runs_once = self._tapes[home, node], scope.body is home
        with self._chunks(tape, not tape.loop.is_reversed) as (span, start, end):
            rows = tape.rows.with_rows(lambda x: b.minus(x, start))

            def read(source: Node, position: Expr, index: Position) -> Expr:
                holder = rows if source in rows.buffers else tape.products.with_rows(rows.row_of)
                before = _ends(tape.loop, position, b.shifted(position, 1))[0]
                return holder.read(source, before, index)

            yield from rows.copy(tape.checkpoints, _ends(tape.loop, start, end)[0])
            yield from self._steps(tape.loop, tape.shared, span, [rows], kept=tape.products)
            again: Any = scope.statements[-1]
            twins = self._twins(node, reads[0].operands[1], list(tape.products.buffers))
            sources = {x: _source(x.operands[0]) for x in reads} | {y: x for x, y in twins.items()}
            yield from steps(span, {x: functools.partial(read, y) for x, y in sources.items()})
        # Only now is it sure that no other gradient has gone before this one.
        again.skips_last_chunk, tape.is_fresh = tape.is_fresh and runs_once, False


def _least(b: Builder, first: Expr, second: Expr) -> Expr:
    return b.make("integer", "int", first, second, data="Minimum")


def _ends(loop: Parts, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """Two boundaries, in the order in which it comes to them."""
    return (high, low) if loop.is_reversed else (low, high)


def _constant(value: Expr) -> Element:
    yield from ()
    return value
