"""Measures the elementwise functions against mpmath. Run it for the table in docs/accuracy.md."""

import dataclasses
import functools
from collections.abc import Callable

import mpmath as mp
import numpy as np
import scipy.special
import tensorflow as tf

import gradsmith as gs
from gradsmith import _native

FULL_POINTS = 120_000
DTYPES = (np.float32, np.float64)
# Results under this many times the smallest normal number are bounded absolutely: a factor of
# theirs may be subnormal, and flushed to zero.
UNDERFLOW_MARGIN = 2.0**10


@dataclasses.dataclass
class Function:
    name: str
    exact: Callable
    # Where the function has most of its character. Other points cover every exponent.
    core: tuple = (-10, 10)
    arity: int = 1
    # Points to sample closely around.
    delicate: Callable | None = None
    # Where the error is counted in ULPs of 1, and not of the result.
    absolute: Callable | None = None
    # Near a zero that terms of this size cancel to, the error is counted in ULPs of that size.
    terms: Callable | None = None
    draw: Callable | None = None
    op: Callable | None = None


def real(function):
    def exact(*args):
        value = function(*args)
        return mp.nan if isinstance(value, mp.mpc) else value

    return exact


def exp(x):
    return mp.exp(min(max(x, -2000), 2000))


def sigmoid(x):
    return 1 / (1 + exp(-x))


def power(x, y):
    if x < 0 and y != mp.floor(y):
        return mp.nan
    return (-1 if x < 0 and y % 2 else 1) * exp(y * mp.log(abs(x)))


def draw_powers(random, count, info):
    """Pairs whose results cover the whole range, with bases from close to 1 to far from it."""
    logs = random.choice([-1, 1], count) * np.exp(
        random.uniform(-14, np.log(np.log(info.max)), count)
    )
    y = random.uniform(-1, 1, count) * np.log(info.max) / logs
    negative = random.random(count) < 0.1
    return [np.where(negative, -1, 1) * np.exp(logs), np.where(negative, np.rint(y), y)]


def draw_gaussians(random, count, info):
    sigma = np.exp(random.uniform(-5, 5, count))
    mu = sigma * random.normal(0, 10, count)
    return [mu + sigma * random.uniform(-1, 1, count) * np.sqrt(2 * np.log(info.max)), mu, sigma]


def quarter_turns(random, count, info):
    return np.rint(np.exp(random.uniform(0, 22, count))) * (np.pi / 2)


def ones(random, count, info):
    return random.choice([-1, -0.5, 0.5, 1], count)


def exponent_range(random, count, info):
    return random.uniform(-1.01, 1.01, count) * np.log(info.max)


def normal_range(random, count, info):
    return random.uniform(-1.01, 1.01, count) * np.sqrt(2 * np.log(info.max))


def gelu_tanh(x):
    return x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def whole_numbers(random, count, info):
    return random.integers(1, 10, count) * random.choice([1, 1, -1], count)


def erfinv(x):
    if abs(x) < 1e-30:
        return x * mp.sqrt(mp.pi) / 2
    return mp.erfinv(x) if abs(x) <= 1 else mp.nan


def is_pole(x):
    return x <= 0 and x == mp.floor(x)


def lgamma(x):
    return mp.inf if is_pole(x) else mp.loggamma(x).real


def digamma(x):
    if is_pole(x):
        return mp.nan
    return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)


def lgamma_terms(x):
    return np.where(x < 0, 1 + np.abs(scipy.special.gammaln(-x)), 0)


def digamma_terms(x):
    return np.where(x < 0, 1 + np.log1p(np.abs(x)), x < 3)


def trigamma(x):
    return mp.polygamma(1, x) if x < 1e20 else 1 / x


def reflected_trigamma(x):
    return mp.inf if is_pole(x) else (mp.pi / mp.sinpi(x)) ** 2 - trigamma(1 - x)


def scaled_bessel(order, x):
    if abs(x) > 1e20:
        return mp.sign(x) ** order / mp.sqrt(2 * mp.pi * abs(x))
    return mp.besseli(order, x) * mp.exp(-abs(x))


FUNCTIONS = [
    Function("square", lambda x: x**2),
    Function("cube", lambda x: x**3),
    Function("sqrt", real(mp.sqrt), (0, 4)),
    Function("rsqrt", real(lambda x: 1 / mp.sqrt(x)), (0, 4)),
    Function("exp", exp, delicate=exponent_range),
    Function(
        "expm1",
        lambda x: mp.expm1(x) if abs(x) < 1 else exp(x) - 1,
        (-2, 2),
        delicate=exponent_range,
    ),
    Function("log", real(mp.log), (0, 4), delicate=ones),
    Function("log1p", real(mp.log1p), (-1, 2), delicate=ones),
    Function("log10", real(mp.log10), (0, 4), delicate=ones),
    Function("sin", mp.sin, delicate=quarter_turns),
    Function("cos", mp.cos, delicate=quarter_turns),
    Function("tan", mp.tan, delicate=quarter_turns),
    Function("asin", lambda x: mp.asin(x) if abs(x) <= 1 else mp.nan, (-1, 1), delicate=ones),
    Function("acos", lambda x: mp.acos(x) if abs(x) <= 1 else mp.nan, (-1, 1), delicate=ones),
    Function("atan", mp.atan, (-3, 3), delicate=ones),
    Function("erf", lambda x: mp.erf(min(max(x, -9), 9)), (-6, 6), delicate=ones),
    Function("tanh", lambda x: mp.tanh(min(max(x, -99), 99)), (-2, 2), delicate=normal_range),
    Function("sinh", lambda x: mp.sinh(min(max(x, -999), 999)), (-3, 3), delicate=exponent_range),
    Function("cosh", lambda x: mp.cosh(min(max(x, -999), 999)), (-3, 3), delicate=exponent_range),
    Function("asinh", mp.asinh, (-3, 3)),
    Function("acosh", lambda x: mp.acosh(x) if x >= 1 else mp.nan, (1, 4), delicate=ones),
    Function("atanh", lambda x: mp.atanh(x) if abs(x) <= 1 else mp.nan, (-1, 1), delicate=ones),
    Function("erfc", lambda x: mp.erfc(min(max(x, -9), 99)), (-3, 9), delicate=normal_range),
    Function("erfinv", erfinv, (-1, 1), delicate=ones),
    Function("lgamma", lgamma, (0, 12), delicate=whole_numbers, terms=lgamma_terms),
    Function("digamma", digamma, (0, 12), delicate=whole_numbers, terms=digamma_terms),
    Function(
        "polygamma, order 1",
        lambda x: trigamma(x) if x > 0 else reflected_trigamma(x),
        (0, 12),
        op=lambda x: gs.polygamma(1, x),
    ),
    Function("bessel_i0e", functools.partial(scaled_bessel, 0), (-20, 20)),
    Function("bessel_i1e", functools.partial(scaled_bessel, 1), (-20, 20)),
    Function("elu", lambda x: x if x > 0 else mp.expm1(max(x, -999)), (-3, 1)),
    Function("xlogy", real(lambda x, y: x * mp.log(y)), (0, 4), arity=2),
    Function("xlog1py", real(lambda x, y: x * mp.log1p(y)), (-1, 2), arity=2),
    Function("sigmoid", sigmoid, delicate=exponent_range),
    Function("softplus", lambda x: max(x, 0) + mp.log1p(exp(-abs(x))), delicate=exponent_range),
    Function("silu", lambda x: x * sigmoid(x), delicate=exponent_range),
    Function("gelu", lambda x: x * mp.ncdf(min(max(x, -99), 99)), (-4, 4), delicate=normal_range),
    Function(
        "gelu, approximate",
        gelu_tanh,
        (-4, 4),
        absolute=lambda x: x < -0.5,
        op=functools.partial(gs.gelu, approximate=True),
    ),
    Function("leaky_relu", lambda x: x if x > 0 else x / 5),
    Function(
        "gaussian",
        lambda x, mu, sigma: (
            exp(-(((x - mu) / sigma) ** 2) / 2) / (sigma * mp.sqrt(2 * mp.pi))
            if sigma > 0
            else mp.nan
        ),
        draw=draw_gaussians,
        arity=3,
    ),
    Function(
        "gaussian, standard",
        lambda x: exp(-(x**2) / 2) / mp.sqrt(2 * mp.pi),
        delicate=normal_range,
        op=gs.gaussian,
    ),
    Function("divide", lambda x, y: x / y, arity=2),
    Function("pow", power, (0, 4), arity=2, draw=draw_powers),
    Function("atan2", mp.atan2, arity=2),
]


def draw(function, dtype, count):
    """Arguments that are normal numbers."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    part = count // 4

    def everywhere():
        exponents = random.uniform(info.minexp, info.maxexp, part)
        return random.choice([-1, 1], part) * 2**exponents

    def moderate():
        return random.choice([-1, 1], part) * 2 ** random.uniform(-30, 30, part)

    def core():
        return random.uniform(*function.core, part)

    groups = [[kind() for _ in range(function.arity)] for kind in (everywhere, moderate, core)]
    if function.draw:
        groups.append(function.draw(random, part, info))
    elif function.delicate:
        nudges = random.choice([-1, 1], part) * 2 ** random.uniform(-info.nmant - 4, -2, part)
        groups.append([function.delicate(random, part, info) * (1 + nudges)])
    else:
        groups.append([core() for _ in range(function.arity)])
    with np.errstate(over="ignore"):
        args = np.concatenate(groups, axis=1).astype(dtype)
    return args[:, ((np.abs(args) >= info.tiny) & np.isfinite(args)).all(axis=0)]


def errors_in_ulps(function, dtype, count):
    """The largest error on each instruction set that this CPU has, with its arguments."""
    info, args = np.finfo(dtype), draw(function, dtype, count)
    with mp.workprec(160):
        exact = [function.exact(*map(mp.mpf, point)) for point in args.T.tolist()]
        high = np.array([float(value) for value in exact])
        # What the rounding to float64 left, as a fraction: on its own it could underflow.
        rest = np.array(
            [
                float(v / h - 1) if h and np.isfinite(h) else 0
                for v, h in zip(exact, high, strict=True)
            ]
        )
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = high.astype(dtype)
        unit = 2.0 ** (np.frexp(high)[1] - 1.0 - info.nmant)
    unit = np.where(
        np.abs(high) < UNDERFLOW_MARGIN * info.tiny, UNDERFLOW_MARGIN * info.tiny / 4, unit
    )
    if function.absolute:
        unit = np.where(function.absolute(*args), info.eps, unit)

    if function.terms:
        unit = np.fmax(unit, info.eps * function.terms(*args.astype(np.float64)))

    worst, before = {}, _native.current_backend()
    for name, runs_here in _native.backends().items():
        if not runs_here or name.startswith("emulator"):
            continue
        _native.use_backend(name)
        found = (function.op or getattr(gs, function.name))(*map(tf.constant, args)).numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.abs((found - high) / unit - high / unit * rest)
        same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
        errors = np.where(
            np.isfinite(rounded), np.nan_to_num(errors, nan=np.inf), np.where(same, 0, np.inf)
        )
        worst[name] = errors.max(), args[:, errors.argmax()].tolist()
    _native.use_backend(before)
    return worst


if __name__ == "__main__":
    print("| function | float32 | float64 |\n|---|---|---|")
    for function in FUNCTIONS:
        worst = [max(errors_in_ulps(function, dtype, FULL_POINTS).values())[0] for dtype in DTYPES]
        print(f"| `{function.name}` | {worst[0]:.2f} | {worst[1]:.2f} |", flush=True)
