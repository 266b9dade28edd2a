"""`python -m gradsmith`, with its commands `info`, `check` and `compile`."""

import argparse
import pathlib
import platform
import re
import sys

import keras
import tensorflow as tf

import gradsmith
from gradsmith import _native, _selftest, _shipping
from gradsmith._runtime import nvrtc


def _nvrtc_version() -> str:
    try:
        return "{}.{}".format(*nvrtc.version())
    except OSError:
        return "not found"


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
        "driver": f"for CUDA {driver}" if (driver := _native.driver_version()) else "none",
        "nvrtc": _nvrtc_version(),
        "gpus": ", ".join(gpu.name for gpu in tf.config.list_physical_devices("GPU")) or "none",
        "library": gradsmith.library_path(),
    }


def _instruction_sets(text: str) -> list[str]:
    known = list(_native.backends())
    names = text.lower().replace(",", " ").split()
    if not names or not set(names) <= {*known, "all"}:
        raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(known)} and all")
    return known if "all" in names else names


def _architectures(text: str) -> list[str]:
    matches = [
        re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", word)
        for word in text.lower().replace(",", " ").split()
    ]
    if not matches or not all(matches):
        raise argparse.ArgumentTypeError(f"{text!r} is no compute capability, such as sm_90 or 8.6")
    return [f"sm_{match[1]}{match[2]}" for match in matches if match]


def _add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=pathlib.Path, help="a SavedModel's folder, or a .keras file")
    add("--out", required=True, type=pathlib.Path, help="the folder for GRADSMITH_KERNELS")
    add(
        "--isa",
        type=_instruction_sets,
        action="extend",
        help=f"any of {','.join(_native.backends())}, or all (default: this machine's)",
    )
    add(
        "--arch",
        type=_architectures,
        action="extend",
        help="GPUs to compile for as well, such as sm_80,sm_90 (default: this machine's)",
    )


def _compile(arguments: argparse.Namespace) -> int:
    gpus = tf.config.list_physical_devices("GPU") if _native.cuda_version else []
    details = map(tf.config.experimental.get_device_details, gpus)
    own = ["sm_{}{}".format(*one["compute_capability"]) for one in details]
    targets = [*(arguments.isa or [_native.current_backend()]), *(arguments.arch or own)]
    try:
        _shipping.compile_model(arguments.model, arguments.out, list(dict.fromkeys(targets)))
    except (OSError, ValueError) as error:
        print(f"cannot compile {arguments.model}: {error}", file=sys.stderr)
        return 1
    return 0


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gradsmith")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the instruction set and the state of CUDA")
    commands.add_parser("check", help="test every kernel on this machine's devices")
    _add_compile_arguments(
        commands.add_parser("compile", help="build a model's kernels for a server with no compiler")
    )
    arguments = parser.parse_args()
    if arguments.command == "compile":
        return _compile(arguments)
    if arguments.command == "check":
        return 0 if _selftest.run() else 1
    for name, value in _facts().items():
        print(f"{name + ':':17}{value}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
