"""Runs a case through the real launcher, by way of native.cc."""

import argparse
import concurrent.futures
import contextlib
import ctypes
import os
import pathlib
import runpy
import subprocess
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpu_kit.kit import DTYPES, ROOT, Case, Kit, Step, digest

# By its path, because importing the package would take TensorFlow.
nvrtc = types.SimpleNamespace(
    **runpy.run_path(str(ROOT / "python_ops/gradsmith/_runtime/nvrtc.py"))
)
HEADERS = ROOT / "ops_cc"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kit", type=pathlib.Path)
    parser.add_argument("library", type=pathlib.Path, help="libgradsmith_kit.so, or the emulator")
    parser.add_argument("--only", default="", help="just the cases whose names hold this")
    parser.add_argument("--report", type=pathlib.Path, help="where to write it, in Markdown")


def _array(type: Any, items: Sequence[Any]) -> tuple[Any, int]:
    return (type * len(items))(*items), len(items)


class Card:
    """The first GPU, or the emulator. Compiled kernels are kept in a folder beside the kit."""

    def __init__(self, library: pathlib.Path, kit: pathlib.Path, poisons: bool = True) -> None:
        self._path, self._folder = library.resolve(), kit.with_name("kernels")
        self.library = ctypes.CDLL(str(self._path))
        self.library.kit_size.restype = ctypes.c_int64
        self.runs_kernels = True
        self.is_emulated = hasattr(self.library, "gs_emulator_set")
        name, capability = ctypes.create_string_buffer(400), ctypes.c_int()
        self.call("open", name, len(name), ctypes.byref(capability), ctypes.c_bool(poisons))
        self.name, self._capability = name.value.decode(), capability.value
        self.compiler = "the C++ compiler" if self.is_emulated else nvrtc.name()
        self.has_blas = self.is_emulated or _load_blas()
        headers = b"".join(path.read_bytes() for path in sorted(HEADERS.rglob("*.h")))
        self._toolchain = f"{digest(headers)} {self.name} {self.compiler}"

    def call(self, name: str, *arguments: Any) -> None:
        function = getattr(self.library, f"kit_{name}")
        function.restype = ctypes.c_char_p
        if message := function(*arguments):
            raise RuntimeError(message.decode(errors="replace"))

    def code_for(self, step: Step) -> pathlib.Path:
        path = self._folder / digest((self._toolchain + step.source).encode())
        if self.runs_kernels and not path.exists():
            self._folder.mkdir(exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}")
            self._compile(step.source.encode(), unfinished)
            unfinished.replace(path)
        return path

    def _compile(self, source: bytes, output: pathlib.Path) -> None:
        if not self.is_emulated:
            output.write_bytes(nvrtc.compiled(source, self._capability, HEADERS)[0])
            return
        command = [
            "c++",
            "-std=c++17",
            "-O1",
            "-ffp-contract=off",
            "-shared",
            "-fPIC",
            f"-I{HEADERS}",
        ]
        command += ["-include", str(ROOT / "ops_cuda/emulator/emulator.h"), "-x", "c++", "-"]
        command += ["-x", "none", str(self._path), "-o", str(output)]
        result = subprocess.run(command, input=source, capture_output=True)
        if result.returncode:
            raise OSError(result.stderr.decode(errors="replace")[:2000])

    def compile_ahead(self, cases: Iterable[Case]) -> None:
        """On all cores. A kernel that fails is left for its own case to report."""
        steps = {step.source: step for case in cases for step in case.steps if step.source}
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            for step in steps.values():
                pool.submit(self.code_for, step)

    @contextlib.contextmanager
    def loaded(self, kit: Kit, case: Case) -> Iterator["Program"]:
        program = Program(self)
        try:
            program.load(kit, case)
            yield program
        finally:
            self.library.kit_free(
                *_array(ctypes.c_void_p, program.steps), *_array(ctypes.c_void_p, program.values)
            )


def _load_blas() -> bool:
    """As TensorFlow would have done."""
    from cuda import pathfinder

    with contextlib.suppress(pathfinder.DynamicLibNotFoundError):
        return bool(pathfinder.load_nvidia_dynamic_lib("cublas"))
    return False


class Program:
    """A case whose inputs are on the card."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self.values: list[ctypes.c_void_p] = []
        self.steps: list[ctypes.c_void_p] = []
        self.inputs: list[np.ndarray] = []

    def load(self, kit: Kit, case: Case) -> None:
        for given in case.inputs:
            self.inputs.append(kit.values_of(given))
            self._add_value(given.dtype, given.shape, self.inputs[-1].ctypes.data, given.is_on_host)
        for step in case.steps:
            self._add_step(step)

    def _add_value(
        self, dtype: str, shape: Sequence[int], data: int = 0, is_on_host: bool = False
    ) -> Any:
        self.values.append(value := ctypes.c_void_p())
        lengths, rank = _array(ctypes.c_int64, shape)
        details = lengths, ctypes.c_void_p(data), ctypes.c_bool(is_on_host)
        self._card.call("tensor", ctypes.byref(value), list(DTYPES).index(dtype), rank, *details)
        return value

    def _add_step(self, step: Step) -> None:
        inputs = _array(ctypes.c_void_p, [self.values[i] for i in step.inputs])
        outputs = _array(ctypes.c_void_p, [self._add_value(x.dtype, [0]) for x in step.outputs])
        texts: list[Any] = [step.name.encode(), None, None]
        if step.source:
            name = digest((step.plan + step.source).encode())
            texts = [name.encode(), step.plan.encode(), bytes(self._card.code_for(step))]
        self.steps.append(handle := ctypes.c_void_p())
        self._card.call("step", ctypes.byref(handle), *texts, *inputs, *outputs)
        for name, value in step.attributes.items():
            numbers = [] if isinstance(value, str) else np.ravel(value).astype(int).tolist()
            details = str(value).encode(), *_array(ctypes.c_int64, numbers)
            self._card.call("set_attribute", handle, name.encode(), *details)

    def runner(self, first: int = 0, end: int | None = None) -> Any:
        """A function that issues these steps, and does not wait for them."""
        steps = _array(ctypes.c_void_p, self.steps[first:end])
        return lambda: self._card.call("run", *steps)

    def download(self, number: int, dtype: str) -> np.ndarray:
        array: np.ndarray = np.empty(
            self._card.library.kit_size(self.values[number]), DTYPES[dtype]
        )
        self._card.call("download", self.values[number], ctypes.c_void_p(array.ctypes.data))
        return array

    def flaws(self, kit: Kit, case: Case) -> Iterator[str]:
        """Of the outputs, once all steps have run."""
        outputs = [(step, i, x) for step in case.steps for i, x in enumerate(step.outputs)]
        for number, (step, i, result) in enumerate(outputs, len(case.inputs)):
            if flaw := kit.flaw(self.download(number, result.dtype), result, case.is_large):
                yield f"output {i} of {step.name} {flaw}"
