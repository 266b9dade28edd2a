"""The ops, a module for each family. They are public as `gradsmith.<name>`."""

# Importing a family enters its records, and gradients are registered from those.
from gradsmith.ops import (  # noqa: F401
    _activations,
    _elementwise,
    _indexing,
    _network,
    _products,
    _reductions,
    _searching,
    _shape,
    _softmax,
)
