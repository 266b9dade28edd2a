"""What is refused, and how that is told."""

import re

import pytest

import gradsmith as gs

# The caret stands before the place that the message must name.
REFUSED = [
    ("^goto end; y[0] = 1; end:;", "goto"),
    ('^asm("exit;");', "inline assembly"),
    ("y[0] = ^new float != 0;", "new"),
    ('^printf("%f", y[0]);', "printf"),
    ("^__threadfence();", "__threadfence is not supported"),
    ("y[0] = 1; ^cg::this_grid().sync();", "grid_group::sync is not supported"),
    ("y[(int)^atomicAdd(y, 1)] = 1;", "what atomicAdd returns"),
    ("^atomicMax((int*)y, __float_as_int(y[1]));", "arithmetic on the bits of a real"),
    ("^atomicExch(y, 1.f);", "atomicExch takes integers"),
    ("^y[0] = *(int*)y;", "arithmetic on the bits of a real"),
    ("y[0] = ^__int_as_float(0x5f3759df - (__float_as_int(y[1]) >> 1));", "on the bits of a real"),
    ("^((half*)y)[1] = 2;", "y holds float32, and takes no float16"),
    (
        "extern __shared__ float s[]; s[0] = *y; ^*y = *(int*)s;",
        "arithmetic on the bits of a real has no gradient",
    ),
    ("y[0] = *^(float*)(long)*n;", "from a number to a pointer"),
    ("auto f = ^*n ? fabsf : sqrtf; y[0] = f(1);", "must not depend on the run"),
    ("__shared__ float m; ^atomicMax((int*)&m, __float_as_int(*y)); *y = m;", "bits of a real"),
    ("__shared__ int m; atomicMax(&m, __float_as_int(*y)); *y = ^__int_as_float(m);", "bits of a"),
    ("Twice ^a[] = {*y}; y[0] = a->v;", "must be called by its name"),
    ("struct { Twice t{1}; } a; auto b = ^a; y[0] = b.t.v;", "copied in its own way"),
    ("y[0] = ^counter;", "global variable"),
    ("y[0] = ^declared(y[1]);", "declared has no body"),
    ("Derived ^d; y[0] = 1;", "Derived has a base class"),
    ("Flags ^flags; y[0] = 1;", "Flags has a bit field"),
    ("float ^big[20000]; y[0] = big[*n];", "local arrays may have 16,384 elements"),
    ("y[0] = ^MISSING;", "undeclared identifier 'MISSING'.*defines="),
    ("^MY_LOOP(*n) { y[0] = 1; }", "MY_LOOP"),
    ("y[0] = 1^ }", "expected ';'"),
    ("^curandState state; y[0] = 1;", "unknown type name 'curandState'"),
]
TWICE = """struct Twice { float v; template <class T> __device__ Twice(T x) : v(2 * x) {}
    __device__ Twice(const Twice& other) : v(2 * other.v) {} };""".replace("\n", "")
AROUND = (
    TWICE
    + """__device__ float counter, declared(float);
struct Flags { int on : 1; }; struct Base {}; struct Derived : Base {};
__global__ void kernel(float* y, int* n) {
  BODY
}"""
)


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
        ("__device__ float f(float x) { return (int&)x; }" + USES_F, "line 1,.*bits of a real"),
        (
            "union U { float x; }; __global__ void k(U u, float* y) { *y = 1; }",
            "and structs, not U",
        ),
        ("struct S { int v[100]; }; __global__ void k(S s, float* y) {}", "at most 100 numbers"),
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


def test_all_refusals_are_listed_at_once():
    source = """struct Reader {
          __device__ float at(const float* p) { asm("nop;"); return *p; }
        };
        __global__ void k(float* y) {
          if (printf("a") + printf("b")) __threadfence();
          y[0] = Reader().at(y) + Reader().at(y + 1);
          y[1] = tex2D(y, 0, 0);
          y[2] = __float_as_int(y[3]) * 2;
        }"""
    with pytest.raises(ValueError) as caught:
        gs.cuda_kernel(source)
    found = re.findall(r"line (\d), column \d+: (.*?)(?: is not| has no|\. If)", str(caught.value))
    assert found == [
        ("2", "inline assembly"),
        *[("5", "printf")] * 2,
        ("5", "__threadfence"),
        ("7", "use of undeclared identifier 'tex2D'"),
        ("8", "arithmetic on the bits of a real"),
    ]


@pytest.mark.full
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
