"""Writes small models for tests/stored, by the public interface alone.

python tests/stored_kernels.py primitives FOLDER   every primitive, statement and operator
python tests/stored_kernels.py keras FOLDER        kernels as a loss, an activation and a layer
python tests/stored_kernels.py unchanged FOLDER    special functions, and what `accelerate` gives
python tests/stored_kernels.py running FOLDER      running sums and products
python tests/stored_kernels.py loops FOLDER        loops and small matrices
python tests/stored_kernels.py networks FOLDER     the fused network, and products in a kernel
python tests/stored_kernels.py updates FOLDER      scatters into a tensor, and an open last axis
python tests/stored_kernels.py edits FOLDER        a loop that replaces rows, and draws by tries
python tests/stored_kernels.py draws FOLDER        random numbers, and ops on bits
python tests/stored_kernels.py windows FOLDER      convolutions and poolings
python tests/stored_kernels.py tie_free FOLDER     the convolution of a model's step
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs

UNARY = """abs acos asin atan ceil cos cube erf exp expm1 floor gaussian gelu log log10 log1p
    negative relu round rsqrt sigmoid sign silu sin softplus sqrt square tan tanh"""
BINARY = "add atan2 copysign divide gaussian leaky_relu maximum minimum multiply pow silu subtract"
COMPARISONS = "equal greater greater_equal less less_equal not_equal"
C_UNARY = """acos asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor log
    log10 log1p log2 rint round rsqrt sin sinh sqrt tan tanh trunc"""
C_BINARY = "atan2 copysign fmax fmin fmod hypot pow"


@gs.kernel
def formulas(x):
    a, b, _ = gs.transpose(x)
    a = a - 0.05 * b
    results = [getattr(gs, name)(a) for name in UNARY.split()]
    results += [getattr(gs, name)(a, b) for name in BINARY.split()]
    results += [gs.where(getattr(gs, name)(a, b), a, b) for name in COMPARISONS.split()]
    results += [gs.gelu(a, True), gs.clip_by_value(a, 0.3, b), gs.stop_gradient(a) * b]
    results.append(gs.where(((a > 0.5) & (b > 0.5)) | ~(a > 0.2), a, 0))
    return tuple(results)


@gs.kernel
def arranging(x):
    rows = gs.range(x.shape[0])
    picks = gs.gather(x, (rows * 5 + 3) % 7 + rows // 2) / x.shape[0]
    joined = gs.concat([gs.reshape(gs.stack([x, picks], 1), [-1, 6])[:, ::2], x], 1)
    places = gs.searchsorted(gs.cast(gs.range(4), "float32") / 4, x)
    nearest = gs.reduce_min(gs.square(x[:, None, 0] - x[:, 1]), 1)
    return (
        gs.reduce_min(joined, 1) * gs.reduce_max(joined, 1) + gs.norm(joined, axis=1),
        gs.scatter_add(gs.square(x[:, 0]), places[:, 0], 5),
        gs.reduce_logsumexp(x[:, None, 0] * x[:, 2], 1) + nearest + gs.dot(x, picks),
    )


operators = gs.cuda_kernel(f"""
__global__ void operators(const float* x, float* y, int n) {{
  __shared__ float row[3];
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  assert(i < n);
  row[t] = x[i];
  __syncthreads();
  const float a = row[t], b = row[(t + 1) % 3];
  float parts[2] = {{fmaf(a, b, -a) / b, acoshf(1 + a)}};
  {" ".join(f"parts[0] += {name}f(a);" for name in C_UNARY.split())}
  {" ".join(f"parts[1] += {name}f(a, b);" for name in C_BINARY.split())}
  const int bits = ((~i & 7) | (i << 2)) ^ (i >> 1);
  for (int j = 0; j <= t; ++j) {{
    const bool is_low = !(a > b), is_odd = bits != j, is_last = j == t, is_high = a >= 0.5f;
    if ((is_low && is_odd) || (is_last && is_high)) parts[j & 1] *= bits < 9 ? a - b : b;
  }}
  atomicAdd(y + blockIdx.x, parts[0] + parts[1] * bits);
}}""")


def every_primitive(x):
    def with_gradients(values, orders):
        values = tf.nest.flatten(values)
        found = tf.gradients([y * y for y in values], x) if orders else []
        return values + (found and with_gradients(found, orders - 1))

    results = [
        *with_gradients(formulas(x), 1),
        *with_gradients(arranging(x), 1),
        *with_gradients(gs.kernel(lambda x: gs.tanh(x) * abs(x))(x), 3),
        *with_gradients(operators(x, tf.zeros(16), 48, 16, 3), 2),
    ]
    return tf.stack([tf.reduce_mean(tf.square(y)) for y in results])


def keras_model():
    bend = gs.kernel(lambda x: x % 0.75 + x // 0.75 * gs.tanh(x))
    scale = gs.layers.Kernel(
        lambda x, gain, shift: x * gain + gs.cast(shift, x.dtype),
        {
            "gain": ((None,), "random_normal"),
            "shift": {"shape": (), "dtype": "float64", "autocast": False},
        },
    )
    inner = keras.Sequential([keras.layers.Dense(4), keras.layers.ReLU(), keras.layers.Dense(3)])
    inputs = keras.Input((3,))
    hidden = gs.layers.MLP([4, 4, 3], ["tanh", "relu"])(keras.layers.Dense(3, bend)(scale(inputs)))
    model = keras.Model(inputs, [inner(hidden) + inputs, hidden])
    model.compile("adam", [gs.kernel(lambda a, b: gs.reduce_sum(gs.abs(a - b), -1)), "mse"])
    model.optimizer.build(model.trainable_weights)
    return gs.accelerate(model)


SPECIAL = """acosh asinh atanh bessel_i0e bessel_i1e cosh digamma elu erfc erfinv lgamma sinh"""
SPECIAL_BINARY = "divide_no_nan multiply_no_nan xlog1py xlogy"


def special(x):
    results = [getattr(gs, name)(x + (name == "acosh")) for name in SPECIAL.split()]
    results += [getattr(gs, name)(x, x[::-1]) for name in SPECIAL_BINARY.split()]
    return [*results, gs.polygamma(2, x)]


def unchanged(x):
    count = tf.cast(x * 100, tf.int32)
    hashed = tf.cast((count * 1_103_515_245 - count + 12_345) % 7, x.dtype)
    flat = tf.reshape(tf.nn.silu(x) * hashed, [-1])
    return tf.reduce_prod(1 + (flat[1:] - flat[:-1]) / 50) * tf.maximum(x, 0.5)


def with_unchanged_code(x):
    values = [*special(x), *gs.kernel(special)(x), gs.accelerate(unchanged)(x)]
    values.append(operators(x, tf.zeros(16), 48, 16, 3))
    results = [*values, *(tf.gradients(y * y, x)[0] for y in values)]
    return tf.stack([tf.reduce_mean(tf.square(y)) for y in results])


def running_totals(x):
    totals = gs.accelerate(lambda x: tf.cumsum(x, reverse=True) * tf.math.cumprod(0.5 + x))
    y = totals(tf.reshape(x, [-1]))
    return tf.stack([tf.reduce_mean(y), tf.norm(tf.gradients(y, x)[0])])


@gs.kernel
def looping(x):
    states = gs.scan(lambda h, row: gs.tanh(h * row + x[0]), x, x, reverse=True)
    _, roots = gs.while_loop(
        lambda n, y: n < x * 4, lambda n, y: (n + 1, (y + x / y) / 2), (0 * x, x)
    )
    return gs.reduce_mean(states, 0) + gs.foldl(gs.atan2, roots)


@gs.kernel
def factoring(x):
    a = x[:, :, None] * x[:, None, :] + np.diag([1, 2, 3]).tolist()
    solved = gs.linalg.solve(a, gs.linalg.cholesky_solve(gs.linalg.cholesky(a), x[..., None]))
    sign, size = gs.linalg.slogdet(a)
    factors = [*gs.linalg.eigh(a), *gs.linalg.svd(a[..., :2])]
    return solved, sign * size * gs.linalg.det(a), *map(gs.square, factors)


def loops_and_matrices(x):
    values = [looping(x), *factoring(x)]
    results = [*values, *tf.gradients([tf.sin(y) for y in values], x)]
    return tf.stack([tf.reduce_mean(tf.sin(y)) for y in results])


def networks(x):
    random = np.random.default_rng(0)
    weights = [
        tf.constant(random.normal(size=s) / 3, x.dtype) for s in [(3, 20), (20, 20), (20, 2)]
    ]
    with tf.GradientTape() as tape:
        tape.watch(x)
        values = [gs.mlp(x, weights, None, ["gelu", "relu"], "tanh")]
        values += gs.derivatives(lambda x: gs.mlp(x, weights, None, gs.sin), x)
        waves = list(map(tf.sin, values))
    return tf.stack([tf.reduce_mean(tf.sin(y)) for y in [*values, tape.gradient(waves, x)]])


def updates(x):
    def step(x):
        places = tf.cast(x[:, :2] * 3, tf.int32)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(tf.tensor_scatter_nd_add(x, places, x[:, 2]))
        return y + tape.gradient(y, x)

    rows = gs.accelerate(
        tf.function(lambda x: tf.reduce_sum(tf.sin(x) * x, -1), [tf.TensorSpec([None, None])])
    )
    return rows(gs.accelerate(step)(x))


def edits(x):
    def run(x):
        def step(i, x):
            return i + 1, tf.tensor_scatter_nd_update(x, [[i * 5 % 16]], [tf.sin(x[i] + x[i // 2])])

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.while_loop(lambda i, _: i < 16, step, (0, x))[1]
            y += tf.random.stateless_gamma(x.shape, [1, 2], x)
        counts = tf.random.stateless_poisson(x.shape, [3, 4], 30 * x)
        counts += tf.random.stateless_binomial(x.shape, [5, 6], 50.0, x)
        return y + tape.gradient(y, x) + tf.cast(counts, x.dtype)

    return gs.accelerate(run, strict=True, autograph=False)(x)


def draws(x):
    def step(x):
        counts = tf.cast(x * 100, tf.int32)
        noise = tf.random.stateless_normal(x.shape, counts[0, :2])
        mixed = tf.bitwise.left_shift(counts | 5, 2) ^ tf.bitwise.right_shift(counts & 126, 1)
        return tf.cast(mixed, x.dtype) + x * noise

    return gs.accelerate(step, strict=True)(x)


def windows(x):
    images, filters = tf.reshape(x, [2, 4, 3, 2]), tf.reshape(x[:8], [2, 2, 2, 3])
    with tf.GradientTape() as tape:
        tape.watch([images, filters])
        y = gs.conv(images, filters - 0.4, [2, 1], "SAME")
        values = [y, gs.max_pool(y, 2, 1, "SAME"), gs.avg_pool(y, 2, 2, "SAME")]
        waves = list(map(tf.sin, values))
    results = [*values, *tape.gradient(waves, [images, filters])]
    return tf.stack([tf.reduce_mean(tf.sin(y)) for y in results])


def step_of_a_model():
    model = gs.accelerate(keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Conv2D(5, 3)]))
    model.make_predict_function()
    return model, lambda x: model.predict_function([tf.reshape(x, [1, 4, 4, 3])])


def twin_model():
    inputs = keras.Input((3,))
    hidden = gs.accelerate(keras.layers.LayerNormalization())(inputs)
    model = keras.Model(inputs, [keras.layers.Dense(3)(hidden), hidden])
    model.compile("adam", [gs.accelerate(keras.losses.Huber()), "mse"])
    model.optimizer.build(model.trainable_weights)
    return model


def write(part, folder):
    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).uniform(0.1, 0.9, (16, 3)).astype(np.float32)
    kept = {"x": x}
    functions = {
        "primitives": every_primitive,
        "unchanged": with_unchanged_code,
        "running": running_totals,
        "loops": loops_and_matrices,
        "networks": networks,
        "updates": updates,
        "edits": edits,
        "draws": draws,
        "windows": windows,
    }
    module = tf.Module()
    if part == "tie_free":
        model, functions[part] = step_of_a_model()
        module.weights = [x.value for x in model.weights]
    if function := functions.get(part):
        module.f = tf.function(function, [tf.TensorSpec(x.shape)], autograph=False)
        tf.saved_model.save(module, folder / "saved_model")
        kept["saved_model"] = module.f(x)
    if make := {"keras": keras_model, "unchanged": twin_model}.get(part):
        model = make()
        kept |= {"keras": model(x)[0], "loss": model.evaluate(x, [x, x], verbose=0)[0]}
        model.save(folder / "model.keras")
    np.savez(folder / "outputs.npz", **kept)


if __name__ == "__main__":
    write(sys.argv[1], pathlib.Path(sys.argv[2]))
