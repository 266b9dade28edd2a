// Draws that take any number of tries, one element at a time, for both devices.
//
// Each uses its random numbers in the order in which TensorFlow does, and so gives the same result.
#pragma once

#include "core/device.h"
#include "loops/philox.h"
#include "math/special.h"

namespace gs::math {

// The stream of one element, which starts so many blocks into that of a seed.
class Variates {
 public:
  GS_INLINE Variates(const int64_t* seed, int64_t block)
      : key_(words(kKeyForSeeds, seed[0], seed[1], 0, 0)),
        counter_(words(kKeyForSeeds, seed[0], seed[1], 0, 1)),
        block_(block) {}

  // A block gives two numbers, of which the second is used first.
  GS_INLINE double uniform() {
    if ((has_uniform_ = !has_uniform_)) return next_pair(uniform_);
    return uniform_;
  }

  GS_INLINE double normal() {
    if (!(has_normal_ = !has_normal_)) return normal_;
    double first;
    const double angle = 2 * kPi * next_pair(first), radius = sqrt(-2 * log(at_least(first, 1e-7)));
    normal_ = sin(angle) * radius;
    return cos(angle) * radius;
  }

 private:
  static constexpr int64_t kKeyForSeeds = 0x02461e293ec8f720;

  static GS_INLINE int64_t words(int64_t key, int64_t low, int64_t high, int64_t block,
                                 int64_t is_last) {
    return integer::Philox::value(key, low, high, block, is_last);
  }

  GS_INLINE double fraction(int64_t is_last) const {
    const auto bits = as_unsigned(words(key_, 0, counter_, block_, is_last));
    return static_cast<int64_t>((bits & 0xfffff) << 32 | bits >> 32) * 0x1p-52;
  }

  GS_INLINE double next_pair(double& first) {
    first = fraction(0);
    const double second = fraction(1);
    ++block_;
    return second;
  }

  int64_t key_, counter_, block_;
  double uniform_ = 0, normal_ = 0;
  bool has_uniform_ = false, has_normal_ = false;
};

// Marsaglia and Tsang (2000).
GS_INLINE double gamma_draw(Variates random, double alpha) {
  if (alpha == 1) return -log1p(-random.uniform());
  const double d = alpha + (alpha < 1 ? 2.0 / 3 : -1.0 / 3), c = 1.0 / 3 / sqrt(d);
  for (;;) {
    const double x = random.normal(), root = 1 + c * x, v = root * root * root;
    if (root <= 0) continue;
    const double u = random.uniform();
    if (u < 1 - 0.0331 * (x * x) * (x * x) || log(u) < 0.5 * x * x + d * (1 - v + log(v)))
      return alpha < 1 ? d * v * pow(random.uniform(), 1 / alpha) : d * v;
  }
}

// Hoermann's transformed rejection (1993), for both kinds of counts.
struct Hat {
  double a, b, centre, squeeze;

  // `accepts` takes a count, the second uniform number, its margin, and the slope of the hat there.
  template <class Accepts>
  GS_INLINE double draw(Variates& random, const Accepts& accepts) const {
    for (;;) {
      const double u = random.uniform() - 0.5, v = random.uniform(), margin = 0.5 - abs(u);
      const double k = floor((2 * a / margin + b) * u + centre);
      if (margin >= 0.07 && v <= squeeze) return k;
      if (k >= 0 && accepts(k, v, margin, a / (margin * margin) + b)) return k;
    }
  }
};

// Below this mean, a count is drawn one event at a time.
inline constexpr double kFewEvents = 10;

GS_INLINE double poisson_draw(Variates random, double rate) {
  if (!(rate < GS_INFINITY)) return rate;
  if (rate < kFewEvents) {
    double count = 0;
    for (double left = exp(rate); (left *= random.uniform()) > 1;) ++count;
    return count;
  }
  const double b = 0.931 + 2.53 * sqrt(rate), height = 1.1239 + 1.1328 / (b - 3.4);
  const Hat hat{-0.059 + 0.02483 * b, b, rate + 0.43, 0.9277 - 3.6224 / (b - 2)};
  return hat.draw(random, [&](double k, double v, double margin, double slope) {
    return !(margin < 0.013 && v > margin) &&
           log(v * height / slope) <= k * log(rate) - rate - Lgamma::value(k + 1);
  });
}

// For a chance of at most a half.
GS_INLINE double binomial_draw(Variates random, double trials, double p, bool are_few) {
  if (are_few) {
    double count = 0;
    const double log_miss = log1p(-p);
    for (double used = 0; (used += ceil(log(random.uniform()) / log_miss)) <= trials;) ++count;
    return count;
  }
  const double spread = sqrt(trials * p * (1 - p)), b = 1.15 + 2.53 * spread;
  const double height = (2.83 + 5.1 / b) * spread, mode = floor((trials + 1) * p);
  const auto log_weight = [&](double k) {
    return (k - mode) * log(p / (1 - p)) - Lgamma::value(k + 1) - Lgamma::value(trials - k + 1);
  };
  const Hat hat{-0.0873 + 0.0248 * b + 0.01 * p, b, trials * p + 0.5, 0.92 - 4.2 / b};
  return hat.draw(random, [&](double k, double v, double, double slope) {
    return k <= trials && log(v * height / slope) <= log_weight(k) - log_weight(mode);
  });
}

// T is the type of the parameters, whose rounding picks the method.
template <class T>
GS_INLINE double binomial_draw(const int64_t* seed, int64_t number, T trials, T p) {
  if (trials <= 0 || p <= 0) return 0;
  if (p >= 1) return trials;
  if (!(trials * p < GS_INFINITY)) return GS_NAN;
  const T rarer = p <= T(0.5) ? p : 1 - p;
  const bool are_few = trials * rarer < kFewEvents;
  const double count = binomial_draw({seed, number * (are_few ? 42 : 256)}, trials, rarer, are_few);
  return p <= T(0.5) ? count : trials - count;
}

// How a gamma draw moves with its parameter, so as to keep its quantile (Figurnov et al., 2018).
// That comes from the series of the incomplete gamma function, or else its continued fraction.
GS_INLINE double gamma_slope(double alpha, double x) {
  if (x == 0) return 0;
  if (!(alpha > 0 && x > 0 && alpha + x < GS_INFINITY)) return GS_NAN;
  constexpr int kMostTerms = 1 << 20;
  constexpr double kPrecision = 1e-16;
  if (x <= alpha + 1) {
    double sum = 1, slope = 0, term = 1, harmonic = 0;
    for (int i = 1; i < kMostTerms && term > kPrecision * sum; ++i) {
      term *= x / (alpha + i), harmonic += 1 / (alpha + i);
      sum += term, slope -= term * harmonic;
    }
    return -x / alpha * (sum * (log(x) - digamma(alpha + 1)) + slope);
  }
  // Lentz's two ratios, both as reciprocals, and the slopes of their logarithms.
  double b = x + 1 - alpha, c = 0, d = 1 / b, by_c = 0, by_d = d, fraction = d, by_fraction = d;
  for (int i = 1; i < kMostTerms; ++i) {
    const double a = i * (alpha - i);
    b += 2;
    const double next_c = 1 / (b + a * c), next_d = 1 / (b + a * d);
    by_c = next_c * (1 - c * (i + a * by_c)), by_d = next_d * (1 - d * (i + a * by_d));
    c = next_c, d = next_d;
    fraction *= d / c, by_fraction += by_d - by_c;
    if (abs(d / c - 1) + abs(by_d - by_c) < 4 * kPrecision) break;
  }
  return x * fraction * (log(x) - digamma(alpha) + by_fraction);
}

template <class T>
GS_INLINE void draw(const DrawJob& job, int64_t i) {
  using Kind = DrawJob::Kind;
  const int64_t item = i % job.items, number = item * job.samples + i / job.items;
  const auto parameter = [&](int k) { return static_cast<const T*>(job.parameters[k])[item]; };
  double value;
  if (job.kind == Kind::kGamma) {
    value = gamma_draw({job.seed, 256 * number}, parameter(0));
  } else if (job.kind == Kind::kPoisson) {
    value = poisson_draw({job.seed, 256 * number}, parameter(0));
  } else if (job.kind == Kind::kBinomial32) {
    value = binomial_draw<float>(job.seed, number, parameter(0), parameter(1));
  } else if (job.kind == Kind::kBinomial64) {
    value = binomial_draw<double>(job.seed, number, parameter(0), parameter(1));
  } else {
    value = gamma_slope(parameter(0), parameter(1));
  }
  if (job.gives_integers) {
    static_cast<int64_t*>(job.result)[i] = truncate(value);
  } else {
    static_cast<T*>(job.result)[i] = value;
  }
}

}  // namespace gs::math
