// Special functions. They are computed in double, and differentiated like any other source.

__GS_ANY double y0(double), y1(double);

namespace __gs_special {

// Stirling's series, from far enough up.
__GS_ANY inline double log_gamma_of_positive(double x) {
  const bool is_small = x < 10;
  double product = 1;
  if (is_small) product = x * (x + 1) * (x + 2) * (x + 3) * (x + 4) * (x + 5) * (x + 6) * (x + 7) * (x + 8) * (x + 9);
  const double z = is_small ? x + 10 : x, r = 1 / z, s = r * r;
  const double tail = 1. / 1188 + s * (-691. / 360360 + s / 156);
  const double series = 1. / 12 + s * (-1. / 360 + s * (1. / 1260 + s * (-1. / 1680 + s * tail)));
  return (z - 0.5) * (log(z) - 1) + 0.4189385332046728 + r * series - log(product);
}

// Exactly 0 at whole numbers.
__GS_ANY inline double sine_of_half_turns(double x) {
  const double nearest = rint(x);
  return sin(M_PI * (x - nearest)) * (fmod(nearest, 2.) == 0 ? 1 : -1);
}

__GS_ANY inline double lgamma(double x) {
  const double positive = log_gamma_of_positive(x < 0 ? 1 - x : x);
  if (isinf(x)) return INFINITY;
  return x < 0 ? log(M_PI / fabs(sine_of_half_turns(x))) - positive : positive;
}

__GS_ANY inline double tgamma(double x) {
  const double size = exp(__gs_special::lgamma(x));
  if (x > 0 || x == 0) return copysign(size, x);
  return x == rint(x) ? NAN : sine_of_half_turns(x) < 0 ? -size : size;
}

__GS_ANY inline double erfcx(double x) {
  if (x < 25) return exp(x * x) * erfc(x);
  const double s = 0.5 / (x * x);
  const double tail = 105 + s * (-945 + s * (10395 - s * 135135));
  return M_2_SQRTPI / 2 / x * (1 + s * (-1 + s * (3 + s * (-15 + s * tail))));
}

// The x >= 0 with erf(x) = head and erfc(x) = tail, by Halley's steps from a rough guess.
__GS_ANY inline double inverse_error(double head, double tail) {
  if (!(tail > 0)) return tail == 0 ? INFINITY : NAN;
  double x = head / M_2_SQRTPI;
  if (tail < 0.5) {
    const double square = -log(tail);
    x = sqrt(square - 0.5 * log(1 + 2.2 * square));
  }
  for (int step = 0; step < 4; ++step) {
    const double miss = (tail < 0.5 ? tail - erfc(x) : erf(x) - head) / (M_2_SQRTPI * exp(-x * x));
    x -= miss / (1 + x * miss);
  }
  return x;
}

__GS_ANY inline double erfinv(double y) {
  const double sign = y < 0 ? -1 : 1;
  return sign * inverse_error(sign * y, 1 - sign * y);
}

__GS_ANY inline double erfcinv(double y) {
  const double sign = y > 1 ? -1 : 1;
  return sign * inverse_error(sign * (1 - y), y > 1 ? 2 - y : y);
}

__GS_ANY inline double normcdfinv(double p) { return -M_SQRT2 * __gs_special::erfcinv(2 * p); }

// I of this order, or J if `sign` is -1, by its power series.
__GS_ANY inline double bessel_series(int order, double x, double sign) {
  double term = 1;
  for (int k = 1; k <= order; ++k) term *= x / (2 * k);
  double total = term;
  for (int k = 1; k < 18 + fmin(fabs(x), 720.); ++k) total += term *= sign * x * x / (4. * k * (k + order));
  return total;
}

__GS_ANY inline double cyl_bessel_i0(double x) { return bessel_series(0, x, 1); }
__GS_ANY inline double cyl_bessel_i1(double x) { return bessel_series(1, x, 1); }

__GS_ANY inline double jn(int order, double x) {
  if (order < 0 || x != x) return NAN;
  if (x * x < 4 * (order + 1)) return bessel_series(order, x, -1);
  if (fabs(x) > 40 + order * double(order)) {  // Hankel's expansion.
    double total = 0, term = 1;
    for (int k = 0; k < 20; ++k) {
      const double phase = (2 * k - 2 * order - 1) * M_PI_4;
      total += term * (cos(x) * cos(phase) - sin(fabs(x)) * sin(phase));
      term *= (4. * order * order - (2 * k + 1) * (2 * k + 1)) / (8 * (k + 1) * fabs(x));
    }
    return isinf(x) ? 0 : total * sqrt(M_2_PI / fabs(x)) * (x < 0 && order % 2 ? -1 : 1);
  }
  // Bessel's integral, for which the midpoint rule is exact once it resolves the oscillation.
  const int points = 0.7 * (fabs(x) + order) + 20;
  double total = 0;
  for (int k = 0; k < points; ++k) {
    const double angle = M_PI * (k + 0.5) / points;
    total += cos(order * angle - x * sin(angle));
  }
  return total / points;
}

__GS_ANY inline double j0(double x) { return __gs_special::jn(0, x); }
__GS_ANY inline double j1(double x) { return __gs_special::jn(1, x); }

__GS_ANY inline double yn(int order, double x) {
  double value = y0(x), next = y1(x);
  for (int k = 1; k <= order; ++k) {
    const double before = value;
    value = next, next = isinf(next) ? next : 2 * k / x * next - before;
  }
  return order < 0 ? NAN : value;
}

}  // namespace __gs_special

#define __GS_SPECIAL(name)                                                                  \
  __GS_ANY inline float name##f(float x) { return __gs_special::name(x); }                  \
  template <class T> __GS_ANY __gs_real<T> name(T x) { return __gs_special::name(x); }
__GS_SPECIAL(lgamma) __GS_SPECIAL(tgamma) __GS_SPECIAL(erfcx) __GS_SPECIAL(erfinv)
__GS_SPECIAL(erfcinv) __GS_SPECIAL(normcdfinv) __GS_SPECIAL(cyl_bessel_i0) __GS_SPECIAL(cyl_bessel_i1)
__GS_SPECIAL(j0) __GS_SPECIAL(j1)
__GS_ANY inline float y0f(float x) { return y0(double(x)); }
__GS_ANY inline float y1f(float x) { return y1(double(x)); }
__GS_ANY inline double jn(int order, double x) { return __gs_special::jn(order, x); }
__GS_ANY inline double yn(int order, double x) { return __gs_special::yn(order, x); }
__GS_ANY inline float jnf(int order, float x) { return jn(order, x); }
__GS_ANY inline float ynf(int order, float x) { return yn(order, x); }
