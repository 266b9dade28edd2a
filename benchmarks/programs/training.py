"""Networks that are trained by a loop in Python."""

import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.programs import Decorator, Job


def _network(inputs: int, width: int, outputs: int, activation: str) -> keras.Model:
    hidden = [keras.layers.Dense(width, activation) for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])


def gan(function: Decorator) -> Job:
    """A ring in the plane, by two networks of width 64: 300 steps on 256 points."""
    keras.utils.set_random_seed(0)
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (10, 256))
    batches = [tf.constant(np.stack([np.cos(a), np.sin(a)], -1), "float32") for a in angles]
    generator, critic = _network(8, 64, 2, "leaky_relu"), _network(2, 64, 1, "leaky_relu")
    optimizers = [keras.optimizers.Adam(1e-4) for _ in range(2)]
    entropy = keras.losses.BinaryCrossentropy(from_logits=True)
    seeds = keras.random.SeedGenerator(1)

    @function
    def step(points: tf.Tensor) -> list[tf.Tensor]:
        noise = keras.random.normal((256, 8), seed=seeds)
        with tf.GradientTape() as first, tf.GradientTape() as second:
            real, fake = critic(points), critic(generator(noise))
            fooling = entropy(tf.ones_like(fake), fake)
            telling = entropy(tf.ones_like(real), real) + entropy(tf.zeros_like(fake), fake)
        parts = [(first, fooling, generator), (second, telling, critic)]
        slopes = [tape.gradient(loss, model.trainable_variables) for tape, loss, model in parts]
        for optimizer, own, model in zip(optimizers, slopes, (generator, critic), strict=True):
            optimizer.apply(own, model.trainable_variables)
        return [fooling, telling]

    return lambda: np.array([step(batches[i % 10]) for i in range(300)][-1])


def policy_gradient(function: Decorator) -> Job:
    """REINFORCE on 128 pendulums, written in TensorFlow: 20 episodes of 100 steps."""
    keras.utils.set_random_seed(0)
    policy, optimizer = _network(3, 32, 1, "tanh"), keras.optimizers.Adam(1e-3)

    @function
    def step(episode: tf.Tensor) -> tf.Tensor:
        angle, speed = tf.unstack(tf.random.stateless_uniform((2, 128), [episode, -1], -1, 1))
        reward = log_prob = tf.zeros(128)
        with tf.GradientTape() as tape:
            for t in tf.range(100):
                mean = policy(tf.stack([tf.cos(angle), tf.sin(angle), speed], -1))[:, 0]
                noise = tf.random.stateless_normal([128], [episode, t])
                torque = tf.stop_gradient(mean + 0.5 * noise)
                log_prob -= 2 * tf.square(torque - mean)
                speed += 0.05 * (10 * tf.sin(angle) + 3 * tf.clip_by_value(torque, -2, 2))
                angle += 0.05 * speed
                reward += tf.cos(angle) - 0.01 * tf.square(speed)
            loss = -tf.reduce_mean((reward - tf.reduce_mean(reward)) * log_prob)
        optimizer.apply(tape.gradient(loss, policy.trainable_variables), policy.trainable_variables)
        return tf.reduce_mean(reward)

    return lambda: [np.mean([step(tf.constant(episode)) for episode in range(20)])]


def deepxde(function: Decorator) -> Job:
    """DeepXDE's Burgers equation: 100 steps of Adam on 2780 points, 3 layers of 20."""
    os.environ["DDE_BACKEND"] = "tensorflow"
    import deepxde as dde

    def residual(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        by_x, by_t = (dde.grad.jacobian(y, x, i=0, j=j) for j in range(2))
        return by_t + y * by_x - 0.01 / np.pi * dde.grad.hessian(y, x, i=0, j=0)

    dde.config.set_random_seed(0)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, is_on: is_on),
        dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, is_on: is_on),
    ]
    data = dde.data.TimePDE(domain, residual, conditions, 2540, 80, 160)
    model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3, verbose=0)
    # The library has the decorator in its own source.
    model.outputs_losses_train = function(model.outputs_losses_train.python_function)
    model.train_step = function(model.train_step.python_function)

    def job() -> Any:
        history, _ = model.train(iterations=100, verbose=0)
        return history.loss_train[-1]

    return job
