"""The net under `accelerate`: what fails in our hands runs as TensorFlow's.

A failure while a function is traced leaves its ops as they are. But a kernel is scheduled, compiled
and loaded only when its op first runs. If that fails, the op hands its inputs to Python, which
runs the kernel's graph in stock ops.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from gradsmith._compiler.graph.ir import Graph
from gradsmith._compiler.kernels import Kernel, load
from gradsmith._runtime import jit
from gradsmith._tf.portable import portable
from gradsmith._tf.replay import replay


class FallbackWarning(UserWarning):
    """A part of an accelerated function runs as TensorFlow's, since ours has failed."""


@dataclasses.dataclass(eq=False)
class Net:
    """The net under one accelerated function, with all its kernels and their gradients."""

    label: str
    # Whether a failure is an error after all.
    strict: bool = False
    _has_warned: bool = False
    # Why each of these kernels could not be built. It is not tried again.
    failures: dict[bytes, str] = dataclasses.field(default_factory=dict)

    def cover(self, kernel: Kernel) -> Kernel:
        _NETS[kernel.text] = self
        return kernel

    def catch(self, error: Exception) -> None:
        if self.strict or isinstance(error, FallbackWarning):
            raise error
        if not self._has_warned:
            cause = _described(error)
            message = f"{self.label} runs, at least in part, as TensorFlow's own ops: {cause}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            self._has_warned = True

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.catch(error)


# By the text of a kernel.
_NETS: dict[bytes, Net] = {}


def net_under(text: bytes) -> Net | None:
    """None for a `gs.kernel`, which is one op or an error."""
    if text not in _NETS and load(text).is_region:
        _NETS[text] = Net("a loaded function")
    return _NETS.get(text)


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"


def _net_that_holds(text: bytes, shapes: Sequence[Sequence[int]]) -> Net | None:
    """Raises ValueError for shapes that the kernel does not take: the caller's mistake."""
    net = net_under(text)
    if not net or net.strict:
        return None
    if text not in net.failures:
        jit.Compiler.output_shapes(text, list(map(list, shapes)))
    return net


@functools.lru_cache(maxsize=256)
def _graph(text: bytes, shapes: tuple[tuple[int, ...], ...]) -> Graph:
    return load(text).graph(shapes)


class Compiler(jit.Compiler):
    """What the native op calls (see ops_cc/core/kernel.h)."""

    @staticmethod
    def compile(
        text: bytes, shapes: list[list[int]], wanted: list[bool], target: str
    ) -> tuple[str, bytes]:
        if not (net := _net_that_holds(text, shapes)):
            return jit.Compiler.compile(text, shapes, wanted, target)
        if text in net.failures:
            raise OSError(net.failures[text])
        try:
            return jit.Compiler.compile(text, shapes, wanted, target)
        except Exception as error:
            raise OSError(_described(error)) from None

    @staticmethod
    def run_in_stock_ops(
        text: bytes, inputs: list[np.ndarray], cause: str
    ) -> list[np.ndarray] | None:
        """All outputs, or None if the failure stands."""
        shapes, kernel = tuple(x.shape for x in inputs), load(text)
        if tuple(x.dtype.name for x in inputs) != kernel.input_types:
            return None
        if not (net := _net_that_holds(text, shapes)):
            return None
        net.catch(OSError(cause))
        net.failures[text] = cause
        # Op by op: a function would wait for TensorFlow's threads, and all of those may be here.
        try:
            with tf.device("CPU"), portable():
                results = replay(
                    _graph(text, shapes), list(map(tf.constant, inputs)), as_the_op=True
                )
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(error.message) from None
        return [np.asarray(y, order="C") for y in results]
