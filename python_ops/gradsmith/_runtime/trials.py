"""The kernels by which a card shows that it runs each form of work (ops_cc/core/trials.h)."""

from typing import NamedTuple

from gradsmith._compiler import formats
from gradsmith._compiler.graph import whiles
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.control import At, Final, Scan, State, new_step
from gradsmith._compiler.graph.primitives.indexing import ScatterAdd
from gradsmith._compiler.graph.primitives.movement import ALL, Index
from gradsmith._compiler.graph.primitives.pointwise import Cast, Elementwise
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.reductions import ReduceMax, ReduceSum
from gradsmith._compiler.graph.primitives.sources import Iota, scalar_like
from gradsmith._compiler.kernels import GraphKernel
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import (
    BUILT_IN,
    THREAD,
    THREADS,
    Variable,
    apply,
    cast,
    constant,
)
from gradsmith._compiler.loops.operators import FLOAT, INT, LONG
from gradsmith._compiler.loops.statements import (
    Accumulate,
    Array,
    Assign,
    Barrier,
    Load,
    Program,
    Shuffle,
    Store,
    counting,
)

_SHAPES = [[70, 45], [45, 45], [300], [520]]
_BLOCKS, _BLOCK = 5, 96
_ADD, _MULTIPLY, _TANH = map(Elementwise, ["Add", "Multiply", "Tanh"])


class Trial(NamedTuple):
    text: bytes
    shapes: list[list[int]]
    # What each output stands for.
    forms: list[str]
    # By input: the sizes of a launch.
    sizes: dict[int, list[int]]


def _folded(rows: Node, start: Node, weights: Node | None = None) -> Node:
    step = new_step(rows.graph, rows)
    state = State(0)(step, start)
    mixed = MatrixProduct(False, False)(state, weights) if weights else _TANH(state)
    after = _TANH(_ADD(_MULTIPLY(mixed, scalar_like(mixed, 0.125)), At()(rows, step)))
    return Final(0)(Scan(1)(step, state, after))


def _halved_until_small(x: Node) -> Node:
    step = new_step(x.graph, None)
    (state,) = whiles.new_states(step, [x])
    is_large = Elementwise("Greater")(state, scalar_like(x, 0.1))
    first = len(x.graph.nodes)
    draft, _ = whiles.Draft.of(
        step, {state: _MULTIPLY(state, scalar_like(x, 0.5))}, is_large, first
    )
    return whiles.finals_of(draft)[0]


def of_nests() -> list[Trial]:
    graph = Graph()
    x, weights, u, v = (graph.input("float32", shape) for shape in _SHAPES)
    pairs = _TANH(_MULTIPLY(Index((ALL, None))(u), v))
    places = Cast("int64")(_MULTIPLY(Elementwise("Abs")(v), scalar_like(v, 16)))
    forms = {
        "elementwise formulas": _TANH(_MULTIPLY(x, x)),
        "reductions of rows": ReduceMax((1,))(_TANH(x)),
        "reductions of columns": ReduceSum((0,))(_TANH(x)),
        "sums over pairs": ReduceSum((1,))(pairs),
        "scattered sums": ScatterAdd(0, 0, drop=False)(v, places, Iota(0)(u)),
        "loops of independent items": _folded(x, ReduceSum((0,))(weights)),
        "products in loops": _folded(weights, x, weights),
        "loops that end by a condition": _halved_until_small(u),
    }
    graph.outputs = list(forms.values())
    return [Trial(GraphKernel.of(graph).text, _SHAPES, list(forms), {})]


def of_launches() -> list[Trial]:
    """A value, and its gradient, which has a check for races and a tape."""
    x, exchanged, shared, summed, looped = parameters = [
        Array(name, FLOAT, "global") for name in ("x", "exchanged", "shared", "summed", "looped")
    ]
    tile, turn = Array("tile", FLOAT, "shared", _BLOCK), Variable("turn", LONG)
    own, other = Variable("own", FLOAT), Variable("other", FLOAT)
    first = apply("multiply", cast(BUILT_IN["blockIdx"][0], LONG), THREADS)
    i, few = apply("add", first, THREAD), apply("remainder", THREAD, constant(5, LONG))
    mirrored = apply("subtract", constant(_BLOCK - 1, LONG), THREAD)
    body = [
        Load(own, x, i, ""),
        Shuffle(other, own, constant(3, INT)),
        Store(exchanged, i, apply("multiply", own, other), ""),
        Store(tile, mirrored, own, ""),
        Barrier(),
        Load(other, tile, THREAD, ""),
        Store(shared, i, apply("multiply", own, other), ""),
        Accumulate(summed, few, own, ""),
        *counting(turn, few, [Assign(own, apply("sin", apply("add", own, other)))]),
        Store(looped, i, own, ""),
    ]
    value = Call(Program(parameters, body), [False, True, True] * 2, [1, 2, 3, 4], (), False, True)
    arrays, sizes = [[_BLOCKS * _BLOCK]], {len(parameters): [_BLOCKS, 1, 1, _BLOCK, 1, 1, 0]}
    shapes, forms = [*arrays * 5, [7]], ["shuffles", "shared memory", "atomics", "uneven loops"]
    gradient = value.gradient([0], range(4))
    return [
        Trial(formats.write_loops(value), shapes, forms, sizes),
        Trial(formats.write_loops(gradient), shapes + arrays * 4, ["derived gradients"], sizes),
    ]
