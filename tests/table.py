"""The table of ops. Each row drives every kind of test in test_ops.py."""

import functools
import itertools

import numpy as np
import scipy.special
import scipy.stats
from references import (
    ACTIVATIONS,
    cross_entropy,
    dense,
    gather,
    gather_nd,
    gelu,
    matmul,
    mlp,
    scatter_add,
    spread,
    unpack,
    unspread,
)
from rows import Row, Sample, x

ANY, POSITIVE, UNIT = (-2.0, 2.0), (0.3, 3.0), (-0.9, 0.9)
UNARY_SHAPES = [(5,), (), (0, 3), (37, 29), (70_001,)]
BINARY_SHAPES = [
    ((4,), (4,)),
    ((2, 1, 2), (3, 1)),
    ((3,), ()),
    ((2, 0), (2, 1)),
    ((37, 29), (29,)),
    ((1, 1100), (7, 1)),
    ((23_001, 3), (23_001, 3)),
    ((9_001, 3), (3,)),
    ((2, 1) * 6, (1, 2) * 6),
]
TERNARY_SHAPES = [
    ((3,),) * 3,
    ((2, 1), (3,), ()),
    ((0,), (), (1,)),
    ((37, 1, 9), (29, 1), (37, 29, 9)),
]
MISMATCH = r"\(2, 3\) and \(4,\)"


def unary(name, reference, domain=ANY, more=()):
    return Row(
        name, reference, [*(Sample(x(*shape, domain=domain)) for shape in UNARY_SHAPES), *more]
    )


def binary(name, reference, first=ANY, second=ANY, **options):
    samples = [Sample(x(*a, domain=first), x(*b, domain=second)) for a, b in BINARY_SHAPES]
    return Row(name, reference, samples, [(Sample(x(2, 3), x(4)), MISMATCH)], **options)


def comparison(name, reference):
    row = binary(name, reference, differentiable=False)
    row.samples.append(Sample(x(3, domain=(1, 1)), [0, 1, 2]))
    return row


def ternary(name, reference, *domains, more=()):
    samples = [
        Sample(*(x(*shape, domain=domain) for shape, domain in zip(shapes, domains, strict=True)))
        for shapes in TERNARY_SHAPES
    ]
    return Row(name, reference, [*samples, *more], [(Sample(x(2, 3), x(4), x()), MISMATCH)])


def reduction(name, reference):
    def with_axis(array, axis=None, keepdims=False):
        return reference(
            array, axis=tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims
        )

    samples = [
        Sample(x(2, 3)),
        Sample(x(2, 3), axis=-1),
        Sample(x(2, 2, 3), axis=[0, 2], keepdims=True),
        Sample(x(3), axis=[]),
        Sample(x()),
        Sample(x(0, 3), axis=1),
        Sample(x(3, 0), axis=1),
        Sample(x(70_001, domain=(-1.0, 2.0))),
        Sample(x(3_001, 11), axis=1),
        Sample(x(9_001, 3), axis=0),
        Sample(x(67, 1100), axis=0),
        Sample(x(29, 1500), axis=1),
        Sample(x(5, 7, 11, 13), axis=[1, -1]),
        Sample(x(300, 70, 2), axis=1),
    ]
    bad = [
        (Sample(x(2, 3), axis=2), r"axis 2 is out of range for shape \(2, 3\)"),
        (Sample(x(2, 3), axis=[1, -1]), "twice"),
    ]
    return Row(name, with_axis, samples, bad)


def softmax(name, reference):
    samples = [Sample(x(2, 3)), Sample(x(3, 2), axis=0), Sample(x(0, 3)), Sample(x(3_001, 11))]
    samples += [Sample(x(5, 70, 9), axis=1), Sample(x(3, 1100)), Sample(x(3, 0))]
    bad = [(Sample(x(2, 3), axis=2), "axis 2"), (Sample(x()), r"shape \(\)")]
    return Row(name, lambda a, axis=-1: reference(a, axis) if a.size else a, samples, bad)


def dense_sample(rows, inputs, outputs, activation):
    bound = max(inputs, 1) ** -0.5
    weights = x(inputs, outputs, domain=(-bound, bound))
    return Sample(x(rows, inputs), weights, x(outputs), activation=activation)


def by_layers(function):
    """`function`, on an input and then each layer's weights and bias."""
    return lambda a, *parts, **kwargs: function(a, list(parts[::2]), list(parts[1::2]), **kwargs)


def mlp_sample(rows, widths, activation, **kwargs):
    layers = [dense_sample(1, m, n, None).args[1:] for m, n in itertools.pairwise(widths)]
    return Sample(x(*rows, widths[0]), *itertools.chain(*layers), activation=activation, **kwargs)


def cut(name, kept):
    def reference(a, n, axis):
        return a.take(np.arange(a.shape[axis])[kept(n, a.shape[axis])], axis)

    samples = [Sample(x(2, 4), n, axis=-1) for n in (1, 0, 4)] + [
        Sample(x(*[1] * 10, 3, 2), 2, axis=10)
    ]
    bad = [(Sample(x(2, 4), n, axis=1), f"{name}: n = {n} ") for n in (5, -1)]
    return Row(name, reference, samples, [*bad, (Sample(x(2, 4), 1, axis=2), "axis 2")])


def integers(high, *shape, dtype=np.int64):
    return np.random.default_rng(1).integers(0, high, shape).astype(dtype)


ints = np.array
MASK = np.array([True, False, True])
GRID_MASK = np.array([[True, False, True], [False, True, True]])
WEIGHTS = (0.0, 1.0)

TABLE = [
    binary("add", np.add),
    binary("subtract", np.subtract),
    binary("multiply", np.multiply),
    binary("divide", np.divide, second=(0.5, 3.0)),
    binary("pow", np.power, first=(0.5, 2.0)),
    binary("maximum", np.maximum),
    binary("minimum", np.minimum),
    binary("atan2", np.arctan2),
    binary("copysign", np.copysign),
    unary("negative", np.negative),
    unary("abs", np.abs),
    unary("sign", np.sign),
    unary("square", np.square),
    unary("cube", lambda a: a**3),
    unary("sqrt", np.sqrt, POSITIVE),
    unary("rsqrt", lambda a: a**-0.5, POSITIVE),
    unary("exp", np.exp),
    unary("expm1", np.expm1),
    unary("log", np.log, POSITIVE),
    unary("log1p", np.log1p, (-0.7, 3.0)),
    unary("log10", np.log10, POSITIVE),
    unary("sin", np.sin, (-9.0, 9.0)),
    unary("cos", np.cos, (-9.0, 9.0)),
    unary("tan", np.tan, (-1.3, 1.3)),
    unary("asin", np.arcsin, UNIT),
    unary("acos", np.arccos, UNIT),
    unary("atan", np.arctan),
    unary("erf", scipy.special.erf),
    *(unary(name, getattr(np, name)) for name in ("sinh", "cosh")),
    unary("asinh", np.arcsinh),
    unary("acosh", np.arccosh, (1.2, 4.0)),
    unary("atanh", np.arctanh, UNIT),
    unary("erfc", scipy.special.erfc),
    unary("erfinv", scipy.special.erfinv, UNIT),
    unary("lgamma", scipy.special.gammaln, (0.3, 12.0)),
    unary("digamma", scipy.special.digamma, (0.3, 12.0)),
    Row(
        "polygamma",
        lambda a, order: scipy.special.polygamma(order, a),
        [Sample(x(*shape, domain=(0.9, 9.0)), order=n) for n, shape in enumerate(UNARY_SHAPES)],
        adapt=lambda op: lambda a, order: op(order, a),
    ),
    unary("bessel_i0e", scipy.special.i0e, (-12.0, 12.0)),
    unary("bessel_i1e", scipy.special.i1e, (-12.0, 12.0)),
    unary("elu", lambda a: np.where(a > 0, a, np.expm1(a))),
    binary("xlogy", scipy.special.xlogy, second=POSITIVE),
    binary("xlog1py", scipy.special.xlog1py, second=(-0.7, 3.0)),
    binary("multiply_no_nan", np.multiply),
    binary("divide_no_nan", np.divide, second=(0.5, 3.0)),
    unary("floor", np.floor),
    unary("ceil", np.ceil),
    unary("round", np.rint),
    ternary("clip_by_value", np.clip, ANY, (-1.0, -0.1), (0.1, 1.0)),
    ternary(
        "gaussian", scipy.stats.norm.pdf, ANY, ANY, (0.5, 2.0), more=[Sample(x(5)), Sample(x(99))]
    ),
    *(unary(name, ACTIVATIONS[name]) for name in ("relu", "sigmoid", "tanh", "softplus")),
    unary(
        "leaky_relu",
        ACTIVATIONS["leaky_relu"],
        more=[Sample(x(3, 2), x(2)), Sample(x(9), alpha=0.5)],
    ),
    unary("silu", ACTIVATIONS["silu"], more=[Sample(x(3, 2), x(2)), Sample(x(99), beta=1.5)]),
    unary("gelu", gelu, more=[Sample(x(n), approximate=True) for n in (5, 999)]),
    softmax("softmax", scipy.special.softmax),
    softmax("log_softmax", scipy.special.log_softmax),
    *(comparison(name, getattr(np, name)) for name in ("less", "less_equal", "equal")),
    *(comparison(name, getattr(np, name)) for name in ("greater", "greater_equal", "not_equal")),
    Row(
        "where",
        np.where,
        [
            Sample(MASK, x(3), x(3)),
            Sample(GRID_MASK, x(2, 1), x()),
            Sample(MASK, x(0, 1), x(3)),
            Sample(integers(2, 70, 1, dtype=bool), x(70, 999), x(999)),
            Sample(integers(2, 70, 999, dtype=bool), x(70, 999), x(70, 1)),
        ],
        [(Sample(GRID_MASK, x(4), x()), MISMATCH), (Sample(x(3), x(3), x(3)), "boolean")],
    ),
    reduction("reduce_sum", np.sum),
    reduction("reduce_mean", lambda a, **k: np.sum(a, **k) / np.sum(np.ones_like(a), **k)),
    reduction("reduce_max", functools.partial(np.max, initial=-np.inf)),
    reduction("reduce_min", functools.partial(np.min, initial=np.inf)),
    reduction("reduce_logsumexp", lambda a, **k: np.log(np.sum(np.exp(a), **k))),
    reduction("norm", lambda a, **k: np.sqrt(np.sum(a * a, **k))),
    Row(
        "mse",
        lambda a, b, axis=None: np.sum((a - b) ** 2, axis) / np.sum(np.ones_like(a), axis),
        [
            *(Sample(x(*shape), x(*shape)) for shape in [(2, 3), (), (0, 3), (5_001,)]),
            *(Sample(x(*shape), x(*shape), axis=-1) for shape in [(2, 3), (9_001, 7)]),
        ],
        [(Sample(x(3), x(3, 1)), r"\(3,\) and \(3, 1\)")],
    ),
    Row(
        "softmax_cross_entropy",
        cross_entropy,
        [
            Sample(x(2, 3, domain=WEIGHTS), x(2, 3)),
            Sample(ints([2, 0]), x(2, 3)),
            Sample(ints(1), x(3)),
            Sample(integers(3, 0), x(0, 3)),
            Sample(x(0, 3), x(0, 3)),
            Sample(x(3, 1_001, 11, domain=WEIGHTS), x(3, 1_001, 11)),
            Sample(integers(11, 3, 1_001, dtype=np.int32), x(3, 1_001, 11)),
            Sample(integers(1100, 5), x(5, 1100)),
        ],
        [
            (Sample(ints([0, 3]), x(2, 3)), r"label 3 is out of range \[0, 3\)"),
            (Sample(ints([0, -1]), x(2, 3)), "label -1"),
            (Sample(ints([0, 1, 2]), x(2, 3)), r"\(3,\) do not fit logits of shape \(2, 3\)"),
            (Sample(x(2), x(2, 3)), r"\(2,\) do not fit logits of shape \(2, 3\)"),
        ],
    ),
    Row(
        "dense",
        dense,
        [
            *(dense_sample(2, 3, 2, activation) for activation in ACTIVATIONS),
            *(dense_sample(67, 29, 71, activation) for activation in ACTIVATIONS),
            Sample(x(2, 1, 2), x(2, 3)),
            Sample(x(3), x(3, 2), x(2), activation="tanh"),
            *(
                Sample(x(m, k), x(k, n), x(n), activation="tanh")
                for m, k, n in 2 - 2 * np.eye(3, dtype=int)
            ),
            dense_sample(2_003, 20, 21, "tanh"),
            dense_sample(70, 300, 270, "gelu"),
            dense_sample(3, 4_500, 5, "silu"),
        ],
        [
            (Sample(x(2, 3), x(4, 5)), r"\(2, 3\) does not fit w of shape \(4, 5\)"),
            (Sample(x(2, 3), x(3, 5), x(4)), r"b of shape \(4,\)"),
            (Sample(x(), x(1, 1)), r"x of shape \(\)"),
            (Sample(x(2, 3), x(3, 5), activation="rely"), "'rely'"),
        ],
        silences_zero=False,
    ),
    Row(
        "mlp",
        by_layers(mlp),
        [
            mlp_sample([2], [2, 3, 2, 1], "tanh"),
            *(mlp_sample([67], [5, 29, 17, 3], activation) for activation in ACTIVATIONS),
            mlp_sample([], [1, 2, 2], "gelu", output_activation="sigmoid"),
            mlp_sample([2, 1], [2, 1, 2], "relu", output_activation="tanh"),
            mlp_sample([0], [2, 2, 1], "silu"),
            mlp_sample([2], [2, 0, 1], "silu"),
            mlp_sample([601], [20, 20, 21, 64, 1], "tanh"),
            mlp_sample([9], [128] * 6, "silu"),
        ],
        [
            (
                Sample(x(2, 3), x(3, 4), x(4), x(5, 1), x(1), activation="tanh"),
                r"layer 1 .*\(5, 1\)",
            ),
            (Sample(x(2, 3), x(3, 4), x(5), activation="tanh"), r"bias of shape \(5,\)"),
            (Sample(x(2, 3), x(3, 4), activation="tanh"), "got 0 for 1"),
            (mlp_sample([2], [2, 2, 2], "rely"), "'rely'"),
        ],
        silences_zero=False,
        adapt=by_layers,
    ),
    Row(
        "matmul",
        matmul,
        [
            Sample(x(2, 3), x(3, 2)),
            Sample(x(2, 1, 2, 1), x(3, 2, 2), transpose_a=True),
            Sample(x(1, 2), x(2, 3, 2), transpose_b=True),
            Sample(x(2, 1), x(3, 2), transpose_a=True, transpose_b=True),
            Sample(x(2, 1, 0), x(2, 0, 2)),
            Sample(x(0, 2, 3), x(3, 2)),
            Sample(x(131, 270), x(270, 290)),
            Sample(x(270, 131), x(290, 270), transpose_a=True, transpose_b=True),
            Sample(x(5, 1, 17, 33), x(3, 33, 9)),
            Sample(x(7, 19, 23), x(23, 65)),
            Sample(x(3, 7), x(9, 7, 500)),
            Sample(x(4_500, 3), x(4_500, 2), transpose_a=True),
        ],
        [
            (Sample(x(2, 3), x(4, 5)), r"\(2, 3\) and \(4, 5\)"),
            (Sample(x(3), x(3, 2)), r"\(3,\) and \(3, 2\)"),
            (Sample(x(2, 1, 1), x(3, 1, 1)), r"\(2, 1, 1\) and \(3, 1, 1\)"),
        ],
        silences_zero=False,
    ),
    Row(
        "dot",
        lambda a, b: (a * b).sum(-1),
        [
            Sample(x(3), x(3)),
            Sample(x(2, 1, 2), x(3, 2)),
            Sample(x(2, 0), x(0)),
            Sample(x(37, 1, 99), x(29, 99)),
        ],
        [
            (Sample(x(2, 3), x(4)), MISMATCH),
            (Sample(x(3), x(1)), "last axis"),
            (Sample(x(), x()), "rank"),
        ],
    ),
    Row(
        "outer",
        lambda a, b: a[..., :, None] * b[..., None, :],
        [
            Sample(x(3), x(2)),
            Sample(x(2, 1, 2), x(3, 1)),
            Sample(x(0), x(2)),
            Sample(x(7, 99), x(131)),
        ],
        [(Sample(x(2, 3), x(4, 3)), r"\(2, 3\) and \(4, 3\)"), (Sample(x(), x(2)), "rank")],
    ),
    Row(
        "cross",
        np.cross,
        [
            Sample(x(3), x(3)),
            Sample(x(2, 1, 3), x(2, 3)),
            Sample(x(0, 3), x(3)),
            Sample(x(99, 3), x(3)),
        ],
        [(Sample(x(2, 3), x(4)), MISMATCH), (Sample(x(2, 3), x(4, 3)), "broadcast")],
    ),
    Row(
        "gather",
        gather,
        [
            Sample(x(3, 2), ints([2, 0, 2])),
            Sample(x(2, 3), ints([[1], [1]], np.int32), axis=-1),
            Sample(x(2, 2, 3), ints([[2, 0], [1, 1]]), axis=2, batch_dims=1),
            Sample(x(3), ints([1, 3, -1]), fill_value=0.5),
            Sample(x(3, 2), ints(1)),
            Sample(x(3, 2), integers(3, 0)),
            Sample(x(0, 2), ints([0]), fill_value=1.0),
            Sample(x(50, 70), integers(50, 999)),
            Sample(x(7, 50, 3), integers(50, 7, 40, 9), batch_dims=1),
        ],
        [
            (Sample(x(3, 2), ints([0, 3])), r"index 3 is out of range \[0, 3\)"),
            (Sample(x(3, 0), ints([-1])), "index -1"),
            (Sample(x(3, 2), ints([0]), axis=2), "axis 2"),
            (
                Sample(x(3, 2), ints([[0], [1]]), batch_dims=1),
                r"\(3, 2\) and indices of shape \(2, 1\)",
            ),
            (Sample(x(3, 2), x(2)), "integers"),
        ],
    ),
    Row(
        "gather_nd",
        gather_nd,
        [
            Sample(x(3, 4, 2), ints([[2, 0], [0, 3], [2, 0]])),
            Sample(x(3, 2), ints([1], np.int32)),
            Sample(x(2, 3, 4), ints([[[2, 1]], [[0, 3]]]), batch_dims=1),
            Sample(x(3, 4), integers(3, 0, 2)),
            Sample(x(50, 70, 3), integers(50, 9, 99, 2)),
        ],
        [
            (Sample(x(3, 4), ints([[0, 4]])), "out of range"),
            (Sample(x(3, 4), ints([[1, -1]])), "out of range"),
            (Sample(x(3), ints([[0, 0]])), r"\(1, 2\) do not fit params of shape \(3,\)"),
        ],
    ),
    Row(
        "pad",
        lambda a, paddings, mode="constant", **values: np.pad(a, paddings, mode, **values),
        [
            Sample(x(2, 3), paddings=((1, 0), (2, 1))),
            Sample(x(3), paddings=((0, 2),), constant_values=1.5),
            Sample(x(3, 4), paddings=((2, 1), (0, 3)), mode="reflect"),
            Sample(x(3, 2), paddings=((3, 1), (2, 2)), mode="symmetric"),
            Sample(x(0, 2), paddings=((1, 1), (0, 0))),
            Sample(x(70, 99), paddings=((3, 20), (40, 1)), mode="reflect"),
        ],
        [
            (Sample(x(3), paddings=((3, 0),), mode="reflect"), "widths 3 and 0 do not fit"),
            (Sample(x(3), paddings=((-1, 0),)), "widths -1 and 0 do not fit"),
            (Sample(x(3, 2), paddings=((1, 0),)), "a pair of widths for each axis"),
            (Sample(x(3), paddings=((1, 0),), mode="wrap"), "'wrap'"),
        ],
    ),
    Row(
        "tile",
        lambda a, multiples: np.tile(a, multiples),
        [
            Sample(x(2, 3), multiples=(2, 3)),
            Sample(x(1, 2), multiples=(4, 1)),
            Sample(x(2), multiples=(0,)),
            Sample(x(0, 2), multiples=(2, 2)),
            Sample(x(70, 19), multiples=(3, 20)),
        ],
        [(Sample(x(2, 3), multiples=n), "a multiple of 0 or more") for n in [(2,), (1, -1)]],
    ),
    Row(
        "broadcast_to",
        np.broadcast_to,
        [
            Sample(x(2, 1), shape=(3, 2, 4)),
            Sample(x(), shape=(2,)),
            Sample(x(1), shape=(0,)),
            Sample(x(70, 1), shape=(70, 99)),
        ],
        [(Sample(x(2, 3), shape=n), "does not broadcast") for n in [(2, 4), (3,), (2, 1)]],
    ),
    Row(
        "einsum",
        lambda *operands, equation: np.einsum(equation, *operands),
        [
            Sample(x(2, 3), x(3, 2), equation="ij,jk->ik"),
            Sample(x(2, 1, 2, 2), x(3, 2), equation="...ij, ...j -> ...i"),
            Sample(x(2), x(2, 3), x(3), equation="i,ij,j"),
            Sample(x(3, 2, 3), equation="iji->ji"),
            Sample(x(2, 3), x(4), equation="ab,c->ca"),
            Sample(x(2, 0), x(0, 3), equation="ij,jk"),
            Sample(x(5, 19, 3, 23), x(5, 29, 3, 23), equation="bqhd,bkhd->bhqk"),
        ],
        [
            (Sample(x(2, 3), x(4, 2), equation="ij,jk->ik"), "'j' has the lengths 3 and 4"),
            (Sample(x(2, 3), equation="ij,jk->ik"), "no equation for 1 operands"),
            (Sample(x(2, 3), equation="ijk"), r"ranks \[2\]"),
            (Sample(x(2, 3), equation="ij->ik"), "must name its operands' axes"),
        ],
        silences_zero=False,
        adapt=lambda op: lambda *operands, equation: op(equation, *operands),
    ),
    Row(
        "scatter_add",
        scatter_add,
        [
            Sample(x(3, 2), ints([2, 0, 2]), 4),
            Sample(x(2, 2, 1), ints([[1], [1]], np.int32), 3, axis=-1),
            Sample(x(2, 2, 2), ints([[2, 0], [1, 1]]), 3, axis=2, batch_dims=1),
            Sample(x(3), ints([1, 3, -1]), 3, drop=True),
            Sample(x(0, 2), integers(3, 0), 3),
            Sample(x(2), ints([0, 1]), 0, drop=True),
            Sample(x(999, 70), integers(50, 999), 50),
            Sample(x(7, 40, 9, 3), integers(50, 7, 40, 9), 50, batch_dims=1),
        ],
        [
            (Sample(x(2), ints([0, 3]), 3), r"index 3 is out of range \[0, 3\)"),
            (Sample(x(3), ints([0, 1]), 3), r"\(3,\) do not fit indices of shape \(2,\)"),
            (Sample(x(2), ints([0, 1]), -1), "size must not be negative"),
        ],
    ),
    Row(
        "pack",
        lambda a, mask, axis=0: a[(slice(None),) * axis + (mask,)],
        [Sample(x(3, 2), MASK), Sample(x(2, 2, 3), GRID_MASK, axis=1), Sample(x(3), MASK & False)],
        [
            (Sample(x(4, 2), MASK), "pack: a mask of shape"),
            (Sample(x(2), GRID_MASK), "does not fit"),
        ],
    ),
    Row(
        "unpack",
        unpack,
        [Sample(x(2, 2), MASK), Sample(x(2, 4), GRID_MASK, axis=1), Sample(x(0), MASK & False)],
        [(Sample(x(3, 2), MASK), "unpack: the mask selects 2")],
    ),
    Row(
        "spread",
        spread,
        [
            Sample(x(2, 2), -1, 3),
            Sample(x(3, 2), 0, 2, index=-1),
            Sample(x(2), 0, 0),
            Sample(x(99), 1, 70),
        ],
        [
            (Sample(x(2), 2, 3), "axis 2"),
            (Sample(x(2), 0, -1), "copies"),
            (Sample(x(2), 0, 1, index=2), "index 2"),
        ],
    ),
    Row(
        "unspread",
        unspread,
        [Sample(x(2, 3), -1), Sample(x(2, 2), 0, index=1, size=3), Sample(x(3, 2), 0, index=-1)],
        [(Sample(x(2), 1), "axis 1"), (Sample(x(2), 0, index=3, size=3), "index 3")],
    ),
    Row(
        "transpose",
        lambda a, perm=None: a.transpose(perm),
        [
            Sample(x(2, 3)),
            Sample(x(2, 1, 3), perm=[1, 2, 0]),
            Sample(x(0, 3)),
            Sample(x(*(2, 1) * 6)),
        ],
        [(Sample(x(2, 3), perm=[0, 2]), "2")],
    ),
    Row(
        "reshape",
        np.reshape,
        [Sample(x(2, 3), [-1, 2]), Sample(x(0, 3), [3, 0])],
        [(Sample(x(2, 3), [4]), "6")],
    ),
    Row(
        "concat",
        lambda *parts, axis: np.concatenate(parts, axis),
        [Sample(x(2, 1), x(2, 3), axis=-1), Sample(x(0, 2), x(1, 2), axis=0)],
        [(Sample(x(2, 1), x(3, 1), axis=1), r"\[2,1\].*\[3,1\]")],
        listed=True,
    ),
    Row(
        "stack",
        lambda *parts, axis=0: np.stack(parts, axis),
        [Sample(x(2), x(2), axis=-1), Sample(x(0, 2), x(0, 2))],
        [(Sample(x(2), x(3)), r"\[2\].*\[3\]")],
        listed=True,
    ),
    cut("slice_left", lambda n, length: slice(n)),
    cut("slice_right", lambda n, length: slice(length - n, None)),
    cut("ltrim", lambda n, length: slice(n, None)),
    cut("rtrim", lambda n, length: slice(length - n)),
]
