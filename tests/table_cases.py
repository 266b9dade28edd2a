"""A call of each op in the table of decompositions, for inputs of any type and length.

A shape has `N` for each length that the tests vary, or leave unknown.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._tf import library

N = None
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 6.0]


@dataclasses.dataclass
class In:
    """An input of the op's own type, unless it has a `dtype`."""

    shape: tuple = (N,)
    dtype: str | None = None
    # For integers that must lie in a range.
    among: range | None = None
    # What makes a valid input of the values.
    made: Any = None

    def draw(self, dtype, length, random, has_edges):
        dtype = tf.as_dtype(self.dtype or dtype)
        shape = [length if n is N else n for n in self.shape]
        if dtype.is_integer:
            ends = [dtype.min, dtype.min + 1, dtype.max, dtype.max // 3] * has_edges
            values = random.choice(
                self.among or [*ends, 2, 3, 7, 100, *[-7] * (dtype.min < 0)], shape
            )
        elif dtype.is_bool:
            values = random.random(shape) < 0.5
        else:
            values = random.choice(EDGES if has_edges else [-2.5, -0.75, 0.25, 0.5, 1.5, 3], shape)
        values = self.made(values) if self.made else values
        return tf.constant(np.asarray(values).astype(dtype.as_numpy_dtype))


def _parameters(op):
    return [x.name for x in op_def_registry.get(op).input_arg]


@dataclasses.dataclass
class Case:
    op: str
    # By name: each input, as an In, a list of them or a constant, and each attribute.
    given: dict
    is_left: bool = False

    @property
    def inputs(self):
        return [x for x in tf.nest.flatten(self.given) if isinstance(x, In)]

    def __str__(self):
        constants = {k: x for k, x in self.given.items() if not isinstance(x, In)}
        return f"{self.op} {constants} {[x.shape for x in self.inputs]}"

    def __call__(self, *tensors):
        rest = iter(tensors)
        given = tf.nest.map_structure(lambda x: next(rest) if isinstance(x, In) else x, self.given)
        given = {k: x(*tensors) if callable(x) else x for k, x in given.items()}
        # An input named `like` is only for the functions among them.
        given = {k: x for k, x in given.items() if k in _parameters(self.op) or k != "like"}
        is_ours = self.op.startswith(library.PREFIX)
        return getattr(library._module if is_ours else tf.raw_ops, self.op)(**given)

    @property
    def types(self):
        """Those that its definition allows for its inputs of no stated type."""
        if all(x.dtype for x in self.inputs):
            return [tf.float32]
        attributes = {x.name: x for x in op_def_registry.get(self.op).attr}
        if not (
            allowed := attributes.get("T") or attributes.get("Ta") or attributes.get("Tparams")
        ):
            return (
                ANY_TYPE if self.op == "Cast" else [tf.float32 if self.op == "Range" else tf.bool]
            )
        types = allowed.allowed_values.list.type
        return [x for x in ANY_TYPE if not types or x.as_datatype_enum in types]


ANY_TYPE = [tf.bool, tf.int8, tf.uint8, tf.int16, tf.uint32, tf.int32, tf.int64]
ANY_TYPE += [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64]
CASES = []


def add(ops, *variants, left=(), **given):
    """Each variant changes some of what is given. Those that are `left` must stay TensorFlow's."""
    for op in ops.split():
        CASES.extend(Case(op, given | variant) for variant in [{}, *variants])
        CASES.extend(Case(op, given | variant, is_left=True) for variant in left)


def flags(names):
    return [{name: True} for name in names.split()]


def index(*shape, below, start=0):
    return In(shape, "int32", range(start, below))


def length(x, *_):
    return tf.shape(x)[0]


def finite(values):
    return np.where(np.isfinite(values), values, 2)


def definite(values):
    """Its eigenvalues lie well apart, unless it has an edge."""
    return np.tril(values / 16) + np.tril(values / 16, -1).swapaxes(-1, -2) + np.diag([2, 4, 6])


X, ROWS, MASK = In(), In((N, 3)), In(dtype="bool")
SQUARES, SIDES = In((N, 3, 3), made=definite), In((N, 3, 2))
IGNORING = [{"bad_indices_policy": "IGNORE"}]
MASKS = [{"begin_mask": 1}, {"end_mask": 1}, {"ellipsis_mask": 1}]
MASKS += [{"new_axis_mask": 2}, {"shrink_axis_mask": 2}]
SLICE = {"begin": [1, 0], "end": [-1, 2], "strides": [2, 1]}

add("Equal NotEqual", {"incompatible_shape_error": False}, x=X, y=X)
add("ApproximateEqual", {"tolerance": 0.75}, x=X, y=X)
add("Pow", {"y": 3}, {"y": 0}, x=X, y=In(among=range(5)))
add("Pow", {"y": -0.5}, {"y": -2}, x=In(dtype="float32"), y=0.5)
add("Polygamma", a=In(made=np.ones_like), x=In(made=abs))
add("SelectV2", condition=MASK, t=X, e=X)
add("Select", {"x": ROWS, "y": ROWS}, condition=MASK, x=X, y=X)
for _integers in (In(dtype="int32"), In(dtype="int64")):
    add("TruncateMod", x=_integers, y=_integers)
add("Cross", a=ROWS, b=ROWS)
add("AddN", inputs=[X, X, X])
add("LeakyRelu", {"alpha": 0.0}, {"alpha": -1.5}, features=X)
add("LeakyReluGrad", {"alpha": 1.5}, gradients=X, features=X)
for _type in ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"):
    add("Cast", x=X, DstT=_type)
add("Cast", left=flags("Truncate"), x=In(dtype="float32"), DstT="bfloat16")
add("EnsureShape", input=ROWS, shape=[None, 3])

add("Reshape", {"shape": lambda x: [3, length(x)]}, tensor=ROWS, shape=[-1])
add("Reshape", tensor=In((N, 4)), shape=lambda x: [2 * length(x), 2])
add("ExpandDims", input=ROWS, axis=-2)
add("Squeeze", {"axis": [1]}, input=In((N, 1, 1)))
add("Transpose ConjugateTranspose", x=ROWS, perm=[1, 0])
add("ConcatV2", {"axis": 1}, values=[ROWS, ROWS], axis=0)
add("Pack", {"axis": -1}, values=[X, X])
add("Unpack", {"value": ROWS, "axis": 1}, value=In((3, N)), num=3)
add("SplitV", value=ROWS, size_splits=[1, -1], axis=1, num_split=2)
add("Split", axis=1, value=ROWS, num_split=3)
add("Slice", input=ROWS, begin=[0, 1], size=[-1, 2])
add("StridedSlice", *MASKS, {"end": [5, 2]}, input=ROWS, **SLICE)
for _masks in [{}, *MASKS]:
    _picked = functools.partial(tf.strided_slice, **SLICE, **_masks)
    add("StridedSliceGrad", shape=lambda x: tf.shape(x), dy=_picked, like=ROWS, **SLICE, **_masks)
add("ReverseV2", tensor=ROWS, axis=[0, 1])
add("Roll", input=ROWS, shift=[2, -4], axis=[0, 1])
add("Tile", input=ROWS, multiples=[2, 3])
add("BroadcastTo", input=In((N, 1)), shape=lambda x: [2, length(x), 3])
add("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", x=X, y=X)
add("Invert", x=X)


def key_or_counter(which):
    return lambda seed: tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)[which]


DRAW = {"like": In((2,), "int32"), "key": key_or_counter(0), "counter": key_or_counter(1), "alg": 3}
add(
    "StatelessRandomUniformV2 StatelessRandomNormalV2",
    *({"dtype": dtype} for dtype in (tf.float16, tf.bfloat16, tf.float64)),
    shape=[37, 3],
    **DRAW,
)
add("StatelessRandomUniformFullIntV2", {"dtype": tf.int64}, shape=[37], dtype=tf.int32, **DRAW)
add(
    "StatelessRandomUniformIntV2",
    {"minval": -(2**31), "maxval": 2**31 - 1},
    {"minval": np.int64(-7), "maxval": np.int64(2**61 + 5)},
    shape=[37],
    minval=-3,
    maxval=1000,
    **DRAW,
)
add(
    "StatelessMultinomial",
    {"logits": In((1, 40)), "output_dtype": tf.int32},
    left=[{"logits": In((500, 40))}],
    logits=In((37, 5)),
    num_samples=3,
    seed=In((2,), "int32"),
)
add("RandomGammaGrad", alpha=In(made=finite), sample=In(made=finite))
add("Fill", dims=[700, 2], value=In(()))
add("Range", start=0, limit=length, delta=1, like=X)
add("Pad", input=ROWS, paddings=[[2, 1], [0, 2]])
add("PadV2", input=ROWS, paddings=[[2, 1], [0, 2]], constant_values=In(()))
add("MirrorPad", {"mode": "SYMMETRIC"}, input=ROWS, paddings=[[2, 1], [0, 2]], mode="REFLECT")
add("GatherV2", {"axis": 1}, params=ROWS, indices=index(N, below=3), axis=0)
add("GatherV2", params=ROWS, indices=index(N, 2, below=3), axis=1, batch_dims=1)
add("GatherNd", left=IGNORING, params=ROWS, indices=index(N, 2, below=3))
add(
    "OneHot",
    {"axis": 0},
    indices=index(N, below=5, start=-1),
    depth=4,
    on_value=In(()),
    off_value=In(()),
)
add("UnsortedSegmentSum", data=ROWS, segment_ids=index(N, below=4, start=-1), num_segments=4)
add("ScatterNd", left=IGNORING, indices=index(N, 2, below=3), updates=X, shape=[4, 3])
for name in "TensorScatterAdd", "TensorScatterSub":
    add(name, left=IGNORING, tensor=ROWS, indices=index(N, 1, below=3), updates=ROWS)
add(
    "TensorScatterUpdate",
    {"indices": index(1, 2, below=3), "updates": In((1,))},
    {"indices": [[0], [2], [0]], "updates": In((3, 3))},
    {"indices": index(N, 1, below=3), "updates": ROWS},
    left=IGNORING,
    tensor=In((4, 3)),
    indices=index(1, 1, below=4),
    updates=In((1, 3)),
)

add("BiasAdd", {"value": In((2, N, 2)), "data_format": "NCHW"}, value=In((2, N)), bias=X)
add("BiasAddGrad", {"data_format": "NCHW"}, out_backprop=In((N, 3, 2)))
add("Softmax LogSoftmax", {"logits": In((3, N))}, logits=ROWS)
add("SoftmaxCrossEntropyWithLogits", features=ROWS, labels=In((N, 3), made=finite))
add(
    "SparseSoftmaxCrossEntropyWithLogits",
    {"features": In((N, N))},
    features=ROWS,
    labels=index(N, below=3),
)

_ALONG = [{"axis": 0}, {"axis": [0, 1], "keep_dims": True}]
add("Sum Max Min Mean Any All EuclideanNorm Prod", *_ALONG, input=ROWS, axis=1)
# Where 0 meets an infinity in a running product, or two infinities in its slope, the order decides.
_small, _nonzero = (lambda x: finite(x) / 2), (lambda x: np.where(np.isinf(x), 1, x + (x == 0)))
for _op, _made in (
    ("Cumsum", None),
    ("CumulativeLogsumexp", None),
    ("Cumprod", _small),
    ("Cumprod", _nonzero),
):
    _long = {"x": In((20, N), made=_made), "axis": 0}
    add(_op, _long, *flags("exclusive reverse"), x=In((N, 3), made=_made), axis=1)
add("ArgMax ArgMin", {"dimension": 0, "output_type": "int32"}, input=ROWS, dimension=1)
add("TopKV2", {"input": In((3, N))}, left=[{"sorted": False}], input=ROWS, k=2)
add("InTopKV2", predictions=In((N, 3), "float32"), targets=index(N, below=4, start=-1), k=2)
add("LowerBound UpperBound", sorted_inputs=In((N, N), made=np.sort), values=ROWS)
add("MatMul", *flags("transpose_a transpose_b grad_a grad_b"), a=In((3, 3)), b=In((3, 3)))
add("MatMul", a=In((2, N)), b=ROWS)
add(
    "BatchMatMul BatchMatMulV2 BatchMatMulV3",
    *flags("adj_x adj_y grad_x grad_y"),
    x=In((N, 2, 2)),
    y=In((N, 2, 2)),
)
for _case in (case for case in CASES if case.op == "BatchMatMulV3"):
    _case.given["Tout"] = lambda x, _: x.dtype if x.dtype.size > 1 else tf.int32
add(
    "SparseTensorDenseMatMul",
    *flags("adjoint_a adjoint_b"),
    a_indices=In((N, 2), "int64", range(3)),
    a_values=X,
    a_shape=np.array([3, 3]),
    b=In((3, 3)),
)
add("Einsum", {"equation": "ij,ik->jk"}, inputs=[ROWS, ROWS], equation="ij,ij->i")

add("MatrixDeterminant LogMatrixDeterminant Cholesky", input=SQUARES)
add("MatrixInverse", *flags("adjoint"), input=SQUARES)
add("MatrixSolve", *flags("adjoint"), matrix=SQUARES, rhs=SIDES)
add("MatrixTriangularSolve", {"lower": False}, *flags("adjoint"), matrix=SQUARES, rhs=SIDES)
add("SelfAdjointEigV2", {"compute_v": False}, input=SQUARES)
add("Svd", {"compute_uv": False}, *flags("full_matrices"), input=SQUARES)
add("Qr", {"input": SIDES}, *flags("full_matrices"), input=SQUARES)
add("MatrixBandPart", input=ROWS, num_lower=2, num_upper=0)
_ALIGNED = [{"align": "LEFT_LEFT"}]
for _version, _left in ("V2", []), ("V3", _ALIGNED):
    _main = {"left": _left, "k": 0}
    _off, _short = [{"k": 1}, {"k": -1}], {"diagonal": In((N, 2))}
    _filled = _main | {"padding_value": In(())}
    add(f"MatrixDiagPart{_version}", *_off, input=SQUARES, **_filled)
    add(f"MatrixDiag{_version}", *_off, diagonal=ROWS, num_rows=-1, num_cols=-1, **_filled)
    add(
        f"MatrixSetDiag{_version}",
        *(x | _short for x in _off),
        input=SQUARES,
        diagonal=ROWS,
        **_main,
    )

_IMAGES, _VOLUMES = In((N, 5, 6, 2)), In((N, 3, 4, 3, 2))
_PLANAR = {"strides": [1, 1, 1, 1], "padding": "SAME"}
_SPATIAL = {"strides": [1, 1, 1, 1, 1], "padding": "SAME"}
_MARGINS = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 0, 1, 0, 0]}


def _shape_of(*lengths):
    return lambda *tensors: tf.stack([tf.shape(tensors[-1])[0], *lengths])


def _windows(op, x, y, filters, options, suffixes, *variants):
    """A convolution and its two gradients. The layout `NC…` is tried with filters of its own."""
    first = {"data_format": "NCHW" if len(x.shape) == 4 else "NCDHW"}
    shape, dilated = _shape_of(*x.shape[1:]), {"dilations": [1, 2, *[1] * (len(x.shape) - 2)]}
    square = In((N, *[2] * (len(x.shape) - 1)))
    if "Depthwise" in op:
        options = options | {"left": [dilated]}
    else:
        variants = [dilated, *variants]
    # A weight that is not finite has the difference that docs/accelerate.md lists.
    weights = In(filters, made=finite)
    add(op, first | {"input": square}, *variants, input=x, filter=weights, **options)
    alike = first | {"out_backprop": square}
    add(
        op + suffixes[0],
        alike | {"input_sizes": _shape_of(*square.shape[1:])},
        *variants,
        input_sizes=shape,
        filter=weights,
        out_backprop=y,
        **options,
    )
    add(
        op + suffixes[1],
        alike | {"input": square},
        *variants,
        input=x,
        filter_sizes=list(filters),
        out_backprop=y,
        **options,
    )


_BACKPROPS = ["BackpropInput", "BackpropFilter"]
_windows(
    "Conv2D",
    _IMAGES,
    _IMAGES,
    (2, 2, 2, 2),
    _PLANAR,
    _BACKPROPS,
    _MARGINS,
    {"use_cudnn_on_gpu": False},
)
_windows("DepthwiseConv2dNative", _IMAGES, _IMAGES, (2, 2, 2, 1), _PLANAR, _BACKPROPS, _MARGINS)
_windows("Conv3D", _VOLUMES, _VOLUMES, (2, 1, 2, 2, 2), _SPATIAL, [f"{x}V2" for x in _BACKPROPS])

_POOL = _PLANAR | {"ksize": [1, 2, 2, 1]}
_FIRST = {"data_format": "NCHW", "ksize": [1, 1, 2, 2]}
# Its maxima pass over NaN, and start from the lowest finite number.
_PIXELS = In(_IMAGES.shape, made=finite)
add("MaxPool", _FIRST, _MARGINS, input=_PIXELS, **_POOL)


def _with_its_maxima(variant):
    options = _POOL | variant

    def maxima(_, x):
        return tf.raw_ops.MaxPool(input=x, **options)

    return options | {"orig_output": maxima}


_VARIANTS = list(map(_with_its_maxima, [_FIRST, _MARGINS]))
add("MaxPoolGrad", *_VARIANTS, orig_input=_PIXELS, grad=_IMAGES, **_with_its_maxima(_POOL))
add("AvgPool", _FIRST, value=_IMAGES, **_POOL)
add("AvgPoolGrad", _FIRST, orig_input_shape=_shape_of(5, 6, 2), grad=_IMAGES, **_POOL)
_POOL = _SPATIAL | {"ksize": [1, 2, 1, 2, 1]}
_FIRST = {"data_format": "NCDHW", "ksize": [1, 1, 2, 1, 2]}
add("AvgPool3D", _FIRST, input=_VOLUMES, **_POOL)
add("AvgPool3DGrad", _FIRST, orig_input_shape=_shape_of(3, 4, 3, 2), grad=_VOLUMES, **_POOL)

_CENTRES = flags("align_corners half_pixel_centers")
add("ResizeNearestNeighbor ResizeBilinear", *_CENTRES, images=_PIXELS, size=[7, 4])
add("ResizeNearestNeighborGrad", *_CENTRES, grads=_IMAGES, size=[7, 4])
_UPSTREAM = In((N, 7, 4, 2), "float32", made=finite)
add("ResizeBilinearGrad", *_CENTRES, grads=_UPSTREAM, original_image=_PIXELS)
add("SpaceToBatchND", input=_IMAGES, block_shape=[2, 3], paddings=[[1, 0], [0, 0]])
add("BatchToSpaceND", input=In((6, 2, 3, 2)), block_shape=[2, 3], crops=[[1, 0], [0, 2]])

_OUR_REDUCTIONS = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceLogsumexp Norm"
for _op in _OUR_REDUCTIONS.split():
    add(f"Gradsmith{_op}", {"axes": [], "all_axes": True}, *flags("keepdims"), x=ROWS, axes=[0])
add(
    "GradsmithMse",
    {"axes": [], "all_axes": True},
    *flags("keepdims"),
    y_true=ROWS,
    y_pred=ROWS,
    axes=[0],
)
add("GradsmithSoftmaxCrossEntropy", labels=In((N, 3), made=finite), logits=ROWS)
add("GradsmithSparseSoftmaxCrossEntropy", labels=index(N, below=3), logits=ROWS)
add("GradsmithMatmul", *flags("transpose_a transpose_b"), a=In((3, 3)), b=In((3, 3)))
add("GradsmithSoftmax GradsmithLogSoftmax", {"axis": 0}, logits=ROWS)

# These have tests of their own.
UNLISTED = {"GradsmithKernel", "Angle", "Complex", "ComplexAbs", "Conj", "Imag", "Real", "Bitcast"}
UNLISTED |= {f"StatelessRandom{name}" for name in ("GammaV3", "Poisson", "Binomial")}

# The rest are elementwise.
for _op in sorted(TABLE.keys() - {case.op for case in CASES} - UNLISTED):
    _arguments = op_def_registry.get(_op).input_arg
    add(_op, **{x.name: In(dtype="bool" if x.type == tf.bool else None) for x in _arguments})
