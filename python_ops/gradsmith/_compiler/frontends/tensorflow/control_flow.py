"""Turns TensorFlow's While and If into kernels, which regions then take in as any other op."""

import contextlib
import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import (
    assertions,
    costs,
    lengths,
    list_tables,
    sparsity,
)
from gradsmith._compiler.frontends.tensorflow.bodies import Inliner, inlining
from gradsmith._compiler.frontends.tensorflow.decompositions.moving_slices import MovingSlice
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported
from gradsmith._compiler.frontends.tensorflow.draws import Draws
from gradsmith._compiler.frontends.tensorflow.list_states import ListStates
from gradsmith._compiler.frontends.tensorflow.partition import Left
from gradsmith._compiler.frontends.tensorflow.rewriting import Plan
from gradsmith._compiler.frontends.tensorflow.tensor_lists import Write, written_lists
from gradsmith._compiler.graph import edits, saving, whiles
from gradsmith._compiler.graph.branches import branch
from gradsmith._compiler.graph.guards import made_since
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.control import (
    State,
    body_of,
    counts_of_steps,
    new_step,
)
from gradsmith._compiler.graph.primitives.custom import has_first_order_only
from gradsmith._compiler.graph.primitives.pointwise import (
    And,
    Cast,
    Elementwise,
    EnsureShape,
    Not,
    Where,
)
from gradsmith._compiler.graph.primitives.sources import Constant, Length
from gradsmith._compiler.kernels import GraphKernel
from gradsmith._compiler.schedule.costs import COPIED_IN_A_STEP, MAX_CHOSEN_STATE, STEPS
from gradsmith._compiler.schedule.space import MAX_LENGTHS
from gradsmith._tf import control_flow, execution, graphs, kernel_op
from gradsmith._tf.complex_tensors import as_pairs, from_pairs
from gradsmith._tf.control_flow import Function, Refusal, UsualCase
from gradsmith._tf.fallback import Net
from gradsmith._tf.patches import setting

# Each takes one of a kernel's lengths.
_MAX_JUMPS = MAX_LENGTHS // 2
_FOR_OTHER_LENGTHS = Left("picks a kernel if unknown lengths are equal, and TensorFlow's op if not")
_FOR_RARE_CASES = Left("has TensorFlow take a compiled loop again in a rare case")
_FOR_THE_LOOP_AROUND = Left("edits a part of what the loop around it holds, and would copy that")


@dataclasses.dataclass
class _Trace:
    # In a `gs.kernel` there is none, and nothing can be left to TensorFlow.
    net: Net | None
    prover: lengths.Prover


_TRACE: contextvars.ContextVar[_Trace] = contextvars.ContextVar("trace")


def _run(
    inliner: Inliner,
    outputs: Sequence[Node],
    label: str,
    stock: Callable[[], list[tf.Tensor]],
    has_held: Node | None,
    steps: Node | None = None,
) -> list[tf.Tensor]:
    """The outputs, from a kernel. `stock` gives them for lengths that the kernel may not take.

    The last ones are for the inliner's variables, and are assigned. `has_held` is for its
    assertions if it has any, and `steps` is for its draws if it is a loop that is counted.
    """
    graph, net, variables = inliner.graph, _TRACE.get().net, inliner.variables
    if not all(map(graph.can_return, outputs)):
        raise Unsupported("has a result whose length depends on values")
    if net and has_first_order_only(graph.needed(outputs)):
        raise Refusal(Left("holds a custom gradient that may not be linear"))
    if net and len(counts_of_steps(outputs)) > _MAX_JUMPS:
        raise Refusal(Left(f"holds over {_MAX_JUMPS} loops and branches of run-time lengths", True))
    test = net and lengths.doubts(graph)
    if inliner.draws:
        if test and inliner.draws.have_seeds:
            raise Refusal(Left("has a draw with a seed, and lengths that may differ"))
        if inliner.speculates and inliner.draws.have_seeds:
            raise Refusal(Left("has a draw with a seed, and a branch that no kernel can hold"))
        inliner.draws.reserve(inliner.inputs, steps)
    graph.outputs = [*outputs, *filter(None, [has_held])]
    graph.saved = saving.worth_saving(graph)
    kernel, inputs = GraphKernel.of(graph), inliner.inputs()

    def run() -> list[tf.Tensor]:
        results = kernel_op.run(net.cover(kernel) if net else kernel, inputs, label)
        for y in filter(tf.is_symbolic_tensor, results[:1]):
            control_flow.note_originals(y.op, inliner.operations())
        return results

    def in_stock_ops() -> list[tf.Tensor]:
        return [*map(as_pairs, stock()), *variables.read(), *[tf.constant(True)] * bool(has_held)]

    if test:
        usual = UsualCase(kernel, inputs)
        results = control_flow.either(test(inputs), run, in_stock_ops, usual, _FOR_OTHER_LENGTHS)
    else:
        results = run()
    if inliner.speculates:
        results = control_flow.either(
            results[-1], results.copy, in_stock_ops, None, _FOR_RARE_CASES
        )[:-1]
    elif has_held:
        results = assertions.if_they_have_held(results[-1], results[:-1], stock)
    return variables.assign(results)


def _left_to_the_loop_around(
    inliner: Inliner, outputs: Sequence[Node], asserts: bool, changed: Sequence[int] = ()
) -> Refusal:
    """The op stays, and has a kernel ready in case that loop becomes one."""
    graph, draws, refusal = inliner.graph, inliner.draws, Refusal(_FOR_THE_LOOP_AROUND)
    has_effects = asserts or inliner.variables.initials or (draws and not draws.are_none)
    if not has_effects and not lengths.doubts(graph) and all(map(graph.can_return, outputs)):
        graph.outputs = list(outputs)
        refusal.usual = UsualCase(GraphKernel.of(graph), inliner.inputs(), changed=changed)
    return refusal


def _may_take_effects() -> bool:
    """XLA draws other numbers, and drops assertions."""
    return bool(_TRACE.get().net) and not graphs.is_under_xla(tf.compat.v1.get_default_graph())


def _has_held(step: Node, slot: int) -> Node:
    return State(slot)(step, step.graph.add(Constant("bool", 1)))


def _with_assertions(draft: whiles.Draft, holds: Node) -> whiles.Draft:
    """With a last state for whether they have held."""
    has_held = _has_held(draft.step, len(draft.nexts))
    condition = draft.condition if whiles.Counted.of(draft) else And()(draft.condition, has_held)
    return whiles.Draft(draft.step, draft.nexts | {has_held: And()(has_held, holds)}, condition)


def _counted_ahead(inliner: Inliner, draft: whiles.Draft) -> whiles.Draft | None:
    """The same loop, once another kernel has counted its steps. Its condition is then asserted.

    A kernel cannot return a length that it has worked out itself.
    """
    graph, net, draws = inliner.graph, _TRACE.get().net, inliner.draws
    if not (net and draws) or draws.have_seeds or lengths.doubts(graph):
        return None
    counter = next(iter(draft.nexts))
    draws.reserve(inliner.inputs, None)
    graph.outputs = whiles.finals_of(draft)[:1]
    (count,) = kernel_op.run(net.cover(GraphKernel.of(graph)), inliner.inputs(), costs.LOOP)
    control_flow.note_refusal((positions := tf.range(count)).op, Left("tells a kernel its steps"))
    steps = Length(0)(inliner.node(positions))
    inliner.speculates = True
    goes_on = Elementwise("Less")(Cast("int64")(counter), steps)
    return _with_assertions(dataclasses.replace(draft, condition=goes_on), draft.condition)


def _require_scalar(condition: tf.Tensor) -> None:
    if condition.shape.rank != 0 or condition.dtype != tf.bool:
        raise Refusal(Left("has a condition that may not be one boolean", is_lack=True))


def _require_steady(state: Node, after: Node) -> None:
    """A length that a step works out anew is not worth a test: it is there to change."""
    for a, b in zip(state.shape, after.shape, strict=False):
        if not a.is_surely(b) and any(b is relation.result for relation in after.graph.relations):
            raise Unsupported("has a state whose shape may vary")


def _writes(inliner: Inliner, body: Function, lists: Sequence[int]) -> list[Write]:
    """One for each of these inputs."""
    writes = [inliner.writes.get(body.graph.inputs[i].ref()) for i in lists]
    handed_on = [graphs.before_identities(body.graph.outputs[i]).op for i in lists]
    if [x and x.op for x in writes] != handed_on:
        raise Unsupported("hands on a TensorArray other than by writing to it")
    return list(filter(None, writes))


def _drafted(
    inliner: Inliner, cond: Function, body: Function, tensors: list[int], lists: list[int]
) -> tuple[whiles.Draft, list[Write], bool]:
    """The loop whose inputs with these numbers change, its writes, and whether it has assertions.

    Its states are those tensors, the inliner's variables, and any that lists and assertions need.
    """
    step, variables, after = new_step(inliner.graph, None), inliner.variables, body.graph.outputs
    initials = [inliner.outer_node(body.arguments[i]) for i in tensors]
    slots = whiles.new_states(step, [*initials, *variables.initials])
    states, held = dict(zip(tensors, slots, strict=False)), slots[len(tensors) :]
    variables.values, more_slots = held, itertools.count(len(slots))
    asked = [ListStates(body, i, step, more_slots, inliner.outer_node) for i in lists]
    inliner.list_answers = {op: x for one in asked for op, x in one.answers.items()}
    inliner.inline(cond, states, cond.graph.outputs)
    if variables.values != held:
        raise Unsupported("assigns a variable in its condition")
    condition, first = inliner.node(*cond.graph.outputs), len(inliner.graph.nodes)
    inliner.draws = Draws(inliner.importer, slots[0]) if _may_take_effects() else None
    inliner.inline(body, states, [after[i] for i in sorted(tensors + lists)])

    nexts = {state: inliner.node(after[i]) for i, state in states.items()}
    nexts.update(zip(held, variables.values, strict=True))
    writes = _writes(inliner, body, lists)
    for write, one in zip(writes, asked, strict=True):
        write.is_read_back = bool(one.latest)
        nexts.update(one.nexts(write.value))
    for state, value in nexts.items():
        _require_steady(state, value)
    results = [*nexts.values(), *(x.value for x in writes)]
    results, asserted = inliner.with_assertions(results, first, _has_held(step, len(nexts)))
    emitted = [*results[len(nexts) :], *filter(None, [asserted])]
    nexts = dict(zip(nexts, results, strict=False))
    draft, emitted = whiles.Draft.of(step, nexts, condition, first, emitted)
    for write, value in zip(writes, emitted, strict=False):
        write.value = value
    if asserted:
        return _with_assertions(draft, emitted[-1]), writes, True
    if writes and not whiles.Counted.of(draft) and (ahead := _counted_ahead(inliner, draft)):
        return ahead, writes, True
    return draft, writes, False


def _require_edited(draft: whiles.Draft, tables: Sequence[Node]) -> None:
    found = edits.versions(body_of(draft.step, draft.nexts.values()))
    for table in (x for x in tables if draft.nexts[x] not in found):
        if math.prod(axis.known or math.inf for axis in table.shape) > COPIED_IN_A_STEP:
            raise Refusal(Left("would have a kernel copy a large TensorArray in each step"))


def _loop(cond: Function, body: Function, stock: Callable[[], Any]) -> list[tf.Tensor]:
    """Its lists are rows that the steps emit in order, or else tables."""
    _require_scalar(*cond.graph.outputs)
    try:
        return _compiled_loop(cond, body, body.arguments, stock)
    except Refusal as refusal:
        if not (refusal.args[0].is_lack and any(x.dtype == tf.variant for x in body.arguments)):
            raise
        try:
            cond, with_tables = list_tables.with_tables(cond, body)
        except (Unsupported, ValueError):
            raise refusal from None
    return _compiled_loop(cond, with_tables, body.arguments, stock)


def _compiled_loop(
    cond: Function, body: Function, given: Sequence[tf.Tensor], stock: Callable[[], Any]
) -> list[tf.Tensor]:
    before, after = body.graph.inputs, body.graph.outputs
    changing = [i for i, x in enumerate(before) if graphs.before_identities(after[i]) is not x]
    tensors = [i for i in changing if body.arguments[i].dtype != tf.variant]
    tables = [i for i in tensors if given[i].dtype == tf.variant]
    lists = [i for i in changing if i not in tensors]
    with inlining(_TRACE.get().prover, in_loop=True) as inliner:
        variables = inliner.hold_variables_of(*[cond, body] * bool(_TRACE.get().net))
        slices = inliner.importer.tracer.moving_slices = list[MovingSlice]()
        draft, writes, asserts = _drafted(inliner, cond, body, tensors, lists)
        _require_edited(
            draft, [x for i, x in zip(tensors, draft.nexts, strict=False) if i in tables]
        )
        counted = whiles.Counted.of(draft)
        for moving in slices:
            moving.require_inside(counted)
        known_steps = counted.count.value if counted else None
        variables.require_worth_copying(STEPS if known_steps is None else known_steps)
        if lists:
            outer_lists = [body.arguments[i] for i in lists]
            finals, rows = written_lists(draft, writes, outer_lists, inliner.outer_node)
        else:
            finals, rows = whiles.finals_of(draft), []
        # The first is a counter of TensorFlow's own, which nothing reads.
        changed = [*tensors[1:], *lists]
        likes = [*(body.arguments[i] for i in tensors[1:]), *(x.op.inputs[2] for x in writes)]
        assigned = finals[len(tensors) :][: len(variables.initials)]
        nodes = [*finals[1 : len(tensors)], *rows, *assigned]
        pairs = zip(given, body.arguments, strict=True)
        if any(x is not y and list_tables.is_borrowed(x) for x, y in pairs):
            raise _left_to_the_loop_around(inliner, nodes, asserts, changed)

        def in_stock_ops() -> list[tf.Tensor]:
            found = stock()
            return [
                control_flow.stacked(found[i], like.dtype, x.rank - like.dtype.is_complex)
                if given[i].dtype == tf.variant
                else found[i]
                for i, like, x in zip(changed, likes, nodes, strict=False)
            ]

        has_held = finals[-1] if asserts else None
        steps = counted.count.node(inliner.graph) if counted else None
        results = _run(inliner, nodes, costs.LOOP, in_stock_ops, has_held, steps)
    if variables.initials:
        execution.note_a_loop_that_assigns()
    outputs = list(given)
    for i, result in zip(changed, map(from_pairs, results, likes), strict=True):
        outputs[i] = control_flow.list_of(result) if given[i].dtype == tf.variant else result
    return outputs


def _has_sparse_gradient(branches: Sequence[Function]) -> bool:
    kinds: dict[object, bool] = {}
    for one in branches:
        found = sparsity.gradient_kinds(one.graph.get_operations(), one.graph.outputs)
        for inner, outer in zip(one.graph.inputs, one.arguments, strict=True):
            if inner.ref() in found:
                kinds[outer.ref()] = found[inner.ref()] and kinds.get(outer.ref(), True)
    return any(kinds.values())


def _choice(
    predicate: tf.Tensor, yes: Function, no: Function, stock: Callable[[], Any]
) -> list[tf.Tensor]:
    _require_scalar(predicate)
    trace, in_loop = _TRACE.get(), control_flow.is_in_loop(yes.graph)
    # Outside a loop, TensorFlow's If costs little, and its branches get kernels of their own.
    may_stay = trace.net and not in_loop
    if may_stay and _has_sparse_gradient([yes, no]):
        raise Refusal(Left("has a sparse gradient"))
    with inlining(trace.prover, in_loop=False) as inliner:
        inliner.importer.tracer.is_in_loop = in_loop
        lists = [x for x in (*yes.arguments, *no.arguments) if x.dtype == tf.variant]
        writes = any(x.dtype == tf.variant for x in yes.graph.outputs)
        if has_tables := in_loop and (writes or any(map(list_tables.is_borrowed, lists))):
            yes, no = list_tables.with_tables(yes, no)
        is_yes, sides = inliner.node(predicate), []
        variables = inliner.hold_variables_of(*[yes, no] * bool(trace.net and in_loop))
        if variables.size > MAX_CHOSEN_STATE:
            raise Refusal(Left("assigns large variables, which a kernel would copy in each step"))
        inliner.draws = Draws(inliner.importer) if in_loop and _may_take_effects() else None
        first, asserts = len(inliner.graph.nodes), False
        true = inliner.graph.add(Constant("bool", 1))
        for one, is_taken in ((yes, is_yes), (no, Not()(is_yes))):
            variables.values = variables.initials
            inliner.inline(one, {}, one.graph.outputs)
            results = [*map(inliner.node, one.graph.outputs), *variables.values]
            results, asserted = inliner.with_assertions(results, first, true)
            results.append(asserted or true)
            asserts |= bool(asserted)
            is_cheap = costs.may_run_in_vain(made_since(first, results), in_loop)
            if may_stay and not is_cheap:
                raise Refusal(Left("has a branch that takes too long to run in vain"))
            sides.append(branch(is_taken, first, results, is_cheap, not variables.initials))
        pairs = zip(*sides, strict=True)
        *outputs, has_held = [Where()(is_yes, EnsureShape()(a, b), b) for a, b in pairs]
        if may_stay and lengths.doubts(inliner.graph):
            raise Refusal(Left("has branches whose lengths may differ"))
        if has_tables or (trace.net and any(map(costs.would_copy, inliner.operations()))):
            raise _left_to_the_loop_around(inliner, outputs, asserts)
        tensors = _run(inliner, outputs, costs.CHOICE, stock, has_held if asserts else None)
        return list(map(from_pairs, tensors, yes.graph.outputs))


def _choice_or_usual_case(
    predicate: tf.Tensor, yes: Function, no: Function, stock: Callable[[], Any]
) -> list[tf.Tensor]:
    """If a branch for NaN is refused, a loop around it may still take the other one in."""
    try:
        return _choice(predicate, yes, no, stock)
    except Refusal as refusal:
        has_effects = any(map(graphs.has_effects, no.graph.get_operations()))
        if (
            control_flow.is_in_loop(no.graph)
            and assertions.tests_for_nan(predicate)
            and not (has_effects or refusal.usual)
        ):
            with inlining(_TRACE.get().prover, in_loop=False) as inliner:
                inliner.inline(no, {}, no.graph.outputs)
                inliner.graph.outputs = list(map(inliner.node, no.graph.outputs))
                refusal.usual = UsualCase(
                    GraphKernel.of(inliner.graph), inliner.inputs(), predicate
                )
        raise


def _leave(why: Left | None, called: Sequence[tf.Graph]) -> Left:
    """The op stays TensorFlow's, and the regions of the graphs that it calls become kernels."""
    why = dataclasses.replace(why or Left("is the gradient of an op that is left"), inside=[])
    net = trace.net if (trace := _TRACE.get(None)) else None
    # The trace of a custom gradient is never run, and with this op in it is not compiled either.
    if not net or graphs.is_tracing_a_gradient():
        return why
    for graph in called:
        with net.catching(), graph.as_default():
            plan = Plan(graph, graph.outputs)
            graph.outputs = plan.apply(net)
            why.inside.append(plan)
    return why


def _over_net(convert: Callable[..., list[tf.Tensor]]) -> Callable[..., list[tf.Tensor]]:
    def converted(*arguments: Any) -> list[tf.Tensor]:
        # Under XLA, a function may be traced in line and not be rewritten.
        if not (trace := _TRACE.get(None)):
            raise Refusal(Left("is left to XLA"))
        try:
            return convert(*arguments)
        except Exception as error:
            if isinstance(error, Refusal) or not trace.net:
                raise
            trace.net.catch(error)
            raise Refusal(Left(f"has met a failure of ours ({error!r:.200})")) from None

    return converted


_replaced = control_flow.replacing(_over_net(_loop), _over_net(_choice_or_usual_case), _leave)


@contextlib.contextmanager
def converted(net: Net | None) -> Iterator[None]:
    with setting(_TRACE, _Trace(net, lengths.Prover())), _replaced():
        yield
