"""Builds a graph from calls of `gs` ops, for formulas and for TensorFlow's graphs alike."""

# Importing these enters their forms in `tracer.FORMS`.
from gradsmith._compiler.frontends.tracing import array_forms, forms, index_forms  # noqa: F401
