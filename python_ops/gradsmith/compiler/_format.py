"""A graph as the JSON text that models store.

    {"version": 1, "inputs": [[type, rank], ...], "nodes": [[op, operands, attributes], ...],
     "outputs": [...], "saved": [...]}

Values are numbered from 0, the inputs first. Nothing in the text reaches generated code except as
a number, or as a name that is found in the table of primitives.
"""

import json
from collections.abc import Sequence
from typing import Any

from gradsmith.compiler._axes import Lengths
from gradsmith.compiler._graph import MAX_RANK, Graph, Node
from gradsmith.compiler._primitives import DTYPES, RULES

VERSION = 1
MAX_CHARACTERS = 50_000_000


def write(graph: Graph) -> str:
    nodes = [node for node in graph.needed() if node.op != "Input"]
    numbers = {node: number for number, node in enumerate([*graph.inputs, *nodes])}
    document = {
        "version": VERSION,
        "inputs": [[node.dtype, len(node.shape)] for node in graph.inputs],
        "nodes": [
            [n.op, [numbers[operand] for operand in n.operands], n.attributes] for n in nodes
        ],
        "outputs": [numbers[node] for node in graph.outputs],
        "saved": [numbers[node] for node in graph.saved],
    }
    return json.dumps(document, separators=(",", ":"), sort_keys=True)


def read(text: str | bytes, shapes: Sequence[Lengths | None] | None = None) -> Graph:
    """The graph, built anew for inputs of these shapes.

    Raises:
        ValueError: If the text is no sound graph, or the shapes do not suit it.
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the graph is longer than {MAX_CHARACTERS:,} characters")
    try:
        return _build(json.loads(text), shapes)
    except (json.JSONDecodeError, UnicodeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"the graph is damaged ({error!r:.100})") from None
    except (TypeError, IndexError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _build(document: Any, shapes: Sequence[Lengths | None] | None) -> Graph:
    if document["version"] != VERSION:
        raise ValueError(
            f"the graph has format version {document['version']!r:.20}, and this Gradsmith reads "
            f"version {VERSION}; upgrade it"
        )
    graph, inputs = Graph(), document["inputs"]
    shapes = [None] * len(inputs) if shapes is None else shapes
    if len(shapes) != len(inputs):
        raise ValueError(f"the graph takes {len(inputs)} inputs, not {len(shapes)}")
    for (dtype, rank), shape in zip(inputs, shapes, strict=True):
        if dtype not in DTYPES or rank not in range(MAX_RANK + 1):
            raise ValueError("the graph is damaged (an input has no valid type and rank)")
        if shape is not None and len(shape) != rank:
            raise ValueError(f"an input of shape {tuple(shape)} must have rank {rank}")
        graph.input(dtype, [None] * rank if shape is None else shape)

    values = dict(enumerate(graph.inputs))

    def find(numbers: Any) -> list[Node]:
        return [values[number] for number in numbers]

    for op, operands, attributes in document["nodes"]:
        if op not in RULES:
            raise ValueError(f"the graph holds {op!r:.40}, which is no primitive of this Gradsmith")
        attributes = {name: _frozen(value) for name, value in attributes.items()}
        values[len(values)] = graph.add(op, *find(operands), **attributes)
    graph.outputs, graph.saved = find(document["outputs"]), find(document["saved"])
    return graph


def _frozen(value: Any) -> Any:
    if isinstance(value, float | dict):
        raise ValueError("the graph is damaged (an attribute has no valid type)")
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
