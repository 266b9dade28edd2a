"""The kernels of the gallery, with small arguments."""

import numpy as np
import tensorflow as tf

from benchmarks.kernels import field
from examples.bundle_adjustment import residuals, scene
from examples.gallery.bias_act import bias_act
from examples.gallery.chamfer import chamfer
from examples.gallery.lennard_jones import crystal, energy
from examples.gallery.resample import resample
from examples.gallery.sinkhorn import sinkhorn_step
from examples.gallery.spline_layer import spline
from examples.gallery.three_interpolate import three_interpolate

random = np.random.default_rng(0)


def normal(*shapes):
    return [random.normal(size=shape) for shape in shapes]


def atoms():
    x, neighbours, box = crystal(2, 5, 1.2)
    assert (neighbours < 0).any()
    return [x, neighbours, box * 1.01, np.array(0.8), np.array(1.1)]


def observations():
    arrays = scene(2, 3, 5)
    return [*arrays[:2], *normal((5,), (5, 2)), *arrays[4:]]


RECIPES = {
    chamfer: normal((2, 3, 3), (2, 4, 3)),
    three_interpolate: normal((2, 2, 3), (2, 4, 3), (2, 4, 2)),
    resample: [*normal((2, 2, 3, 2)), random.uniform(-1.4, 3.4, (2, 2, 4, 2))],
    bias_act: [*normal((4, 3), (3,)), "silu", np.array(1.4), np.array(0.9)],
    spline: [random.uniform(-1.2, 1.2, (5, 2)), *normal((2, 6, 2))],
    energy: atoms(),
    sinkhorn_step: [*normal((3, 2), (4, 2), (4,)), np.array(0.7)],
    residuals: observations(),
    field: normal((3, 3), (4, 3), (4,)),
}


def tensors(kernel):
    return [x if isinstance(x, str) else tf.constant(x) for x in RECIPES[kernel]]
