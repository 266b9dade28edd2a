"""Draws the data, each fit and its loss."""

from __future__ import annotations

import pathlib
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from curvefit.reading import Curve
    from curvefit.training import Fit

FORMATS = sorted(set(FigureCanvasBase.get_supported_filetypes()) - {"pgf", "raw", "rgba"})
MAX_POINTS = 5000


def plot(curve: Curve, fits: list[Fit], path: pathlib.Path) -> None:
    figure = Figure(figsize=(1.5 + 4.5 * len(fits), 6), layout="constrained")
    axes = figure.subplots(2, len(fits), squeeze=False, sharey="row", height_ratios=[2, 1])
    shown = np.random.default_rng(0).permutation(len(curve.x))[:MAX_POINTS]
    label = "data" if len(shown) == len(curve.x) else f"data ({MAX_POINTS:,} of {len(curve.x):,})"
    for fit, top, bottom in zip(fits, *axes, strict=True):
        top.plot(curve.x[shown], curve.y[shown], ".", color="0.6", markersize=4, label=label)
        top.plot(fit.x, fit.y, color="tab:red", label="fit")
        top.set_title(f"{fit.activation}: rmse {fit.rmse:.4g}")
        top.set_xlabel(curve.x_name, parse_math=False)
        bottom.semilogy(fit.steps, fit.losses)
        bottom.set_xlabel("step")
    axes[0, 0].set_ylabel(curve.y_name, parse_math=False)
    axes[0, 0].legend()
    axes[1, 0].set_ylabel("loss (mse / variance)")
    figure.savefig(path, dpi=110)
