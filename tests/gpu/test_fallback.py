"""Where the GPU cannot be used, the CPU stands in, and says why once."""

import operator
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, assert_close, gradients, run_python
from tensorflow.python.framework import config, kernels

import gradsmith as gs
from gradsmith import _native, _selftest
from gradsmith._runtime import jit, nvrtc, toolchains, trials

X = tf.constant(np.linspace(-1, 1, 12).reshape(3, 4))
TWICE = "__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"


def fallbacks_of(call):
    before = _native.fallbacks()
    call()
    return [why for why, count in _native.fallbacks().items() if count != before.get(why)]


def mixed(ops, x):
    """Ops, one with an input on the host, and both kinds of kernel."""
    if ops is tf:
        return tf.math.unsorted_segment_sum(tf.nn.softmax(2 * tf.sin(x) * x), [1, 0, 1], 2)
    y = gs.kernel(lambda x: gs.sin(x) * x)(x)
    y = gs.cuda_kernel(TWICE)(y, tf.zeros_like(y), grid=1, block=12)
    return gs.scatter_add(gs.softmax(y), [1, 0, 1], 2)


def assert_right(jit_compile=False):
    def results(ops):
        return mixed(ops, X), *gradients(lambda x: mixed(ops, x) ** 2, [X])

    ours = tf.function(lambda: results(gs), jit_compile=jit_compile, autograph=False)
    for found, expected in zip(ours(), results(tf), strict=True):
        assert_close(found, expected, 1e-13)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "status, cause",
    [
        (35, "built with CUDA 13.0, and the driver of the emulator runs only CUDA 12.4. Update"),
        (222, "runs only CUDA 12.4"),
        (209, "for other cards than the emulator. Install it again with CUDAARCHS=90"),
        (999, "cannot start on the emulator: unknown error"),
    ],
)
def test_a_build_that_the_card_cannot_run(gpu, status, cause, jit_compile):
    gpu.configure(probe_status=status)
    assert gpu.events_of(lambda: assert_right(jit_compile))["launch"] == []
    (reason,) = fallbacks_of(lambda: gs.sin(X))
    assert cause in reason


def test_there_is_one_warning(gpu, capfd):
    gpu.configure(probe_status=35, driver_version=11080)
    for _ in range(2):
        assert_right()
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "Gradsmith" in line]
    assert "on the CPU in place of the GPU, because it was built with CUDA 13.0" in warning


def test_a_card_that_works_needs_no_stand_in(gpu):
    assert fallbacks_of(assert_right) == []


@pytest.mark.parametrize(
    "fault, subjects",
    [
        ({}, []),
        ({"blas_error": 1}, ["wrong results for large products"]),
        ({"runs_kernels": False}, ["wrong results for elementwise ops"]),
        ({"skips_compiled": True}, ["kernels with elementwise formulas", "kernels with shuffles"]),
    ],
)
def test_a_card_that_gives_wrong_numbers_fails_its_self_test(gpu, monkeypatch, fault, subjects):
    monkeypatch.setenv("GRADSMITH_SELF_TEST", "1")
    gpu.configure(keeps_log=True, **fault)
    reasons = fallbacks_of(assert_right)
    assert len(reasons) == len(subjects) and all(map(operator.contains, reasons, subjects))
    launches = gpu.events_of(lambda: gs.sin(X))["launch"]
    assert len(launches) == (not fault or "skips_compiled" in fault)


def test_a_trial_that_ends_in_an_error_is_a_failure(gpu, monkeypatch):
    value, _ = trials.of_launches()
    overrunning = value._replace(sizes={i: [9, *x[1:]] for i, x in value.sizes.items()})
    monkeypatch.setattr(jit.Compiler, "trials_of_launches", lambda *_: [overrunning])
    monkeypatch.setenv("GRADSMITH_SELF_TEST", "1")
    gpu.configure()
    (reason,) = fallbacks_of(assert_right)
    assert "this card has failed" in reason and "out of range" in reason


def test_errors_are_still_reported(gpu):
    gpu.configure(probe_status=209)
    with pytest.raises(tf.errors.InvalidArgumentError, match="index 7 is out of range"):
        gs.gather(X, [7])


def test_without_nvrtc_only_users_kernels_leave_the_card(gpu, monkeypatch):
    def missing():
        raise FileNotFoundError("a kernel needs NVRTC")

    monkeypatch.setattr(nvrtc, "_library", missing)
    monkeypatch.setitem(toolchains.EXTRA, "emulator", toolchains.toolchain_for("sm_91"))
    kernel = gs.kernel(lambda x: gs.cos(x) * 1.25)
    assert fallbacks_of(lambda: assert_close(kernel(X), np.cos(X) * 1.25, 1e-15)) == [
        "a kernel needs NVRTC"
    ]
    assert fallbacks_of(lambda: gs.cos(X)) == []


def test_code_that_the_driver_cannot_load(gpu):
    gpu.configure(load_status=200)
    (reason,) = fallbacks_of(lambda: assert_close(gs.kernel(lambda x: x * 1.75)(X), X * 1.75, 0))
    assert "which runs CUDA 12.4, cannot load a compiled kernel" in reason


def test_every_op_is_registered_for_a_gpu_and_for_xla_on_one():
    for name in [*_native.op_names(), "Kernel", "Launch"]:
        found = kernels.get_registered_kernels_for_op(f"Gradsmith{name}").kernel
        assert {kernel.device_type for kernel in found} >= {"GPU", "XLA_GPU_JIT"}, name
    found = kernels.get_registered_kernels_for_op("GradsmithLaunch").kernel
    assert [list(x.host_memory_arg) for x in found if x.device_type == "GPU"] == [["sizes"]]


# Just the driver's copies, on the host's memory.
DRIVER = """#include <string.h>
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t n, void* s) { return !memcpy(to, from, n); }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t n, void* s) { return !memcpy(to, from, n); }
int cuStreamSynchronize(void* stream) { return 0; }
"""
WITHOUT_NVCC = """#include <cstdio>
#include "gpu.h"
using namespace gs;
struct Out : Outputs {
  float value = 0;
  Tensor allocate(int, const Shape& shape, int) override {
    return {&value, DType::kFloat32, shape};
  }
};
int main() {
  float x = 3;
  Out out;
  cuda::place({}, nullptr, nullptr).run(find_op("Square"), {}, {{&x, DType::kFloat32, {}}}, out);
  std::printf("%g", out.value);
}
"""


def test_a_build_without_nvcc_finds_the_driver_and_stands_in(tmp_path):
    (tmp_path / "driver.c").write_text(DRIVER)
    (tmp_path / "main.cc").write_text(WITHOUT_NVCC)
    package = toolchains.INCLUDE.parent
    program = ["c++", "-std=c++17", f"-I{ROOT}/ops_cc", f"-I{ROOT}/ops_cuda", "main.cc"]
    program += [ROOT / "ops_cuda/gpu.cc", f"-L{package}", "-lgradsmith_core"]
    for command in (["cc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"], program):
        subprocess.run(command, cwd=tmp_path, check=True)
    environment = {"LD_LIBRARY_PATH": f"{tmp_path}:{package}"}
    result = subprocess.run([tmp_path / "a.out"], env=environment, capture_output=True, text=True)
    assert result.stdout == "9"
    assert "because it was built without CUDA" in result.stderr


def test_users_kernels_need_nothing_of_a_late_runtime(gpu):
    """The mock's runtime cannot load code, as that of nvcc before 12.8 cannot. Its driver does."""
    gpu.configure(driver_version=12000)
    assert gpu.events_of(lambda: assert_close(gs.kernel(lambda x: x * 2.75)(X), X * 2.75, 0))[
        "launch"
    ]


@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake")
@pytest.mark.parametrize(
    "version, chosen, installed, expected",
    [
        ("12.4", "all", "", "70-real;75-real;80-real;90"),
        ("13.0", "all", "8.6", "75-real;80-real;90;100-real;120-real"),
        ("13.0", "86 89", "9.0", "86;89"),
        ("12.4", "", "8.6 8.6 12.0 6.1", "86;90"),
        ("13.0", "", "", "75"),
        ("11.8", "", "", "too old"),
    ],
)
def test_the_cards_that_are_built_for(tmp_path, version, chosen, installed, expected):
    if installed:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {installed}")
        (tmp_path / "nvidia-smi").chmod(0o755)
    script = f'include("{ROOT}/ops_cuda/architectures.cmake")\n'
    script += f'cuda_architectures_for({version} cards)\nmessage("<${{cards}}>")'
    (tmp_path / "try.cmake").write_text(script)
    command = [shutil.which("cmake"), "-P", tmp_path / "try.cmake"]
    settings = {"CUDAARCHS": chosen, "PATH": str(tmp_path)}
    said = subprocess.run(command, env=settings, capture_output=True, text=True).stderr
    assert (expected if "old" in expected else f"<{expected}>") in said


@pytest.fixture
def few_ops(monkeypatch):
    monkeypatch.setattr(_selftest, "RECORDS", {"Sin": _selftest.RECORDS["Sin"]})


def test_check_fails_if_the_cpu_has_stood_in(gpu, few_ops, capsys):
    gpu.configure(probe_status=209)
    assert not _selftest.run()
    said = capsys.readouterr().out
    for subject in ("1 ops", "gs.kernel", "gs.cuda_kernel"):
        assert f"{subject}: ran on the CPU, because it was built with CUDA 13.0 for other" in said


def test_check_fails_without_a_compiler(tmp_path):
    program = """from gradsmith import _selftest
_selftest.RECORDS = {"Sin": _selftest.RECORDS["Sin"]}
raise SystemExit(not _selftest.run())"""
    result = run_python("-c", program, check=False, CXX="missing", GRADSMITH_CACHE=str(tmp_path))
    assert result.returncode == 1 and "1 ops: right" in result.stdout
    assert "gs.cuda_kernel: cannot run" in result.stdout and "CXX=missing" in result.stdout


@pytest.fixture
def determinism():
    tf.config.experimental.enable_op_determinism()
    yield
    config.disable_op_determinism()


SUM = "__global__ void sum(const float* x, float* y) { atomicAdd(y, x[threadIdx.x]); }"
SCATTERS = {
    "op": lambda x: gs.scatter_add(x, np.zeros(1000, int), 1),
    "kernel": lambda x: gs.kernel(lambda x, i: gs.scatter_add(x, i, 50))(x, np.arange(1000) % 49),
    "source": lambda x: gs.cuda_kernel(SUM)(x, [0.0], grid=1, block=1000),
}


@pytest.mark.parametrize("scatter", SCATTERS.values(), ids=SCATTERS)
def test_determinism_takes_atomic_sums_off_the_card(gpu, scatter, request):
    x = tf.constant(np.random.default_rng(0).normal(size=1000))

    def in_both_orders():
        for name in ("emulator", "emulator-reversed"):
            _native.use_backend(name)
            yield scatter(x).numpy().tobytes()

    assert len(set(in_both_orders())) == 2
    request.getfixturevalue("determinism")
    assert len(set(in_both_orders())) == 1
    (reason,) = fallbacks_of(lambda: scatter(x))
    assert "op determinism is enabled" in reason


def test_determinism_leaves_the_rest_on_the_card(gpu, determinism):
    pairs = gs.kernel(lambda x: gs.reduce_sum(gs.sin(x[:, None] * x), 1))
    assert fallbacks_of(lambda: gradients(lambda x: gs.softmax(pairs(x)), [X[0]])) == []


class OtherNvrtc:
    """The real one, but for what it says of itself."""

    def __init__(self, version, capabilities):
        self._real, self._version, self._capabilities = nvrtc._library(), version, capabilities

    def __getattr__(self, name):
        return getattr(self._real, name)

    def nvrtcVersion(self, major, minor):
        major._obj.value, minor._obj.value = self._version

    def nvrtcGetNumSupportedArchs(self, count):
        count._obj.value = len(self._capabilities)

    def nvrtcGetSupportedArchs(self, into):
        into[:] = self._capabilities


def compile_with(monkeypatch, version, capabilities, card):
    other = OtherNvrtc(version, capabilities)
    monkeypatch.setattr(nvrtc, "_library", lambda: other)
    return nvrtc.compiled(b'extern "C" __global__ void k() {}', card, ROOT)[0]


def test_nvrtc_gives_machine_code_for_a_card_that_it_knows(monkeypatch):
    assert compile_with(monkeypatch, (12, 4), [75, 80, 90], 80).startswith(b"\x7fELF")


def test_nvrtc_gives_ptx_for_a_newer_card(monkeypatch):
    assert b".target sm_90" in compile_with(monkeypatch, (12, 4), [75, 80, 90], 120)


@pytest.mark.parametrize(
    "version, card, message",
    [((11, 8), 80, "11.8 is too old"), ((13, 0), 70, "no longer compiles")],
)
def test_an_nvrtc_that_will_not_do(monkeypatch, version, card, message):
    with pytest.raises(OSError, match=message):
        compile_with(monkeypatch, version, [75, 80, 90], card)


def test_nvrtc_is_found_in_the_wheels_of_cuda_13(tmp_path):
    folder = tmp_path / "site-packages/nvidia/cu13/lib"
    folder.mkdir(parents=True)
    source = b"int nvrtcVersion(int* major, int* minor) { *major = 13; return *minor = 0; }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libnvrtc.so.13"]
    subprocess.run(command, input=source, check=True)
    program = f"""import runpy, site
site.getsitepackages = lambda *_: [{str(tmp_path / "site-packages")!r}]
print(runpy.run_path({nvrtc.__file__!r})["name"]())"""
    assert run_python("-c", program, fresh=True).stdout == "NVRTC 13.0\n"
