"""A kernel as the JSON text that models store. docs/formats.md describes it.

Each version has a reader of its own, which knows the names of that version. So a name inside the
compiler may change, as long as the readers are told. The text may come from any file: nothing in it
reaches generated code, except as a number or as a name that a reader has checked.
"""

import json
from collections.abc import Sequence

from gradsmith._compiler.formats import graph_v1, loops_v1
from gradsmith._compiler.graph.axes import Lengths
from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.loops.call import Call

MAX_CHARACTERS = 50_000_000

write_graph, write_loops = graph_v1.write, loops_v1.write


def read(text: bytes, shapes: Sequence[Lengths | None] | None = None) -> Graph | Call:
    """A graph is built anew for inputs of these shapes. Loops are the same for all.

    Raises:
        ValueError: If the text is no sound kernel, or the shapes do not suit it.
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the kernel is longer than {MAX_CHARACTERS:,} characters")
    try:
        document = json.loads(text)
        if (version := document["version"]) in graph_v1.VERSIONS:
            return graph_v1.read(document, shapes)
        if version in loops_v1.VERSIONS:
            return loops_v1.read(document)
    except (
        json.JSONDecodeError,
        UnicodeError,
        LookupError,
        AttributeError,
        TypeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ValueError(f"the kernel is damaged ({error!r:.200})") from None
    raise ValueError(
        f"the kernel has format version {version!r:.20}, which this Gradsmith does not read; "
        "upgrade it"
    )
