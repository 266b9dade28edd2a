"""The Hessian of Rosenbrock's function at its minimum, and a product with it in forward mode."""

import tensorflow as tf

import gradsmith as gs


def rosenbrock(point: tf.Tensor) -> tf.Tensor:
    x, y = point[0], point[1]
    return gs.square(1 - x) + 100 * gs.square(y - gs.square(x))


def gradient(point: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(point)
        value = rosenbrock(point)
    return tape.gradient(value, point)


point = tf.constant([1.0, 1.0], tf.float64)

with tf.GradientTape(persistent=True) as tape:
    tape.watch(point)
    slopes = gradient(point)
hessian = tape.jacobian(slopes, point, experimental_use_pfor=False)
print("hessian:", hessian.numpy().tolist())

direction = tf.constant([1.0, 2.0], tf.float64)
with tf.autodiff.ForwardAccumulator(point, direction) as accumulator:
    slopes = gradient(point)
print("hessian times [1, 2]:", accumulator.jvp(slopes).numpy().tolist())
