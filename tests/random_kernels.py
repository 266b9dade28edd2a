"""Draws random kernels. Each step is tried on ordinary tensors, and kept if it works there."""

import numpy as np
import tensorflow as tf

import gradsmith as gs

# N and M are run-time lengths, and D is too long to be unrolled.
N, M, D = 21, 19, 18
SHAPES = [(N, 3), (M, 3), (M,), (N,), (3,), (), (N, D), (M, D), (2, N, 2), (N, 1)]
MAX_ELEMENTS = 20_000

UNARY = [
    gs.sin, gs.cos, gs.tanh, gs.sigmoid, gs.softplus, gs.silu, gs.gelu, gs.erf, gs.atan, gs.square,
    gs.abs, gs.relu, gs.leaky_relu, gs.gaussian, gs.negative,
    lambda x: gs.exp(-x * x),
    lambda x: gs.log(1.5 + gs.sin(x)),
    lambda x: gs.rsqrt(1 + x**2),
    lambda x: (2 + gs.cos(x)) ** -3,
    lambda x: gs.clip_by_value(x, -0.43, 0.61),
    lambda x: x * gs.stop_gradient(x),
    lambda x: x % 0.7310585,
    lambda x: x / x.shape[0] + x.shape[-1] * 0.125,
]  # fmt: skip
BINARY = [
    gs.add, gs.subtract, gs.multiply, gs.multiply, gs.dot, gs.cross, gs.matmul,
    lambda x, y: x / (1.5 + gs.cos(y)),
    lambda x, y: gs.maximum(x, y + 0.013),
    lambda x, y: gs.atan2(x, 1 + y * y),
    lambda x, y: gs.pow(1.5 + gs.sin(x), gs.tanh(y)),
    lambda x, y: gs.where((x > 0.1) & ~(y < -0.2) | (x < -1.1), x * y, gs.sin(y)),
]  # fmt: skip
REDUCTIONS = [
    gs.reduce_sum, gs.reduce_sum, gs.reduce_mean, gs.reduce_max, gs.reduce_min, gs.reduce_logsumexp,
    lambda x, axis, keepdims: gs.norm(x + 3.0, axis=axis, keepdims=keepdims),
]  # fmt: skip


def pick(random, choices):
    return choices[random.integers(len(choices))]


def any_axis(random, x):
    return int(random.integers(x.ndim))


def unary(random, x, y):
    function = pick(random, UNARY)
    return lambda x, y: function(x)


def binary(random, x, y):
    return pick(random, BINARY)


def pairwise(random, x, y):
    function = pick(random, BINARY[:3])
    if x.ndim == y.ndim == 1:
        return lambda x, y: function(x[:, None], y)
    return lambda x, y: function(x[..., :, None, :], y[..., None, :, :])


def reduction(random, x, y):
    function, keepdims = pick(random, REDUCTIONS), random.random() < 0.3
    axis = pick(random, [None, [0, x.ndim - 1], *[any_axis(random, x)] * 6])
    return lambda x, y: function(x, axis, keepdims)


def softmax(random, x, y):
    function, axis = pick(random, [gs.softmax, gs.log_softmax]), any_axis(random, x)
    return lambda x, y: function(x, axis)


def indexing(random, x, y):
    entries = [0, -1, slice(1, None), slice(None, -1), slice(None, None, -2), slice(1, 3), None]
    key = (slice(None),) * any_axis(random, x) + (pick(random, entries),)
    return lambda x, y: x[key]


def joining(random, x, y):
    function, axis = pick(random, [gs.stack, gs.concat]), any_axis(random, x)
    return lambda x, y: function([x, y if len(x.shape) == len(y.shape) else x * x], axis)


def arranging(random, x, y):
    order = random.permutation(x.ndim).tolist()
    return pick(
        random,
        [
            lambda x, y: gs.transpose(x, order),
            lambda x, y: gs.reshape(x, [*x.shape[:-2], -1]),
            lambda x, y: gs.reshape(x, [-1, 2, 3]),
        ],
    )


def indices_from(values, size, spill):
    """Integers that stay put when the values move a little. `spill` puts some out of range."""
    return gs.cast(gs.floor(values * 37.77 + 0.1234), tf.int32) % (size + 2 * spill) - spill


def gathering(random, x, y):
    axis, fill = any_axis(random, x), pick(random, [None, 0.5])
    batch_dims = int(axis > 0 and y.shape[:1] == x.shape[:1] and random.random() < 0.7)
    return lambda x, y: gs.gather(
        x,
        indices_from(y, x.shape[axis], int(fill is not None)),
        axis=axis,
        batch_dims=batch_dims,
        fill_value=fill,
    )


def scattering(random, x, y):
    count, drop = 1 + any_axis(random, x), bool(random.random() < 0.5)
    batch_dims, size = int(random.integers(count + 1)), pick(random, [4, 23, None])

    def step(x, y):
        places = gs.reduce_sum(x, list(range(count, len(x.shape))))
        length = size or y.shape[0]
        indices = indices_from(places, length, int(drop))
        return gs.scatter_add(x, indices, length, batch_dims=batch_dims, drop=drop)

    return step


def nearest(random, x, y):
    axis, function = any_axis(random, x), pick(random, [gs.argmin, gs.argmax])

    def ranked(x):
        # No two differ by rounding alone.
        return x + 1e-7 * gs.cast(gs.range(x.shape[-1]), x.dtype)

    def top(x, y):
        values, indices = gs.top_k(ranked(x), 2)
        return values * gs.cast(indices // 3 + 1, x.dtype)

    def placed(x, y):
        knots = gs.cast(gs.range(y.shape[0]), x.dtype) * 0.1371 - 1.003
        return x * gs.cast(gs.searchsorted(knots, x), x.dtype)

    def chosen(x, y):
        last = len(x.shape) - 1
        return gs.gather(gs.sin(x), function(ranked(x), -1), axis=last, batch_dims=last)

    def counted(x, y):
        counts = gs.reduce_sum(gs.cast(x > 0.123, tf.int32), axis, keepdims=True)
        return x * gs.cast(gs.maximum(counts, 1), x.dtype) / 8

    return pick(random, [top, placed, chosen, counted])


STEPS = [
    *[unary, binary, pairwise, reduction] * 3,
    *[softmax, indexing, indexing, joining, arranging, gathering, gathering, scattering, nearest],
]


def is_ordinary(x):
    """On ordinary tensors, loops are Python's and matrices TensorFlow's."""
    return isinstance(x, tf.Tensor)


def body(random, state, other):
    """A function of those two that keeps the shape of the state, and does not amplify rounding."""
    step = pick(random, STEPS * 2 + LOOPS + [matrices])(random, state, other)
    change = step(state, other)
    if not 0 < np.size(change) <= MAX_ELEMENTS:
        raise ValueError("too large")
    if change.shape == state.shape:
        return lambda state, other: 0.7 * state + gs.sin(step(state, other)) / 4
    return lambda state, other: gs.cos(state + gs.atan(gs.reduce_mean(step(state, other))) / 30)


def scanning(random, x, y):
    count, reverse = pick(random, [0, 1, 3, None]), bool(random.random() < 0.4)
    function, is_folded = body(random, x, y[0]), random.random() < 0.4

    def timed(states, row):
        return function(states[0], row) * gs.cos(states[1]), states[1] + 0.25

    def step(x, y):
        rows, states = y[:count], (x, gs.cast(0.5, x.dtype) * gs.reduce_sum(x[..., None][..., :0]))
        if not is_ordinary(x):
            if is_folded:
                return gs.foldl(timed, rows, states)[0]
            found, _ = gs.scan(timed, rows, states, reverse)
            return x + gs.reduce_sum(gs.sin(found) * gs.cumsum(found), 0) / 9
        found = []
        for row in tf.unstack(rows)[:: -1 if reverse and not is_folded else 1]:
            found.append((states := timed(states, row))[0])
        if is_folded or not found:
            return states[0]
        found = tf.stack(found[:: -1 if reverse else 1])
        return x + tf.reduce_sum(tf.sin(found) * tf.cumsum(found), 0) / 9

    return step


def counting(random, x, y):
    start, stride = pick(random, [(0, 1), (1, 1), (0, 3), (-1, -1), (-2, -2), (99, 1)])
    function = body(random, x, y[0])

    def step(x, y):
        def goes_on(i, _):
            return i < y.shape[0] if stride > 0 else i >= 0

        def advance(i, x):
            return i + stride, function(x, y[i])

        states = start + y.shape[0] * (start < 0), x
        if not is_ordinary(x):
            return gs.while_loop(goes_on, advance, states)[1]
        while goes_on(*states):
            states = advance(*states)
        return states[1]

    return step


def ragged(random, x, y):
    """Each item takes from 0 to 3 steps."""
    rank, most = int(random.integers(x.ndim + 1)), pick(random, [None, None, 0, 1, 2])
    function = body(random, x, y)

    def step(x, y):
        left = indices_from(gs.reduce_sum(x, list(range(rank, len(x.shape)))), 4, 0)
        if not is_ordinary(x):
            return gs.while_loop(
                lambda n, _: n > 0, lambda n, x: (n - 1, function(x, y)), (left, x), most
            )[1]
        for taken in range(3 if most is None else most):
            x = tf.where((left > taken)[(..., *[None] * (x.ndim - rank))], function(x, y), x)
        return x

    return step


def matrices(random, x, y):
    size = pick(random, [1, 2, 3, 3, 4])
    weights, levels = random.normal(size=(size, size)), np.diag(2.0 * np.arange(size) + 3)

    def spectral(values, left, right):
        return gs.matmul(left * gs.log(values)[..., None, :], right, transpose_b=True)

    function = pick(
        random,
        [
            lambda linalg, a: linalg.solve(a, gs.sin(a)[..., :1], adjoint=True),
            lambda linalg, a: linalg.inv(a),
            lambda linalg, a: (
                a * gs.sin(linalg.det(a) / 50 + linalg.slogdet(a)[1])[..., None, None]
            ),
            lambda linalg, a: linalg.cholesky_solve(
                linalg.cholesky(gs.matmul(a, a, True)), gs.sin(a)
            ),
            lambda linalg, a: linalg.triangular_solve(a, gs.sin(a), lower=False),
            lambda linalg, a: spectral(*(found := linalg.eigh(a)), found[1]),
            lambda linalg, a: spectral(*linalg.svd(a)),
        ],
    )

    def step(x, y):
        a = gs.sin(x[..., None, None] * weights.tolist()) / size + levels.tolist()
        return gs.reduce_mean(function(tf.linalg if is_ordinary(x) else gs.linalg, a), [-1, -2])

    return step


LOOPS = [scanning, counting, ragged]
WITH_LOOPS = [*STEPS, *LOOPS * 7, *[matrices] * 7]


def draw(seed, steps, kinds=STEPS):
    """A function that returns one tensor, and inputs for it."""
    random = np.random.default_rng(seed)
    inputs = [tf.constant(random.normal(size=pick(random, SHAPES[:n]))) for n in (2, 3, 8, 10)]
    values, program = list(inputs), []
    while len(program) < steps:
        # Mostly the latest value, so that every step counts.
        first = len(values) - 1 if program else int(random.integers(len(values)))
        operands = [first, int(random.integers(len(values)))]
        try:
            step = pick(random, kinds)(random, *(values[i] for i in operands))
            value = step(*(values[i] for i in operands))
        except (ValueError, IndexError, tf.errors.InvalidArgumentError):
            continue
        if 0 < np.size(value) <= MAX_ELEMENTS and value.ndim <= 4 and np.abs(value).max() < 1e3:
            values.append(value)
            program.append((step, operands))

    def function(*inputs):
        values = list(inputs)
        for step, operands in program:
            values.append(step(*(values[i] for i in operands)))
        return values[-1]

    return function, inputs
