"""One dense layer, forward and backward: a kernel each way."""

import tensorflow as tf

import gradsmith as gs

tf.random.set_seed(0)
x = tf.random.normal((8, 4))
w = tf.Variable(tf.random.normal((4, 3)))
b = tf.Variable(tf.zeros(3))


def loss(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return gs.reduce_sum(gs.dense(x, w, b, activation="tanh"))


with tf.GradientTape() as tape:
    value = loss(x, w, b)
dw, db = tape.gradient(value, [w, b])

print(f"loss: {value:.4f}\ndw:\n{dw}\ndb: {db}")
print(f"error against finite differences: {gs.check_gradients(loss, x, w, b):.1e}")
