"""The primitives of a graph. Each is one class: its shape, gradient, batching and elements.

Importing a module enters its classes in `ir.PRIMITIVES`, where a stored graph finds them.
"""

from gradsmith._compiler.graph.primitives import (  # noqa: F401
    checks,
    contraction,
    control,
    custom,
    draws,
    indexing,
    matrices,
    movement,
    pointwise,
    products,
    reductions,
    sources,
    spectra,
    windows,
)
