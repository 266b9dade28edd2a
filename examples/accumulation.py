"""Gradients accumulated over four small batches equal those of one large batch."""

import tensorflow as tf

import gradsmith as gs

BATCHES = 4

tf.random.set_seed(0)
x, y = tf.random.normal((64, 5)), tf.random.normal((64, 2))
w = tf.Variable(tf.random.normal((5, 2)))


def gradient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = gs.mse(y, gs.dense(x, w, activation="gelu"))
    return tape.gradient(loss, w)


total = tf.Variable(tf.zeros_like(w), trainable=False)
for batch in zip(tf.split(x, BATCHES), tf.split(y, BATCHES), strict=True):
    total.assign_add(gradient(*batch) / BATCHES)

print(f"largest difference: {gs.reduce_max(gs.abs(total - gradient(x, y))):.1e}")
