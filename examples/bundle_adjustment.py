"""Recovers the cameras and points of a synthetic scene from where the cameras see the points."""

import keras
import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt


def rotate(r: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    """Rodrigues' formula, for an axis whose length is the angle."""
    angle2 = gs.dot(r, r)[..., None]
    angle = gs.sqrt(angle2)
    axis, cosine = r * (1 / angle), gs.cos(angle)
    along = gs.dot(axis, v)[..., None] * (1 - cosine)
    turned = v * cosine + gs.cross(axis, v) * gs.sin(angle) + axis * along
    return gs.where(angle2 > 0, turned, v + gs.cross(r, v))


@gs.kernel
def residuals(
    cameras: tf.Tensor,  # (C, 11): rotation, centre, focal length, principal point, distortion
    points: tf.Tensor,  # (P, 3)
    weights: tf.Tensor,  # (N,), and the rest are for the same N observations
    features: tf.Tensor,
    camera_of: tf.Tensor,
    point_of: tf.Tensor,
) -> tf.Tensor:
    camera = gs.gather(cameras, camera_of)
    seen = rotate(camera[:, 0:3], gs.gather(points, point_of) - camera[:, 3:6])
    u = seen[:, :2] / seen[:, 2:]
    s = gs.dot(u, u)[:, None]
    distorted = u * (1 + s * (camera[:, 9:10] + s * camera[:, 10:11]))
    return weights[:, None] * (camera[:, 6:7] * distorted + camera[:, 7:9] - features)


def scene(cameras: int, points: int, observations: int) -> list[np.ndarray]:
    """The arguments of `residuals`, for cameras around a cloud. The features are still 0."""
    random = np.random.default_rng(0)
    turn, zero = np.linspace(-1, 1, cameras), np.zeros(cameras)
    poses = [zero, turn, zero, 5 * np.sin(turn), zero, -5 * np.cos(turn)]
    return [
        np.stack([*poses, zero + 1, zero, zero, zero, zero], -1)
        + random.normal(0, 0.02, (cameras, 11)),
        random.uniform(-1, 1, (points, 3)),
        np.ones(observations),
        np.zeros((observations, 2)),
        random.integers(cameras, size=observations, dtype=np.int32),
        random.integers(points, size=observations, dtype=np.int32),
    ]


if __name__ == "__main__":
    true_cameras, true_points, weights, zeros, *indices = scene(12, 200, 4000)
    features = residuals(true_cameras, true_points, weights, zeros, *indices)
    random = np.random.default_rng(1)
    unknowns = [
        tf.Variable(x + random.normal(0, 0.05, x.shape)) for x in (true_cameras, true_points)
    ]
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 1000))

    @tf.function
    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            errors = residuals(*unknowns, weights, features, *indices)
            loss = gs.reduce_mean(gs.square(errors))
        optimizer.apply(tape.gradient(loss, unknowns), unknowns)
        return errors

    before, *_, after = history = [step().numpy() for _ in range(1000)]
    rms = [np.sqrt(np.mean(errors**2)) for errors in history]
    print(f"reprojection error: {rms[0]:.2g} before, {rms[-1]:.2g} after")
    figure, (view, curve) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    shown = indices[0] == 0
    for label, errors, mark in [
        ("observed", 0, "o"),
        ("start", before, "x"),
        ("fitted", after, "."),
    ]:
        view.plot(*(features + errors).numpy()[shown].T, mark, fillstyle="none", label=label)
    view.legend(title="The first camera")
    curve.set(xlabel="step", ylabel="reprojection error", yscale="log")
    curve.plot(rms)
    figure.savefig("bundle_adjustment.png", dpi=80)
