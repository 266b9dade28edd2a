"""Loads the native library that suits the TensorFlow at hand."""

import contextlib
import pathlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradsmith import _native
from gradsmith._tf import adapter

PREFIX = "Gradsmith"
# The beginnings of the names of the ops that draw random numbers, TensorFlow's and ours.
DRAWS = ("Random", PREFIX + "Random")


def _load() -> tuple[str, Any]:
    _native.current_backend()  # Refuses a bad GRADSMITH_ISA now, not in the middle of a model.
    if tf.__version__ == _native.tensorflow_version:
        path = str(pathlib.Path(_native.__file__).with_name("libgradsmith_ops.so"))
        # Another build of the same version may still lack a symbol.
        with contextlib.suppress(tf.errors.NotFoundError):
            return path, tf.load_op_library(path)
    try:
        path = str(adapter.rebuilt())
        return path, tf.load_op_library(path)
    except (OSError, tf.errors.NotFoundError) as error:
        cause = error if isinstance(error, OSError) else "the result does not load"
        raise ImportError(
            f"Gradsmith was built for TensorFlow {_native.tensorflow_version}, and could not be "
            f"adapted to TensorFlow {tf.__version__}, which is installed. Either "
            f"`pip install tensorflow=={_native.tensorflow_version}`, or mend the cause: {cause}"
        ) from None


_path, _module = _load()


def library_path() -> str:
    """The shared library that holds the ops, for `tf.load_op_library`."""
    return _path


def raw_op(op_type: str) -> Callable[..., Any]:
    """TensorFlow's generated wrapper for an op type, which is given without its prefix."""
    # The CamelCase wrapper takes keywords only, and that check costs a third of an eager call.
    return getattr(_module, PREFIX + op_type).__wrapped__
