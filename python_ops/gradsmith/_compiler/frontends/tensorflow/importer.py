"""Turns some of the ops of a TensorFlow graph into one graph of ours."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import folding, ties
from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE, complex_numbers, random
from gradsmith._compiler.frontends.tensorflow.decompositions.arithmetic import is_read_for_its_sign
from gradsmith._compiler.frontends.tensorflow.decompositions.complex_numbers import (
    Complex,
    of_parts,
    parts_of,
)
from gradsmith._compiler.frontends.tensorflow.decompositions.table import OPEN_BOUND, Unsupported
from gradsmith._compiler.frontends.tracing.array_forms import compiled_in
from gradsmith._compiler.frontends.tracing.index_forms import frame
from gradsmith._compiler.frontends.tracing.traced import Length, Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph import autodiff, saving
from gradsmith._compiler.graph.axes import SHORT, Shape, known_lengths
from gradsmith._compiler.graph.ir import DTYPES, Graph, Node
from gradsmith._compiler.graph.primitives.contraction import tie_free
from gradsmith._compiler.graph.primitives.custom import CustomGradient, new_call
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, Stack
from gradsmith._compiler.graph.primitives.pointwise import Cast, StopGradient, rounded
from gradsmith._compiler.schedule.costs import LANES
from gradsmith._tf import graphs
from gradsmith._tf.pullbacks import Pullback

# A constant with more elements than this is an input, unless they are all the same. So is
# one with an axis that fills a vector, which listing its elements would unroll.
_MAX_LITERAL = 16


@dataclasses.dataclass
class Folds:
    """What has been folded in a graph so far."""

    # Whether it is for `accelerate`, and not for a kernel, which must hold all and store little.
    weighs_costs: bool = True
    # By a tensor's `ref()`.
    static: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)
    # The ops whose results hold run-time lengths, which each importer folds in its own terms.
    on_lengths: set[tf.Operation] = dataclasses.field(default_factory=set)
    # The gradients that we derive ourselves, by the op that hands on TensorFlow's.
    pullbacks: dict[tf.Operation, Pullback] = dataclasses.field(default_factory=dict)


class Importer:
    """Any tensor that it needs, and that none of its ops has given, becomes an input.

    A complex one becomes two, and so does a complex output.
    For a loop or a choice, `shape_of` tells which unknown lengths of such tensors are surely equal.
    """

    def __init__(
        self,
        folds: Folds,
        without_gradient: frozenset[tf.Operation] = frozenset(),
        shape_of: Callable[[tf.Tensor], Shape] | None = None,
        fixes_lengths: bool = False,
    ) -> None:
        self._shape_of, self._fixes_lengths = shape_of, fixes_lengths
        self.tracer = Tracer("float32", guessed=False)
        self.tracer.stores_products = folds.weighs_costs
        self.inputs: list[tf.Tensor] = []
        self._folds, self._without_gradient = folds, without_gradient
        self._values: dict[Any, Any] = {}
        self._lifted: dict[Any, Traced] = {}
        # For an input of a graph that is read in place, the tensor that it is given.
        self._aliases: dict[Any, tf.Tensor] = {}
        # In the graph of a custom gradient, the tensor that each captured one stands for.
        self._captured: dict[Any, tf.Tensor] = {}

    def graph(self, outputs: Iterable[tf.Tensor]) -> Graph:
        with self.tracer.active():
            nodes = [x.node for tensor in outputs for x in parts_of(self.lift(tensor), tensor)]
        graph = self.tracer.graph
        graph.outputs = nodes
        graph.saved = saving.worth_saving(graph, with_pairs=True)
        return graph

    def run(self, op: tf.Operation) -> list[Any]:
        """The op's results, folded or traced. Raises Unsupported."""
        try:
            with self.tracer.active():
                results = self._results(op)
                if ties.is_tie_free(op) and isinstance(results[0], Traced):
                    results = [Traced(self.tracer, tie_free(results[0].node))]
        except (TypeError, ValueError, ArithmeticError, IndexError, tf.errors.OpError) as error:
            raise Unsupported(f"cannot be compiled here ({error})") from None
        self._values.update(zip((y.ref() for y in op.outputs), results, strict=True))
        return results

    def fold(self, op: tf.Operation) -> None:
        """Runs it, and notes its results in the folds if they are constants."""
        if all(map(folding.is_static, results := self.run(op))):
            self._folds.static.update(zip((y.ref() for y in op.outputs), results, strict=True))

    def bind(self, tensor: tf.Tensor, value: Traced) -> None:
        self._values[tensor.ref()] = value

    def alias(self, tensor: tf.Tensor, given: tf.Tensor) -> None:
        self._aliases[tensor.ref()] = given

    def original(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor that an input of a graph stands for, or else itself."""
        tensor = self._captured.get(tensor.ref(), tensor)
        while tensor.ref() in self._aliases:
            tensor = self._aliases[tensor.ref()]
        return tensor

    def value(self, tensor: tf.Tensor) -> Any:
        tensor = self.original(tensor)
        if (key := tensor.ref()) in self._folds.static:
            return self._folds.static[key]
        if (
            key not in self._values
            and self._folds.on_lengths
            and tensor.op in self._folds.on_lengths
        ):
            self.run(tensor.op)
        return self._values[key] if key in self._values else self.input(tensor)

    def lift(self, tensor: tf.Tensor) -> Traced:
        tensor = self.original(tensor)
        if isinstance(value := self.value(tensor), Traced):
            return value
        if not isinstance(value, np.ndarray):
            raise Unsupported("has axes that are only known at run time")
        _check_type(tensor)
        is_large = value.size > _MAX_LITERAL or max(value.shape, default=0) >= LANES
        if is_large and not _is_uniform(value) and tensor.ref() in self._folds.static:
            return self.input(tensor)
        dtype = tensor.dtype.real_dtype.name
        if tensor.dtype.is_complex:
            return Complex(*(self._literal(x, dtype) for x in (value.real, value.imag))).pairs
        return self._literal(value, dtype)

    def _literal(self, value: np.ndarray, dtype: str) -> Traced:
        t = self.tracer
        if not _is_uniform(value):
            return _listed(t, value.tolist(), dtype)
        element = t.constant(value.flat[0] if value.size else 0, dtype)
        return t.add(BroadcastLike(), element, frame(t, self._with_axes(list(value.shape))))

    def input(self, tensor: tf.Tensor) -> Traced:
        if (key := tensor.ref()) not in self._lifted:
            _check_type(tensor)
            if key in self._folds.static:
                tensor.set_shape(self._folds.static[key].shape)
            if tensor.shape.rank is None:
                raise Unsupported("reads a tensor whose rank is not known")
            x = self._new_input(tensor)
            if tensor.dtype.is_complex:
                imag = self._new_input(tensor)
                for own, other in zip(imag.node.shape, x.node.shape, strict=True):
                    own.symbol = other.symbol
                x = Complex(x, imag).pairs
            self.inputs.append(tensor)
            self._lifted[key] = x
        return self._lifted[key]

    def _new_input(self, tensor: tf.Tensor) -> Traced:
        lengths = tensor.shape.as_list()
        dtype = tensor.dtype.real_dtype
        x = Traced(
            self.tracer, self.tracer.graph.input(dtype.name, lengths, lengths[-1:] == [None])
        )
        if self._shape_of and not tensor.shape.is_fully_defined():
            for own, other in zip(x.node.shape, self._shape_of(tensor), strict=True):
                own.symbol = other.symbol
        # A loop would run its lanes along a batch of one.
        if self._shape_of and x.ndim > 1 and lengths[0] == 1:
            x = compiled_in(x, 0)
        # Small matrices at its end are compiled in, as a short last axis is.
        for axis in range(1, x.ndim - 1):
            item = tensor.shape[axis:]
            if tensor.shape[axis] == 1 or (
                item.is_fully_defined() and item.num_elements() <= 2 * SHORT
            ):
                x = compiled_in(x, axis)
        for axis in range(x.ndim) if self._fixes_lengths else ():
            x = x if lengths[axis] is None else compiled_in(x, axis)
        if dtype.is_floating and self._without_gradient and tensor.op in self._without_gradient:
            x = self.tracer.add(StopGradient(), x)
        return x

    def _results(self, op: tf.Operation) -> list[Any]:
        if graphs.has_custom_gradient(op):
            return self._with_custom_gradient(op)
        if pullback := self._folds.pullbacks.get(op):
            return [self._pulled_back(pullback)]
        if op.type in folding.READ_SHAPES:
            return folding.read_shapes(op, self.lift)
        if op.type == "Const":
            return [_constant(op)]
        if op.type not in TABLE and op.type not in folding.ON_SHAPES:
            raise Unsupported("has no form in Gradsmith")
        if op.type == "Bitcast" and not is_read_for_its_sign(op):
            raise Unsupported("is compiled for the sign of a real number only")
        if op.type in TABLE:
            _require_defaults(op, TABLE[op.type].attributes)
            if {"bits", "seed"} & set(TABLE[op.type].forms):
                return self._decompose(op, (), {})
        values = list(map(self.value, op.inputs))
        is_static = all(map(folding.is_static, values))
        if is_static and (
            op.type in folding.ON_SHAPES or all(folding.is_small(y.shape) for y in op.outputs)
        ):
            return graphs.evaluate(op, values)
        are_folded = not is_static and all(isinstance(value, np.ndarray) for value in values)
        if are_folded and (folded := folding.fold_lengths(op, values)) is not None:
            return folded
        results = self._decompose(op, values, {})
        if is_static and all(
            folding.is_small(tf.TensorShape(known_lengths(y.node.shape))) for y in results
        ):
            return graphs.evaluate(op, values)
        return results

    def _pulled_back(self, pullback: Pullback) -> Traced:
        op, t = pullback.op, self.tracer
        values = list(map(self.value, op.inputs))
        source = op.inputs[pullback.position]
        parts = parts_of(self.lift(source), source)
        seeds = [
            part.node
            for i, d in pullback.upstreams.items()
            for part in parts_of(self.lift(d), op.outputs[i])
        ]

        def by_part(k: int) -> Traced:
            def results(x: Node) -> list[Node]:
                given = {pullback.position: of_parts([*parts[:k], Traced(t, x), *parts[k + 1 :]])}
                found = self._decompose(op, values, given)
                return [
                    y.node for i in pullback.upstreams for y in parts_of(found[i], op.outputs[i])
                ]

            found = autodiff.partial_gradient(results, parts[k].node, dict(enumerate(seeds)))
            return Traced(t, rounded(found))

        return of_parts(list(map(by_part, range(len(parts)))))

    def _decompose(
        self, op: tf.Operation, values: Sequence[Any], given: dict[int, Traced]
    ) -> list[Traced]:
        """The values that are `given` by their positions take the place of the op's inputs."""
        if op.type not in TABLE:
            raise Unsupported("depends on values that are only known at run time")
        if not complex_numbers.is_for_reals_too(op):
            return self._by_table(op, values, given)
        return complex_numbers.decomposed(
            op,
            lambda i: given[i] if i in given else self.lift(op.inputs[i]),
            lambda parts: self._by_table(op, values, given | parts),
        )

    def decomposed(self, op: tf.Operation, first: Traced) -> list[Traced]:
        """What the table makes of an op with this for its first input, which may be of any type."""
        _require_defaults(op, TABLE[op.type].attributes)
        return self._entry_for(op, lambda i, form: self.in_form(op.inputs[i], form) if i else first)

    def _entry_for(self, op: tf.Operation, argument: Callable[..., Any]) -> list[Traced]:
        entry, arguments = TABLE[op.type], []
        for i, positions in enumerate(graphs.input_positions(op)):
            form = entry.forms[i] if i < len(entry.forms) else "traced"
            is_list = isinstance(positions, list)
            arguments.append(
                [argument(k, form) for k in positions] if is_list else argument(positions, form)
            )
        attributes = {name: op.get_attr(name) for name in entry.attributes}
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        results = tf.nest.flatten(entry.function(*arguments, **attributes))
        return [Traced(self.tracer, rounded(x.node)) for x in results]

    def _by_table(
        self, op: tf.Operation, values: Sequence[Any], given: dict[int, Traced]
    ) -> list[Traced]:
        def argument(i: int, form: str) -> Any:
            return given[i] if i in given else self.in_form(op.inputs[i], form)

        # A reshape does not mind whether the sum before it has kept its axes.
        if (
            op.type == "Sum"
            and isinstance(values[1], folding.BroadcastAxes)
            and all(user.type == "Reshape" for user in op.outputs[0].consumers())
        ):
            return [values[1].sum(argument(0, "traced"))]
        for y in op.outputs:
            _check_type(y)
        results = self._entry_for(op, argument)
        if [x.dtype for x in results] != [y.dtype.real_dtype for y in op.outputs]:
            raise Unsupported("changes the type of its inputs")
        return results

    def _seed(self, tensor: tf.Tensor) -> Traced:
        tensor = self.original(tensor)
        if not tf.is_symbolic_tensor(tensor) or tensor.op.type != "StatelessRandomGetKeyCounter":
            raise Unsupported("has a key or a counter that comes from no seed")
        return self.lift(*tensor.op.inputs)

    def _bits(self, tensor: tf.Tensor) -> Traced:
        """Kernels have no uint64, so a key or a counter is taken from what it was made of."""
        tensor = self.original(tensor)
        op = tensor.op if tf.is_symbolic_tensor(tensor) else None
        if op and op.type == "StatelessRandomGetKeyCounter":
            return random.key_and_counter(self.lift(*op.inputs))[tensor.value_index]
        if op and op.type == "Bitcast" and op.inputs[0].dtype == tf.int64:
            return self.lift(*op.inputs)
        if op and op.type == "Cast" and op.inputs[0].dtype in (tf.int32, tf.int64):
            return self.tracer.add(Cast("int64"), self.lift(*op.inputs))
        raise Unsupported("has a key or a counter that comes from no seed or generator")

    def in_form(self, tensor: tf.Tensor, form: str) -> Any:
        """As an entry of the table asks for it."""
        if form in ("bits", "seed"):
            return self._bits(tensor) if form == "bits" else self._seed(tensor)
        value = self.value(tensor)
        if form == "number":
            return (
                value.item() if folding.is_static(value) and not value.ndim else self.lift(tensor)
            )
        if form == "traced" or (form == "folded" and not isinstance(value, np.ndarray)):
            return self.lift(tensor)
        if form == "folded":
            return value
        if not isinstance(value, np.ndarray) or (form == "ints" and not folding.is_static(value)):
            raise Unsupported(OPEN_BOUND)
        return value.tolist() if form == "ints" else self._with_axes(value.tolist())

    def _with_axes(self, lengths: Any) -> Any:
        """A long length is taken from an input that has it, so that it is not compiled in."""
        inputs = [Traced(self.tracer, node) for node in self.tracer.graph.inputs]
        axes = {axis.length: (x, i) for x in inputs for i, axis in enumerate(x.node.shape)}

        def shared(length: Any) -> Any:
            is_shared = isinstance(length, int) and length > SHORT and length in axes
            return Length.of(*axes[length]) if is_shared else length

        return tf.nest.map_structure(shared, lengths)

    def _with_custom_gradient(self, op: tf.Operation) -> list[Traced]:
        """`tf.custom_gradient` ends in one IdentityN, of the results and then of the arguments."""
        if op.type != "IdentityN" or self._captured:
            raise Unsupported("has a gradient of its own")
        backward = graphs.trace_gradient(op)
        if backward is None or len(backward.upstreams) != 1 or complex_numbers.has_any(op.inputs):
            raise Unsupported("is a custom gradient of other than one real result")
        ((position, placeholder),) = backward.upstreams.items()
        t, results = self.tracer, list(map(self.lift, op.inputs))
        arguments = [results[i] for i in backward.gradients]
        upstream = Traced(t, new_call(*map(t.own, [results[position], *arguments])))
        self._values[placeholder.ref()] = upstream
        self._captured = {placeholder.ref(): placeholder, **backward.captured}
        try:
            for step in backward.ops:
                try:
                    self.run(step)
                except Unsupported as reason:
                    raise Unsupported(f"is a custom gradient, whose {step.type} {reason}") from None
            gradients = list(map(self.lift, backward.gradients.values()))
        finally:
            self._captured = {}
        pairs = (one for pair in zip(arguments, gradients, strict=True) for one in pair)
        results[position] = t.add(CustomGradient(), results[position], upstream, *pairs)
        return results


def _require_defaults(op: tf.Operation, read: Sequence[str]) -> None:
    """An attribute that the table does not read may give the op another meaning."""
    for name, value in graphs.attributes_off_default(op).items():
        if name not in read:
            raise Unsupported(f"has {name}={value!r:.40}, and is compiled for the default only")


def _check_type(tensor: tf.Tensor) -> None:
    if tensor.dtype.real_dtype.name not in DTYPES:
        raise Unsupported(f"meets the type {tensor.dtype.name}, which kernels lack")


def _constant(op: tf.Operation) -> np.ndarray:
    _check_type(tensor := op.outputs[0])
    if not folding.is_small(tensor.shape):
        raise Unsupported("is a large constant")
    return np.asarray(tf.make_ndarray(op.get_attr("value")))


def _is_uniform(value: np.ndarray) -> bool:
    if not (folding.is_static(value) and value.ndim):
        return False
    return value.tobytes() == value.ravel()[:1].tobytes() * value.size


def _listed(t: Tracer, value: Any, dtype: str) -> Traced:
    if isinstance(value, list):
        return t.add(Stack(0), *(_listed(t, item, dtype) for item in value))
    return t.lift(value, dtype)
