"""Inference without gradients, and freezing a layer with `tf.stop_gradient`."""

import tensorflow as tf

import gradsmith as gs

tf.random.set_seed(0)
x = tf.random.normal((4, 6))
body = tf.Variable(tf.random.normal((6, 8)))
head = tf.Variable(tf.random.normal((8, 3)))


@tf.function
def predict(x: tf.Tensor) -> tf.Tensor:
    # No tape is recording, so nothing is kept for a backward pass.
    return gs.dense(gs.dense(x, body, activation="silu"), head, activation="softmax")


print(f"probabilities:\n{predict(x)}")

with tf.GradientTape() as tape:
    features = tf.stop_gradient(gs.dense(x, body, activation="silu"))
    loss = gs.reduce_mean(gs.softmax_cross_entropy([0, 1, 2, 0], gs.dense(features, head)))
d_body, d_head = tape.gradient(loss, [body, head])

print(f"gradient of the body: {d_body}\ngradient of the head: shape {d_head.shape}")
