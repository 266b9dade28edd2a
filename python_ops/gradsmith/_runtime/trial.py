"""The kernel by which a card shows that it runs each form of schedule (ops_cc/core/trials.h)."""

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

_SHAPES = [[70, 45], [45, 45], [300], [520]]
_ADD, _MULTIPLY, _TANH = map(Elementwise, ["Add", "Multiply", "Tanh"])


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


def trial() -> tuple[bytes, list[list[int]], list[str]]:
    """Its graph, the shapes of its inputs, and the form that each of its outputs stands for."""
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
    return GraphKernel.of(graph).text, _SHAPES, list(forms)
