"""CUDA kernels, each with a call and the same mathematics in NumPy."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import scipy.ndimage
import scipy.special
import tensorflow as tf
from support import ROOT

import gradsmith as gs

FOLDER = ROOT / "tests/cuda"
CASES = {}


@dataclasses.dataclass
class Case:
    path: object
    entry: str
    arguments: list
    launch: dict
    options: dict
    reference: Callable

    @functools.cached_property
    def kernel(self):
        return gs.cuda_kernel(self.path, entry=self.entry, **self.options)

    @property
    def takes_doubles(self):
        return any(x.holds == "float64" for x in self.kernel._variants[()].declared)

    def __call__(self, *arguments):
        return self.kernel(*arguments, **self.launch)

    def of_reals(self):
        """The first output as a function of the real arguments, and those as tensors."""
        flat = tf.nest.flatten(self.arguments)
        places = [i for i, x in enumerate(flat) if np.asarray(x).dtype.kind == "f"]

        def function(*reals):
            given = dict(enumerate(flat)) | dict(zip(places, reals, strict=True))
            arguments = tf.nest.pack_sequence_as(self.arguments, list(given.values()))
            return tf.nest.flatten(self(*arguments))[0]

        return function, [tf.constant(flat[i], tf.float64) for i in places]


def case(file, *arguments, grid=1, block=1, shared_bytes=0, entry=None, **options):
    """A tuple stands for random numbers of that shape. The function gives the expected outputs."""

    def register(reference):
        random = np.random.default_rng(len(CASES))
        values = [random.uniform(0.1, 0.9, x) if type(x) is tuple else x for x in arguments]
        launch = {"grid": grid, "block": block, "shared_bytes": shared_bytes}
        name = reference.__name__
        CASES[name] = Case(FOLDER / file, entry or name, values, launch, options, reference)

    return register


def signed(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


@case("elementwise.cu", (1,))
def square_in_place(a):
    return a * a


@case("elementwise.cu", (7,), (7,), 1.5, 6, grid=2, block=4)
def scale(x, out, k, n):
    return np.append(k * x[:n] ** 2, out[n:])


@case("elementwise.cu", (1,), 0.7, grid=3, block=5)
def add_scalar(total, x):
    return total + 3 * sum(x * x + thread * x for thread in range(5))


@case("elementwise.cu", (9,), 2.9, 9, 12, grid=2, block=2)
def logistic_map(x, rate, n, steps):
    for _ in range(steps):
        x = rate * x * (1 - x)
    return x


@case("elementwise.cu", np.array([1.002, 2, 30, 700, 0.3]), (5,), np.zeros(5, int), 5, block=8)
def newton(a, root, turns, n):
    x = a
    while (is_far := np.abs(x * x - a) > 0.01).any():
        x, turns = np.where(is_far, (x + a / x) / 2, x), turns + is_far
    return x, turns


@case("elementwise.cu", signed(4, 3), (3,), (4, 3), 12, 3, grid=2, block=8)
def bias_act(x, bias, y, n, width):
    x, i = x + (0 if bias is None else bias), np.arange(n).reshape(x.shape)
    wave = np.where(x > 0, np.sin(x), x * x)
    modes = [x, 2 * np.log1p(np.exp(x)), 2 * np.log1p(np.exp(x + 1)), 2 * wave]
    return np.choose((i ^ (i >> 2)) & 3, modes)


CASES["bias_act_without_bias"] = dataclasses.replace(
    CASES["bias_act"], arguments=[signed(4, 3), None, signed(4, 3), 12, 3]
)


@case("elementwise.cu", signed(3, 6) + 0.4, (6,), (3,), 6, grid=3)
def composite(density, colour, pixel, samples):
    alpha = 1 - np.exp(-np.maximum(density, 0))
    light = np.cumprod(1 - alpha, axis=1) / (1 - alpha)
    assert (light < 0.2).any() and (density < 0).any()
    return (light * (light >= 0.2) * alpha * colour).sum(1)


@case("elementwise.cu", signed(3, 6), (3,), block=3)
def middle(rows, out):
    return np.sort(rows)[:, 2:4].prod(1)


@case("neighbours.cu", (4, 5), (4, 5), 0.2, 4, 5, grid=(2, 2), block=(3, 2))
def stencil(u, old, rate, height, width):
    new = u + rate * (1 + u * u) * scipy.ndimage.laplace(u)
    return np.where(np.pad(np.ones((height - 2, width - 2)), 1), new, old)


@case("neighbours.cu", (11,), (11,), (4,), np.ones(4, int), 11, 4, grid=2, block=3)
def histogram(x, weight, bins, counts, n, size):
    shares = np.maximum(1 - np.abs(x[:, None] * (size - 1) - np.arange(size)), 0)
    return bins + weight @ shares, counts + np.bincount((x * (size - 1)).astype(int), None, size)


@case("neighbours.cu", (5, 4), (5, 3), 0.1, 5, grid=2, block=3)
def nbody(bodies, force, softening, n):
    apart, mass = bodies[None, :, :3] - bodies[:, None, :3], bodies[:, 3]
    strength = mass[:, None] * mass * ((apart**2).sum(-1) + softening) ** -1.5
    return (strength[..., None] * apart).sum(1)


@case("neighbours.cu", [0, 2, 2, 5, 6], [1, 2, 0, 1, 1, 2], (6,), (3,), (4,), grid=2, block=2)
def sparse_product(starts, columns, entries, x, y):
    return y + np.bincount(np.repeat(np.arange(4), np.diff(starts)), entries * x[columns])


@case("neighbours.cu", (2, 3, 3), (2, 3, 3), 2, 3, 3, grid=(2, 2, 2), block=(2, 2, 2))
def volume(values, out, depth, height, width):
    z, y, x = np.indices(values.shape)
    return np.tanh(values) * np.array([[0.5, -0.25], [2, 0]])[z & 1, y & 1] + values * x


@case("neighbours.cu", (12,), 12, grid=3, block=2)
def red_black(u, n):
    u = u.copy()
    u[2:-1:2] = u[2:-1:2] * u[1:-2:2] + np.sin(u[3::2])
    return u


@case("shared.cu", (13,), (2,), 13, grid=2, block=8, shared_bytes=32)
def tree_reduction(x, out, n):
    return np.array([x[:8].prod(), x[8:].prod()])


@case("shared.cu", (3, 5), (5, 3), (3, 3), 3, 5, 3, grid=(2, 2), block=(2, 2), template_args=[2])
def tiled_product(a, b, c, m, k, n):
    return a @ b


@case("shared.cu", (6,), 6, block=8)
def scan(x, n):
    return np.cumprod(x)


@case("shared.cu", (3, 5), (3, 5), 3, 5, grid=2, block=3)
def softmax_rows(logits, out, rows, width):
    return scipy.special.softmax(logits, 1)


@case("shared.cu", (5,), [3, 3, 0, 1, 4], (5,), block=5, shared_bytes=40)
def permute(x, order, out):
    return x[order[::-1]] * x


@case(
    "whole_file.cu",
    *(5, signed(5, 3), (5, 3), (5,), 0.8, (1,)),
    block=2,
    entry="RobustLossKernel",
    template_args=("float", 3, True),
)
def whole_file(count, predicted, wanted, weights, delta, loss):
    return loss + (scipy.special.huber(delta, predicted - wanted).sum(1) * weights**2).mean()


@case(
    ROOT / "examples/warp.cu",
    *((2, 3, 2, 2), signed(2, 2, 3, 2) + 0.7, np.zeros((2, 2, 3, 2)), 3, 2, 2, 2, 3),
    grid=(2, 1, 2),
    block=(2, 2),
)
def warp(images, points, out, *sizes):
    def sampled(channel, at):
        return scipy.ndimage.map_coordinates(channel, at.T[::-1], order=1, mode="grid-constant")

    pairs = zip(images, points, strict=True)
    return np.array(
        [np.transpose([sampled(c, at) for c in np.moveaxis(x, 2, 0)]) for x, at in pairs]
    )
