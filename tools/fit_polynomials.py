"""Writes ops_cc/math/polynomials.h, the approximations behind the elementary functions.

Each is a weighted least-squares fit on Chebyshev nodes, which is close to minimax, with the fewest
terms whose share of the final function's relative error stays under a quarter of a rounding.
"""

import functools
import pathlib
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

HEADER = pathlib.Path(__file__).parents[1] / "ops_cc/math/polynomials.h"
NODES = 100
mp.mp.dps = 120


@dataclass
class Fit:
    name: str
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    weight: Callable[[mp.mpf], mp.mpf]  # Relative error of the result per unit error of the fit.
    interval: tuple[float, float]


def odd_series(function: Callable[[mp.mpf], mp.mpf]) -> Callable[[mp.mpf], mp.mpf]:
    """The p for which function(x) = x + x^3 p(x^2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def normal_tail(centred: mp.mpf) -> mp.mpf:
    a = 3 / (0.5 - centred) - 3
    return (a + 3) * mp.ncdf(-a) * mp.exp(a * a / 2)


def erfinv_ratio(depth: mp.mpf) -> mp.mpf:
    x = mp.sqrt(-mp.expm1(-depth))
    return mp.erfinv(x) / x


def scaled_bessel(order: int, x: mp.mpf) -> mp.mpf:
    return mp.besseli(order, x) * mp.exp(-x)


def bessel_tail(order: int, centred: mp.mpf) -> mp.mpf:
    x = 1 / (centred + 0.0625)
    return scaled_bessel(order, x) * mp.sqrt(x)


def relative(
    name: str, meaning: str, function: Callable[[mp.mpf], mp.mpf], low: float, high: float
) -> Fit:
    """Of a polynomial that is a factor of the result."""
    return Fit(name, meaning, function, lambda x: 1 / function(x), (low, high))


def special_fits(bits: int) -> list[Fit]:
    centre, deepest = (0.375, 16) if bits == 24 else (0.3125, 36.1)

    def stirling_rest(z: mp.mpf) -> mp.mpf:
        x = 1 / mp.sqrt(z)
        return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)

    def near(t: mp.mpf) -> mp.mpf:
        return 4 / (mp.mpf(2) / 3 - t) - 4

    return [
        relative(
            "erfinv",
            "erfinv(x) = x p(w - 2), with w = -log(1 - x^2) up to 4",
            lambda t: erfinv_ratio(t + 2),
            -2,
            2,
        ),
        relative(
            "erfinv_tail",
            "erfinv(x) = x sqrt(w) p(1 / sqrt(w) - c), with c = 3/8, or 5/16 in float64",
            lambda t: erfinv_ratio((t + centre) ** -2) * (t + centre),
            deepest**-0.5 - centre,
            0.5 - centre,
        ),
        relative("lgamma", "lgamma(2 + t) = t p(t)", lambda t: mp.loggamma(2 + t) / t, -0.5, 0.5),
        Fit(
            "lgamma_tail",
            "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + p(1 / x^2) / x",
            stirling_rest,
            lambda z: z,
            (0, 1 / 64),
        ),
        Fit(
            "digamma",
            "digamma(2 + t) = p(t)",
            lambda t: mp.digamma(2 + t),
            lambda t: 1,
            (-0.5, 0.5),
        ),
        Fit(
            "digamma_tail",
            "digamma(x) = log(x) - 1 / (2 x) - p(1 / x^2) / x^2",
            lambda z: (-mp.log(z) / 2 - mp.sqrt(z) / 2 - mp.digamma(1 / mp.sqrt(z))) / z,
            lambda z: z,
            (0, 1 / 64),
        ),
        relative(
            "bessel_i0e",
            "i0e(a) = p(a / (a + 4) - 1/3), up to 8",
            lambda t: scaled_bessel(0, near(t)),
            -1 / 3,
            1 / 3,
        ),
        relative(
            "bessel_i1e",
            "i1e(a) = a p(a / (a + 4) - 1/3) / (a + 4)^2, up to 8",
            lambda t: scaled_bessel(1, near(t)) * (near(t) + 4) ** 2 / near(t),
            -1 / 3,
            1 / 3,
        ),
        *(
            relative(
                f"bessel_i{order}e_tail",
                f"i{order}e(a) = p(1 / a - 1/16) / sqrt(a)",
                functools.partial(bessel_tail, order),
                -1 / 16,
                1 / 16,
            )
            for order in (0, 1)
        ),
    ]


def fits(bits: int) -> list[Fit]:
    largest_log, erf_end, tail_end = (89, 4, 14.5) if bits == 24 else (710, 6, 39)
    return [
        Fit(
            "exp",
            "exp(x) = 1 + x + x^2 p(x)",
            lambda x: (mp.expm1(x) - x) / x**2,
            abs,
            (-0.35, 0.35),
        ),
        Fit("atanh", "atanh(s) = s + s^3 p(s^2)", odd_series(mp.atanh), abs, (0, 0.0295)),
        Fit(
            "atanh_rest",
            "atanh(s) = s + s^3 / 3 + s^5 p(s^2), to the precision that pow needs",
            lambda z: (odd_series(mp.atanh)(z) - mp.mpf(1) / 3) / z,
            lambda z: z * z * largest_log,
            (0, 0.0295),
        ),
        Fit("sin", "sin(r) = r + r^3 p(r^2)", odd_series(mp.sin), abs, (0, 0.63)),
        Fit(
            "cos", "cos(r) = 1 + r^2 p(r^2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, abs, (0, 0.63)
        ),
        Fit("asin", "asin(s) = s + s^3 p(s^2)", odd_series(mp.asin), lambda z: 2 * z, (0, 0.25)),
        Fit("atan", "atan(t) = t + t^3 p(t^2)", odd_series(mp.atan), abs, (0, 1)),
        Fit(
            "erf",
            "erf(a) = a + a p(a^2)",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: 1,
            (0, 1),
        ),
        Fit(
            "log_erfc",
            "erfc(1 + x) = exp(p(x))",
            lambda x: mp.log(mp.erfc(1 + x)),
            lambda x: mp.erfc(1 + x),
            (0, erf_end - 1),
        ),
        Fit(
            "normal_tail",
            "Phi(-a) = exp(-a^2 / 2) p(a / (a + 3) - 1/2) / (a + 3)",
            normal_tail,
            lambda t: 1 / normal_tail(t),
            (-0.5, tail_end / (tail_end + 3) - 0.5),
        ),
        *special_fits(bits),
    ]


def coefficients(fit: Fit, bits: int) -> list[float]:
    low, high = fit.interval
    nodes = [low + (high - low) * mp.sinpi((i + 0.5) / NODES / 2) ** 2 for i in range(NODES)]
    weights = [fit.weight(x) for x in nodes]
    target = mp.matrix([w * fit.function(x) for w, x in zip(weights, nodes, strict=True)])

    def solve(powers: range, target: mp.matrix) -> tuple[mp.matrix, mp.matrix]:
        basis = mp.matrix([[w * x**k for k in powers] for w, x in zip(weights, nodes, strict=True)])
        return basis, mp.lu_solve(basis.T * basis, basis.T * target)

    for terms in range(2, 40):
        basis, solution = solve(range(terms), target)
        if mp.norm(basis * solution - target, mp.inf) < mp.ldexp(1, -bits - 2):
            break
    # Round one coefficient at a time, so that the later ones make up for its error.
    rounded = []
    for power in range(terms):
        basis, solution = solve(range(power, terms), target)
        with mp.workprec(bits):
            rounded.append(float(+solution[0]))
        target -= basis[:, 0] * rounded[-1]
    return rounded


def main() -> None:
    lines = [
        "// Generated by tools/fit_polynomials.py.",
        "#pragma once\n",
        '#include "math/arithmetic.h"\n',
        "namespace gs::GS_TARGET {\n",
    ]
    for single, double in zip(fits(24), fits(53), strict=True):
        short = ", ".join(f"{c:.9g}" for c in coefficients(single, 24))
        long = ", ".join(map(repr, coefficients(double, 53)))
        lines += [
            f"// {single.meaning}",
            f"template <class V> GS_INLINE V {single.name}_polynomial(V x) {{",
            f"if constexpr (kSingle<V>) {{ return polynomial(x, {short}); }}",
            f"else {{ return polynomial(x, {long}); }}",
            "}\n",
        ]
    HEADER.write_text("\n".join([*lines, "}  // namespace gs::GS_TARGET\n"]))


if __name__ == "__main__":
    main()
