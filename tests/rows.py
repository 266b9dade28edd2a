"""What a row of the table of ops is made of."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from support import as_float64

import gradsmith as gs


@dataclasses.dataclass
class Floats:
    """Stands for a floating-point input of random values."""

    shape: tuple
    low: float = -2.0
    high: float = 2.0


def x(*shape, domain=(-2.0, 2.0)):
    return Floats(shape, *domain)


class Sample:
    """The arguments of one call. Arrays are passed as tensors, and the rest as it is."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs
        self.floats = [arg for arg in args if isinstance(arg, Floats)]

    def __repr__(self):
        shown = [getattr(arg, "shape", arg) for arg in self.args]
        return f"Sample({shown}, {self.kwargs})"

    @property
    def is_small(self):
        """Whether finite differences can afford it."""
        return 0 < sum(np.prod(spec.shape) for spec in self.floats) <= 40

    @property
    def rank(self):
        return max(len(spec.shape) for spec in self.floats)

    def draw(self, dtype=tf.float64):
        random = np.random.default_rng(0)
        arrays = [random.uniform(spec.low, spec.high, spec.shape) for spec in self.floats]
        return [tf.cast(array, dtype) for array in arrays]

    def bind(self, function, convert=tf.constant):
        """`function`, as a function of the floating-point inputs alone."""

        def bound(*floats):
            remaining = iter(floats)
            given = (next(remaining) if isinstance(arg, Floats) else arg for arg in self.args)
            args = [
                convert(new) if isinstance(old, np.ndarray) else new
                for old, new in zip(self.args, given, strict=True)
            ]
            return function(*args, **self.kwargs)

        return bound


@dataclasses.dataclass
class Row:
    name: str
    reference: Callable
    samples: list[Sample]
    # Calls that must fail, each with a pattern of its message.
    bad: list[tuple[Sample, str]] = dataclasses.field(default_factory=list)
    differentiable: bool = True
    # Whether an upstream gradient of 0 gives 0, whatever the inputs.
    silences_zero: bool = True
    # For ops that take their tensors as one list.
    listed: bool = False
    # For ops that take them in some other arrangement.
    adapt: Callable = lambda op: op

    @property
    def op(self):
        op = self.adapt(getattr(gs, self.name))
        return (lambda *parts, **kwargs: op(list(parts), **kwargs)) if self.listed else op

    def expected(self, sample, floats):
        arrays = [as_float64(value) for value in floats]
        with np.errstate(all="ignore"):
            return np.asarray(sample.bind(self.reference, np.asarray)(*arrays))
