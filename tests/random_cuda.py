"""Random CUDA kernels, with every kind of control flow and no race."""

import random

# The second warp has just one group of WIDTH lanes.
GRID, BLOCK, WIDTH = 2, 36, 4
THREADS, SHARED_BYTES = GRID * BLOCK, 8 * BLOCK

_REALS = ("a", "b", "c", "y[i]", "*p", "pair.first", "*q[m % 2]")
_FRAME = """
__device__ double mix(double& u, double v, int n) {{
  for (int j = 0; j < n; ++j) {{
    if (u * v > 0.3) return u + v;
    u = sin(u + v);
  }}
  return u * v;
}}

struct Pair {{
  double first, second = 0.5;
  __device__ Pair(double x) : first{{x}} {{}}
  __device__ Pair(double x, double y) : first(x), second(y) {{}}
  __device__ Pair operator*(const Pair& o) const {{ return {{sin(first * o.second), o.first}}; }}
  __device__ explicit operator double() const {{ return first * cos(second); }}
}};

__device__ double through_bits(double x) {{
  union {{ double real; long long bits; }} pun = {{x}};
  memcpy(&x, &pun.bits, sizeof x);
  return x;
}}

__global__ void kernel(const double* x, double* y, double* total, double k, int n) {{
  __shared__ double s[{block}], common;
  __shared__ int most;
  extern __shared__ double raw[];
  int* const words = (int*)raw;
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  double a = x[i], b = k, c = y[i] * k, own[3] = {{0.2, k, a}}, *p = own;
  double* q[] = {{&b, own + 1}};
  int m = i;
  Pair pair(a);
  const unsigned mask = t < 32 ? ~0u : 15;
  const auto blend = [&, first = a](double v) {{ return sin(v * first + c); }};
  s[t] = a * k, raw[t] = a, common = k, most = 0;
  __syncthreads();
{body}
  y[i] += a + b * c + own[0] * own[1] + own[2] + double(pair);
}}
"""


def random_source(seed):
    writer = _Writer(random.Random(seed))
    return _FRAME.format(block=BLOCK, body=writer.body(7, 0, together=True, in_loop=False))


class _Writer:
    def __init__(self, source):
        self.pick = lambda *choices: source.choice(choices)
        self.counters = []

    def whole(self):
        """Never negative."""
        x, y = (self.pick("t", "i", "n", "m", "2", *self.counters) for _ in range(2))
        return self.pick(x, f"({x} + {y})", f"({x} * 3 ^ {y})", f"({x} / 2)", f"({x} >> 1 | {y})")

    def real(self, depth=2):
        if depth == 0:
            reads = f"x[{self.whole()} % {THREADS}]", f"own[{self.whole()} % 3]"
            return self.pick(*_REALS, *reads, f"s[{self.whole()} % {BLOCK}]", "k", "x[i]")
        x, y = self.real(depth - 1), self.real(self.pick(0, depth - 1))
        chosen = f"({self.condition()} ? {x} : {y})"
        usual = f"sin({x} + {y})", f"tanh({x} * {y})", f"{x} / (2 + sin({y}))", chosen
        rare = (
            f"blend({x})",
            f"double(Pair({x}, {y}) * pair)",
            f"through_bits({x})",
            f"common * {x}",
            f"{x} * sin((double)__half2float({self.rounded()}))",
        )
        return self.pick(*usual, self.pick(*rare))

    def rounded(self):
        """Of whole numbers alone, since a rounding has a gradient and no slope."""
        x, y = (f"__float2half(0.37f * ({self.whole()} % 99 + 1))" for _ in range(2))
        return self.pick(x, f"__hmul({x}, {y})", f"__hadd({x}, {y})", f"__hdiv({x}, {y})")

    def condition(self):
        real, whole = f"{self.real(0)} > 0.41", f"{self.whole()} % 3 == 1"
        return self.pick(real, whole, f"({real} && {whole})", f"(!({whole}) || {real})")

    def in_warp(self):
        """A thread that has returned gives 0 here, as it does in the emulator."""
        value, target = self.real(1), self.pick("a", "b", "own[t % 3]")
        way = self.pick("", "_up", "_down")
        lane = self.pick("1", "2") if way else self.whole()
        return self.pick(
            f"{target} = sin(__shfl{way}_sync(mask, {value}, {lane}, {WIDTH}));",
            f"for (int d = {WIDTH} / 2; d; d /= 2) c = sin(c + __shfl_xor_sync(mask, {value}, d));",
            f"m = __popc(__ballot_sync(mask, {self.condition()})) + __any_sync(mask, m > 3);",
            f"m = __syncthreads_count({self.condition()});",
            f"if ({self.condition()}) {target} = sin(__shfl_xor_sync(mask, {value}, 1));"
            f"else c = __shfl_xor_sync(mask, {self.real(0)}, {self.pick('1', '3')});",
            f"if ({self.condition()}) m = __popc(__ballot_sync(mask, t % 3));"
            f"else m = __ballot_sync(mask, {self.condition()}) % 5;",
        )

    def overlaid(self):
        """Uses of `raw` as other types, between barriers. Each leaves reals there."""
        other = f"{self.whole()} % {BLOCK}"
        steps = self.pick(
            ["raw[t] = v;", f"m = words[2 * ({other}) + 1] < 0, b = sin(raw[{other}]);"],
            [
                "words[2 * t] = m, words[2 * t + 1] = t;",
                "m = words[2 * t + m % 2] % 7, raw[t] = v;",
            ],
            ["memset(raw + t, 0, 8);", "atomicAdd(raw + t / 3, v);", f"c = sin(raw[{other}]);"],
        )
        return f"{{ double v = {self.real()}; {'__syncthreads(); '.join(['', *steps, ''])} }}"

    def body(self, count, depth, **place):
        return "\n".join(self.statement(depth, **place) for _ in range(count))

    def statement(self, depth, together, in_loop):
        """`together` tells that all threads of the block come here."""
        kinds = (
            ["assign"] * 3
            + ["other"]
            + ["jump"] * (not together)
            + ["share", "share", "warp", "warp", "overlay"] * together
        )
        kind = self.pick(*kinds, *["branch", "loop", "loop", "switch"] * (depth < 3))
        if kind == "assign":
            target = self.pick(*_REALS, f"own[{self.whole()} % 3]")
            return f"{target} {self.pick('=', '=', '+=', '*=')} {self.real()};"
        if kind == "other":
            return self.pick(
                f"m = {self.whole()} % 7;",
                f"pair = pair * Pair({self.real(1)});",
                f"for (double v : {{{self.real(0)}, {self.real(1)}}}) b = sin(b + v);",
                f"for (double& v : own) v = blend(v) * {self.real(0)};",
                f"p = {self.pick('y + i', f'own + {self.whole()} % 3')};",
                f"atomicAdd(total + {self.whole()} % 2, {self.real()});",
                f"c = mix({self.pick('a', 'y[i]')}, {self.real(1)}, {self.whole()} % 3);",
            )
        if kind == "jump":
            return (
                f"if ({self.condition()}) {self.pick('return', *['break', 'continue'] * in_loop)};"
            )
        if kind == "share":
            stored = f"s[t] {self.pick('=', '*=')} v;"
            by_data = f"s[(t + most) % {BLOCK}] = v;"
            stored = self.pick(stored, by_data, "common = s[n] * k;", "atomicMax(&most, m);")
            after = "m = most % 7;" * ("most" in stored)
            between = f"__syncthreads(); {stored} __syncthreads();"
            return f"{{ double v = {self.real()}; {between} {after} }}"
        if kind == "warp":
            return self.in_warp()
        if kind == "overlay":
            return self.overlaid()

        agrees = together and self.pick(True, False)

        def inner(in_loop):
            return self.body(self.pick(1, 2, 3), depth + 1, together=agrees, in_loop=in_loop)

        if kind == "branch":
            test = "blockIdx.x < n - 2" if agrees else self.condition()
            return f"if ({test}) {{\n{inner(in_loop)}\n}} else {{\n{inner(in_loop)}\n}}"
        if kind == "switch":
            test, end = "blockIdx.x" if agrees else f"{self.whole()} % 3", self.pick("", "break;")
            return (
                f"switch ({test}) {{\ncase 1: {inner(in_loop)} {end}\ndefault: {inner(in_loop)}}}"
            )
        j, turns = f"j{depth}", "n" if agrees else f"{self.whole()} % 4"
        self.counters.append(j)
        turn = inner(in_loop=not agrees)  # A jump past a barrier means nothing in CUDA.
        self.counters.pop()
        return self.pick(
            f"for (int {j} = 0; {j} < {turns}; ++{j}) {{\n{turn}\n}}",
            f"for (int {j} = {turns}; {j} > 0; {j} /= 2) {{\n{turn}\n}}",
            f"{{ int {j} = 0; do {{\n{turn}\n}} while (++{j} < {turns}); }}",
        )
