"""Fits a curve with a small Keras model made of Gradsmith's ops, and plots the result."""

import argparse
import os
import pathlib
import sys

import numpy as np

from curvefit import plotting, reading
from curvefit.reading import Curve

ACTIVATIONS = ["tanh", "relu", "leaky_relu", "sigmoid", "gelu", "silu", "softplus"]


def built_in_curve() -> Curve:
    """A damped oscillation, with noise of standard deviation 0.03."""
    random = np.random.default_rng(0)
    time = np.sort(random.uniform(0, 10, 500))
    height = np.exp(-time / 4) * np.cos(2.5 * time) + random.normal(0, 0.03, time.size)
    return Curve(time, height, "time", "height")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    reading.add_arguments(parser)
    add = parser.add_argument
    add("--plot", metavar="PATH", type=pathlib.Path, default="fit.png", help="default: fit.png")
    add(
        "--activation",
        metavar="NAME",
        nargs="+",
        type=str.lower,
        choices=ACTIVATIONS,
        default=ACTIVATIONS[:1],
        help=f"any of {', '.join(ACTIVATIONS)}; several are plotted side by side",
    )
    add("--steps", type=int, default=6000, help="training steps (default: 6000)")
    add("--seed", type=int, default=0, help="default: 0")
    arguments = parser.parse_args()

    plot = arguments.plot
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    if not 0 <= arguments.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    if plot.suffix[1:].lower() not in plotting.FORMATS:
        parser.error(f"--plot must end in one of: {', '.join(plotting.FORMATS)}")
    if not plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {plot.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    curve = reading.read_as_asked(arguments) if arguments.file else built_in_curve()

    # TensorFlow takes seconds to load, so it waits until the input is known to be good.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from curvefit.training import fit

    print(f"fitting {curve.y_name} to {curve.x_name}, {len(curve.x):,} rows", file=sys.stderr)
    fits = []
    for activation in arguments.activation:
        fits.append(fit(curve, activation, arguments.steps, arguments.seed))
        which = f" ({activation})" if len(arguments.activation) > 1 else ""
        print(f"rmse: {fits[-1].rmse:.6g}{which}", flush=True)
    try:
        plotting.plot(curve, fits, arguments.plot)
    except OSError as error:
        sys.exit(f"{arguments.plot}: {error.strerror}")
    print(f"wrote {arguments.plot}", file=sys.stderr)


if __name__ == "__main__":
    main()
