"""Finds the shapes to compile a graph for, so that its code serves all lengths of unknown axes.

Code that is compiled for unknown lengths holds wherever those that meet are equal. Two cases need
code of their own: a length of 1 that is broadcast, and an axis that is too short for the places
at which it is read. For `x0 + x1`:

    (None,), (None,)      ->      (None,), (None,)     (1,), (None,)     (None,), (1,)
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from gradsmith._compiler.graph.axes import Axis, Lengths
from gradsmith._compiler.graph.ir import Graph

Shapes: TypeAlias = Sequence[Lengths]

MAX_VARIANTS, _MAX_TRIALS = 64, 4096
# Stands for any length that is not special. Each unknown one gets another, counting from here.
_LARGE = 10_000


def variants(build: Callable[[Shapes], Graph], shapes: Shapes) -> tuple[list[Shapes], bool]:
    """The shapes, the most usual first, and whether the limits have left none out.

    Raises:
        ValueError: If the code depends on a length that is unknown.
    """
    _require_known(build(shapes))
    found: list[Shapes] = []
    graphs: list[Graph] = []
    trials = _trials(build, shapes)
    for trial, graph in itertools.islice(trials, _MAX_TRIALS):
        if graph and not any(_serves(other, graph) for other in graphs):
            if len(found) == MAX_VARIANTS:
                return found, False
            found.append(trial)
            graphs.append(graph)
    return found, next(trials, None) is None


def _axes(graph: Graph) -> list[Axis]:
    """For each axis of each input, the one that stands for all that must equal it."""
    return [axis.root for node in graph.inputs for axis in node.shape]


def _require_known(graph: Graph) -> None:
    for number, node in enumerate(graph.inputs):
        for position, axis in enumerate(node.shape):
            if axis.root.fixed and axis.root.length is None:
                raise ValueError(
                    f"the length of axis {position} of its input {number} is compiled in, since it "
                    "is reshaped or sliced from both ends, but the model leaves that length "
                    "open. Give it in the model's signature"
                )


def _subsets(items: Sequence[int]) -> Iterator[tuple[int, ...]]:
    sizes = range(len(items) + 1)
    return itertools.chain.from_iterable(itertools.combinations(items, size) for size in sizes)


def _trials(
    build: Callable[[Shapes], Graph], shapes: Shapes
) -> Iterator[tuple[Shapes, Graph | None]]:
    """With ever more unknown lengths 1, or too short. Shapes that it refuses get no graph."""
    lengths = [length for shape in shapes for length in shape]

    def trial(chosen: dict[int, int]) -> tuple[Shapes, Graph | None]:
        flat = (chosen.get(i, length) for i, length in enumerate(lengths))
        filled = [tuple(itertools.islice(flat, len(shape))) for shape in shapes]
        try:
            _require_known(graph := build(filled))
        except ValueError:
            return filled, None
        return filled, graph

    for subset in _subsets([i for i, length in enumerate(lengths) if length is None]):
        ones = dict.fromkeys(subset, 1)
        filled, graph = trial(ones)
        yield filled, graph
        axes = _axes(graph) if graph else []
        bounded = sorted({axes.index(x) for x in axes if x.length is None and x.least > 0})
        for short in itertools.islice(_subsets(bounded), 1, None):
            for picks in itertools.product(
                *(range(min(axes[i].least, MAX_VARIANTS + 1)) for i in short)
            ):
                chosen = dict(zip((axes[i] for i in short), picks, strict=True))
                yield trial(ones | {i: chosen[x] for i, x in enumerate(axes) if x in chosen})


def _serves(compiled: Graph, call: Graph) -> bool:
    """Whether the code for the first takes the inputs of the second, as the runtime decides it."""
    given: dict[Axis, int] = {}
    called = _axes(call)
    for axis, actual in zip(_axes(compiled), called, strict=True):
        length = _LARGE + called.index(actual) if actual.length is None else actual.length
        expected = axis.length if axis.fixed else given.setdefault(axis, length)
        if length != expected or not (axis.fixed or axis.least <= length <= axis.most):
            return False
    return True
