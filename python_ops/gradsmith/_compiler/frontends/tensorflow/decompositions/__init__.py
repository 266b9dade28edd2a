"""The table of TensorFlow's ops, each in terms of ours, with TensorFlow's meaning."""

# Importing a family enters its ops.
from gradsmith._compiler.frontends.tensorflow.decompositions import (  # noqa: F401
    arithmetic,
    arrays,
    complex_numbers,
    gradients,
    images,
    matrices,
    networks,
    ours,
    random,
    reductions,
)
from gradsmith._compiler.frontends.tensorflow.decompositions.table import TABLE as TABLE
