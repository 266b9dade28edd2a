"""Trains on two devices, or as one of the workers that the variable TF_CONFIG names."""

import os

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs

if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@gs.kernel
def bumps(x: tf.Tensor, centres: tf.Tensor) -> tf.Tensor:
    return gs.exp(-gs.reduce_sum(gs.square(x[:, None, :] - centres), axis=-1))


def train(strategy: tf.distribute.Strategy) -> np.ndarray:
    """Returns all the weights after ten steps."""
    keras.utils.set_random_seed(0)
    x = tf.random.stateless_normal((64, 2), (0, 0))
    y = tf.sin(x[:, :1] * x[:, 1:])
    with strategy.scope():
        layers = [gs.layers.Dense(3, "gelu"), gs.layers.Kernel(bumps, {"centres": (8, 3)})]
        model = keras.Sequential([keras.Input((2,)), *layers, gs.layers.Dense(1)])

    def gradients(rows: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            errors = gs.mse(gs.gather(y, rows), model(gs.gather(x, rows)), axis=-1)
            loss = gs.reduce_sum(errors) / len(x)
        return tape.gradient(loss, model.trainable_weights)

    @tf.function
    def step(rows: tf.Tensor) -> list[tf.Tensor]:
        return [strategy.reduce("sum", part, None) for part in strategy.run(gradients, [rows])]

    rows = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.range(replica.replica_id_in_sync_group, 64, replica.num_replicas_in_sync)
    )
    for _ in range(10):
        for weight, gradient in zip(model.trainable_weights, step(rows), strict=True):
            weight.assign_sub(0.3 * gradient)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


difference = np.abs(train(strategy) - train(tf.distribute.get_strategy())).max()
print(
    f"{strategy.num_replicas_in_sync} replicas; the weights differ from one's by {difference:.1e}"
)
