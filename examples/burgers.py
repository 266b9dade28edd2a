"""A physics-informed network for Burgers' equation, u_t + u u_x = nu u_xx.

It starts from -sin(pi x), is 0 at x = -1 and 1, and steepens into a shock at 0. The network sees
only the equation and those conditions, and is then compared with the exact solution.
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import gradsmith as gs
from gradsmith_extras import plt, scipy

NU = 0.01 / np.pi
GAIN = 5 / 3  # With less, the signal would fade through eight layers of tanh.
SHAPES = list(itertools.pairwise([2, *[20] * 8, 1]))


def first_parameters(dtype: tf.DType) -> tf.Tensor:
    """All weights and biases in one vector, as L-BFGS wants them."""
    random = np.random.default_rng(0)
    parts = [[random.normal(0, GAIN * (2 / (m + n)) ** 0.5, m * n), np.zeros(n)] for m, n in SHAPES]
    return tf.constant(np.concatenate(list(itertools.chain(*parts))), dtype)


def solution(parameters: tf.Tensor, points: tf.Tensor, mlp: Callable = gs.mlp) -> tf.Tensor:
    """At points (x, t). Its form meets the initial and boundary conditions exactly."""
    parts = tf.split(parameters, [size for m, n in SHAPES for size in (m * n, n)])
    weights = list(map(tf.reshape, parts[::2], SHAPES))
    x, t = tf.unstack(points, axis=1)
    free = mlp(tf.stack([x, 2 * t - 1], 1), weights, parts[1::2], "tanh")[:, 0]
    return t * (1 - x * x) * free - tf.sin(np.pi * x)


def loss_and_gradient(
    parameters: tf.Tensor, points: tf.Tensor, mlp: Callable = gs.mlp, nu: float | tf.Tensor = NU
) -> list[tf.Tensor]:
    with tf.GradientTape() as training:
        training.watch(parameters)
        u, first, second = gs.derivatives(lambda at: solution(parameters, at, mlp), points)
        u_x, u_t, u_xx = first[:, 0], first[:, 1], second[:, 0]
        loss = tf.reduce_mean(tf.square(u_t + u * u_x - nu * u_xx))
    return [loss, training.gradient(loss, parameters)]


def draw_points(count: int, dtype: tf.DType) -> tf.Tensor:
    """Denser toward x = 0, where the shock forms."""
    s, t = np.random.default_rng(1).uniform([-1, 0], 1, (count, 2)).T
    return tf.constant(np.c_[s * (0.4 + 0.6 * s * s), t], dtype)


def exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = scipy.special.roots_hermite(200)
    y = np.pi * (x[..., None] - np.sqrt(4 * NU * t)[..., None] * nodes)
    shares = scipy.special.softmax(np.log(weights) - np.cos(y) / (2 * np.pi * NU), axis=-1)
    return -(shares * np.sin(y)).sum(-1)


def train(count: int, steps: int) -> np.ndarray:
    """The shock is let in gradually: the first stages have more viscosity."""
    points, traced = draw_points(count, tf.float64), gs.accelerate(loss_and_gradient)
    parameters, step = first_parameters(tf.float64).numpy(), itertools.count(1)

    def evaluate(parameters: np.ndarray, nu: float) -> list[np.ndarray]:
        return [
            x.numpy()
            for x in traced(tf.constant(parameters), points, nu=tf.constant(nu, tf.float64))
        ]

    def show(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        if (done := next(step)) % 200 == 0:
            print(f"step {done} of {steps}: loss {intermediate_result.fun:.2e}", flush=True)

    for nu, share in [(10 * NU, 1 / 6), (3 * NU, 1 / 6), (NU, 2 / 3)]:
        options = {"maxiter": round(share * steps), "maxcor": 50, "ftol": 0, "gtol": 0}
        parameters = scipy.optimize.minimize(
            evaluate, parameters, nu, "L-BFGS-B", jac=True, callback=show, options=options
        ).x
    return parameters


def plot(x: np.ndarray, t: np.ndarray, found: np.ndarray, truth: np.ndarray, path: str) -> None:
    figure, panels = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
    for panel, title, u in zip(panels, ["network", "exact"], [found, truth], strict=False):
        panel.pcolormesh(t, x, u, cmap="RdBu_r", vmin=-1, vmax=1)
        panel.set(title=title, xlabel="t", ylabel="x")
    for row in (25, 50, 100):
        panels[2].plot(x[row], truth[row], color="lightgray", linewidth=4)
        panels[2].plot(x[row], found[row], linewidth=1, label=f"t = {t[row, 0]:g}")
    panels[2].set(title="network on exact", xlabel="x", ylabel="u")
    panels[2].legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=4000, help="default: 4000")
    parser.add_argument("--steps", type=int, default=2400, help="of L-BFGS (default: 2400)")
    arguments = parser.parse_args()
    if min(arguments.points, arguments.steps) < 1:
        parser.error("--points and --steps must be 1 or more")
    parameters = train(arguments.points, arguments.steps)
    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
    found = solution(parameters, np.c_[x.ravel(), t.ravel()]).numpy().reshape(x.shape)
    truth = exact(x, t)
    plot(x, t, found, truth, "burgers.png")
    print(f"relative L2 error: {np.linalg.norm(found - truth) / np.linalg.norm(truth):.2e}")


if __name__ == "__main__":
    main()
