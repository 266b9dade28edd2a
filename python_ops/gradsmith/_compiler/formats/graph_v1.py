"""Each version of the stored graph.

    {"version": 1, "inputs": [[type, rank], ...], "nodes": [[name, operands, attributes], ...],
     "outputs": [...], "saved": [...], "open": [...], "is_region": true}

Values are numbered from 0, the inputs first. The last two fields may be left out.
Each later version adds formulas, or primitives, which name it in `since`.
"""

import json
from collections.abc import Sequence
from typing import Any

from gradsmith._compiler.elementwise import FORMULAS
from gradsmith._compiler.graph.axes import Lengths
from gradsmith._compiler.graph.ir import DTYPES, MAX_RANK, PRIMITIVES, Graph, Input, Node, Primitive
from gradsmith._compiler.graph.primitives.pointwise import Elementwise

VERSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)

# From these versions' names of primitives and attributes to the compiler's, where they differ.
_CURRENT_NAMES = {
    "Best": "ArgTopK",
    "Embed": "IndexAdjoint",
    "Gradient": "ElementwiseGradient",
    "Match": "EnsureShape",
    "Part": "ConcatAdjoint",
    "Positions": "Iota",
    "Rarely": "SparseWhere",
    "Saved": "StraightThrough",
    "Search": "SearchSorted",
    "input": "operand",
    "needs": "min_length",
    "of": "op_type",
}
_STORED_NAMES = {current: stored for stored, current in _CURRENT_NAMES.items()}


def write(graph: Graph) -> bytes:
    nodes = [node for node in graph.needed() if not isinstance(node.primitive, Input)]
    numbers = {node: number for number, node in enumerate([*graph.inputs, *nodes])}

    def entry(node: Node) -> list[Any]:
        name, attributes = node.primitive.name, node.primitive.attributes
        stored = {_STORED_NAMES.get(key, key): value for key, value in attributes.items()}
        return [_STORED_NAMES.get(name, name), [numbers[x] for x in node.operands], stored]

    document = {
        "version": VERSIONS[-1],
        "inputs": [[node.dtype, node.rank] for node in graph.inputs],
        "nodes": list(map(entry, nodes)),
        "outputs": [numbers[node] for node in graph.outputs],
        "saved": [numbers[node] for node in graph.saved],
    }
    if graph.open_inputs:
        document["open"] = [numbers[node] for node in graph.open_inputs]
    if graph.is_region:
        document["is_region"] = True
    return json.dumps(document, separators=(",", ":"), sort_keys=True).encode()


def read(document: Any, shapes: Sequence[Lengths | None] | None) -> Graph:
    graph, inputs = Graph(), document["inputs"]
    shapes = [None] * len(inputs) if shapes is None else shapes
    if len(shapes) != len(inputs):
        raise ValueError(f"the graph takes {len(inputs)} inputs, not {len(shapes)}")
    for i, ((dtype, rank), shape) in enumerate(zip(inputs, shapes, strict=True)):
        if dtype not in DTYPES or rank not in range(MAX_RANK + 1):
            raise ValueError("the graph is damaged (an input has no valid type and rank)")
        if shape is not None and len(shape) != rank:
            raise ValueError(f"an input of shape {tuple(shape)} must have rank {rank}")
        graph.input(dtype, [None] * rank if shape is None else shape, i in document.get("open", ()))

    values = dict(enumerate(graph.inputs))

    def find(numbers: Any) -> list[Node]:
        return [values[number] for number in numbers]

    for name, operands, attributes in document["nodes"]:
        primitive = _primitive(name, attributes)
        if primitive.since > document["version"]:
            raise ValueError(f"the graph is damaged (its version has no {name})")
        values[len(values)] = graph.add(primitive, *find(operands))
    graph.outputs, graph.saved = find(document["outputs"]), find(document["saved"])
    if not all(map(graph.can_return, graph.outputs + graph.saved)):
        raise ValueError("the graph is damaged (it returns a value from inside a loop)")
    graph.is_region = document.get("is_region") is True
    return graph


def _primitive(name: Any, stored: Any) -> Primitive:
    attributes = {_CURRENT_NAMES.get(key, key): _frozen(value) for key, value in stored.items()}
    if kind := PRIMITIVES.get(_CURRENT_NAMES.get(name, name)):
        return kind(**attributes)
    if name in FORMULAS:
        return Elementwise(name, **attributes)
    raise ValueError(f"the graph holds {name!r:.40}, which is no primitive of this Gradsmith")


def _frozen(value: Any) -> Any:
    if isinstance(value, float | dict):
        raise ValueError("the graph is damaged (an attribute has no valid type)")
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
