"""What docs/cuda-language.md says that a kernel may hold."""

import re

import numpy as np
import pytest
import scipy.special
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

template <class T> struct Vector {
  T x, y;
  __device__ Vector() : x(0), y(1) {}
  __device__ Vector(T x, T y) : x(x), y(y) {}
};
class Moments {
 public:
  __device__ Moments() : Moments(2) {}
  __device__ Moments(double first, int count = 1) : sums_{first}, count_(count) { add(kLast); }
  __device__ Moments& add(double x) { sums_[0] += x, sums_[1] += x * x, ++count_; return *this; }
  __device__ operator double() const { return sums_[0] * sums_[1] / count_ + scale_; }
  __device__ double scaled(double k) { return [=](double v) { return v * k * scale_; }(*sums_); }
 private:
  double sums_[2];
  int count_;
  double scale_ = 1.5 * count_;
};
struct Ray { Vector<double> origin; double length = 4; Moments seen; };
struct Into { double& to; __device__ void operator()(double x) const { to += x; } };
struct Colour { union { struct { double red, green; }; double all[2]; }; };
template <class F> __device__ double twice(F f, double x) { return f(f(x)); }
__device__ auto times(double k) { return [k](double x) { return k * x; }; }
struct Unit { double v; __device__ Unit(double v = 1) : v(v) {} };
struct Sizes {
  Unit unit;
  double a = 3, b = 2 * a;
  __device__ double later() {
    auto f = [*this] { return a; };
    a = 9;
    return f() * Sizes{2, a + 1}.b;
  }
};
struct Plain {
  double v;
  __device__ Plain(double v) : v(v) {}
  __device__ Plain(const Plain& other) : v(other.v) {}
};
__device__ double cube(double x) { return x * x * x; }
template <double (*f)(double)>
__device__ double of_both(double x, double (*g)(double)) { return f(g(x)); }
__device__ constexpr int log_two(int n) { return n < 2 ? 0 : 1 + log_two(n / 2); }
__device__ void bump(double&& x) { x += 1; }
__device__ double total() { return 0; }
template <class... T>
__device__ double total(double a, T... rest) { return a + 2 * total(rest...); }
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
# These go into a kernel of their own, which keeps both quick to compile.
MODERN_SNIPPETS = [
    "Moments a, b(x[t], 3), c = x[0]; r = a + b.add(x[1]).add(x[2]) * c + c.scaled(x[t]);",
    "Ray a, b{{x[t], 2}}, c[2]; r = a.origin.y + a.length * b.origin.x * b.seen + c[t % 2].seen;",
    "Vector<double> v[2] = {{x[0], x[t]}}; r = v[0].x * v[0].y + v[t % 2].y;",
    "Point p = {.y = x[t]}, q = Point(); r = p.x + p.y + q.x; Into into{r}; into(x[1]);",
    "Colour c; c.red = x[t], c.all[1] = x[0]; r = c.all[t % 2] * c.green;",
    "auto at = [&](int row, int column) { return x[row * 2 + column]; }; r = at(t, 1) * at(1, 0);",
    """double a = x[t], b = x[0]; auto f = [=, &b](auto v) { return a * b * v; }; a = b *= 3;
    r = f(2) + f(a);""",
    """double a = x[t]; auto f = [a](double v) mutable { return a *= v; }; r = twice(f, x[0]);
    r += f(2) + a;""",
    "auto f = times(x[0]), g = times(x[t]); r = f(1) + twice(g, 3) + total(x[1], x[t], 2);",
    """double v[] = {x[t], x[1]}; for (double& a : v) a *= a;
    for (int d : {4, 2}) r += d * v[d / 4];""",
    """r = std::max({x[0], x[t + 1], 0.5}); std::array<double, 2> v{x[t], 2};
    for (auto a : v) r *= a;""",
    "auto [a, b] = Point{x[t], x[0]}; double v[] = {a, b}; auto& [c, d] = v; c *= 2; r = *v + d;",
    "double a = x[0], b = x[t], *p = &a; if (t & 1) p = &b; *p *= 3; r = a + b * b + (p == &a);",
    "const double* rows[] = {x, x + 4, nullptr}; r = rows[t % 2][t] * first(rows[t % 3]);",
    "double2 v{x[t], x[0]}; volatile double w = (&v.x)[t % 2]; r = w * w;",
    "Sizes s, u{x[t], x[0]}; r = s.unit.v * u.unit.v + u.b + u.later();",
    "r = of_both<cube>(x[t], &cube) * log_two(32) + (uintptr_t(x + t) - uintptr_t(x));",
    "double v[] = {x[t], x[0]}; auto [a, b] = v; *v = 0; bump(std::move(a)); r = a * b;",
    "struct { Plain p{0}; int k; } a, b; a.p.v = x[t], a.k = 2; auto c = a; r = c.p.v * c.k;",
    "struct { double v; int k; } a{x[t], 3}, b; memcpy(&b, &a, sizeof a); r = b.v * b.k;",
]


@pytest.mark.parametrize("snippets", [SNIPPETS, MODERN_SNIPPETS], ids=["plain", "modern"])
@pytest.mark.quick_on_this_cpu
@pytest.mark.quick_for("modern")
def test_constructs_mean_what_they_do_in_cpp(snippets, device):
    parts = [f"{{ double r = 0; {x} y[4 * {i} + t] = r; }}" for i, x in enumerate(snippets)]
    source = f"""{DECLARATIONS}
        __global__ void constructs(const double* x, double* y) {{
          const int t = threadIdx.x;
          {" ".join(parts)}
        }}"""
    kernel, y = gs.cuda_kernel(source), np.zeros((len(snippets), 4))
    expected = run_plainly(source, "constructs", [X, y], block=4)[1]
    for snippet, found, row in zip(snippets, kernel(X, y, 1, 4), expected, strict=True):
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
        "remainderf(7, 2) + remainder(5., 2.) + 10 * remquof(-x, .25f, &n) + n": -10 * (x - 0.5)
        - 2,
        "frexpf(48, &n) + n + ilogbf(x) + logb(8.) + scalbnf(x, 2)": 8.75 + 4 * x,
        "rcbrtf(8) + rhypotf(3, 4) + norm4df(1, 1, 3, 5) + __double2ll_ru(__dmul_rz(x, 2))": 8.7,
        "(nextafterf(1, 2) - 1) * 0x1p23 + (1 - nextafter(1., 0.)) * 0x1p54": 3,
        "__brev(6) / 0x1p29 + __clzll(1) + __popcll(-1) + __ffsll(1ll << 40) + __sad(2, 7, 1)": 177,
        "__byte_perm(0x11223344, 0x55, 0x7741)": 0x5533,
        "__funnelshift_l(~0u, 1, 4) + __umul64hi(-1, 6) + hrcp(half(4))": 36.25,
        "__low2float(__hfma2(make_half2(x, 1), __half2half2(2), h2exp(half2{})))": 2 * x + 1,
        "max(half(x), half(2)) + abs(half(-1)) + half2(1, 4).y + __dp4a(0x02ff, 0x0301, 1)": 13,
        '(assert(x > 0 && "it must be"), std::pair<int, float>(1, x).second)': x,
        "(a = 1, b = x, std::swap(a, b), a - b)": x - 1,
        "make_float3(1, x, 3).y * M_PI * (std::numeric_limits<float>::max() == FLT_MAX)": x * np.pi,
    }
    body = "".join(f"y[{i}] = {text};" for i, text in enumerate(expected))
    kernel = gs.cuda_kernel(f"__global__ void k(float x, float* y) {{ float a, b; int n; {body} }}")
    assert_close(kernel(x, np.zeros(len(expected)), 1, 1), list(expected.values()), 1e-14)


SPECIAL = {
    "lgamma(x)": (scipy.special.gammaln, [-20.3, -0.5, 1e-9, 0.3, 3.5, 9.99, 10, 170]),
    "tgamma(x)": (scipy.special.gamma, [-4.3, -1.5, -0.5, 1e-9, 0.3, 5, 12.5, 30]),
    "erfcx(x)": (scipy.special.erfcx, [-3, -0.1, 0, 2, 10, 24.9, 25.1, 1e6]),
    "erfinv(x)": (scipy.special.erfinv, [-0.9999999, -0.5, -1e-9, 0, 0.3, 0.51, 0.9, 0.999]),
    "erfcinv(x)": (scipy.special.erfcinv, [1e-200, 1e-9, 0.01, 0.49, 0.9, 1.2, 1.7, 1.999]),
    "normcdfinv(x)": (scipy.special.ndtri, [1e-30, 1e-3, 0.1, 0.3, 0.49, 0.6, 0.9, 0.99]),
    "cyl_bessel_i0(x)": (scipy.special.i0, [-30, -1, 0, 0.1, 2, 9, 60, 300]),
    "cyl_bessel_i1(x)": (scipy.special.i1, [-30, -1, 0, 0.1, 2, 9, 60, 300]),
    "j0(x)": (scipy.special.j0, [-50, -3, 0, 1.9, 2.1, 20, 39, 1000]),
    "jn(3, x)": (lambda x: scipy.special.jv(3, x), [-50, -5, 0, 0.01, 3.9, 20, 48, 1000]),
    "yn(2, x)": (lambda x: scipy.special.yv(2, x), [0.1, 0.5, 1, 2, 5, 20, 48, 1000]),
}


@pytest.mark.full
def test_special_functions(device):
    parts = (f"{{ double& x = y[8 * {i} + threadIdx.x]; x = {x}; }}" for i, x in enumerate(SPECIAL))
    kernel = gs.cuda_kernel(f"__global__ void k(double* y) {{ {''.join(parts)} }}")
    points = tf.constant([at for _, at in SPECIAL.values()], tf.float64)
    values, (slopes,) = kernel(points, 1, 8), gradients(lambda x: kernel(x, 1, 8), [points])
    for name, x, value, slope in zip(SPECIAL, points.numpy(), values, slopes, strict=True):
        function, step = (
            SPECIAL[name][0],
            np.where(x, 1e-6 * np.minimum(abs(x), abs(1 - abs(x)) + (abs(x) == 1)), 1e-6),
        )
        np.testing.assert_allclose(value, function(x), rtol=2e-13, err_msg=name)
        expected = (function(x + step) - function(x - step)) / (2 * step)
        np.testing.assert_allclose(slope, expected, rtol=1e-3, atol=1e-9, err_msg=name)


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


def test_the_source_may_use_the_preludes_names():
    source = """constexpr float half = 0.5f;
        struct short2 { float x; };
        inline int max(int a, int b) { return a; }
        __device__ float lgammaf(float x) { return short2{x}.x; }
        __device__ float at(const float* x) { return lgammaf(x[max(0, N)]); }
        __global__ void k(T* y) { *y = half * at(y); }"""
    assert_close(gs.cuda_kernel(source, defines={"N": 1, "T": "float"})([0.0, 6], 1, 1), [3, 6], 0)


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
