"""Builds a graph from calls of `gs` ops, for formulas and for TensorFlow's graphs alike."""

# Importing these enters their forms in `tracer.FORMS`.
from gradsmith._compiler.frontends.tracing import (  # noqa: F401
    array_forms,
    forms,
    index_forms,
    loop_forms,
    matrix_forms,
    window_forms,
)
