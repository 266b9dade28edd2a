"""The ops, a module for each family. They are public as `gradsmith.<name>`."""

from gradsmith._compiler import elementwise as _table
from gradsmith._tf import gradients as _gradients
from gradsmith._tf import vectorising as _vectorising

# Importing a family enters its records.
from gradsmith.ops import (  # noqa: F401
    _activations,
    _adjoints,
    _arrays,
    _einsum,
    _elementwise,
    _indexing,
    _network,
    _products,
    _reductions,
    _searching,
    _shape,
    _softmax,
)

_table.stop_gradient.on_tensors = _shape.stop_gradient
_gradients.register()
_vectorising.register()
