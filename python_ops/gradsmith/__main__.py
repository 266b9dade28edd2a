"""`python -m gradsmith info` and `python -m gradsmith check`."""

import argparse
import platform
import sys

import keras
import tensorflow as tf

import gradsmith
from gradsmith import _native, _selftest


def _facts() -> dict[str, str]:
    variants = (
        name if runs else f"{name} (not on this CPU)" for name, runs in _native.backends().items()
    )
    cuda = "not built (nvcc was not found, or was turned off, at build time)"
    if _native.cuda_version:
        cuda = (
            f"built with nvcc {_native.cuda_version} for architectures {_native.cuda_architectures}"
        )
    return {
        "gradsmith": gradsmith.__version__,
        "tensorflow": f"{tf.__version__} (built against {_native.tensorflow_version})",
        "keras": keras.__version__,
        "python": platform.python_version(),
        "compiler": _native.compiler,
        "instruction set": _native.current_backend(),
        "variants": ", ".join(variants),
        "cuda": cuda,
        "gpus": ", ".join(gpu.name for gpu in tf.config.list_physical_devices("GPU")) or "none",
        "library": gradsmith.library_path(),
    }


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gradsmith")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the instruction set and the state of CUDA")
    commands.add_parser("check", help="test every kernel on this machine's devices")
    if parser.parse_args().command == "check":
        return 0 if _selftest.run() else 1
    for name, value in _facts().items():
        print(f"{name + ':':17}{value}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
