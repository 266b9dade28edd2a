"""The longer NumPy references of the table of ops."""

import numpy as np
import scipy.special
import scipy.stats


def gelu(a, approximate=False):
    if approximate:
        return a / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (a + 0.044715 * a**3)))
    return a * scipy.special.ndtr(a)


ACTIVATIONS = {
    None: lambda a: a,
    "relu": lambda a: np.maximum(a, 0),
    "leaky_relu": lambda a, alpha=0.2: np.where(a > 0, a, alpha * a),
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
    "gelu": gelu,
    "silu": lambda a, beta=1: a * scipy.special.expit(beta * a),
    "softplus": lambda a: np.logaddexp(a, 0),
}


def dense(a, w, b=0, activation=None):
    return ACTIVATIONS[activation](a @ w + b)


def mlp(a, weights, biases, activation, output_activation=None):
    for w, b in zip(weights[:-1], biases, strict=False):
        a = dense(a, w, b, activation)
    return dense(a, weights[-1], biases[-1], output_activation)


def matmul(a, b, transpose_a=False, transpose_b=False):
    return (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)


def cross_entropy(labels, logits):
    weights = np.eye(logits.shape[-1])[labels] if labels.dtype.kind == "i" else labels
    return (
        -(weights * scipy.special.log_softmax(logits, -1)).sum(-1)
        if logits.size
        else logits.sum(-1)
    )


def gather(params, indices, axis=None, batch_dims=0, fill_value=np.nan):
    axis = batch_dims if axis is None else axis % params.ndim
    if batch_dims:
        pairs = zip(params, indices, strict=True)
        return np.stack([gather(p, i, axis - 1, batch_dims - 1, fill_value) for p, i in pairs])
    size, widths = params.shape[axis], [(0, int(i == axis)) for i in range(params.ndim)]
    padded = np.pad(params, widths, constant_values=fill_value)
    return np.take(padded, np.where((indices >= 0) & (indices < size), indices, size), axis)


def scatter_add(updates, indices, size, axis=None, batch_dims=0, drop=False):
    after = indices.ndim - batch_dims
    axis = batch_dims if axis is None else axis % (updates.ndim - after + 1)
    shape = (*updates.shape[:axis], size, *updates.shape[axis + after :])
    count = int(np.prod(shape))
    places = gather(np.arange(count).reshape(shape), indices, axis, batch_dims, count)
    return np.bincount(places.ravel(), updates.ravel(), count + 1)[:-1].reshape(shape)


def unpack(a, mask, axis=0):
    result = np.zeros(a.shape[:axis] + mask.shape + a.shape[axis + 1 :])
    result[(slice(None),) * axis + (mask,)] = a
    return result


def spread(a, axis, copies, index=None):
    return np.repeat(
        np.expand_dims(a, axis) if index is None else a.take([index], axis), copies, axis
    )


def unspread(a, axis, index=None, size=None):
    if index is None:
        return a.sum(axis)
    size = size or a.shape[axis]
    return scatter_add(a.sum(axis, keepdims=True), np.array([index % size]), size, axis)


def gather_nd(params, indices, batch_dims=0):
    if batch_dims:
        pairs = zip(params, indices, strict=True)
        return np.array([gather_nd(table, picks, batch_dims - 1) for table, picks in pairs])
    return params[tuple(np.moveaxis(indices, -1, 0))]
