"""The gradient of a small formula, beside the one worked out by hand."""

import tensorflow as tf

import gradsmith as gs

x = tf.Variable(2.0)
y = tf.Variable(3.0)

with tf.GradientTape() as tape:
    z = gs.add(gs.multiply(gs.square(x), y), gs.sin(y))  # x² y + sin y
dx, dy = tape.gradient(z, [x, y])

print(f"dz/dx: {dx:.6f} (2 x y = {2 * x * y:.6f})")
print(f"dz/dy: {dy:.6f} (x² + cos y = {x * x + tf.cos(y):.6f})")
