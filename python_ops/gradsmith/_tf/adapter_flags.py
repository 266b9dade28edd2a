"""How to build the adapter against the TensorFlow at hand. setup.py reads this too."""

import pathlib

import tensorflow as tf


def compile_flags() -> list[str]:
    include = pathlib.Path(tf.sysconfig.get_include())
    # XLA's headers name these two from their own roots.
    folders = [include, include / "external/highwayhash", include / "external/farmhash_archive/src"]
    own = [flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")]
    return [*(f"-isystem{folder}" for folder in folders), *own, "-DNDEBUG", "-fvisibility=hidden"]


def link_flags() -> list[str]:
    return [*tf.sysconfig.get_link_flags(), "-l:libtensorflow_cc.so.2"]  # That one holds XLA.
