// Activations. Their tails are written in exp(-|x|), which neither overflows nor cancels.
#pragma once

#include "math/arithmetic.h"
#include "math/formula.h"
#include "math/polynomials.h"

namespace gs::GS_TARGET {

struct Identity : Unary {
  GS_FORMULA value(V x) { return x; }
};

struct Relu : Unary {
  static constexpr auto name = "Relu";
  GS_FORMULA value(V x) { return at_least(x, V(0)); }
  GS_FORMULA grad0(V d, V x) { return both(d, sign(value(x))); }
};

struct LeakyRelu : Binary {
  static constexpr auto name = "LeakyRelu";
  GS_FORMULA value(V x, V alpha) { return select(x < 0, up(alpha, x), x); }
  GS_FORMULA grad0(V d, V x, V alpha) { return both(d, select(x <= 0, alpha, sign(x))); }
  GS_FORMULA grad1(V d, V x, V) { return both(d, at_most(x, V(0))); }
};

// What the name "leaky_relu" means, in TensorFlow and in Keras.
struct DefaultLeakyRelu : Unary {
  GS_FORMULA value(V x) { return LeakyRelu::value(x, V(0.2)); }
  GS_FORMULA grad0(V d, V x) { return LeakyRelu::grad0(d, x, V(0.2)); }
};

struct Elu : Unary {
  static constexpr auto name = "Elu";
  GS_FORMULA value(V x) { return select(x < 0, expm1(x), x); }
  GS_FORMULA grad0(V d, V x) { return up(d, exp_of_nonpositive(at_most(x, V(0)))); }
};

struct Sigmoid : Unary {
  static constexpr auto name = "Sigmoid";
  GS_FORMULA value(V x) {
    const V tail = exp_of_nonpositive(-abs(x));
    return select(x < 0, tail, V(1)) / (1 + tail);
  }
  GS_FORMULA slope(V x) {
    const V tail = exp_of_nonpositive(-abs(x));
    return tail / fma(tail, tail + 2, V(1));
  }
  GS_FORMULA grad0(V d, V x) { return up(d, slope(x)); }
};

template <class V>
GS_INLINE V tanh_slope(V x) {
  return 4 * Sigmoid::slope(2 * x);
}

struct Tanh : Unary {
  static constexpr auto name = "Tanh";
  GS_FORMULA value(V x) { return tanh(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, tanh_slope(x)); }
};

template <class V>
GS_INLINE V lone_sigmoid(V x) {
  return Sigmoid::value(x);
}

template <class V>
GS_INLINE V lone_tanh(V x) {
  return tanh(x);
}

// The compiler takes their slopes from their results, so they need share no exponential with those.
struct StockSigmoid : Unary {
  GS_FORMULA value(V x) { return lone_sigmoid(x); }
};

struct StockTanh : Unary {
  GS_FORMULA value(V x) { return lone_tanh(x); }
};

// The next derivatives of tanh, as ops, so that the higher orders of a network take few passes.
struct TanhCurve : Unary {
  static constexpr auto name = "TanhCurve";
  GS_FORMULA of(V y, V slope) { return -2 * y * slope; }
  GS_FORMULA slope_of(V slope) { return slope * (4 - 6 * slope); }
  GS_FORMULA value(V x) { return of(tanh(x), tanh_slope(x)); }
  GS_FORMULA grad0(V d, V x) { return up(d, slope_of(tanh_slope(x))); }
};

struct TanhSlope : Unary {
  static constexpr auto name = "TanhSlope";
  GS_FORMULA value(V x) { return tanh_slope(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, TanhCurve::value(x)); }
};

struct Softplus : Unary {
  static constexpr auto name = "Softplus";
  GS_FORMULA value(V x) { return at_least(x, V(0)) + log1p(exp_of_nonpositive(-abs(x))); }
  GS_FORMULA grad0(V d, V x) { return up(d, Sigmoid::value(x)); }
};

// x sigmoid(u(x)), the form of three activations.
struct Gated {
  GS_FORMULA value(V x, V u) { return up(Sigmoid::value(u), x); }
  // `growth` is x u'(x).
  GS_FORMULA slope(V u, V growth) {
    const V tail = exp_of_nonpositive(-abs(u)), share = 1 / (1 + tail);
    return share * (select(u < 0, tail, V(1)) + up(tail * share, growth));
  }
};

struct Silu : Unary {
  static constexpr auto name = "Silu";
  GS_FORMULA value(V x) { return Gated::value(x, x); }
  GS_FORMULA grad0(V d, V x) { return up(d, Gated::slope(x, x)); }
};

struct Swish : Binary {
  static constexpr auto name = "Swish";
  GS_FORMULA value(V x, V beta) { return Gated::value(x, up(beta, x)); }
  GS_FORMULA grad0(V d, V x, V beta) { return Silu::grad0(d, up(beta, x)); }
  GS_FORMULA grad1(V d, V x, V beta) { return up(d, up(up(Sigmoid::slope(up(beta, x)), x), x)); }
};

// (1 + tanh(u)) / 2 = sigmoid(2 u)
struct GeluTanh : Unary {
  static constexpr auto name = "GeluTanh";
  static constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
  GS_FORMULA gate(V x) { return x * polynomial(x * x, kLinear, kCubic); }
  GS_FORMULA value(V x) { return Gated::value(x, gate(x)); }
  GS_FORMULA grad0(V d, V x) {
    return up(d, Gated::slope(gate(x), x * polynomial(x * x, kLinear, 3 * kCubic)));
  }
};

// x Phi(x), from the lower tail Phi(-|x|), which keeps its relative precision.
struct Gelu : Unary {
  static constexpr auto name = "Gelu";

  template <class V>
  struct Tail {
    V a, bell, ratio, series;  // Phi(-a) = bell * series / (a + 3)
    GS_INLINE explicit Tail(V x)
        : a(at_most(abs(x), by_precision<V>(14.5, 39))),
          bell(bell_curve(a, 0.5)),
          ratio(a / (a + 3)),
          series(normal_tail_polynomial(ratio - V(0.5))) {}
  };

  GS_FORMULA value(V x) {
    const Tail<V> tail(x);
    return fma(-tail.bell, tail.ratio * tail.series, at_least(x, V(0)));
  }
  GS_FORMULA grad0(V d, V x) {
    const Tail<V> tail(x);
    const V below = tail.bell * fma(tail.a, V(-0.3989422804014327), tail.series / (tail.a + 3));
    return up(d, select(x < 0, below, 1 - below));
  }
};

using ActivationOps = List<Relu, LeakyRelu, Elu, Sigmoid, Tanh, TanhSlope, TanhCurve, Softplus,
                           Silu, Swish, GeluTanh, Gelu>;

// What a matrix product can apply to its result on the way out.
using FusedActivations = List<Relu, DefaultLeakyRelu, Sigmoid, Tanh, Softplus, Silu, Gelu>;

}  // namespace gs::GS_TARGET
