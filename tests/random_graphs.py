"""Random TensorFlow functions, of ops that the compiler has and of ops that it lacks.

Every value is a matrix of n rows or one, with the program's own number of columns or one. They
start as multiples of a half, so ties and kinks are common.
"""

import math

import numpy as np
import tensorflow as tf


@tf.custom_gradient
def _clipped_gradient(x):
    return 2 * x, lambda upstream: tf.clip_by_value(upstream * x, -0.7, 0.7)


@tf.custom_gradient
def _gradient_by_cumsum(x):
    y = tf.tanh(x)
    return y, lambda upstream: tf.cumsum(upstream, axis=0) * (1 + y)


@tf.function
def _nested(x, y):
    return tf.where(x > y, x - y, tf.square(y))


def _overflowing(x):
    hashed = tf.cast(2 * tf.clip_by_value(x, -4, 4), tf.int32) * 1_103_515_245 + 12_345
    return x * tf.cast(hashed * hashed % 7 + hashed // 2**30, x.dtype) / 4


def _asserted(x, y):
    with tf.control_dependencies([tf.debugging.assert_less(tf.tanh(x), 2 * tf.ones_like(x))]):
        return x * tf.sin(y)


def _reshaped(x):
    flat = tf.reshape(x, [-1])
    return tf.reshape(flat * tf.cast(tf.range(tf.size(flat)) % 2, x.dtype), tf.shape(x))


def _inner_slope(x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.reduce_sum(tf.tanh(x * y))
    return tape.gradient(energy, x)


def _rows(x):
    return tf.cast(tf.shape(x)[0], x.dtype)


def _among_rows(x, y):
    return tf.reduce_sum(tf.exp(-tf.square(x[:, None] - y[None])), 1) / (1 + _rows(y))


# These give exact results on exact inputs, so they may come before a tie.
EXACT = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: tf.clip_by_value(x * y, -4, 4),
    tf.maximum,
    tf.minimum,
    _nested,
    lambda x, y: tf.abs(x),
    lambda x, y: tf.nn.relu(x),
    lambda x, y: tf.stop_gradient(x) + y,
    lambda x, y: tf.reduce_max(x, 1, keepdims=True),
    lambda x, y: x - tf.reduce_min(tf.pad(y, [[0, 1], [0, 0]]), 0, keepdims=True),
    lambda x, y: tf.concat([x[1:], x[:1]], 0) - x,
    lambda x, y: tf.reverse(x, [0]),
    lambda x, y: tf.cumsum(x, axis=0),
    lambda x, y: tf.cumsum(x, axis=1),
    lambda x, y: tf.sort(x, axis=1),
    lambda x, y: _clipped_gradient(x),
    lambda x, y: _overflowing(x),
    lambda x, y: _reshaped(x),
    lambda x, y: x + tf.zeros(tf.shape(y), y.dtype),
    lambda x, y: tf.cond(tf.reduce_sum(x) > 0, lambda: 2 * x, lambda: -x),
]
SMOOTH = [
    lambda x, y: tf.tanh(x) * y,
    lambda x, y: x / (1 + tf.square(y)),
    lambda x, y: tf.nn.silu(x),
    lambda x, y: tf.nn.softmax(x + y),
    lambda x, y: x - tf.reduce_sum(y, 0, keepdims=True) / (1 + _rows(y)),
    _among_rows,
    lambda x, y: tf.math.lgamma(1 + tf.square(x)),
    lambda x, y: tf.math.cumprod(1 + tf.sigmoid(x) / x.shape[1], axis=1),
    lambda x, y: _gradient_by_cumsum(x),
    _asserted,
    _inner_slope,
]


def _both(x, y):
    return x + 0 * y, y + 0 * x


def _scanned(x, y, reverse=False):
    x, y = _both(x, y)
    start = tf.reduce_sum(x, 0) / 8
    return tf.scan(lambda h, row: tf.sin(h * row[0]) + row[1], (x, y), start, reverse=reverse)


def _folded(x, y):
    return tf.foldl(lambda h, row: tf.cos(h + tf.reduce_sum(row)), y, x)


def _mapped(x, y):
    return tf.map_fn(lambda row: tf.foldl(lambda h, i: tf.sin(h + i), row, row), x)


def _trajectory(x, y):
    """By AutoGraph, with a first element that is written before the loop."""
    rows = tf.TensorArray(x.dtype, size=tf.shape(x)[0] + 1, element_shape=x.shape[1:])
    h = tf.reduce_sum(x, 0) / 8
    rows = rows.write(0, h)
    for i in tf.range(tf.shape(x)[0]):
        if tf.reduce_sum(h) > 0.123:
            h = tf.sin(h - x[i])
        else:
            h += tf.cast(i, x.dtype) * x[i] / 8
        rows = rows.write(i + 1, h)
    return rows.stack()[1:] + rows.stack()[:-1]


def _edited(x, y):
    """Each step reads and writes rows that lie anywhere, in a list and in a tensor."""
    x, y = _both(x, y)
    count = tf.shape(x)[0]
    rows = tf.TensorArray(x.dtype, count, clear_after_read=False).unstack(y)
    for i in tf.range(count):
        j = (i * i + 1) % count
        rows = rows.write(j, tf.sin(rows.read(i // 2) + x[i]))
        if i % 3 > 0:
            x = tf.tensor_scatter_nd_update(x, [[j]], [x[i // 3] * rows.read(i)])
    return x + rows.stack()


def _shrunk(x, y):
    """It takes no step, or many, and some rows stop before the others."""
    for _ in tf.range(9):
        is_large = tf.abs(x) > 1.37
        if not tf.reduce_any(is_large):
            break
        x = tf.where(is_large, x * 0.6 + tf.sin(x) / 9, x)
    return x


def _data_says_how_often(x, y):
    count = tf.cast(tf.reduce_sum(tf.floor(tf.tanh(y) + 1.123)), tf.int32) % 3
    return tf.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, tf.sin(h) * x), (0, x))[1]


def _matrix(x):
    weights = tf.constant([[1, 0.3, -0.7], [0.3, -0.4, 0.9], [-0.7, 0.9, 0.2]], x.dtype)
    return tf.sin(x[..., None, None] * weights) / 3 + np.diag([2.0, 4, 6])


def _factored(x, y):
    a = _matrix(x)
    solved = tf.linalg.solve(a, tf.linalg.cholesky(a))
    spectra = tf.linalg.eigh(a)[0] * tf.linalg.svd(tf.linalg.inv(a))[0]
    return tf.linalg.det(solved) + tf.reduce_sum(tf.sin(spectra), -1)


LOOPS = [
    _scanned,
    lambda x, y: _scanned(x, y, reverse=True),
    _folded,
    _mapped,
    tf.function(_trajectory),
    tf.function(_edited),
    tf.function(_shrunk),
    _data_says_how_often,
    _factored,
]


def _through(dtype):
    def step(x, y):
        narrow = tf.cast(tf.stop_gradient(tf.clip_by_value(x, -4, 4) / 10), dtype)
        return y + tf.cast(tf.floor(narrow * 10 + 0.3), x.dtype) / 2

    return step


def _hashing(x, y):
    step = lambda i, h, x: (i + 1, h + 0x61C88647, x + tf.cast(h % 3, x.dtype) / 2)  # noqa: E731
    return tf.while_loop(lambda i, *_: i < 3, step, (0, tf.constant(5), x))[2]


MIXED_TYPES = [*map(_through, ["float32", "float16", "bfloat16"]), _hashing]


def _distances(x, points):
    return tf.reduce_sum(tf.square(tf.tanh(x)[:, None] - points), -1)


def _nearest(x, points, pairs):
    return x + tf.reduce_min(_distances(x, points), 1, keepdims=True) / points.shape[1]


def _cluster(x, points, pairs):
    d = _distances(x, points)
    mask = tf.cast(tf.equal(d, tf.reduce_min(d, 1, keepdims=True)), x.dtype)
    return x + tf.reduce_sum(mask[..., None] * points, 1)


def _best_two(x, points, pairs):
    scores = tf.reduce_sum((2 + tf.tanh(x))[:, None] * points, -1)
    is_best = scores >= tf.math.top_k(scores, 2).values[:, 1:]
    return tf.reduce_sum(tf.where(is_best, tf.sin(scores), 0), 1, keepdims=True) + x


def _attention(x, points, pairs):
    weights = tf.nn.softmax(-_distances(x, points))
    return tf.reduce_sum(weights[..., None] * points, 1)


def _looked_up(x, points, pairs):
    rows = tf.concat([tf.gather(2 * points, pairs[:, i]) for i in (0, 1)], 1)
    return x * tf.sin(rows)[:, ::2]


def _layer(x, points, pairs):
    weights = tf.matmul(points, tf.cos(points), transpose_a=True) / _rows(points)
    return tf.nn.relu((x + 0 * points[0]) @ weights / points.shape[1] + 0.123)


# These take points of another number than the rows, and two indices into those for each row.
WITH_POINTS = [_nearest, _cluster, _best_two, _attention, _looked_up, _layer]


def _noisy_loop(x, y):
    def step(i, h):
        return i + 1, tf.sin(h) * tf.random.stateless_uniform([], [i, 1], dtype=h.dtype)

    return tf.while_loop(lambda i, _: i < 2, step, (0, x))[1]


def _loop_with_a_rare_draw(x, y):
    """It stays TensorFlow's, with kernels in its body."""

    def step(i, h):
        noise = tf.random.stateless_truncated_normal([], [i, 1], dtype=h.dtype)
        return i + 1, tf.tanh(h * noise + x) * h

    return tf.while_loop(lambda i, _: i < 2, step, (0, x))[1]


def _noisy(x, y):
    seed = tf.shape(x)[::-1]
    kept = tf.nn.experimental.stateless_dropout(x, 0.25, seed)
    return kept + y * tf.random.stateless_normal(tf.shape(x), seed + 1, dtype=x.dtype)


def _growing(x, y):
    """Its state may start with one row, and get more."""
    start, invariants = y + tf.zeros_like(x[:1]), (tf.TensorShape([]), tf.TensorShape([None, None]))
    step = lambda i, h: (i + 1, tf.sin(h) + x)  # noqa: E731
    end = tf.while_loop(lambda i, _: i < 2, step, (0, start), invariants)[1]
    return tf.ensure_shape(end, [None, start.shape[1]])


def uneven_choice(x, y):
    yes, no = (
        (lambda: tf.sin(x) * x),
        (lambda: tf.cos(y) * y[:, :1] + tf.zeros(x.shape[1], x.dtype)),
    )
    return tf.cond(tf.reduce_sum(y) > 0.123, lambda: yes() + tf.zeros(y.shape[1], y.dtype), no)


# TensorFlow's While or If may have to stay.
LEFT = [_noisy_loop, _loop_with_a_rare_draw, _noisy, _growing, uneven_choice]
# On both sides of each length at which the compiler changes its ways.
WIDTHS = [3] * 6 + [2, 4, 5, 7, 8, 9, 16, 17, 24, 25, 48, 49, 128, 129]


class RandomGraph:
    def __init__(self, seed):
        self._random = random = np.random.default_rng(seed)
        self.width, self.tape = int(random.choice(WIDTHS)), random.choice(["inside", "outside"])
        self.weights = tf.Variable(self._halves(1, self.width))
        self.state = tf.Variable(self._halves(1, self.width), trainable=False)
        self._start = self.state.numpy()
        exact, smooth = (
            [EXACT] * 3 + [MIXED_TYPES],
            [SMOOTH, SMOOTH, WITH_POINTS, WITH_POINTS, LEFT],
        )
        smooth += [LOOPS] * (self.width < 8)
        tables = [exact[random.integers(len(exact))] for _ in range(random.integers(1, 5))]
        tables += [smooth[random.integers(len(smooth))] for _ in range(random.integers(1, 4))]
        # Each takes two of the latest values.
        self._steps = [
            (table[random.integers(len(table))], random.integers(1, 4, 2)) for table in tables
        ]
        self._assigns_at = random.integers(3 * len(tables))
        self.signature = None
        if random.integers(2):
            self.signature = [
                tf.TensorSpec([None, n], tf.float64) for n in (self.width, 1, self.width)
            ]
            self.signature.append(tf.TensorSpec([None, 2], tf.int32))

    @property
    def steps(self):
        return {step for step, _ in self._steps}

    def _halves(self, *shape):
        return tf.constant(self._random.integers(-4, 5, shape) / 2)

    def inputs(self, are_large=False):
        """The second may have one row where the first has more. Threads share out large ones."""
        random = self._random
        rows, points = random.choice([1, 2, 16, 17, 21, 40]), random.choice([2, 5, 16, 17, 35])
        if are_large:
            rows, points = random.integers(4000, 8000, 2) // math.isqrt(40 * self.width)
            rows *= 1 if self.steps.intersection([_among_rows, *WITH_POINTS, *LOOPS]) else 100
        return [
            self._halves(rows, self.width),
            self._halves(rows if random.integers(3) else 1, 1),
            tf.constant(random.normal(size=(points, self.width))),
            tf.constant(random.integers(points, size=(rows, 2)), tf.int32),
        ]

    def reset(self):
        self.state.assign(self._start)

    def _results(self, x, y, points, pairs):
        values = [x * self.weights, y + self.state, x]
        for number, (step, (a, b)) in enumerate(self._steps):
            others = (points, pairs) if step in WITH_POINTS else (values[-b],)
            values.append(step(values[-a], *others))
            if number == self._assigns_at:
                whole = tf.floor(tf.stop_gradient(values[0]))
                self.state.assign_add(tf.reduce_sum(whole, 0, keepdims=True) % 2)
                values[-1] += self.state
        # Nothing else has an Asinh, so the tests can tell that this part was compiled.
        last = tf.asinh(values[-1] * 2) + tf.tanh(values[-2] * values[-3])
        return last, tf.cast(values[2] > 0, tf.int32)

    def __call__(self, x, y, points, pairs):
        if self.tape == "outside":
            return self._results(x, y, points, pairs)
        sources = [x, y, points, self.weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = self._results(x, y, points, pairs)
            loss = tf.reduce_sum(tf.sin(results[0]))
        return *results, *tape.gradient(loss, sources, unconnected_gradients="zero")
