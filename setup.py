"""Drives CMake, which builds the native libraries straight into the package."""

import os
import pathlib
import runpy
import shlex
import shutil
import subprocess
import sys

import cmake
import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = pathlib.Path(__file__).parent.resolve()


def tensorflow_settings() -> dict[str, str]:
    import tensorflow as tf  # Slow, and not needed for metadata.

    # By its path, because the package cannot be imported before it is built.
    flags = runpy.run_path(str(ROOT / "python_ops/gradsmith/_tf/adapter_flags.py"))
    return {
        "TENSORFLOW_VERSION": tf.__version__,
        "ADAPTER_COMPILE_FLAGS": ";".join(flags["compile_flags"]()),
        "ADAPTER_LINK_FLAGS": ";".join(flags["link_flags"]()),
    }


class CMakeBuild(build_ext):
    def run(self) -> None:
        # A checkout keeps one build folder, so that its rebuilds are incremental.
        folder = ROOT / "build/native" if self.inplace else pathlib.Path(self.build_temp).resolve()
        package = pathlib.Path(self.get_ext_fullpath("gradsmith._native")).resolve().parent
        settings = {
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja", path=ninja.BIN_DIR) or "ninja",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "GRADSMITH_PACKAGE_DIR": str(package),
            "GRADSMITH_EMULATOR": str(bool(self.inplace)),
            **tensorflow_settings(),
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        program = os.path.join(cmake.CMAKE_BIN_DIR, "cmake")
        subprocess.run([program, "-S", ROOT, "-B", folder, "-GNinja", *options], check=True)
        subprocess.run([program, "--build", folder], check=True)


setup(ext_modules=[Extension("gradsmith._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
