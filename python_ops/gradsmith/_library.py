"""Finds, checks and loads the native library."""

import pathlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradsmith import _native

PREFIX = "Gradsmith"


def library_path() -> str:
    """The shared library that holds the ops, for `tf.load_op_library`."""
    return str(pathlib.Path(_native.__file__).with_name("libgradsmith_ops.so"))


def _load() -> Any:
    # TensorFlow's C++ interface changes with each release, and the loader's own report of that
    # would be an undefined symbol.
    if tf.__version__ != _native.tensorflow_version:
        raise ImportError(
            f"Gradsmith was built against TensorFlow {_native.tensorflow_version}, but TensorFlow "
            f"{tf.__version__} is installed. Install that version, or rebuild Gradsmith for this "
            "one: `pip install cmake ninja pybind11 'setuptools>=77'`, and then "
            "`pip install --no-build-isolation --no-deps --force-reinstall .` in its source folder."
        )
    _native.current_backend()  # Refuses a bad GRADSMITH_ISA now, not in the middle of a model.
    return tf.load_op_library(library_path())


_module = _load()


def raw_op(op_type: str) -> Callable[..., Any]:
    """TensorFlow's generated wrapper for an op type, which is given without its prefix."""
    # The CamelCase wrapper takes keywords only, and that check costs a third of an eager call.
    return getattr(_module, PREFIX + op_type).__wrapped__
