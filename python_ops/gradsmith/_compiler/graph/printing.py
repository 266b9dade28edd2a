"""A graph as a short program. `n0`, `n1` and so on are lengths that are given at run time."""

from gradsmith._compiler.graph.axes import Axis
from gradsmith._compiler.graph.ir import Graph, Node
from gradsmith._compiler.graph.primitives.sources import Constant


def show(graph: Graph) -> str:
    symbols: dict[Axis, str] = {}

    def length(axis: Axis) -> str:
        if not axis.root.fixed:
            return symbols.setdefault(axis.root, f"n{len(symbols)}")
        return str(axis.root.length)

    def type_of(node: Node) -> str:
        return node.dtype + f"[{', '.join(map(length, node.shape))}]" * bool(node.shape)

    names = {node: f"x{i}" for i, node in enumerate(graph.inputs)}
    header = f"def kernel({', '.join(f'{names[x]}: {type_of(x)}' for x in graph.inputs)}):"
    lines: list[str] = []
    for node in graph.needed():
        if node not in names:
            value = node.primitive.show([names[x] for x in node.operands])
            if isinstance(node.primitive, Constant):
                names[node] = value
            else:
                names[node] = f"v{len(lines)}"
                lines.append(f"{names[node]}: {type_of(node)} = {value}")
    if graph.saved:
        lines.append(f"save_for_gradient({', '.join(names[x] for x in graph.saved)})")
    lines.append(f"return {', '.join(names[x] for x in graph.outputs)}")
    return "\n    ".join([header, *lines]) + "\n"
