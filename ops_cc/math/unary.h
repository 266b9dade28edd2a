// Functions of one value. `grad0(d, x)` is the gradient for the upstream gradient d.
#pragma once

#include "math/arithmetic.h"
#include "math/formula.h"

namespace gs::GS_TARGET {

struct Negative : Unary {
  static constexpr auto name = "Negative";
  GS_FORMULA value(V x) { return -x; }
  GS_FORMULA grad0(V d, V) { return -d; }
};

struct Abs : Unary {
  static constexpr auto name = "Abs";
  GS_FORMULA value(V x) { return abs(x); }
  GS_FORMULA grad0(V d, V x) { return both(d, sign(x)); }
};

struct PiecewiseConstant : Unary {
  GS_FORMULA grad0(V, V) { return V(0); }
};

struct Sign : PiecewiseConstant {
  static constexpr auto name = "Sign";
  GS_FORMULA value(V x) { return sign(x); }
};

struct Floor : PiecewiseConstant {
  static constexpr auto name = "Floor";
  GS_FORMULA value(V x) { return floor(x); }
};

struct Ceil : PiecewiseConstant {
  static constexpr auto name = "Ceil";
  GS_FORMULA value(V x) { return ceil(x); }
};

struct Round : PiecewiseConstant {
  static constexpr auto name = "Round";
  GS_FORMULA value(V x) { return rint(x); }
};

struct Square : Unary {
  static constexpr auto name = "Square";
  GS_FORMULA value(V x) { return x * x; }
  GS_FORMULA grad0(V d, V x) { return 2 * up(d, x); }
};

struct Cube : Unary {
  static constexpr auto name = "Cube";
  GS_FORMULA value(V x) { return x * x * x; }
  GS_FORMULA grad0(V d, V x) { return 3 * up(up(d, x), x); }
};

struct Sqrt : Unary {
  static constexpr auto name = "Sqrt";
  GS_FORMULA value(V x) { return sqrt(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, V(0.5) / sqrt(x)); }
};

struct Rsqrt : Unary {
  static constexpr auto name = "Rsqrt";
  GS_FORMULA value(V x) { return 1 / sqrt(x); }
  GS_FORMULA grad0(V d, V x) { return over(V(-0.5) * over(d, x), sqrt(x)); }
};

struct Exp : Unary {
  static constexpr auto name = "Exp";
  GS_FORMULA value(V x) { return exp(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, exp(x)); }
};

struct Expm1 : Exp {
  static constexpr auto name = "Expm1";
  GS_FORMULA value(V x) { return expm1(x); }
};

struct Log : Unary {
  static constexpr auto name = "Log";
  GS_FORMULA value(V x) { return log(x); }
  GS_FORMULA grad0(V d, V x) { return over(d, x); }
};

struct Log1p : Unary {
  static constexpr auto name = "Log1p";
  GS_FORMULA value(V x) { return log1p(x); }
  GS_FORMULA grad0(V d, V x) { return over(d, 1 + x); }
};

struct Log10 : Unary {
  static constexpr auto name = "Log10";
  GS_FORMULA value(V x) { return log10(x); }
  GS_FORMULA grad0(V d, V x) { return over(d * V(0.4342944819032518), x); }
};

struct Sin : Unary {
  static constexpr auto name = "Sin";
  GS_FORMULA value(V x) { return sin(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, cos(x)); }
};

struct Cos : Unary {
  static constexpr auto name = "Cos";
  GS_FORMULA value(V x) { return cos(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, -sin(x)); }
};

struct Tan : Unary {
  static constexpr auto name = "Tan";
  GS_FORMULA value(V x) { return tan(x); }
  GS_FORMULA grad0(V d, V x) { return over(d, Square::value(cos(x))); }
};

struct Asin : Unary {
  static constexpr auto name = "Asin";
  GS_FORMULA value(V x) { return asin(x); }
  GS_FORMULA grad0(V d, V x) { return over(d, sqrt((1 - x) * (1 + x))); }
};

struct Acos : Unary {
  static constexpr auto name = "Acos";
  GS_FORMULA value(V x) { return acos(x); }
  GS_FORMULA grad0(V d, V x) { return Asin::grad0(-d, x); }
};

struct Atan : Unary {
  static constexpr auto name = "Atan";
  GS_FORMULA value(V x) { return atan(x); }
  GS_FORMULA grad0(V d, V x) { return over(d, fma(x, x, V(1))); }
};

struct Erf : Unary {
  static constexpr auto name = "Erf";
  GS_FORMULA value(V x) { return erf(x); }
  GS_FORMULA grad0(V d, V x) { return up(d, V(1.1283791670955126) * bell_curve(x, 1)); }
};

struct StandardGaussian : Unary {
  static constexpr auto name = "StandardGaussian";
  GS_FORMULA value(V x) { return V(0.3989422804014327) * bell_curve(x, 0.5); }
  GS_FORMULA grad0(V d, V x) { return up(d, up(value(x), -x)); }
};

using UnaryOps =
    List<Negative, Abs, Sign, Floor, Ceil, Round, Square, Cube, Sqrt, Rsqrt, Exp, Expm1, Log, Log1p,
         Log10, Sin, Cos, Tan, Asin, Acos, Atan, Erf, StandardGaussian>;

}  // namespace gs::GS_TARGET
