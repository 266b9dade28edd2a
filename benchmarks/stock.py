"""The kernels of the examples in stock TensorFlow.

Apart from `field` and `plain_chamfer`, each is as fast as we could write it.
"""

from typing import Any

import tensorflow as tf


def _squared_distances(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """A coordinate at a time, which keeps the long axis innermost."""
    pairs = zip(tf.unstack(x, axis=-1), tf.unstack(y, axis=-1), strict=True)
    return tf.add_n([tf.square(a[..., :, None] - b[..., None, :]) for a, b in pairs])


def _distances_by_products(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Another formula for the same values, which loses digits far from the origin."""
    lengths = tf.reduce_sum(x * x, -1)[..., :, None] + tf.reduce_sum(y * y, -1)[..., None, :]
    return lengths - 2 * tf.matmul(x, y, transpose_b=True)


def field(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    d2 = tf.reduce_sum(tf.square(x[:, None, :] - y[None, :, :]), axis=-1)
    return tf.reduce_sum(tf.exp(-d2) * w, axis=1)


def tuned_field(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.exp(-_squared_distances(x, y)) * w, axis=1)


def field_by_products(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    """Another formula for the same values, which loses digits far from the origin."""
    closeness = 2 * tf.matmul(x, y, transpose_b=True) - tf.reduce_sum(y * y, 1)
    return tf.linalg.matvec(tf.exp(closeness - tf.reduce_sum(x * x, 1, keepdims=True)), w)


def fields(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    return tf.exp(-_squared_distances(x, y)) @ w


def fields_by_products(x: tf.Tensor, y: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    return tf.exp(-_distances_by_products(x, y)) @ w


def mlp(x: tf.Tensor, weights: Any, biases: Any, activation: str) -> tf.Tensor:
    for w, b in zip(weights[:-1], biases, strict=False):
        x = getattr(tf.nn, activation)(tf.nn.bias_add(tf.matmul(x, w), b))
    return tf.nn.bias_add(tf.matmul(x, weights[-1]), biases[-1])


def residuals(
    cameras: tf.Tensor,
    points: tf.Tensor,
    weights: tf.Tensor,
    features: tf.Tensor,
    camera_of: tf.Tensor,
    point_of: tf.Tensor,
) -> tf.Tensor:
    r, centre, focal, principal, k1, k2 = tf.split(
        tf.gather(cameras, camera_of), [3, 3, 1, 2, 1, 1], 1
    )
    v = tf.gather(points, point_of) - centre
    angle2 = tf.reduce_sum(r * r, 1, keepdims=True)
    angle = tf.sqrt(tf.where(angle2 > 0, angle2, 1))
    axis, cosine = r / angle, tf.cos(angle)
    along = tf.reduce_sum(axis * v, 1, keepdims=True) * (1 - cosine)
    turned = v * cosine + tf.linalg.cross(axis, v) * tf.sin(angle) + axis * along
    plane, depth = tf.split(tf.where(angle2 > 0, turned, v + tf.linalg.cross(r, v)), [2, 1], 1)
    u = plane / depth
    s = tf.reduce_sum(u * u, 1, keepdims=True)
    return weights[:, None] * (focal * u * (1 + s * (k1 + s * k2)) + principal - features)


def plain_chamfer(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
    d2 = _squared_distances(x, y)
    distance = tf.reduce_mean(tf.reduce_min(d2, 2), 1) + tf.reduce_mean(tf.reduce_min(d2, 1), 1)
    return distance, tf.argmin(d2, 2), tf.argmin(d2, 1)


def chamfer(
    x: tf.Tensor, y: tf.Tensor, distances: Any = _squared_distances
) -> tuple[tf.Tensor, ...]:
    """The search stays out of the gradient, which then has only the nearest pairs to visit."""
    d2 = distances(tf.stop_gradient(x), tf.stop_gradient(y))
    forth, back = tf.argmin(d2, 2), tf.argmin(d2, 1)
    gaps = [x - tf.gather(y, forth, batch_dims=1), y - tf.gather(x, back, batch_dims=1)]
    return tf.add_n([tf.reduce_mean(tf.reduce_sum(gap * gap, 2), 1) for gap in gaps]), forth, back


def chamfer_by_products(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return chamfer(x, y, _distances_by_products)


def three_interpolate(points: tf.Tensor, known: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    closeness, nearest = tf.math.top_k(-_squared_distances(points, known), 3)
    weights = 1 / (tf.sqrt(-closeness) + 1e-8)
    weights /= tf.reduce_sum(weights, -1, keepdims=True)
    return tf.einsum("bnk,bnkc->bnc", weights, tf.gather(features, nearest, batch_dims=1))


def resample(images: tf.Tensor, warp: tf.Tensor) -> tf.Tensor:
    batch, height, width, channels = images.shape
    pixels, first = tf.reshape(images, [-1, channels]), tf.range(batch)[:, None, None] * height

    def sides(position: tf.Tensor, size: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
        low = tf.floor(position)
        pairs = [(low, 1 - (position - low)), (low + 1, position - low)]
        return [
            (
                tf.clip_by_value(tf.cast(at, tf.int32), 0, size - 1),
                tf.where((at >= 0) & (at < size), share, 0),
            )
            for at, share in pairs
        ]

    columns, rows = map(sides, tf.unstack(warp, axis=-1), (width, height))
    return tf.add_n(
        [
            (share_x * share_y)[..., None] * tf.gather(pixels, (first + y) * width + x)
            for y, share_y in rows
            for x, share_x in columns
        ]
    )


def bias_act(
    x: tf.Tensor, bias: tf.Tensor, act: str, gain: tf.Tensor, clamp: tf.Tensor
) -> tf.Tensor:
    return tf.clip_by_value(gain * getattr(tf.nn, act)(x + bias), -clamp, clamp)


def spline(x: tf.Tensor, control: tf.Tensor) -> tf.Tensor:
    """Every basis function at every input."""
    count = control.shape[1]
    position = (tf.clip_by_value(x, -1, 1)[..., None] + 1) * ((count - 3) / 2)
    distance = tf.abs(position + 1 - tf.range(count, dtype=x.dtype))
    basis = (tf.nn.relu(2 - distance) ** 3 - 4 * tf.nn.relu(1 - distance) ** 3) / 6
    return tf.einsum("bik,iko->bo", basis, control)


def energy(
    x: tf.Tensor, neighbours: tf.Tensor, box: tf.Tensor, epsilon: tf.Tensor, sigma: tf.Tensor
) -> tf.Tensor:
    listed, places = neighbours >= 0, tf.maximum(neighbours, 0)
    squares = []
    for coordinate, side in zip(tf.unstack(x, axis=1), tf.unstack(box), strict=True):
        offset = tf.gather(coordinate, places) - coordinate[:, None]
        squares.append(tf.square(offset - side * tf.round(offset / side)))
    inverse2 = sigma * sigma / tf.where(listed, tf.add_n(squares), 1)
    inverse6 = inverse2 * inverse2 * inverse2
    return 2 * epsilon * tf.reduce_sum(tf.where(listed, inverse6 * (inverse6 - 1), 0))


def sinkhorn_step(
    x: tf.Tensor, y: tf.Tensor, g: tf.Tensor, blur: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    cost = _squared_distances(x, y) / 2
    f = -blur * tf.math.log(tf.reduce_mean(tf.exp((g - cost) / blur), 1))
    return f, -blur * tf.math.log(tf.reduce_mean(tf.exp((f[:, None] - cost) / blur), 0))
