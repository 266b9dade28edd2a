"""The passes on loops. Each case comes in as CUDA, and goes out in the printed form."""

import re

from text import assert_text, call, program

from gradsmith._compiler.loops.barriers import converged
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import BUILT_IN
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.printing import show
from gradsmith._compiler.loops.privacy import privacy_of
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import array_in
from gradsmith._compiler.loops.varying import varying_variables

XY = "const float* x, float* y, int n"
OWN = "int i = blockIdx.x * blockDim.x + threadIdx.x;"


def body_of(parameters, body):
    return show(parameters, body).split("\n", 1)[1].replace("\n    ", "\n")


def gradient_of(body):
    launch = Launch.of(call(XY, body).gradient([0], [0]), [True])
    return body_of([binding.value for binding in launch.bindings], launch.body)


def test_lowering_leaves_no_jumps():
    loops = program(XY, "for (int j = 0; j < n; ++j) { if (x[j] < 0) break; y[j] = 1; }")
    expected = """
        def kernel(x: float32[], y: float32[], n: int32):
            j = 0
            looping = True
            while looping && j < n:
                x_value = x[int64(j)]
                if x_value < 0.0:
                    looping = False
                else:
                    y[int64(j)] = 1.0
                if looping:
                    j = j + 1
    """
    assert_text(show(loops.parameters, loops.body), expected)


def test_simplifying():
    loops = program(XY, "int a = 2; float b = x[n] * 3; if (a > 1) y[n + a] = 1; else y[0] = b;")
    expected = """
        y[int64(n + 2)] = 1.0
    """
    assert_text(body_of(loops.parameters, simplified(loops.body, loops.parameters[1:2])), expected)


def test_a_barrier_leaves_a_branch_on_which_threads_differ():
    loops = program(XY, "if (threadIdx.x < n) { y[0] = 1; __syncthreads(); y[1] = 2; }")
    expected = """
        active = threadIdx.x < uint32(n)
        passed_over = !active
        if active:
            y[0] = 1.0
        barrier()
        if active:
            y[1] = 2.0
    """
    assert_text(body_of(loops.parameters, converged(loops.body)), expected)


def test_reverse_mode():
    expected = """
        i = int32(blockIdx.x * blockDim.x + threadIdx.x)
        x_value = x[int64(i)]
        d_y_value = d_y[int64(i)]
        d_x_value = up(d_y_value, cos(x_value))
        d_x[int64(i)] += d_x_value
    """
    assert_text(gradient_of(OWN + "y[i] = sinf(x[i]);"), expected)


def test_a_sum_needs_no_tape_and_shared_loads_need_atomics():
    found = gradient_of(OWN + "float s = 0; for (int j = 0; j < n; ++j) s += x[j]; y[i] = s;")
    expected = """
        i = int32(blockIdx.x * blockDim.x + threadIdx.x)
        d_y_value = d_y[int64(i)]
        iterations = int64(n)
        iteration = iterations - 1
        while iteration >= 0:
            j_old = int32(iteration)
            atomic d_x[int64(j_old)] += d_y_value
            iteration = iteration - 1
    """
    assert_text(found, expected)


def test_a_product_is_taped():
    found = gradient_of("float p = 1; for (int j = 0; j < 99; ++j) p *= x[j]; y[0] = p;")
    assert (found.count("push("), found.count("pop()")) == (1, 1) and "chunk" not in found


def test_a_long_product_has_checkpoints():
    found = gradient_of("float p = 1; for (int j = 0; j < n; ++j) p *= x[j]; y[0] = p;")
    assert re.findall(r"push\((\w+)", found) == ["p", "j", "p_entry"]


def test_what_is_only_summed_is_not_taped():
    in_place = "for (int t = 0; t < n; ++t) for (int j = 0; j < n; ++j) y[j] += x[t] * x[j];"
    own = """float sums[40] = {};
        for (int t = 0; t < n; ++t) for (int j = 0; j < 40; ++j) sums[j] += x[t] * x[j];
        *y = sums[n];"""
    assert "push" not in gradient_of(in_place) + gradient_of(own)


def test_a_short_array_becomes_variables():
    source = call(XY, "float v[2]; for (int j = 0; j < 2; ++j) v[j] = x[n + j]; *y = v[0] * v[1];")
    found = body_of(source.program.parameters, Launch.of(source, [True]).body)
    assert "v[" not in found and "while" not in found and found.count("x[") == 2


def test_a_loop_of_shuffles_keeps_its_count_inside_a_branch():
    loops = program(
        XY, "if (threadIdx.x < n) for (int j = 0; j < n; ++j) y[j] = __gs_shuffle(0, x[j], 1);"
    )
    expected = """
        active = threadIdx.x < uint32(n)
        passed_over = !active
        j = 0
        threads_looping = barrier_count(active)
        if threads_looping != 0:
            while j < n:
                value = 0.0
                if active:
                    value = x[int64(j)]
                shuffled = shuffle(where(active, value, 0.0), 1)
                if active:
                    y[int64(j)] = shuffled
                j = j + 1
    """
    assert_text(
        body_of(loops.parameters, converged(loops.body)).replace("x_value", "value"), expected
    )


def test_a_real_that_moves_as_bits_is_followed():
    loops = program(XY, "int raw = *(const int*)x; float v; memcpy(&v, &raw, 4); *y = v * v;")
    found = body_of(loops.parameters, Launch.of(Call(loops, [True] * 6, [1]), [True]).body)
    assert "bits" not in found and "as_float" not in found


def test_forward_mode():
    tangent, moved = call(XY, "y[n] = sinf(x[n]);").tangent([0])
    assert moved == [0, 1]
    expected = """
        def kernel(x: float32[], y: float32[], n: int32, x_dot: float32[], y_dot: float32[]):
            x_value_dot = x_dot[int64(n)]
            x_value = x[int64(n)]
            y_dot[int64(n)] = up(x_value_dot, cos(x_value))
    """
    assert_text(show(tangent.program.parameters, tangent.program.body), expected)


def test_privacy():
    parameters = "const float* own, float* y, const float* lane, const float* halo"
    source = call(
        parameters, OWN + "y[i] = own[2 * i] + lane[threadIdx.x] + halo[i] + halo[i + 1];"
    )
    private, stored_once = privacy_of(source.program, source.flat)
    assert {array_in(s).name for s in private} == {"own", "y"}
    assert [x.name for x in stored_once] == ["y"]


def test_a_row_of_vectors_is_private_to_its_block():
    body = (
        "for (int i = threadIdx.x; i < n / 4; i += 32) *y += ((float4*)(x + blockIdx.x * n))[i].{};"
    )
    for field in "xw":
        source = call(XY, body.format(field))
        found = (privacy_of(source.program, source.flat, in_gangs)[0] for in_gangs in (False, True))
        assert [any(array_in(s).name == "x" for s in private) for private in found] == [False, True]


def test_varying():
    body = "if (threadIdx.x < n) { float a = 0; for (int j = 0; j < n; ++j) a += x[threadIdx.x]; *y = a; }"
    names = {x.name for x in varying_variables(program(XY, body).body, set(BUILT_IN["threadIdx"]))}
    assert "a" in names and "j" not in names
