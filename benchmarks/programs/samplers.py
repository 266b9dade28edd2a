"""Bayesian inference with TensorFlow Probability."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from benchmarks.programs import Decorator, Job

tfb, tfd = tfp.bijectors, tfp.distributions


def hmc(function: Decorator) -> Job:
    """A model with 85 intercepts: 16 chains, 200 + 200 draws of 8 leapfrog steps."""
    groups, rows, chains, random = 85, 919, 16, np.random.default_rng(0)
    county = random.integers(0, groups, rows).astype("int32")
    floor = random.integers(0, 2, rows).astype("float32")
    means = 1.5 + 0.4 * random.normal(size=groups)[county] - 0.7 * floor
    y = (means + 0.7 * random.normal(size=rows)).astype("float32")

    @tfd.JointDistributionCoroutineAutoBatched
    def model() -> Iterator[Any]:
        mu = yield tfd.Normal(0.0, 10.0, name="mu")
        tau = yield tfd.HalfCauchy(0.0, 5.0, name="tau")
        a = yield tfd.Sample(tfd.Normal(mu, tau), groups, name="a")
        b: Any = yield tfd.Normal(0.0, 10.0, name="b")
        sigma = yield tfd.HalfCauchy(0.0, 5.0, name="sigma")
        yield tfd.Normal(tf.gather(a, county) + b * floor, sigma, name="y")

    @function
    def sample(state: list[tf.Tensor], seed: tf.Tensor) -> Any:
        kernel = tfp.mcmc.HamiltonianMonteCarlo(lambda *x: model.log_prob((*x, y)), 0.01, 8)
        bijectors = [tfb.Identity(), tfb.Exp(), tfb.Identity(), tfb.Identity(), tfb.Exp()]
        kernel = tfp.mcmc.TransformedTransitionKernel(kernel, bijectors)
        kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(kernel, num_adaptation_steps=160)
        return tfp.mcmc.sample_chain(
            200, state, kernel=kernel, num_burnin_steps=200, trace_fn=None, seed=seed
        )

    ones = tf.ones(chains)
    state = [ones, ones, tf.ones((chains, groups)), 0 * ones, ones]
    return lambda: [np.mean(x) for x in sample(state, tf.constant([1, 2]))]


def _classes(rows: int, columns: int) -> tuple[tf.Tensor, tf.Tensor]:
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, columns))
    is_set = random.logistic(size=rows) < x @ random.normal(size=columns)
    return tf.constant(x, "float32"), tf.constant(is_set, "float32")


def nuts(function: Decorator) -> Job:
    """A logistic regression of 2000 x 12: 4 chains, 100 + 100 draws."""
    x, y = _classes(2000, 12)

    def log_prob(w: tf.Tensor) -> tf.Tensor:
        likelihood = tfd.Bernoulli(logits=tf.linalg.matvec(x, w)).log_prob(y)
        return tf.reduce_sum(likelihood, -1) + tf.reduce_sum(tfd.Normal(0.0, 3.0).log_prob(w), -1)

    @function
    def sample(state: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        kernel = tfp.mcmc.NoUTurnSampler(log_prob, step_size=0.03, max_tree_depth=6)
        return tfp.mcmc.sample_chain(
            100, state, kernel=kernel, num_burnin_steps=100, trace_fn=None, seed=seed
        )

    return lambda: np.mean(sample(tf.zeros((4, 12)), tf.constant([1, 2])), (0, 1))


def variational(function: Decorator) -> Job:
    """A mean field for a Poisson regression of 5000 x 20: 300 steps of Adam on 16 draws."""
    x, _ = _classes(5000, 20)
    counts = tf.constant(np.random.default_rng(1).poisson(np.exp(x[:, 0] / 2)), "float32")
    scale = tfp.util.TransformedVariable(tf.fill([20], 0.1), tfb.Softplus())
    surrogate = tfd.Independent(tfd.Normal(tf.Variable(tf.zeros(20)), scale), 1)
    optimizer = tf_keras.optimizers.Adam(0.02)
    optimizer.build(surrogate.trainable_variables)

    def log_prob(w: tf.Tensor) -> tf.Tensor:
        likelihood = tfd.Poisson(log_rate=tf.matmul(w, x, transpose_b=True)).log_prob(counts)
        return tf.reduce_sum(likelihood, -1) + tf.reduce_sum(tfd.Normal(0.0, 1.0).log_prob(w), -1)

    @function
    def fit(seed: tf.Tensor) -> tf.Tensor:
        return tfp.vi.fit_surrogate_posterior(
            log_prob, surrogate, optimizer, num_steps=300, sample_size=16, seed=seed
        )

    return lambda: [np.mean(fit(tf.constant([1, 2]))[-50:])]


def particle_filter(function: Decorator) -> Job:
    """Stochastic volatility: 20,000 particles through 200 observations."""
    returns = tf.constant(np.random.default_rng(0).standard_t(6, 200), "float32")

    @function
    def likelihood(returns: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        _, _, _, increments = tfp.experimental.mcmc.particle_filter(
            returns,
            initial_state_prior=tfd.Normal(0.0, 1.0),
            transition_fn=lambda _, state: tfd.Normal(0.95 * state, 0.25),
            observation_fn=lambda _, state: tfd.StudentT(8.0, 0.0, tf.exp(state / 2)),
            num_particles=20_000,
            seed=seed,
        )
        return tf.reduce_sum(increments)

    return lambda: [likelihood(returns, tf.constant([1, 2])).numpy()]
