// Functions of two or three values, which broadcast against each other.
#pragma once

#include "math/arithmetic.h"
#include "math/formula.h"

namespace gs::GS_TARGET {

struct Add : Binary {
  static constexpr auto name = "Add";
  static constexpr int passes_upstream = 0b11;
  GS_FORMULA value(V x, V y) { return x + y; }
  GS_FORMULA grad0(V d, V, V) { return d; }
  GS_FORMULA grad1(V d, V, V) { return d; }
};

struct Subtract : Binary {
  static constexpr auto name = "Subtract";
  static constexpr int passes_upstream = 0b01;
  GS_FORMULA value(V x, V y) { return x - y; }
  GS_FORMULA grad0(V d, V, V) { return d; }
  GS_FORMULA grad1(V d, V, V) { return -d; }
};

struct Multiply : Binary {
  static constexpr auto name = "Multiply";
  GS_FORMULA value(V x, V y) { return x * y; }
  GS_FORMULA grad0(V d, V, V y) { return up(d, y); }
  GS_FORMULA grad1(V d, V x, V) { return up(d, x); }
};

// The two products in which gradients of higher order are written.
struct Up : Binary {
  static constexpr auto name = "Up";
  GS_FORMULA value(V x, V y) { return up(x, y); }
  GS_FORMULA grad0(V d, V, V y) { return up(d, y); }
  GS_FORMULA grad1(V d, V x, V) { return both(d, x); }
};

struct Both : Binary {
  static constexpr auto name = "Both";
  GS_FORMULA value(V x, V y) { return both(x, y); }
  GS_FORMULA grad0(V d, V, V y) { return both(d, y); }
  GS_FORMULA grad1(V d, V x, V) { return both(d, x); }
};

struct Divide : Binary {
  static constexpr auto name = "Divide";
  GS_FORMULA value(V x, V y) { return x / y; }
  GS_FORMULA grad0(V d, V, V y) { return over(d, y); }
  // Not x / (y * y): the square leaves the range long before the gradient does.
  GS_FORMULA grad1(V d, V x, V y) { return over(up(-d, x / y), y); }
};

struct MultiplyNoNan : Binary {
  static constexpr auto name = "MultiplyNoNan";
  GS_FORMULA value(V x, V y) { return up(y, x); }
  GS_FORMULA grad0(V d, V, V y) { return both(d, y); }
  GS_FORMULA grad1(V d, V x, V) { return up(d, x); }
};

struct DivideNoNan : Binary {
  static constexpr auto name = "DivideNoNan";
  GS_FORMULA value(V x, V y) { return gated(y, x / y); }
  GS_FORMULA grad0(V d, V x, V y) { return gated(y, Divide::grad0(d, x, y)); }
  GS_FORMULA grad1(V d, V x, V y) { return gated(y, Divide::grad1(d, x, y)); }
};

// Where x = 0 hides a logarithm that is not finite, it hides it from the gradient too.
struct Xlogy : Binary {
  static constexpr auto name = "Xlogy";
  GS_FORMULA value(V x, V y) { return up(x, log(y)); }
  GS_FORMULA grad0(V d, V x, V y) { return up(d, log(select(x == 0 && y <= 0, V(1), y))); }
  GS_FORMULA grad1(V d, V x, V y) { return up(d, over(x, y)); }
};

struct Xlog1py : Binary {
  static constexpr auto name = "Xlog1py";
  GS_FORMULA value(V x, V y) { return up(x, log1p(y)); }
  GS_FORMULA grad0(V d, V x, V y) { return up(d, log1p(select(x == 0 && y <= -1, V(0), y))); }
  GS_FORMULA grad1(V d, V x, V y) { return up(d, over(x, 1 + y)); }
};

struct Pow : Binary {
  static constexpr auto name = "Pow";
  GS_FORMULA value(V x, V y) { return pow(x, y); }
  // x^0 is constant in x, and 0^y is constant in y for y > 0: `up` keeps both at 0.
  GS_FORMULA grad0(V d, V x, V y) { return up(d, up(y, pow(x, y - 1))); }
  GS_FORMULA grad1(V d, V x, V y) {
    return up(d, both(pow(x, y), log(select(x == 0 && y == 0, V(1), x))));
  }
};

// The part of the gradient that goes to the larger of x and y: half of it in a tie.
template <class V>
GS_INLINE V share_of_larger(V x, V y) {
  return select(x > y, V(1), select(x < y, V(0), select(x == y, V(0.5), V(GS_NAN))));
}

struct Maximum : Binary {
  static constexpr auto name = "Maximum";
  GS_FORMULA value(V x, V y) { return maximum(x, y); }
  GS_FORMULA grad0(V d, V x, V y) { return both(d, share_of_larger(x, y)); }
  GS_FORMULA grad1(V d, V x, V y) { return both(d, share_of_larger(y, x)); }
};

struct Minimum : Binary {
  static constexpr auto name = "Minimum";
  GS_FORMULA value(V x, V y) { return minimum(x, y); }
  GS_FORMULA grad0(V d, V x, V y) { return both(d, share_of_larger(y, x)); }
  GS_FORMULA grad1(V d, V x, V y) { return both(d, share_of_larger(x, y)); }
};

struct Atan2 : Binary {
  static constexpr auto name = "Atan2";
  GS_FORMULA value(V y, V x) { return atan2(y, x); }
  GS_FORMULA grad0(V d, V y, V x) { return up(d, over_squared_radius(x, y)); }
  GS_FORMULA grad1(V d, V y, V x) { return up(d, over_squared_radius(-y, x)); }

  // a / (a^2 + b^2), rescaled where the squares would leave the range.
  GS_FORMULA over_squared_radius(V a, V b) {
    const V size = abs(a) + abs(b);
    const V large = by_precision<V>(0x1p70, 0x1p600), small = by_precision<V>(0x1p-70, 0x1p-600);
    const V unit = select(size > V(0x1p40), small, select(size < V(0x1p-40), large, V(1)));
    a = a * unit, b = b * unit;
    return a / fma(a, a, b * b) * unit;
  }
};

struct Copysign : Binary {
  static constexpr auto name = "Copysign";
  GS_FORMULA value(V x, V y) { return copysign(x, y); }
  GS_FORMULA grad0(V d, V x, V y) { return both(d, sign(x) * copysign(V(1), y)); }
  GS_FORMULA grad1(V, V, V) { return V(0); }
};

// As in TensorFlow, a value on a bound keeps its whole gradient, and the lower bound wins.
struct ClipByValue : Ternary {
  static constexpr auto name = "ClipByValue";
  GS_FORMULA value(V x, V low, V high) { return maximum(minimum(x, high), low); }
  GS_FORMULA grad0(V d, V x, V low, V high) { return select(x < low || x > high, V(0), d); }
  GS_FORMULA grad1(V d, V x, V low, V high) { return select(x < low || high < low, d, V(0)); }
  GS_FORMULA grad2(V d, V x, V low, V high) { return select(x > high && high >= low, d, V(0)); }
};

struct Where : Ternary {
  static constexpr auto name = "Where";
  static constexpr int conditions = 1;
  GS_FORMULA value(V condition, V x, V y) { return select(condition != 0, x, y); }
  GS_FORMULA grad1(V d, V condition, V, V) { return select(condition != 0, d, V(0)); }
  GS_FORMULA grad2(V d, V condition, V, V) { return select(condition != 0, V(0), d); }
};

struct Gaussian : Ternary {
  static constexpr auto name = "Gaussian";
  // The exponential magnifies the rounding of the score, so the score is kept wide. Tiny arguments
  // are scaled first, or their low parts would underflow.
  GS_FORMULA value(V x, V mu, V sigma) {
    const V unit = select(abs(x) + abs(mu) + sigma < V(0x1p-60), V(0x1p60), V(1));
    const V width = sigma * unit, precision = 1 / width;
    const Wide<V> z = quotient(exact_sum(x * unit, -mu * unit), {width, V(-0.0)}, precision);
    return density(z * Wide<V>{V(-0.5) * z.high, V(-0.5) * z.low}, sigma, precision * unit);
  }
  GS_FORMULA grad0(V d, V x, V mu, V sigma) { return -grad1(d, x, mu, sigma); }
  GS_FORMULA grad1(V d, V x, V mu, V sigma) {
    const V z = (x - mu) * (1 / sigma);
    return up(d, slope(z, sigma, z));
  }
  GS_FORMULA grad2(V d, V x, V mu, V sigma) {
    const V z = (x - mu) * (1 / sigma);
    return up(d, slope(z, sigma, (z - 1) * (z + 1)));
  }

  GS_FORMULA slope(V z, V sigma, V factor) {
    return up(density<V>({V(-0.5) * z * z, V(-0.0)}, sigma, 1 / sigma), factor) * (1 / sigma);
  }
  // A narrow density outlasts its exponential, so exp(-lift) is taken out of that and applied last.
  GS_FORMULA density(Wide<V> power, V sigma, V precision) {
    const V lift = by_precision<V>(86, 707), peak = 0.3989422804014327;
    const V lowered_peak = by_precision<V>(1.7847797184206356e-38, 3.5868346804549464e-308);
    const auto far = power.high < -lift;
    power.high = select(far, power.high + lift, power.high);
    return select(sigma > 0, exp(power) * precision * select(far, lowered_peak, peak), V(GS_NAN));
  }
};

using BinaryOps =
    List<Add, Subtract, Multiply, Up, Both, Divide, MultiplyNoNan, DivideNoNan, Xlogy, Xlog1py, Pow,
         Maximum, Minimum, Atan2, Copysign, ClipByValue, Where, Gaussian>;

#define GS_COMPARISON(Name, op)                                       \
  struct Name : Binary {                                              \
    static constexpr auto name = #Name;                               \
    GS_FORMULA value(V x, V y) { return select(x op y, V(1), V(0)); } \
  }

GS_COMPARISON(Less, <);
GS_COMPARISON(LessEqual, <=);
GS_COMPARISON(Greater, >);
GS_COMPARISON(GreaterEqual, >=);
GS_COMPARISON(Equal, ==);
GS_COMPARISON(NotEqual, !=);

#undef GS_COMPARISON

using ComparisonOps = List<Less, LessEqual, Greater, GreaterEqual, Equal, NotEqual>;

}  // namespace gs::GS_TARGET
