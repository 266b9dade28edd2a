"""What docs/cuda-kernels.md says that a kernel may hold, and what is refused."""

import re

import numpy as np
import pytest
import tensorflow as tf
from plain_cuda import run_plainly
from support import assert_close, gradients

import gradsmith as gs
from gradsmith._compiler.loops.operators import LIBRARY

X = np.random.default_rng(0).uniform(0.2, 0.8, 8)

DECLARATIONS = """
#define TWICE(statement) do { statement; statement; } while (0)
namespace maths::detail { constexpr double kThird = 1.0 / 3; }
enum { kLast = 3 };
typedef double real;
__constant__ double kTable[] = {1, -2, 0.5};
struct Point {
  double x, y;
  __device__ double cross(const Point& other) const { return x * other.y - y * other.x; }
  __device__ double& operator[](int i) { return i == 0 ? x : y; }
  __device__ void stretch(double k) { x *= k, this->y *= k; }
};
__device__ Point operator+(Point a, Point b) { return {a.x + b.x, a.y + b.y}; }
template <int n> __device__ double power(double x) {
  if constexpr (n == 0) return 1; else return x * power<n - 1>(x);
}
__device__ void split(double x, double* low, double& high) { *low = x * x; high = x - *low; }
__device__ double& larger(double* pair) { if (pair[0] > pair[1]) return pair[0]; return pair[1]; }
__device__ const double& least(const double& a, const double& b) { if (a < b) return a; return b; }
__device__ double first(const double* p, double otherwise = 7) { return p ? *p : otherwise; }
"""

# Each sets r, from the numbers in x.
SNIPPETS = [
    "r = x[0]; TWICE(r *= x[1]);",
    "using namespace maths; r = detail::kThird * x[kLast] * real(2) * kTable[t % 3];",
    "Point a{x[0], x[1]}, b = {x[t]}; b = b + a; b.stretch(x[2]); r = a.cross(b);",
    "const Point* points = (const Point*)x; r = points[t].cross(*points) + points->y;",
    "r = power<3>(x[t]);",
    "double low; split(x[t], &low, r); r *= low;",
    "double pair[] = {x[t], x[7]}; larger(pair) *= x[0]; r = pair[0] - 2 * pair[1];",
    "Point a{x[0], x[t]}; for (int j = 0; j < t; ++j) a[j % 2] *= a[1 - j % 2]; r = a.x - a[1];",
    "double a = x[0], b[] = {x[1], x[2]}; int j = t; (j++ ? b[j % 2] : a) *= x[t]; r = a * *b + j;",
    "Point a{x[0], x[1]}, b{x[t], 2}; Point& c = t & 1 ? a : b; c = c + a; r = a.x * b.y + c[t];",
    "double a = x[t], b = x[2]; const double& c = least(a, b); a *= 3, b *= 5; r = c;",
    "double a[] = {x[t], x[2]}; const double& c = std::max(a[0], a[1]); *a *= 3; r = c;",
    "r = x[t]; const double &a = t ? r : 0., &b = 1 ? r : 0.; r *= r; r += a * b;",
    "r = x[t]; const double& a = (r *= 2, t ? r : x[0]); r *= r; r += a;",
    "r = first(t & 1 ? x + t : nullptr) * first(0, x[2]);",
    "const double *end = x + 8, *p = end - t - 1; r = (end - p) * p[-1] * (p < end) * 1[x];",
    "double m[2][3] = {{x[0]}, {x[1], x[t]}}; double (&row)[3] = m[t % 2]; r = row[0] * row[1];",
    "int j = t; r = x[j++]; r *= x[++j]; r += j--; r /= j;",
    "r = x[t]; r = r * r + r; r -= r * x[0]; r /= r + 1;",
    "double a = x[0], b = x[t]; for (int j = 0; j < 4; ++j) { r = a; a = b * a; b = r; }",
    "for (;;) { r += x[t]; if (r > 2) break; } do r *= r; while (r < 9);",
    "for (int j = 0; j < 8; ++j) for (int k = j; k--;) { if (k == t) continue; r += x[j] * x[k]; }",
    "if (const int j = 2 * t; j > 2) r = x[j]; else if (j) r = -x[j];",
    "switch (t) { default: r = x[0]; case 1: case 2: r += x[1]; break; case 0: r = x[2] * x[3]; }",
    "r = x[0]; bool is = t > 1 && (r *= x[1]) > 0; r += is || (r *= r) > 1;",
    "r = x[t] * ((t - 5) / 2 + (t - 5) % 3 + ((t - 5) >> 1) + (~t & 6) + (t << 2 | 1) + !t);",
    "r = x[t] * ((t - 2u) % 5 + (t - 2 < 1u) + (unsigned char)(t - 2) + (short)(t << 14));",
    "unsigned long long h = (t + 1) * 0x9E3779B97F4A7C15ull; h ^= h >> 31; r = x[h % 8];",
    "r = x[(int)(x[t] * 8)] * (int)(-9 * x[t]) + sizeof(Point) + 'a' + (bool)x[t];",
    "r = min(t, 2) * max(x[t], x[7]) + fmin(x[0], x[t + 1]) + abs(t - 2);",
]


@pytest.mark.quick_on_this_cpu
def test_constructs_mean_what_they_do_in_cpp(device):
    parts = [f"{{ double r = 0; {x} y[4 * {i} + t] = r; }}" for i, x in enumerate(SNIPPETS)]
    source = f"""{DECLARATIONS}
        __global__ void constructs(const double* x, double* y) {{
          const int t = threadIdx.x;
          {" ".join(parts)}
        }}"""
    kernel, y = gs.cuda_kernel(source), np.zeros((len(SNIPPETS), 4))
    expected = run_plainly(source, "constructs", [X, y], block=4)[1]
    for snippet, found, row in zip(SNIPPETS, kernel(X, y, 1, 4), expected, strict=True):
        assert_close(found, row, 1e-14, snippet)
    gs.check_gradients(lambda x: kernel(x, y, 1, 4), X, order=2)


@pytest.mark.full
def test_every_math_function(device):
    """Of a value that differs between threads, and of one that does not."""
    calls = [
        "{}({})".format(name, ", ".join(["1 + " * (name == "acosh") + at, "x[6]", "x[7]"][:count]))
        for name, count in LIBRARY.items()
        for at in ("x[threadIdx.x]", "x[5]")
    ]
    body = "".join(f"y[3 * {i} + threadIdx.x] = {call};\n" for i, call in enumerate(calls))
    source = f"__global__ void functions(const double* x, double* y) {{\n{body}}}"
    kernel, y = gs.cuda_kernel(source), np.zeros((len(calls), 3))
    expected = run_plainly(source, "functions", [X, y], block=3)[1]
    np.testing.assert_allclose(kernel(X, y, 1, 3), expected, rtol=2e-15)
    gs.check_gradients(lambda x: kernel(x, y, 1, 3), X, order=2)
    narrow = gs.cuda_kernel(source.replace("double", "float"))
    np.testing.assert_allclose(narrow(np.float32(X), np.float32(y), 1, 3), expected, rtol=1e-5)


def test_the_functions_that_the_prelude_defines():
    x = X[0]
    expected = {
        "exp10f(x) + __exp10f(x)": 2 * 10**x,
        "sinpif(x) - cospi(x)": np.sin(np.pi * x) - np.cos(np.pi * x),
        "normcdff(-x) + normcdf(x)": 1,
        "(sincosf(x, &a, &b), a / b)": np.tan(x),
        "__saturatef(9 * x) + __saturatef(-x) + __fdividef(x, 4) + __frcp_rn(x)": 1 + x / 4 + 1 / x,
        "__float2int_rd(-x) + 2 * __float2int_ru(x) + lroundf(x + 2) - nearbyint(x)": 3,
        "isnan(NAN) + 2 * isinf(-INFINITY) + 4 * isfinite(x) + 8 * signbit(-x)": 15,
        "std::clamp(x, 0.9f, 1.f) + std::max(x, 2.f) + std::pow(x, 2) + max(x, 0)": 2.9 + x * x + x,
        "norm3df(x, 2, 3) * rnorm3d(2., 3., 6.) + fdimf(x, 1) + fdimf(1, x)": (
            np.sqrt(x * x + 13) / 7 + 1 - x
        ),
        "(b = modff(ldexpf(x, 5), &a), a / b)": 32 * x // 1 / (32 * x % 1),
        "__popc(-3) + 100 * __clz(5) + 10000 * __ffs(24) + __umulhi(~0u, 8) + labs(-2)": 42940,
        "__int_as_float(0xc0490000) + (__int_as_float(0x7f800000) == INFINITY)": -2.140625,
        "log2(__uint_as_float(8)) + isnan(__int_as_float(0x7fffffff))": -145,
        "(a = 1, b = x, std::swap(a, b), a - b)": x - 1,
        "make_float3(1, x, 3).y * M_PI * (std::numeric_limits<float>::max() == FLT_MAX)": x * np.pi,
    }
    body = "".join(f"y[{i}] = {text};" for i, text in enumerate(expected))
    kernel = gs.cuda_kernel(f"__global__ void k(float x, float* y) {{ float a, b; {body} }}")
    assert_close(kernel(x, np.zeros(len(expected)), 1, 1), list(expected.values()), 1e-14)


def test_a_cast_out_of_range_saturates_as_on_a_gpu(device):
    kernel = gs.cuda_kernel(
        "__global__ void k(float* x, int* y) { y[threadIdx.x] = x[threadIdx.x]; }"
    )
    found = kernel([1e20, -np.inf, np.nan, -2.9], [0] * 4, 1, 4)
    assert found.numpy().tolist() == [2**31 - 1, -(2**31), 0, -2]


def test_a_mask_outlives_a_call(instruction_set):
    """GCC 12 spills it wrongly if it may, and what goes wrong depends on the stack."""
    kernel = gs.cuda_kernel("""__global__ void k(const double* x, double* y, int n) {
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = pow(fmax(x[i], 0.), 2.);
    }""")
    for x in np.random.default_rng(0).normal(size=(20, 40)):
        inputs = [tf.constant(x), tf.zeros(40, tf.float64)]
        slopes, _ = gradients(lambda x, y: kernel(x, y, 40, 2, 21), inputs, np.ones(40))
        assert_close(kernel(*inputs, 40, 2, 21), x.clip(0) ** 2, 1e-14)
        assert_close(slopes, 2 * x.clip(0), 1e-14)


def test_an_unused_branch_makes_no_nan():
    kernel = gs.cuda_kernel("""__global__ void k(float* x) {
        const float root = sqrtf(x[threadIdx.x]);
        x[threadIdx.x] = x[threadIdx.x] > 0 ? root : 0;
    }""")
    x = tf.Variable([4.0, 0, -1])
    with tf.GradientTape() as tape:
        y = kernel(x, 1, 3)
    assert_close(tape.gradient(y, x), [0.25, 0, 0], 0)


# The caret stands before the place that the message must name.
REFUSED = [
    ("^goto end; end: y[0] = 1;", "goto"),
    ('^asm("exit;");', "inline assembly"),
    ("y[0] = ^new float != 0;", "new"),
    ("auto ^f = [] { return 1; }; y[0] = f();", "lambda|plain struct"),
    ("float a[2]; ^for (float x : a) y[0] = x;", "range-based for"),
    ('^printf("%f", y[0]);', "printf"),
    ("^atomicMax((int*)n, 1);", "atomicMax"),
    ("y[0] = ^__shfl_down_sync(~0u, y[1], 1);", "__shfl_down_sync"),
    ("y[^atomicAdd(n, 1)] = 1;", "what atomicAdd returns"),
    ("volatile float* v = y; ^v[0] = 1;", "volatile"),
    ("y[0] = *^(int*)y;", "float32 cannot be read as int32"),
    ("y[0] = ^__float_as_int(y[1]);", "__float_as_int is not supported"),
    ("float* ^rows[] = {y, y + 2}; *rows[*n] = 1;", "an array of float \\*"),
    ("y[0] = ^(long)y;", "between a pointer and a number"),
    ("float a, b, *p = &a; if (*n) ^p = &b; y[0] = *p;", "always point to that one variable"),
    ("y[0] = ^counter;", "global variable"),
    ("y[0] = ^declared(y[1]);", "declared has no body"),
    ("Pun ^pun; pun.i = 1; y[0] = pun.f;", "no plain struct"),
    ("float ^big[20000]; y[0] = big[*n];", "local arrays may have 16,384 elements"),
    ("y[0] = ^MISSING;", "undeclared identifier 'MISSING'.*defines="),
    ("^MY_LOOP(*n) { y[0] = 1; }", "MY_LOOP"),
    ("y[0] = 1^ }", "expected ';'"),
    ("^__half h; y[0] = 1;", "unknown type name '__half'"),
]
AROUND = """__device__ float counter, declared(float);
union Pun { int i; float f; };
__global__ void kernel(float* y, int* n) {
  BODY
}"""


@pytest.mark.parametrize("body, message", REFUSED)
def test_a_refusal_names_its_line_and_column(body, message):
    with pytest.raises(ValueError, match=f"line 4, column {3 + body.index('^')}: .*({message})"):
        gs.cuda_kernel(AROUND.replace("BODY", body.replace("^", "")))


USES_F = "\n__global__ void k(float* y) { y[0] = f(y[1]); }"


@pytest.mark.parametrize(
    "source, message",
    [
        ("__device__ float f(float x) { return x > 1 ? f(x / 2) : x; }" + USES_F, "1.*recursion"),
        ("__device__ float f(float x) { LOOP(i) { x *= 2; } return x; }" + USES_F, "line 1,"),
        ("__device__ real f(real x) { return x; }" + USES_F, "line 1,.*'real'"),
        ("typedef Lost T; __device__ float f(T x) { return x; }" + USES_F, "line 1,.*'Lost'"),
        ("const int N = LOST;\n#define f(x) (N * x)" + USES_F, "line 3,.*'N'"),
        ("__device__ float f(float x) { return (int&)x; }" + USES_F, "line 1,.*cast"),
        ("struct P { float x; }; __global__ void k(P p, float* y) {}", "numbers and pointers"),
        ("__global__ void k(float** y) { **y = 1; }", "or a pointer to one"),
        ("__global__ void k(const float* y) {}", "writes through none"),
        ("__global__ void k(float* y);", "k has no body"),
        ("__global__ void a(float*) {} __global__ void b(float*) {}", "a, b with entry="),
        ("template <class T> __global__ void k(T* y) {}", "template_args must give T"),
        ("kernel.cu", "no __global__ function"),
        ("", "pass a pathlib.Path"),
    ],
)
def test_other_refusals(source, message):
    with pytest.raises(ValueError, match=message):
        gs.cuda_kernel(source)


def test_limits_are_refused():
    doubling = "".join(
        f"__device__ float f{i + 1}(float x) {{ return f{i}(x) + f{i}(-x); }}" for i in range(40)
    )
    for before, body, message in [
        ("__device__ float f0(float x) { return x; }" + doubling, "*y = f40(*y);", "20,000 stat"),
        ("", "if (*y > 0) {" * 60 + "*y = 1;" + "}" * 60, "nested at most 48"),
        ("", "*y = " + "- " * 1100 + "*y;", "nested too deeply.* 1,000 deep"),
        ("", "y[0] = " + "+".join(["y[0]"] * 19_000) + ";", "20,000 stat"),
        ("", "*y = " + "- " * 1_900_000 + "*y;", "nested too deeply"),
        ("", "*y = " + "(" * 300 + "*y" + ")" * 300 + ";", "nesting level .* 256"),
        ("", "y[0] += y[1];" * 100_000, "20,000 stat"),
        (" " * 4_000_001, "*y = 1;", "4,000,000 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            gs.cuda_kernel(f"{before} __global__ void k(float* y) {{ {body} }}")


def test_long_expressions_within_the_limit():
    ones, casts = " + ".join(["y[0]"] * 990), "(float)(double)" * 200
    body = f"y[1] = {ones}; y[2] = {casts} y[0]; *(y{' + n' * 300} + 3) = 7;"
    kernel = gs.cuda_kernel(f"__global__ void k(float* y, int n) {{ {body} }}")
    assert kernel([1.0, 0, 0, 0], 0, 1, 1).numpy().tolist() == [1, 990, 1, 7]


def test_macros_that_expand_for_ever_are_refused(monkeypatch):
    monkeypatch.setattr("gradsmith._compiler.frontends.cuda.worker.MAX_SECONDS", 1)
    macros = "".join(f"#define A{i + 1} A{i} A{i}\n" for i in range(60))
    with pytest.raises(ValueError, match="at most 1 s to read"):
        gs.cuda_kernel(f"#define A0\n{macros}A60")


def test_entry_template_args_defines_and_outputs():
    source = """
        namespace one { __global__ void fill(float* y) { *y = 1; } }
        namespace two {
        template <class T, int kTimes, bool kNegated>
        __global__ void fill(T* y, T* z, int* count) {
          *y = (kNegated ? -1 : 1) * kTimes * SCALE * ON, *z = 2 * *y, ++*count;
        }
        }"""
    options = {"entry": "two::fill", "defines": {"SCALE": 0.5, "ON": None}}
    kernel = gs.cuda_kernel(
        source, template_args=(tf.float64, 3, True), outputs=["count", "z"], **options
    )
    count, z = kernel([0.0], [0.0], [4], grid=1, block=1)
    assert (count.numpy().tolist(), z.numpy().tolist(), z.dtype) == ([5], [-3], tf.float64)
    with pytest.raises(ValueError, match="one::fill, two::fill with entry="):
        gs.cuda_kernel(source, entry="fill")
    with pytest.raises(ValueError, match=re.escape("writes, ['y'], and each once, not ['z']")):
        gs.cuda_kernel(source, entry="one::fill", outputs="z")


@pytest.mark.parametrize(
    "options",
    [
        {"template_args": ["float>; int owned = f<int"]},
        {"defines": {"A -include /etc/passwd": 1}},
        {"defines": {"A": "1\n#include <owned>"}},
    ],
)
def test_options_stay_text(options):
    with pytest.raises(ValueError, match=r"is not (a template argument|the name of a|one line)"):
        gs.cuda_kernel("template <class T = float> __global__ void k(T* y) { *y = 1; }", **options)


def test_names_that_python_or_the_generated_code_use(device):
    kernel = gs.cuda_kernel("""
        __global__ void kernel(const float* in, float* launch, float grid, float θ) {
          float tape = *in * grid, active = tape * θ, up = active * active, d_up = up * up;
          *launch = d_up;
        }""")
    assert_close(kernel(in_=[1.0], launch=[0.0], grid_=2, θ=1.5, grid=1, block=1), [81], 0)
    gs.check_gradients(lambda x: kernel(x, x, 2, 1.5, 1, 1), X[:1])


def test_a_file_as_an_editor_saves_it_with_a_header_beside_it(tmp_path):
    header = "#pragma once\n__device__ float twice(const float* x) {\n  return 2 * x[1];\n}\n"
    (tmp_path / "twice.cuh").write_text(header)
    text = '// Größe\r\n#include "twice.cuh"\r\n__global__ void k(float* y) { *y = twice(y); }\r\n'
    for encoding in ("utf-8-sig", "cp1252"):
        (tmp_path / "a file.cu").write_bytes(text.encode(encoding))
        kernel = gs.cuda_kernel(tmp_path / "a file.cu")
        assert_close(kernel([0.0, 3], 1, 1), [6, 3], 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"line 3 of 'twice.cuh' reads y\[1\]"):
        kernel([0.0], 1, 1)
