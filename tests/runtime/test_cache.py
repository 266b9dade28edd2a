"""The cache of compiled code."""

import concurrent.futures
import dataclasses
import os
import pathlib
import signal
import stat
import threading
import uuid

import numpy as np
import pytest
import tensorflow as tf
from support import run_python

import gradsmith as gs
from gradsmith import _native
from gradsmith._compiler.kernels import load
from gradsmith._runtime import cache, jit, linking, toolchains


@pytest.fixture
def copying(tmp_path, monkeypatch):
    """Builds by copying, and counts."""
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path / "cache"))
    builds = []

    def compiled(source, version="one", meanwhile=lambda: None):
        def build(source, output):
            meanwhile()
            builds.append(output.write_bytes(source.read_bytes()))

        toolchain = toolchains.Toolchain("", False, ".so", build, lambda: version)
        return cache.compiled(source, toolchain)

    return compiled, builds


def test_the_cache_builds_once_and_mends_damage(copying, monkeypatch):
    compiled, builds = copying
    path = compiled("code")
    assert (compiled("code"), len(builds)) == (path, 1)
    for damage in (b"", b"cod", b"coda"):
        path.write_bytes(damage)
        assert compiled("code").read_bytes() == b"code"
    others = {compiled("other code"), compiled("code", "another compiler")}
    monkeypatch.setattr("gradsmith._version.__version__", "99")
    assert len({path, compiled("code"), *others}) == 4
    assert len(list(path.parent.iterdir())) == 4


def test_the_cache_is_private(copying, tmp_path):
    folder = copying[0]("code").parent
    folder.chmod(0o777)
    copying[0]("code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder.parent)] == [0o700] * 2
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="GRADSMITH_CACHE"):
        copying[0]("code")


def test_processes_may_race_for_the_cache(tmp_path):
    program = "import gradsmith as gs; print(float(gs.kernel(lambda x: x * x)(3.0)))"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(run_python, "-c", program, GRADSMITH_CACHE=str(tmp_path)) for _ in range(2)
        ]
    assert [run.result().stdout for run in runs] == ["9.0\n"] * 2
    assert len(list(tmp_path.glob("*/*.so"))) == 1


def test_threads_may_race_for_a_kernel():
    kernel = tf.function(gs.kernel(lambda x: gs.atan(x) + 3))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [float(y[0]) for y in pool.map(kernel, map(tf.zeros, range(1, 5)))] == [3] * 4


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    kernel = gs.kernel(lambda x: x + 0.731)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as without:
        without.setenv("PATH", str(tmp_path))
        with pytest.raises(
            tf.errors.FailedPreconditionError, match=r"C\+\+17 compiler.*apt install g\+\+"
        ):
            kernel(1.0)
    assert kernel(0.0) == np.float32(0.731)


def test_a_warm_cache_needs_no_compiler(tmp_path):
    program = """
import gradsmith as gs
double = gs.cuda_kernel("__global__ void twice(float* y) { *y *= 2; }")
print(float(gs.kernel(lambda x: x * x)(double(3.0, 1, 1))))
"""
    assert run_python("-c", program).stdout == "36.0\n"
    assert run_python("-c", program, PATH=str(tmp_path), CXX="").stdout == "36.0\n"


def test_a_warm_cache_needs_no_nvrtc(monkeypatch):
    source = 'extern "C" __global__ void nothing() {}'
    path = cache.compiled(source, toolchains.toolchain_for("sm_75"))

    def missing():
        raise FileNotFoundError

    monkeypatch.setattr(toolchains.nvrtc, "_library", missing)
    assert cache.compiled(source, toolchains.toolchain_for("sm_75")) == path
    with pytest.raises(FileNotFoundError):
        cache.compiled(source, toolchains.toolchain_for("sm_89"))


def test_the_header_is_precompiled_in_the_background_and_then_used(monkeypatch):
    toolchain, links = toolchains.toolchain_for(_native.current_backend()), []
    may_end = threading.Event()

    def build(source, output):
        links.append([path.resolve().suffix for path in source.parent.glob("loops/*")])
        output.touch()

    def precompile(_, output):
        may_end.wait()
        output.touch()

    options = str(uuid.uuid4())
    for_headers = dataclasses.replace(toolchain.for_headers, options=options, build=precompile)
    toolchain = dataclasses.replace(
        toolchain, options=options, build=build, for_headers=for_headers
    )
    background = cache.precompile("loops/cpu.h", toolchain)
    cache.compiled('#include "loops/cpu.h"\n// before', toolchain)
    may_end.set(), background.join()
    cache.compiled('#include "loops/cpu.h"\n// after', toolchain)
    assert links == [[], [".gch"]]


def test_a_later_process_does_not_schedule_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path))
    monkeypatch.delenv("GRADSMITH_VERIFY")
    monkeypatch.setattr(jit, "_LEAST_CACHED_BYTES", 0)
    traced = tf.function(gs.kernel(lambda x: gs.sin(x) * 1.375)).get_concrete_function(tf.ones(9))
    (op,) = (op for op in traced.graph.get_operations() if op.type == "GradsmithKernel")
    kernel, target = load(op.get_attr("graph")), _native.current_backend()
    first = jit.build(kernel, [[90]], [True], target)
    jit._executable.cache_clear()
    monkeypatch.setattr(type(kernel), "executable", None)
    assert jit.build(kernel, [[90]], [True], target) == first
    with pytest.raises(TypeError):
        jit.build(kernel, [[3]], [True], target)


@pytest.fixture
def units(monkeypatch, tmp_path):
    """The number of nests in each unit that is compiled, from an empty cache on."""
    counts, run = [], toolchains.run_compiler

    def counting(command):
        sources = (pathlib.Path(x).read_text() for x in command if x.endswith(".cc"))
        counts.extend(x.count("GS_NEST") for x in sources if "-c" in command)
        run(command)

    monkeypatch.setattr(toolchains, "run_compiler", counting)
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path))
    return counts


def check_centred(last, factor):
    def steps(x):
        for _ in range(4):
            x = gs.sin(x - gs.reduce_mean(x)) * factor
        return last(x - gs.reduce_max(x))

    x = np.linspace(0, 1, 50)
    np.testing.assert_allclose(gs.kernel(steps)(x), steps(x), 1e-12)


def test_nests_are_shared_out_among_compilers(monkeypatch, units):
    monkeypatch.setattr(linking, "CORES", 3)
    monkeypatch.setattr(linking, "_LEAST_UNIT_BYTES", 1)
    check_centred(gs.cos, 1.625)
    assert len(units) == 3


def test_a_kernel_compiles_only_the_nests_that_the_cache_lacks(units):
    check_centred(gs.cos, 1.875)
    first = sum(units)
    check_centred(gs.exp, 1.875)
    assert first > 3 and sum(units) == first + 1
    for path in cache.folder().glob("*.o"):
        path.write_bytes(path.read_bytes()[:-1])
    check_centred(gs.tanh, 1.875)
    assert sum(units) == 2 * first + 1


def test_a_full_cache_keeps_no_links_to_what_is_gone(monkeypatch, units):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    check_centred(gs.cos, 1.125)
    assert [x.suffix for x in cache.folder().rglob("*") if not x.is_dir()] == [".so"]


def test_what_a_killed_compile_leaves_is_cleared(copying):
    compiled, _ = copying
    path = compiled("code")
    program = "import gradsmith as gs; gs.kernel(lambda x: x * x)(3.0)"
    killed = run_python("-c", program, check=False, CXX="sh -c 'kill -9 $PPID'")
    assert killed.returncode == -signal.SIGKILL
    assert any(entry.is_dir() for entry in path.parent.iterdir())
    assert list(compiled("code").parent.iterdir()) == [path]
    # A build that is under way is left alone.
    assert compiled("slow", meanwhile=lambda: compiled("quick")).read_text() == "slow"


def test_past_its_size_the_least_used_files_go(copying, monkeypatch):
    compiled, _ = copying
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "1")
    a, b, c, d = (letter * 300_000 for letter in "abcd")
    paths = list(map(compiled, [a, b, c]))
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    kept = {compiled(a), paths[2], compiled(d)}
    assert set(cache.folder().iterdir()) == kept
    assert [compiled("e" * 2_000_000)] == list(cache.folder().iterdir())
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "1GB")
    with pytest.raises(OSError, match="GRADSMITH_CACHE_MB must be a whole number"):
        compiled("f")
