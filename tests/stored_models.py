"""Writes the models that every later release must open: `python tests/stored_models.py FOLDER`.

Run it for a new folder in tests/stored whenever an op, an attribute or a format is added. The
folders that are there never change.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
from table import TABLE

import gradsmith as gs
from gradsmith import _selftest
from gradsmith._tf.records import RECORDS


@gs.kernel
def neighbours(x, centres, width=0.5):
    d2 = gs.reduce_sum(gs.square(x[:, None, :] - centres), axis=-1)
    nearest = gs.gather(centres, gs.argmin(d2, 1))
    return gs.concat([gs.softmax(-d2 / width), gs.reduce_min(d2, 1)[:, None] * nearest], 1)


running_product = gs.cuda_kernel("""
__constant__ float kWeights[] = {0.5f, -2, 3};

__global__ void running_product(const float* x, const float* unused, float* y, float k, int n) {
  extern __shared__ float row[];
  float own[2] = {k};
  const int t = threadIdx.x;
  assert(t < n);
  row[t] = unused ? unused[t] : x[blockIdx.x * n + t];
  __syncthreads();
  for (int j = 0; j <= t; ++j) own[j & 1] += sinf(own[0] * row[j]) * kWeights[j];
  if (t > 0) atomicAdd(y + blockIdx.x, own[0] * own[1]);
}""")


def from_cuda(x):
    return running_product(x, None, np.ones(16, np.float32), 0.7, 3, 16, 3, shared_bytes=12)


def cycled(x, shape, start):
    """A tensor of any shape, from the numbers in `x`."""
    places = tf.reshape(tf.range(int(np.prod(shape))) * 5 + start, shape)
    return tf.gather(tf.reshape(x, [-1]), places % tf.size(x))


def every_op_type(x):
    results = []
    for record in RECORDS.values():
        for specs, attributes in _selftest.calls_of(record):
            inputs = [cycled(x, s, i) if isinstance(s, tuple) else s for i, s in enumerate(specs)]
            outputs = tf.nest.flatten(record.kernel(*inputs, **attributes))
            results.append(outputs[0])
            if record.derivatives:
                saved = outputs[: record.saved_outputs]
                results += record.gradient_kernel(outputs[0], *inputs, *saved, **attributes)
    for value in neighbours(x, x[:3] * 0.9), from_cuda(x):
        results += [value, *tf.gradients(value * value, x)]
    results += tf.gradients(results[-1], x)
    return tf.stack([tf.reduce_mean(tf.square(tf.cast(y, tf.float32))) for y in results])


def keras_model(x):
    inputs = keras.Input(batch_shape=x.shape)
    hidden = gs.layers.Activation("gelu")(gs.layers.Dense(3, "tanh")(inputs))
    hidden = keras.layers.Dense(3, gs.silu)(gs.layers.MLP([4, 3], "relu")(hidden))
    hidden = gs.accelerate(keras.Sequential([keras.layers.Dense(3), keras.layers.ReLU()]))(hidden)
    results = [gs.layers.Kernel(neighbours, {"centres": (4, 3)})(hidden), neighbours(inputs, x[:2])]
    results.append(from_cuda(inputs))
    flat = gs.reshape(inputs, [-1])
    for row in TABLE:
        sample = row.samples[0]
        shapes = [list(spec.shape) for spec in sample.floats]
        tensors = (
            gs.reshape(gs.slice_left(gs.ltrim(flat, i, 0), int(np.prod(shape)), 0), shape)
            for i, shape in enumerate(shapes)
        )
        results.append(sample.bind(row.op)(*tensors))
    results += [gs.argmax(flat), gs.argmin(flat), gs.stop_gradient(flat), gs.top_k(flat, 2)[1]]
    results.append(gs.searchsorted([0.3, 0.6], flat))
    means = [gs.reduce_mean(gs.square(gs.cast(y, "float32"))) for y in results]
    model = keras.Model(inputs, [gs.stack(means), hidden])
    model.compile("adam", [gs.losses.MeanSquaredError(), gs.losses.SoftmaxCrossEntropy()])
    model.optimizer.build(model.trainable_weights)
    return model


def write(folder):
    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).uniform(0.1, 0.9, (16, 3)).astype(np.float32)
    module, model = tf.Module(), keras_model(x)
    module.f = tf.function(every_op_type, [tf.TensorSpec(x.shape)], autograph=False)
    tf.saved_model.save(module, folder / "saved_model")
    model.save(folder / "model.keras")
    np.savez(folder / "outputs.npz", x=x, saved_model=module.f(x), keras=model(x)[0])


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
