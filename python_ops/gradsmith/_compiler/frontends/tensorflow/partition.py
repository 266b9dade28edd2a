"""Cuts a graph into regions, which become kernels, and ops that stay TensorFlow's.

    a = exp(x)                      region 1:  a = exp(x); b = a * y
    b = a * y                       left:      c = cumsum(b)
    c = cumsum(b)           ->      region 2:  d = sin(y); e = c * d
    d = sin(y)
    e = c * d

Each op gets a *stage*, which counts the left ops that stand between it and the inputs. Ops of one
stage can run as one kernel with no circle. `d` could run in the first, but is moved to where it is
used. The ops of a stage that hang together are a region.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import costs, folding
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.importer import Folds, Importer
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.primitives.custom import needs_whole_upstream
from gradsmith._tf import control_flow, graphs
from gradsmith._tf.pullbacks import Pullback, pullback_of

# A larger graph is left to TensorFlow as a whole.
MAX_OPS = 50_000
# A larger region is cut, since a compiler's time grows faster than its input.
MAX_REGION_OPS, MAX_REGION_INPUTS = 300, 48
# Matrix products part its code into small loops, so each makes room for more, up to a point.
_PRODUCTS_TO_DOUBLE, _MAX_GROWTH = 10, 12
# The body of a loop cannot be cut.
MAX_BODY_OPS, _MAX_GROWTH_OF_A_BODY = 2_000, 3


def _growth(ops: Iterable[tf.Operation]) -> int:
    return min(1 + sum(map(costs.is_product, ops)) // _PRODUCTS_TO_DOUBLE, _MAX_GROWTH)


def most_ops_in_a_body(ops: Iterable[tf.Operation]) -> int:
    return MAX_BODY_OPS * min(_growth(ops), _MAX_GROWTH_OF_A_BODY)


@dataclasses.dataclass
class Left:
    """Why an op stays TensorFlow's, in words that go on from its name."""

    reason: str
    # Whether that is for want of support, and not by choice.
    is_lack: bool = False
    # The plan for each graph that an If or a While calls.
    inside: list[Any] = dataclasses.field(default_factory=list)


def _may_have_a_closure(op: tf.Operation) -> bool:
    return graphs.has_custom_gradient(op) or graphs.calls_functions(op)


class Survey:
    """Tries each op by itself: it is folded, or can be compiled, or is left."""

    def __init__(self, graph: tf.Graph, weighs_costs: bool = True) -> None:
        self.folds, self._in_loop = Folds(weighs_costs), control_flow.is_in_loop(graph)
        self.left: dict[tf.Operation, Left] = {}
        # The tensors that a kernel needs for each op that it can hold.
        self.needs: dict[tf.Operation, list[tf.Tensor]] = {}
        self._nonlinear: list[tf.Operation] = []
        self.sources = graphs.sources(graph)
        self.ops = graphs.operations(graph)
        for op in self.ops:
            if op not in self.sources:
                self._try(op, weighs_costs)
        # A gradient that stays in Python may read any tensor of the original graph, and a higher
        # order then goes back through the original ops. Such a rule must not stand in both.
        if weighs_costs and any(map(_may_have_a_closure, self.left)):
            self.leave(self._nonlinear, Left("is a custom gradient that may not be linear"))

    def _try(self, op: tf.Operation, weighs_costs: bool) -> None:
        if left := control_flow.refusal_of(op):
            self.left[op] = left
            return
        if weighs_costs and (reason := costs.reason_to_leave(op, self._in_loop)):
            self.left[op] = Left(reason)
            return
        if (pullback := pullback_of(op)) and self._try_pullback(op, pullback):
            return
        importer = Importer(self.folds)
        try:
            results = importer.run(op)
        except Unsupported as lack:
            is_plumbing = op.type in ("Const", "IdentityN", *folding.READ_SHAPES) or not op.outputs
            is_ours = costs.is_ours(op)
            self.left[op] = Left(
                "is Gradsmith's already" if is_ours else str(lack), not (is_plumbing or is_ours)
            )
            return
        if any(isinstance(result, Traced) for result in results):
            self.needs[op] = importer.inputs
            self._nonlinear += [op] * any(map(needs_whole_upstream, importer.tracer.graph.nodes))
        elif all(map(folding.is_static, results)):
            self.folds.static.update(zip((y.ref() for y in op.outputs), results, strict=True))
        else:
            self.folds.on_lengths.add(op)

    def _try_pullback(self, op: tf.Operation, pullback: Pullback) -> bool:
        if pullback.op not in self.needs or costs.has_own_gradient(pullback.op):
            return False
        importer, self.folds.pullbacks[op] = Importer(self.folds), pullback
        try:
            importer.run(op)
        except Unsupported:
            del self.folds.pullbacks[op]
            return False
        self.needs[op] = importer.inputs
        return True

    def subject(self, op: tf.Operation) -> tf.Operation:
        """The op whose work it stands for: itself, or the one that it is our gradient of."""
        return self.folds.pullbacks[op].op if op in self.folds.pullbacks else op

    def static(self, tensor: tf.Tensor) -> np.ndarray | None:
        return self.folds.static.get(tensor.ref())

    def reads(self, op: tf.Operation) -> list[tf.Tensor]:
        """The tensors that must be computed for it."""
        return [x for x in self.needs.get(op, op.inputs) if self.static(x) is None]

    def waits_for(self, op: tf.Operation) -> list[tf.Operation]:
        """Its control inputs, and those of the constants and lengths that are folded into it."""
        found: dict[tf.Operation, None] = {}
        pending, seen = [op], {op}
        while pending:
            step = pending.pop()
            sources = [x.op for x in step.inputs if self._is_folded(x.op)]
            found.update((one, None) for one in step.control_inputs if not self._is_folded(one))
            for source in [*sources, *filter(self._is_folded, step.control_inputs)]:
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
        return list(found)

    def _is_folded(self, op: tf.Operation) -> bool:
        return op in self.folds.on_lengths or (
            bool(op.outputs) and self.static(op.outputs[0]) is not None
        )

    def leave(self, ops: Iterable[tf.Operation], why: Left) -> None:
        for op in ops:
            if self.needs.pop(op, None) is not None:
                self.left[op] = why

    def live(self, outputs: Iterable[tf.Tensor]) -> list[tf.Operation]:
        """The ops that the outputs or an effect depend on."""
        found = {x.op for x in outputs if self.static(x) is None}
        for op in reversed(self.ops):
            if op in found or graphs.has_effects(op):
                found.update([op, *(x.op for x in self.reads(op)), *self.waits_for(op)])
        return [op for op in self.ops if op in found]


class Partition:
    """`regions` are in an order in which they can run. `left` has the other ops that matter."""

    def __init__(self, survey: Survey, ops: Sequence[tf.Operation]) -> None:
        self._survey, self._ops = survey, ops
        effects = graphs.order_of_effects(ops)
        self._before = {
            op: [*(x.op for x in survey.reads(op)), *survey.waits_for(op), *effects[op]]
            for op in ops
        }
        self._after: dict[tf.Operation, list[tf.Operation]] = {op: [] for op in ops}
        self._stage: dict[tf.Operation, int] = {}
        for op in ops:
            self._stage[op] = max(
                (self._stage[x] + self._is_cut(x, op) for x in self._before[op]), default=0
            )
            for source in self._before[op]:
                self._after[source].append(op)
        for component in reversed(self._components()):
            self._sink(component)

        self.regions: list[list[tf.Operation]] = []
        self.left = {op: survey.left[op] for op in ops if op in survey.left}
        for region in (chunk for one in self._components() for chunk in self._chunks(one)):
            region = self._without_outer_views(region)
            work = list(map(survey.subject, region))
            if reason := costs.reason_to_leave_region(
                work, self.inputs(region), self._conversions(region)
            ):
                self.left.update(dict.fromkeys(region, Left(reason)))
            else:
                self.regions.append(region)

    def inputs(self, region: Sequence[tf.Operation]) -> list[tf.Tensor]:
        members = set(region)
        found = {x.ref(): x for op in region for x in self._survey.needs[op] if x.op not in members}
        return list(found.values())

    def _conversions(self, region: Sequence[tf.Operation]) -> int:
        """How many ops take its complex tensors apart, or put them together, for TensorFlow."""
        needs = self._survey.needs
        taken = [x for x in self.inputs(region) if x.op not in needs]
        given = (op for op in region if any(user not in needs for user in self._after[op]))
        # One op takes the real part, and another the imaginary one.
        tensors = [*taken, *taken, *(y for op in given for y in op.outputs)]
        return sum(x.dtype.is_complex and x.shape.rank != 0 for x in tensors)

    def stored(self, outputs: Sequence[tf.Tensor]) -> set[tf.Operation]:
        """The ops whose results are in memory even if no gradient of ours asks for them."""
        survey, home = self._survey, {op: i for i, ops in enumerate(self.regions) for op in ops}
        found = {x.op for x in outputs} | {op for op in self._ops if op not in home}
        for op in self._ops:
            pullback = survey.folds.pullbacks.get(op) if op in home else None
            reads = pullback.upstreams.values() if pullback else survey.reads(op)
            found.update(x.op for x in reads if home.get(x.op) != home.get(op))
            if pullback or graphs.has_custom_gradient(op) or costs.has_own_gradient(op):
                found.add(op)
        return found

    def recomputed(
        self, region: list[tf.Operation], stored: set[tf.Operation]
    ) -> list[tf.Operation]:
        """The ops of other regions that lie between the `stored` ones and this."""
        needs, members = self._survey.needs, set(region)

        def sources(op: tf.Operation) -> Iterator[tf.Operation]:
            return (x.op for x in needs[op] if x.op in needs and x.op not in stored)

        found = set(graphs.in_order(region, sources)) - members
        return [op for op in self._ops if op in found] if found else []

    def _is_cut(self, source: tf.Operation, op: tf.Operation) -> bool:
        needs = self._survey.needs
        return source in needs and (op not in needs or op.device != source.device)

    def _components(self) -> list[list[tf.Operation]]:
        """By stage, and each in the order of the graph."""
        label: dict[tf.Operation, tf.Operation] = {}
        found = collections.defaultdict(list)
        for op in (op for op in self._ops if op in self._survey.needs):
            pending = [] if op in label else [op]
            while pending:
                label[member := pending.pop()] = op
                pending += [
                    other
                    for other in self._before[member] + self._after[member]
                    if other not in label
                    and other in self._survey.needs
                    and self._stage[other] == self._stage[op]
                ]
            found[label[op]].append(op)
        return sorted(found.values(), key=lambda component: self._stage[component[0]])

    def _sink(self, component: list[tf.Operation]) -> None:
        """Moves it as late as it may run, if a region there reads it."""
        members = set(component)
        edges = [(op, user) for op in component for user in self._after[op] if user not in members]
        latest = min((self._stage[user] - self._is_cut(op, user) for op, user in edges), default=0)
        if any(user in self._survey.needs and self._stage[user] == latest for _, user in edges):
            self._stage.update(dict.fromkeys(component, latest))

    def _chunks(self, component: list[tf.Operation]) -> Iterator[list[tf.Operation]]:
        """Regions of about equal sizes."""
        growth = _growth(map(self._survey.subject, component))
        size = len(component) / -(-len(component) // (growth * MAX_REGION_OPS))
        max_inputs = min(growth, 4) * MAX_REGION_INPUTS
        chunk: dict[tf.Operation, None] = {}
        inputs: set[object] = set()
        for op in component:
            if len(chunk) >= size or len(inputs) >= max_inputs:
                yield list(chunk)
                chunk, inputs = {}, set()
            chunk[op] = None
            inputs.update(x.ref() for x in self._survey.needs[op] if x.op not in chunk)
        yield list(chunk)

    def _without_outer_views(self, region: list[tf.Operation]) -> list[tf.Operation]:
        """At its edge a view is free in TensorFlow, and a copy or a division in a kernel."""
        members, subject = set(region), self._survey.subject
        for op in reversed(region):
            is_view = subject(op).type in costs.VIEWS and not graphs.has_custom_gradient(op)
            if is_view and members.isdisjoint(self._after[op]):
                members.remove(op)
        for op in region:
            if subject(op).type == "Reshape" and members.isdisjoint(self._before[op]):
                members.discard(op)
        return [op for op in region if op in members]
