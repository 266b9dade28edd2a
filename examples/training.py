"""Recovers the line y = 3 x - 1 by gradient descent on the mean squared error."""

import tensorflow as tf

import gradsmith as gs

x = tf.linspace(-1.0, 1.0, 100)[:, None]
y = 3 * x - 1
w = tf.Variable([[0.0]])
b = tf.Variable([0.0])


@tf.function
def step() -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = gs.mse(y, gs.dense(x, w, b))
    for variable, gradient in zip([w, b], tape.gradient(loss, [w, b]), strict=True):
        variable.assign_sub(0.3 * gradient)
    return loss


for i in range(81):
    loss = step()
    if i % 20 == 0:
        print(f"step {i}: loss {loss:.2e}")
print(f"slope: {w[0, 0]:.4f}\nintercept: {b[0]:.4f}")
