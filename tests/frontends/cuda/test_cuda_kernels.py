"""The kernels in tests/cuda: their values, their derivatives, and the CUDA that we write."""

import inspect
import re
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from modern_cuda_cases import CASES
from plain_cuda import run_plainly
from support import assert_close, gradients, random_like

import gradsmith as gs
from gradsmith._compiler.kernels import load
from gradsmith._runtime import cache, toolchains

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_values(case, found, tolerance):
    expected = case.reference(
        *(x if x is None or type(x) is dict else np.array(x) for x in case.arguments)
    )
    for output, wanted in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert_close(output, wanted, tolerance)


@every_case
@pytest.mark.quick_for("bias_act", "histogram", "tree_reduction")
def test_values_and_two_orders_of_gradients(case, device):
    assert_values(case, case(*case.arguments), 1e-13)
    gs.check_gradients(case, *case.arguments, order=2)


@every_case
@pytest.mark.quick_for("warp")
@pytest.mark.quick_on_this_cpu
def test_float32_on_every_instruction_set(case, backend):
    function, wide = case.of_reals()
    narrow = [tf.cast(x, tf.float32) for x in wide]
    if case.takes_doubles:
        with pytest.raises(TypeError, match=r"double\* in takes float64, not float32"):
            function(*narrow)
        return
    assert function(*narrow).dtype == tf.float32
    assert_close(function(*narrow), function(*wide), 1e-5)
    slopes = (gradients(function, x, random_like(function(*x))) for x in (narrow, wide))
    for found, expected in zip(*slopes, strict=True):
        assert_close(found, expected, 1e-4)


@every_case
@pytest.mark.quick_for("logistic_map", "tree_reduction")
def test_the_third_order(case):
    gs.check_gradients(case, *case.arguments, order=3)


@every_case
@pytest.mark.quick_for("square_in_place", "softmax_rows")
def test_forward_mode(case):
    function, inputs = case.of_reals()
    tangents = list(map(random_like, inputs))
    with tf.autodiff.ForwardAccumulator(inputs, tangents) as accumulator:
        value = function(*inputs)
    upstream = random_like(value)
    pairs = zip(gradients(function, inputs, upstream), tangents, strict=True)
    expected = sum(np.sum(gradient * tangent) for gradient, tangent in pairs)
    assert_close(np.sum(accumulator.jvp(value) * upstream), expected, 1e-12)


@every_case
@pytest.mark.quick_for("histogram", "scan", "red_black")
def test_no_race_is_found(case):
    assert case.kernel.check_races(*case.arguments, **case.launch) is None


@every_case
@pytest.mark.quick_for("bias_act", "ball_group", "scatter_pillars", "tiled_product")
def test_nvrtc_compiles_what_a_gpu_would_run(case):
    function, inputs = case.of_reals()
    graph = tf.function(lambda *x: (function(*x), gradients(function, list(x))), autograph=False)
    operations = graph.get_concrete_function(*inputs).graph.get_operations()
    texts = {op.get_attr("graph") for op in operations if op.type == "GradsmithLaunch"}
    assert len(texts) == 2
    for kernel in map(load, texts):
        source = kernel.executable([], [True] * kernel.result_count, cuda=True).source
        cubin = cache.compiled(source, toolchains.toolchain_for("sm_75"))
        assert b".text.kernel" in cubin.read_bytes()


def printed_gradient(case):
    case(*case.arguments)
    return case.kernel.source("cuda", gradient=True)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
@every_case
@pytest.mark.quick_for("composite", "ray_weights", "tiled_product")
def test_nvcc_compiles_the_printed_gradient(case, tmp_path):
    (tmp_path / "gradient.cu").write_text(printed_gradient(case))
    subprocess.run(["nvcc", "-arch=sm_75", "-cubin", "gradient.cu"], cwd=tmp_path, check=True)
    assert f"{case.entry}_gradient".encode() in (tmp_path / "gradient.cubin").read_bytes()


@pytest.mark.parametrize(
    "name, output",
    [
        ("composite", "pixel"),
        ("stencil", "next"),
        ("tree_reduction", "out"),
        ("scan", "x"),
        ("distortion_loss", "loss"),
    ],
)
@pytest.mark.quick_for("composite", "tree_reduction", "distortion_loss")
def test_the_printed_gradient_does_what_its_comment_says(name, output):
    case = CASES[name]
    function, inputs = case.of_reals()
    upstream, source = random_like(function(*inputs)), printed_gradient(case)
    given = dict(zip(inspect.signature(case.kernel).parameters, case.arguments, strict=False))
    given = {name.rstrip("_"): value for name, value in given.items()}
    reals = [name for name, value in given.items() if np.asarray(value).dtype.kind == "f"]
    given |= {f"d_{name}": np.zeros(np.size(given[name])) for name in reals}
    given[f"d_{output}"] = upstream
    given["shared_bytes"] = case.launch["shared_bytes"]

    names = re.findall(r"(\w+)[,)]", re.search(r"__global__[^{]*", source)[0])
    sizes = case.launch["grid"], case.launch["block"]
    after = run_plainly(source, f"{name}_gradient", [given[x] for x in names], *sizes)
    for real, expected in zip(reals, gradients(function, inputs, upstream), strict=True):
        assert_close(after[names.index(f"d_{real}")].ravel(), np.ravel(expected), 1e-13)


def test_the_printed_gradient_keeps_the_users_names():
    words = set(re.findall(r"\w+", printed_gradient(CASES["composite"])))
    assert {"density", "alpha", "light", "samples", "d_density", "d_alpha", "d_light"} <= words


@pytest.mark.parametrize(
    "name, atomic",
    [
        ("scale", {"k"}),
        ("logistic_map", {"rate"}),
        ("volume", set()),
        ("stencil", {"u", "rate"}),
        ("histogram", set()),
        ("tree_reduction", {"partial"}),
        ("tiled_product", {"a", "b", "a_tile", "b_tile"}),
        ("warp", {"images"}),
    ],
)
def test_atomics_only_where_threads_may_share(name, atomic):
    assert set(re.findall(r"atomicAdd\(&d_(\w+)", printed_gradient(CASES[name]))) == atomic


@pytest.mark.parametrize(
    "index, block",
    [
        ("threadIdx.x", 4),
        ("blockIdx.x", 4),
        ("i / 2", 4),
        ("i % 3", 4),
        ("i * n", 4),
        ("i & 6", 4),
        ("(unsigned char)(64 * i)", 4),
        ("blockIdx.x * 2 + threadIdx.x", 4),
        ("blockIdx.x * n + threadIdx.x", 4),
        ("i", (4, 2)),
        ("i] * x[i + 1", 4),
        ("2 * i] * x[2 * i + 2", 4),
    ],
)
def test_an_index_that_may_repeat_gets_an_atomic(index, block):
    kernel = gs.cuda_kernel(f"""__global__ void k(const float* x, float* y, int n) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        atomicAdd(y, x[{index}]);
    }}""")
    tf.function(lambda: kernel(tf.ones(300), [0.0], 0, 2, block)).get_concrete_function()
    source = kernel.source("cuda", gradient=True)
    assert "atomicAdd(&d_x" in source and not re.search(r"d_x\[.*\] \+=", source)
