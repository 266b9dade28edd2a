"""Builds the adapter between the core and TensorFlow anew, for another TensorFlow.

TensorFlow's C++ interface changes with each release. The core does not depend on it, and is kept.
"""

import concurrent.futures
import os
import pathlib
import sys

import tensorflow as tf

from gradsmith import _native
from gradsmith._runtime import cache
from gradsmith._runtime.toolchains import INCLUDE, Toolchain, find_compiler, run_compiler
from gradsmith._tf import adapter_flags

# TensorFlow's headers make each compiler take much memory.
_MAX_COMPILERS = 3


def rebuilt() -> pathlib.Path:
    """The adapter for the TensorFlow at hand, from the cache if it is there."""
    package = INCLUDE.parent
    options = ["-std=c++17", "-O1", "-fPIC", "-w", f"-I{INCLUDE}", *adapter_flags.compile_flags()]
    libraries = [f"-L{package}", "-lgradsmith_core", "-Xlinker", f"-rpath={package}"]
    libraries += adapter_flags.link_flags()
    sources = sorted(INCLUDE.rglob("*.cc"), reverse=True)  # Those for XLA take longest.

    def build(_: pathlib.Path, output: pathlib.Path) -> None:
        compiler = find_compiler()
        print(
            f"Gradsmith was built for TensorFlow {_native.tensorflow_version}. Adapting it to the "
            f"build of {tf.__version__} that is installed, which takes a minute or two, once.",
            file=sys.stderr,
        )

        def compile_one(source: pathlib.Path) -> str:
            target = str(output.with_name(source.stem + ".o"))
            run_compiler([*compiler, *options, "-c", str(source), "-o", target])
            return target

        workers = min(_MAX_COMPILERS, os.cpu_count() or 1)
        with concurrent.futures.ThreadPoolExecutor(workers) as pool:
            objects = list(pool.map(compile_one, sources))
        run_compiler([*compiler, "-shared", *objects, *libraries, "-o", str(output)])

    identity = " ".join([tf.__version__, tf.version.GIT_VERSION, *options, *libraries])
    text = "".join(source.read_text() for source in sources)
    return cache.compiled(text, Toolchain(identity, False, ".so", build))
