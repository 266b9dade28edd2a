"""Likelihoods that are maximised, or differentiated."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from benchmarks.programs import Decorator, Job


def _crystal_ball(x: Any, mu: Any, sigma: Any, alpha: Any, n: Any) -> tf.Tensor:
    t = (x - mu) / sigma
    is_tail = t < -alpha
    height = (n / alpha) ** n * tf.exp(-(alpha**2) / 2)
    tail = height * (n / alpha - alpha - tf.where(is_tail, t, -alpha)) ** -n
    return tf.where(is_tail, tail, tf.exp(-(t**2) / 2))


def lbfgs(function: Decorator) -> Job:
    """A Crystal Ball on an exponential, fitted to 300,000 events in float64."""
    random, low, high = np.random.default_rng(0), 5.0, 5.6
    peak, tail = random.normal(5.28, 0.02, 90_000), 5.28 - random.exponential(0.05, 10_000)
    masses = np.concatenate([peak, tail, low + random.exponential(0.5, 290_000)])
    events = tf.constant(masses[(masses > low) & (masses < high)])
    grid = tf.constant(np.linspace(low, high, 2001))

    def loss(p: tf.Tensor) -> tf.Tensor:
        shape = 5.28 + 0.01 * p[0], 0.02 * tf.exp(p[1]), tf.exp(p[2]), 3 * tf.exp(p[3])
        slope, fraction = -1 - p[4], tf.sigmoid(p[5])
        area = tf.reduce_mean(_crystal_ball(grid, *shape)) * (high - low)
        signal = _crystal_ball(events, *shape) / area
        background = slope * tf.exp(slope * (events - low)) / (tf.exp(slope * (high - low)) - 1)
        return -tf.reduce_mean(tf.math.log(fraction * signal + (1 - fraction) * background))

    @function
    def fit(start: tf.Tensor) -> tf.Tensor:
        result = tfp.optimizer.lbfgs_minimize(
            lambda p: tfp.math.value_and_gradient(loss, p), start, tolerance=1e-5, max_iterations=15
        )
        return tf.concat([result.position, [result.objective_value]], 0)

    return lambda: fit(tf.zeros(6, tf.float64)).numpy()


def time_series(function: Decorator) -> Job:
    """A local trend with 12 seasons on 200 points: the likelihood and its gradient, 5 times."""
    t, noise = np.arange(200), np.random.default_rng(0).normal(size=200)
    series = (0.05 * t + np.sin(t * np.pi / 6) + 0.2 * noise).astype("float32")
    trend = tfp.sts.LocalLinearTrend(observed_time_series=series)
    seasons = tfp.sts.Seasonal(12, observed_time_series=series)
    model = tfp.sts.Sum([trend, seasons], observed_time_series=series)

    @function
    def step(p: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(p)
            value = model.make_state_space_model(200, tf.unstack(p)).log_prob(series[:, None])
        return tf.concat([[value], tape.gradient(value, p)], 0)

    return lambda: [step(tf.fill([4], 0.1)).numpy() for _ in range(5)][-1]


def gaussian_process(function: Decorator) -> Job:
    """GPflow's SVGP with 100 inducing points, in float64: 100 steps of Adam on 1000 rows."""
    import gpflow

    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (20_000, 4))
    y = np.sin(3 * x[:, :1]) * x[:, 1:2] + 0.2 * random.normal(size=(len(x), 1))
    parts = zip(np.split(x, 20), np.split(y, 20), strict=True)
    batches = [tuple(map(tf.constant, part)) for part in parts]
    kernel = gpflow.kernels.Matern52(lengthscales=np.ones(4))
    model = gpflow.models.SVGP(kernel, gpflow.likelihoods.Gaussian(), x[:100], num_data=len(x))
    optimizer = tf_keras.optimizers.legacy.Adam(0.01)

    @function
    def step(batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = model.training_loss(batch)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    return lambda: [step(batches[i % 20]).numpy() for i in range(100)][-1:]


def adaptive_ode(function: Decorator) -> Job:
    """256 predator-prey systems by Dormand and Prince, with the adjoint's gradient, 5 times."""
    start = tf.constant(np.random.default_rng(0).uniform(0.5, 2, (2, 256)))

    def slopes(_: tf.Tensor, y: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
        meetings = y[0] * y[1]
        return tf.stack([rates[0] * y[0] - rates[1] * meetings, meetings - rates[2] * y[1]])

    @function
    def step(rates: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(rates)
            solution = tfp.math.ode.DormandPrince(rtol=1e-6, atol=1e-8).solve(
                slopes, 0.0, start, np.linspace(1, 10, 10), constants={"rates": rates}
            )
            loss = tf.reduce_mean(tf.square(solution.states - 1))
        return tf.concat([[loss], tape.gradient(loss, rates)], 0)

    return lambda: [step(tf.constant([1.1, 0.9, 1.3], tf.float64)).numpy() for _ in range(5)][-1]
