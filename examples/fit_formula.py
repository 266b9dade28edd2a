"""Fits a formula to a CSV file by least squares: `python examples/fit_formula.py [FILE]`.

Put your own formula in `model`, and your own first guess in `guess`.
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import gradsmith as gs
from curvefit.reading import Curve, add_arguments, read_as_asked
from gradsmith_extras import plt, scipy


@gs.kernel
def model(x: tf.Tensor, p: tf.Tensor) -> tf.Tensor:
    """A peak on a level background."""
    height, centre, width, level = (p[..., i] for i in range(4))
    return level + height * gs.exp(-gs.square((x - centre) / width) / 2)


def guess(x: np.ndarray, y: np.ndarray) -> list[float]:
    level = np.median(y)
    peak = np.abs(y - level).argmax()
    return [y[peak] - level, x[peak], np.ptp(x) / 10, level]


def fit(
    formula: Callable[..., tf.Tensor], x: np.ndarray, y: np.ndarray, start: list[float]
) -> np.ndarray:
    # Each row gets a copy of the parameters, and so the one gradient is the whole Jacobian.
    def copies(p: np.ndarray) -> tf.Tensor:
        return tf.constant(np.tile(p, (len(y), 1)))

    def jacobian(p: np.ndarray) -> np.ndarray:
        with tf.GradientTape() as tape:
            tape.watch(rows := copies(p))
            values = formula(x, rows)
        return tape.gradient(values, rows).numpy()

    def residuals(p: np.ndarray) -> np.ndarray:
        return formula(x, copies(p)).numpy() - y

    tolerances = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    return scipy.optimize.least_squares(
        residuals, start, jacobian, method="lm", x_scale="jac", max_nfev=5000, **tolerances
    ).x


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    x = np.linspace(0, 10, 200)
    curve = Curve(x, 1 + 3 * np.exp(-((x - 4) ** 2)) + np.random.default_rng(0).normal(0, 0.1, 200))
    curve = read_as_asked(arguments) if arguments.file else curve
    start = guess(curve.x, curve.y)
    if len(curve.x) < len(start):
        sys.exit(f"{arguments.file}: {len(start)} parameters need at least as many rows")
    parameters = fit(model, curve.x, curve.y, start)
    print("parameters:", *(f"{value:.6g}" for value in parameters))
    line = np.linspace(curve.x.min(), curve.x.max(), 500)
    plt.plot(curve.x, curve.y, ".", line, model(line, parameters))
    if curve.x_is_date:
        plt.gca().xaxis_date()
        plt.gcf().autofmt_xdate()
    plt.xlabel(curve.x_name, parse_math=False)
    plt.ylabel(curve.y_name, parse_math=False)
    plt.savefig("fit_formula.png", dpi=80)
