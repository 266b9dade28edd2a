"""Attention in each form that people write it in: TensorFlow's values, and no scores in memory."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, run_python

import gradsmith as gs

# Past `LONG_SEQUENCE`, strips take a few queries at a time.
LENGTHS = {"short": 70, "long": 530}


def plain(q, k, v):
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 4) @ v


def masked_einsum(q, k, v):
    scores, steps = tf.einsum("bqd,bkd->bqk", q, k), tf.range(q.shape[1])
    weights = tf.nn.softmax(tf.where(steps[:, None] >= steps, scores, -1e9))
    weights = tf.nn.experimental.stateless_dropout(weights, 0.25, [1, 2])
    return tf.einsum("bqk,bkd->bqd", weights, v)


def dot_product(*qkv):
    heads = (tf.reshape(x, [*x.shape[:2], 2, -1]) for x in qkv)
    return keras.ops.dot_product_attention(*heads, is_causal=True)


LAYER = keras.layers.MultiHeadAttention(2, 9)
LAYER.build((None, None, 18), (None, None, 18))
FORMS = {
    "plain": plain,
    "matrices": lambda *qkv: plain(*(x[0] for x in qkv)),
    "einsum": masked_einsum,
    "dot_product": dot_product,
    "layer": LAYER,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.quick_for("einsum", "layer")
def test_values_and_gradients(form, length):
    def step(*qkv):
        with tf.GradientTape() as tape:
            tape.watch(qkv)
            waves = tf.sin(y := FORMS[form](*qkv))
        return y, *tape.gradient(waves, qkv)

    qkv = tf.unstack(np.random.default_rng(0).normal(size=(3, 3, LENGTHS[length], 18)).astype("f"))
    assert "large product" not in gs.explain(step, *qkv)
    for found, expected in zip(gs.accelerate(step, strict=True)(*qkv), step(*qkv), strict=True):
        assert_close(found, expected, 1e-4)


MEGABYTES_ADDED = """
import pathlib, re, keras, tensorflow as tf, gradsmith as gs
layer, x = keras.layers.MultiHeadAttention(2, 32), tf.random.normal((1, 8192, 64))
layer.build(x.shape, x.shape)

@gs.accelerate
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(layer(x, x, use_causal_mask=True)))
    return tape.gradient(loss, layer.weights)

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000

step.get_concrete_function(x)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = megabytes("VmRSS")
step(x)
print(megabytes("VmHWM") - before)
"""


def test_long_attention_stores_no_scores():
    scores_of_one_head = 8192**2 * 4 / 1e6
    assert float(run_python("-c", MEGABYTES_ADDED).stdout) < scores_of_one_head * 0.6


@pytest.mark.parametrize("batch", [1, 3])
def test_so_few_sequences_that_the_threads_share_each_pass(batch):
    def sums(q, k):
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))
        return tf.reduce_sum(weights @ k, 1), tf.reduce_sum(weights * weights)

    q, k = tf.random.stateless_normal((2, batch, 500, 24), (1, 2))
    for found, expected in zip(gs.accelerate(sums, strict=True)(q, k), sums(q, k), strict=True):
        assert_close(found, expected, 1e-5)
