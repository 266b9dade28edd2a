"""Fast, exact TensorFlow ops with C++ and CUDA kernels, differentiable to any order."""

import typing as _typing

from gradsmith import layers, linalg, losses
from gradsmith._accelerate import accelerate, explain
from gradsmith._compare import compare
from gradsmith._compiler.frontends.cuda.cuda_kernel import cuda_kernel
from gradsmith._compiler.frontends.formula.formula_kernel import kernel
from gradsmith._derivatives import derivatives
from gradsmith._gradient_check import check_gradients
from gradsmith._loops import cumprod, cumsum, foldl, scan, while_loop
from gradsmith._mlp import mlp
from gradsmith._tf.debugging import detect_anomaly, on_gradient
from gradsmith._tf.fallback import FallbackWarning
from gradsmith._tf.library import library_path
from gradsmith._tf.portable import portable
from gradsmith._version import __version__ as __version__
from gradsmith._windows import avg_pool, conv, max_pool
from gradsmith.ops._activations import gelu, leaky_relu, relu, sigmoid, silu, softplus
from gradsmith.ops._arrays import broadcast_to, gather_nd, pad, tile
from gradsmith.ops._einsum import einsum
from gradsmith.ops._elementwise import PLAIN_OPS as _PLAIN_OPS
from gradsmith.ops._elementwise import atan2, clip_by_value, gaussian, polygamma, where
from gradsmith.ops._indexing import gather, pack, scatter_add, spread, unpack, unspread
from gradsmith.ops._products import cross, dense, dot, matmul, outer
from gradsmith.ops._reductions import (
    mse,
    norm,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
)
from gradsmith.ops._searching import argmax, argmin, cast, range, searchsorted, top_k
from gradsmith.ops._shape import (
    concat,
    ltrim,
    reshape,
    rtrim,
    slice_left,
    slice_right,
    stack,
    stop_gradient,
    transpose,
)
from gradsmith.ops._softmax import log_softmax, softmax, softmax_cross_entropy

# The table of elementwise ops makes those of one or two plain arguments public.
globals().update(_PLAIN_OPS)
if _typing.TYPE_CHECKING:
    from gradsmith._compiler.elementwise import *  # noqa: F403

__all__ = [
    "FallbackWarning",
    "accelerate",
    "argmax",
    "argmin",
    "atan2",
    "avg_pool",
    "broadcast_to",
    "cast",
    "check_gradients",
    "clip_by_value",
    "compare",
    "concat",
    "conv",
    "cross",
    "cuda_kernel",
    "cumprod",
    "cumsum",
    "dense",
    "derivatives",
    "detect_anomaly",
    "dot",
    "einsum",
    "explain",
    "foldl",
    "gather",
    "gather_nd",
    "gaussian",
    "gelu",
    "kernel",
    "layers",
    "leaky_relu",
    "library_path",
    "linalg",
    "log_softmax",
    "losses",
    "ltrim",
    "matmul",
    "max_pool",
    "mlp",
    "mse",
    "norm",
    "on_gradient",
    "outer",
    "pack",
    "pad",
    "polygamma",
    "portable",
    "range",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "relu",
    "reshape",
    "rtrim",
    "scan",
    "scatter_add",
    "searchsorted",
    "sigmoid",
    "silu",
    "slice_left",
    "slice_right",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "spread",
    "stack",
    "stop_gradient",
    "tile",
    "top_k",
    "transpose",
    "unpack",
    "unspread",
    "where",
    "while_loop",
]
__all__ += list(_PLAIN_OPS)
