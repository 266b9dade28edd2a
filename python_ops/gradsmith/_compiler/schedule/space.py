"""The extents of a graph's axes in one specialisation, and the loops that run over them."""

import collections
import itertools
import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from gradsmith._compiler.graph.axes import MAX_LENGTH, SHORT, Axis, Relation, Shape, is_short
from gradsmith._compiler.graph.builder import Builder
from gradsmith._compiler.graph.ir import Graph, Node, Position
from gradsmith._compiler.graph.primitives.contraction import Contraction, is_of_pairs
from gradsmith._compiler.graph.primitives.control import Trips, counts_of_steps
from gradsmith._compiler.graph.primitives.indexing import Gather
from gradsmith._compiler.graph.primitives.movement import Concat, Index, IndexAdjoint, Join, Regroup
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.reductions import ArgTopK
from gradsmith._compiler.graph.primitives.windows import Sliding, Windows
from gradsmith._compiler.graph.scalars import Dynamic, Expr, Extent
from gradsmith._compiler.schedule.costs import FEW_TERMS, LANES, LONG_SEQUENCE

MAX_LENGTHS = 64
# An axis whose elements are named one by one is unrolled up to this length.
MAX_LISTED = 128
# A list of so many indices for each row fills a vector, and is faster in a loop.
_MIN_LOOPED_INDICES = 8


def _listed_lengths(node: Node) -> list[int | None]:
    """The lengths of the axes that this node takes apart or puts together."""
    if isinstance(node.primitive, Join):
        axis, is_new_axis = node.primitive.axis, node.rank > node.operands[0].rank
        is_listed = is_new_axis or all(is_short(part.shape[axis]) for part in node.operands)
        return [node.shape[axis].length] * is_listed
    if isinstance(node.primitive, ArgTopK):
        return [node.primitive.k]
    if isinstance(node.primitive, Index):
        entries = [entry for entry in node.primitive.key if entry is not None]
        axes = zip(node.operands[0].shape, entries, strict=True)
        return [axis.length for axis, entry in axes if isinstance(entry, int) and axis.root.fixed]
    return []


def _index_list_lengths(graph: Graph) -> set[int]:
    """The lengths of the lists of indices that are given for each row, as its neighbours are."""
    given = {x.shape[-1].root for x in graph.inputs if x.rank > 1 and not x.is_floating}
    lists = (x.operands[1].shape for x in graph.needed() if isinstance(x.primitive, Gather))
    lengths = (axis.length or 0 for shape in lists for axis in shape if axis.root in given)
    return {length for length in lengths if length >= _MIN_LOOPED_INDICES}


def _joins_runs(node: Node) -> bool:
    """Whether it is a concatenation, or the gradient of a slice without a stride."""
    if isinstance(node.primitive, IndexAdjoint):
        return all(isinstance(x, tuple) and x[2] in (None, 1) for x in node.primitive.key)
    return isinstance(node.primitive, Concat)


def _batch_lengths(graph: Graph) -> set[int]:
    """The short lengths that mostly come before a long axis, as a number of chains does.

    Unrolling them would only copy the loop along that axis.
    """
    lead: collections.Counter[int] = collections.Counter()
    for shape in (node.shape for node in graph.needed()):
        for i, axis in enumerate(shape):
            if is_short(axis) and (axis.length or 0) >= LANES:
                is_before, is_after = (not all(map(is_short, x)) for x in (shape[i:], shape[:i]))
                lead[axis.length or 0] += is_before - is_after
    return set(+lead)


def sides_of_cube(node: Node) -> list[int]:
    """The lengths of a matrix product, if all are short but fill a vector. Otherwise none."""
    if not isinstance(node.primitive, MatrixProduct):
        return []
    sides = [(x.length or 0) * is_short(x) for factor in node.operands for x in factor.shape]
    return sides if min(sides) > FEW_TERMS else []


def _splits_anew(node: Node) -> bool:
    """Whether it splits an axis that has just been merged."""
    if not isinstance(node.primitive, Regroup):
        return False
    merged = node.operands[0]
    is_merged = isinstance(merged.primitive, Regroup) and merged.rank < merged.operands[0].rank
    return is_merged and merged.rank < node.rank


def _taps(graph: Graph) -> Iterable[Axis]:
    """The axes that run through a small window."""
    for node in graph.needed():
        if isinstance(sliding := node.primitive, Sliding) and sliding.size <= SHORT:
            windows = node if isinstance(sliding, Windows) else node.operands[0]
            yield windows.shape[sliding.axis + 1].root


class Rule(NamedTuple):
    """A `Relation`, between extents.

    A "chunk" is how many of `terms[0]` steps a tape holds, if the other terms multiply to the size
    of a step's row. The divisors make it so many times as long.
    """

    kind: str
    result: Extent
    terms: tuple[Extent, ...]
    divisors: tuple[Extent, ...]
    offset: int


def _fix_derived_axes(graph: Graph) -> None:
    """Where all but one of a relation's lengths have come to be compiled in, so is the last."""
    for relation in reversed(graph.relations):
        open_ = {axis.root for axis in relation.terms if not axis.root.fixed}
        is_exact = math.prod(axis.length or 0 for axis in relation.divisors) == 1
        if (
            relation.result.root.fixed
            and is_exact
            and len(open_) == 1
            and (last := open_.pop()).length is not None
        ):
            last.fix()
    for relation in graph.relations:
        given = relation.terms + relation.divisors
        if relation.result.length is not None and all(axis.root.fixed for axis in given):
            relation.result.fix()


def _bound_sequences(graph: Graph) -> None:
    """Attention over long sequences gets other code than that over short ones."""
    for node in filter(is_of_pairs, graph.needed()):
        for axis in node.shape[-2:]:
            is_long = (axis.root.length or 0) > LONG_SEQUENCE
            if axis.root.length is not None:
                axis.require(*(LONG_SEQUENCE + 1,) if is_long else (0, LONG_SEQUENCE))


def _require_free(graph: Graph) -> None:
    """A measured length may turn out to be any, so nothing must depend on what it is."""
    bound = {axis.root for node in graph.inputs for axis in node.shape}
    bound.update(x.root for r in graph.relations for x in (*r.terms, *r.divisors, r.result))
    for root in (axis.root for axis in graph.measured):
        if root in bound or root.fixed or root.least or root.most < MAX_LENGTH:
            raise ValueError("only a loop may run along an axis whose length depends on values")
        bound.add(root)


class Space:
    """The short axes of one tensor are unrolled up to `max_unrolled` elements."""

    def __init__(self, graph: Graph, builder: Builder, max_unrolled: int) -> None:
        self._builder, self._max_unrolled = builder, max_unrolled
        self._symbols: dict[Axis, Dynamic] = {}
        # The least and the most that each run-time length may be.
        self.bounds: list[tuple[int, int]] = []
        self.rules: list[Rule] = []
        _fix_derived_axes(graph)
        _bound_sequences(graph)
        roots = dict.fromkeys(axis.root for node in graph.inputs for axis in node.shape)
        shapes = [node.shape for node in graph.needed()]
        shapes += [(*x.terms, *x.divisors, x.result) for x in graph.relations]
        used = {axis.root for shape in shapes for axis in shape}
        for root in (root for root in roots if root in used and not root.fixed):
            self._name(root, None)
        # The Trips by its axis, and the lengths that change while the kernel runs.
        self.measured = {
            x.shape[0].root: x for x in graph.needed() if isinstance(x.primitive, Trips)
        }
        self.counters: list[Dynamic] = []
        self._counter_for: dict[int | str, Dynamic] = {}
        _require_free(graph)
        counts = set(counts_of_steps([*graph.outputs, *graph.saved]))
        for root, trips in self.measured.items():
            self._symbols[root] = self.new_counter() if trips in counts else self.counter("replay")
        self._derive(graph.relations)
        self._check_count()
        # The code is not given those of inputs that it never reads, so they need not count.
        for root in (root for root in roots if root not in used and not root.fixed):
            self._name(root, None)
        builder.positive.update(Dynamic(n) for n, (least, _) in enumerate(self.bounds) if least > 0)
        listed = {length for node in graph.nodes for length in _listed_lengths(node)}
        self._short = set(range(SHORT + 1)) - _index_list_lengths(graph) - _batch_lengths(graph)
        # Beside images, the lanes run along the channels, unless those are too few.
        self.has_images = any(
            isinstance(x.primitive, Sliding | Contraction) for x in graph.needed()
        )
        # Nor has an axis any fields to name, if it is cut anew from one stage to the next.
        if self.has_images or any(map(_splits_anew, graph.needed())):
            self._short -= set(range(LANES, SHORT + 1))
        self._taps = set(_taps(graph))
        self._short.update(n for n in listed if n and n <= MAX_LISTED)
        # The engine takes such matrices whole, and the lanes run along their rows.
        self._short -= {n for node in graph.needed() for n in sides_of_cube(node)}
        # By the length of an axis that is put together of a few long, equal parts, that of one.
        self._parts: dict[int, int] = {}
        # The nodes that are put together so, or are computed from such a one element by element.
        self.joined: set[Node] = set()
        # By the length that a reshape has made of several axes, the extents of those.
        self._factors: dict[Extent, tuple[Extent, ...]] = {}
        for node in graph.needed():
            self._note_parts(node)
            self._note_factors(node)

    def _note_parts(self, node: Node) -> None:
        read, extents = node.operands[node.primitive.reads], self.extents(node.shape)
        if any(x in self.joined and self.extents(x.shape) == extents for x in read):
            self.joined.add(node)
        if _joins_runs(node) and len(sources := {self.extents(x.shape) for x in read}) == 1:
            for whole, part in zip(extents, *sources, strict=True):
                if not (isinstance(whole, int) and isinstance(part, int)):
                    continue
                if SHORT < part < whole <= SHORT * part and whole % part == 0:
                    self._parts[whole] = part
                    self.joined.add(node)

    def _note_factors(self, node: Node) -> None:
        if isinstance(merge := node.primitive, Regroup) and merge.count > 1:
            factors = self.extents(merge.replaced_axes(x := node.operands[0]))
            if node.rank == x.rank - merge.count + 1 and not self.is_short(factors[-1]):
                self._factors[self.extent(node.shape[merge.start])] = factors

    def _name(self, root: Axis, symbol: Dynamic | None) -> None:
        if symbol is None:
            symbol = Dynamic(len(self.bounds))
            self.bounds.append((root.least, root.most))
        least, most = self.bounds[symbol.number]
        self.bounds[symbol.number] = max(least, root.least), min(most, root.most)
        self._symbols[root] = symbol

    def _check_count(self) -> None:
        if len(self.bounds) > MAX_LENGTHS:
            raise ValueError(f"a kernel may have at most {MAX_LENGTHS} independent lengths")

    def _new_length(self) -> Dynamic:
        self.bounds.append((0, MAX_LENGTH))
        self._check_count()
        return Dynamic(len(self.bounds) - 1)

    def new_counter(self) -> Dynamic:
        self.counters.append(self._new_length())
        return self.counters[-1]

    def counter(self, purpose: int | str) -> Dynamic:
        """The counter that all Repeats of one depth share, or that all Strips do by one name."""
        if purpose not in self._counter_for:
            self._counter_for[purpose] = self.new_counter()
        return self._counter_for[purpose]

    def derived(
        self,
        kind: str,
        terms: tuple[Extent, ...],
        divisors: tuple[Extent, ...] = (),
        offset: int = 0,
    ) -> Extent:
        """A length that the graph has no axis for."""
        fixed = [term for term in terms if isinstance(term, int)]
        if kind == "sum" and len(fixed) == len(terms) and not divisors:
            return sum(fixed) + offset
        way = Rule(kind, 0, terms, divisors, offset)
        if not (rule := next((x for x in self.rules if x._replace(result=0) == way), None)):
            self.rules.append(rule := way._replace(result=self._new_length()))
        return rule.result

    def _derive(self, relations: Iterable[Relation]) -> None:
        """Lengths that follow in the same way get one symbol, so that their loops can be fused."""
        results: dict[Rule, Dynamic] = {}
        for relation in relations:
            terms, divisors = self.extents(relation.terms), self.extents(relation.divisors)
            way = Rule(relation.kind, 0, terms, divisors, relation.offset)
            if not (root := relation.result.root).fixed and root not in self._symbols:
                self._name(root, results.get(way))
            if isinstance(result := self.extent(root), Dynamic):
                results.setdefault(way, result)
            self.rules.append(way._replace(result=result))
        self.rules = list(dict.fromkeys(self.rules))

    def extent(self, axis: Axis) -> Extent:
        root = axis.root
        if not root.fixed:
            return self._symbols[root]
        if root.length is None:
            raise ValueError("the code depends on a length that was not known in the latest call")
        return root.length

    def extents(self, shape: Shape) -> tuple[Extent, ...]:
        return tuple(map(self.extent, shape))

    def is_short(self, extent: Extent) -> bool:
        return isinstance(extent, int) and extent in self._short and extent <= self._max_unrolled

    def unrolled(self, extents: tuple[Extent, ...]) -> set[int]:
        axes, elements = set(), 1
        for axis, extent in reversed(list(enumerate(extents))):
            if (
                isinstance(extent, int)
                and self.is_short(extent)
                and elements * extent <= self._max_unrolled
            ):
                axes.add(axis)
                elements *= extent
            elif self.has_images:  # A small image before its channels is no cause to copy code.
                break
        return axes | {axis for axis, n in enumerate(extents) if n in (0, 1) and self.has_images}

    def taps(self, shape: Shape) -> set[int]:
        """Those of its axes that run through a small window, along which a fold is unrolled."""
        return {i for i, axis in enumerate(shape) if axis.root in self._taps}

    def long_axes(self, shape: Shape) -> int:
        extents = self.extents(shape)
        if self.has_images:
            return len(shape) - len(self.unrolled(extents) | self.taps(shape))
        return sum(not self.is_short(extent) for extent in extents)

    def are_many_pairs(self, extents: tuple[Extent, ...]) -> bool:
        """Whether the last two axes are sure to be long sequences. See `_bound_sequences`."""
        least = [n if isinstance(n, int) else self.bounds[n.number][0] for n in extents[-2:]]
        return len(least) == 2 and least[0] > LONG_SEQUENCE

    def variable(self, extent: Extent, taken: Iterable[Expr]) -> Expr:
        return self._builder.variable((extent,), "outer", taken)

    def cover(
        self,
        extents: tuple[Extent, ...],
        by_parts: bool = False,
        whole: Iterable[int] = (),
        by_factors: Container[int] = (),
    ) -> tuple[Position, list[Position]]:
        """Loops over the long axes, and under them a position for each element of the others.

        `by_parts` takes the equal parts of an axis side by side, under one shorter loop. No
        step then has to find out which part it is in. The axes in `whole` are unrolled in any case.
        Those in `by_factors` get a loop for each axis that a reshape has merged into them, so that
        no step has to divide.
        """
        unrolled = self.unrolled(extents).union(whole)
        loops: list[Expr] = []
        choices = []
        for axis, extent in enumerate(extents):
            if isinstance(extent, int) and axis in unrolled:
                choices.append([self._builder.constant(i) for i in range(extent)])
            elif isinstance(extent, int) and by_parts and (part := self._parts.get(extent)):
                loops.append(self.variable(part, loops))
                choices.append(
                    [self._builder.shifted(loops[-1], i) for i in range(0, extent, part)]
                )
            else:
                factors = self._factors.get(extent, (extent,)) if axis in by_factors else (extent,)
                for factor in factors:
                    loops.append(self.variable(factor, loops))
                position = loops[-len(factors) :]
                choices.append(
                    [self._builder.ravel(position, factors)] if factors[1:] else position
                )
        return tuple(loops), list(itertools.product(*choices))

    def cover_flat(self, extents: tuple[Extent, ...]) -> tuple[Expr, Position] | None:
        """One loop over all the elements, if that is another cover than the usual one."""
        spanning = tuple(extent for extent in extents if extent != 1)
        if len(spanning) < 2 or 0 in spanning or len(self.unrolled(spanning)) == len(spanning):
            return None
        loop = self._builder.variable(spanning, "outer")
        entries, zero = iter(self._builder.unravel(loop, spanning)), self._builder.constant(0)
        return loop, tuple(zero if extent == 1 else next(entries) for extent in extents)
