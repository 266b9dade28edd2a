"""Random CUDA kernels that may have races, and the verdict of trying every pair of accesses."""

import collections
import itertools
import random

PARAMETERS = "const int* table, float* y, int n"
GRID, BLOCK, N, SIZE = 3, 12, 30, 512
TABLE = random.Random(0).sample(range(GRID * BLOCK), GRID * BLOCK)

_COMMON = ["i", "2 * i", "2 * i + 1", "i + n", "j * 36 + i", "i * 3 + j", "table[i]", "b", "0"]
_INDICES = {
    "y": [*_COMMON, "t", "b * 12 + 11 - t", "i % 35", "b * n + t", "j * n + i"],
    "s": [*_COMMON, "t", "t", "t", "t + 1", "t + 12", "11 - t", "t + j * 12", "j"],
}
_GUARDS = ["n > 0"] * 3 + ["t == 0", "t == 1", "i == 0", "b == 0", "i < n", "t < 6", "t == j"]
_ACCESSES = {
    "load": "sum += {};",
    "store": "{} = i + 1000;",
    "flag": "{} = 1;",
    "atomic": "atomicAdd(&{}, 1.f);",
}


def random_steps(seed):
    """A step is None for a barrier, a list for a loop of three turns, or an access."""
    source = random.Random(seed)
    array, habit = source.choice("ys"), {}

    def step(in_loop):
        kind = source.choice(["barrier", "access", "access", *["loop"] * (not in_loop)])
        if kind != "access":
            return [step(True) for _ in range(source.randint(1, 3))] if kind == "loop" else None
        # Most keep to the guard and the index of the one before, or hardly any would be clean.
        if not habit or source.random() < 0.4:
            habit.update(guard=source.choice(_GUARDS), index=source.choice(_INDICES[array]))
        return habit["guard"], source.choice([*_ACCESSES, "load", "store"]), array, habit["index"]

    return [step(False) for _ in range(source.randint(2, 5))]


def body_of(steps):
    def text(step):
        if isinstance(step, list):
            return f"for (int j = 0; j < n / 10; ++j) {{ {' '.join(map(text, step))} }}"
        if step is None:
            return "__syncthreads();"
        guard, way, array, index = step
        return f"if ({guard}) {_ACCESSES[way].format(f'{array}[{index}]')}"

    return f"""__shared__ float s[{SIZE}]; float sum = 0;
        const int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t, j = 0;
        {" ".join(map(text, steps))}
        y[400 + i] = sum;"""


def has_race(steps):
    turns = [itertools.product(range(3), s) if isinstance(s, list) else [(0, s)] for s in steps]
    touches, interval = collections.defaultdict(set), 0
    for j, step in itertools.chain(*turns):
        interval += step is None
        for b, t in itertools.product(range(GRID), range(BLOCK)) if step else ():
            guard, way, array, index = step
            names = {"b": b, "t": t, "i": b * BLOCK + t, "j": j, "n": N, "table": TABLE}
            if eval(guard, names):
                touches[array == "s" and b, eval(index, names)].add((way, b, t, interval))
    return any(
        (way != other or way == "store") and (b != c or (t != u and when == then))
        for element in touches.values()
        for (way, b, t, when), (other, c, u, then) in itertools.combinations(element, 2)
    )
