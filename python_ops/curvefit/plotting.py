"""Draws the data, each fit and its loss."""

from __future__ import annotations

import pathlib
from typing import TYPE_CHECKING

import numpy as np

from gradsmith_extras import plt

if TYPE_CHECKING:
    from curvefit.reading import Curve
    from curvefit.training import Fit

FORMATS = sorted(set(plt.FigureCanvasBase.get_supported_filetypes()) - {"pgf", "raw", "rgba"})
MAX_POINTS = 5000


def _label(name: str, unit: str) -> str:
    return f"{name} {unit if unit[:1] in '([' else f'({unit})'}".strip()


def plot(curve: Curve, fits: list[Fit], path: pathlib.Path) -> None:
    figure = plt.Figure(figsize=(1.5 + 4.5 * len(fits), 6), layout="constrained")
    axes = figure.subplots(2, len(fits), squeeze=False, sharey="row", height_ratios=[2, 1])
    shown = np.random.default_rng(0).permutation(len(curve.x))[:MAX_POINTS]
    label = "data" if len(shown) == len(curve.x) else f"data ({MAX_POINTS:,} of {len(curve.x):,})"
    for fit, top, bottom in zip(fits, *axes, strict=True):
        top.plot(curve.x[shown], curve.y[shown], ".", color="0.6", markersize=4, label=label)
        top.plot(fit.x, fit.y, color="tab:red", label="fit")
        top.set_title(f"{fit.activation}: rmse {fit.rmse:.4g}")
        top.set_xlabel(_label(curve.x_name, curve.x_unit), parse_math=False)
        if curve.x_is_date:
            top.xaxis.set_major_locator(
                ticks := plt.matplotlib.dates.AutoDateLocator(maxticks=7, minticks=3)
            )
            top.xaxis.set_major_formatter(plt.matplotlib.dates.ConciseDateFormatter(ticks))
        elif fit.least_x and curve.x.min() > 0:
            top.set_xscale("log")
        elif fit.least_x:
            top.set_xscale("symlog", linthresh=fit.least_x)
        bottom.semilogy(fit.steps, fit.losses)
        bottom.set_xlabel("step")
    axes[0, 0].set_ylabel(_label(curve.y_name, curve.y_unit), parse_math=False)
    axes[0, 0].legend()
    axes[1, 0].set_ylabel("loss (mse / variance)")
    figure.savefig(path, dpi=110)
