// The elementwise steps of the ops that reduce: norms, softmax and losses.
#pragma once

#include "math/arithmetic.h"
#include "math/formula.h"

namespace gs::GS_TARGET {

// The shift that keeps exponentials in range. An infinite peak must reach the sum unshifted.
struct FiniteOrZero : Unary {
  GS_FORMULA value(V peak) { return select(is_finite(peak), peak, V(0)); }
};

// The peak is at least x.
struct ShiftedExp : Binary {
  GS_FORMULA value(V x, V peak) { return exp_of_nonpositive(x - peak); }
};

struct ShiftedLog : Binary {
  GS_FORMULA value(V sum, V peak) { return select(is_finite(peak), log(sum) + peak, peak); }
};

// An infinite result, such as that of a fully masked row, does not move with its row.
struct LogsumexpScale : Ternary {
  GS_FORMULA value(V d, V sum, V result) {
    return select(abs(result) == V(GS_INFINITY), V(0), over(d, sum));
  }
};

// Two subtractions: a large peak would swallow log_sum.
struct LogProbability : Ternary {
  GS_FORMULA value(V x, V peak, V log_sum) { return (x - peak) - log_sum; }
};

struct WeightedSurprise : Arity<4> {
  GS_FORMULA value(V weight, V x, V peak, V log_sum) {
    return up(weight, -LogProbability::value(x, peak, log_sum));
  }
};

struct SoftmaxGradient : Ternary {
  GS_FORMULA value(V d, V y, V mean_d) { return up(d - mean_d, y); }
};

struct LogSoftmaxGradient : Ternary {
  GS_FORMULA value(V d, V y, V sum_d) { return d - up(sum_d, exp(y)); }
};

// `scale` turns the exponentials into probabilities times the sum of the weights.
struct CrossEntropyGradient : Arity<4> {
  GS_FORMULA value(V d, V weight, V exponential, V scale) {
    return up(d, up(scale, exponential) - weight);
  }
};

// A NaN extremum equals nothing, so it has no ties, and its gradient is NaN.
struct ExtremumGradient : Ternary {
  GS_FORMULA value(V share, V x, V extremum) {
    return select(x == extremum, share, select(extremum == extremum, V(0), up(share, extremum)));
  }
};

// The factor that brings the largest magnitude near 1, so that squares stay in range.
struct NormScale : Unary {
  GS_FORMULA value(V largest) {
    const V large = by_precision<V>(0x1p90, 0x1p600), small = by_precision<V>(0x1p-90, 0x1p-600);
    const V limit = by_precision<V>(0x1p40, 0x1p400);
    return select(largest > limit, small, select(largest * limit < 1, large, V(1)));
  }
};

struct ScaledSquare : Binary {
  GS_FORMULA value(V x, V scale) { return (x * scale) * (x * scale); }
};

struct UnscaledRoot : Binary {
  GS_FORMULA value(V sum, V scale) { return sqrt(sum) / scale; }
};

// Scaled, because the reciprocal of a huge norm would underflow.
struct InverseNorm : Binary {
  GS_FORMULA value(V norm, V scale) { return select(norm == 0, V(0), 1 / (norm * scale)); }
};

struct NormGradient : Arity<4> {
  GS_FORMULA value(V d, V x, V scale, V inverse) { return up(d, x * scale * inverse); }
};

struct SquaredDifference : Binary {
  GS_FORMULA value(V x, V y) { return (x - y) * (x - y); }
};

template <int kSign>
struct ScaledDifference : Arity<4> {
  GS_FORMULA value(V d, V x, V y, V scale) { return up(d * scale, kSign * (x - y)); }
};

struct Over : Binary {
  GS_FORMULA value(V a, V b) { return over(a, b); }
};

using FoldedSteps = List<ShiftedExp, WeightedSurprise, ScaledSquare, SquaredDifference>;
using MappedSteps =
    List<ShiftedLog, LogsumexpScale, LogProbability, SoftmaxGradient, LogSoftmaxGradient,
         CrossEntropyGradient, ExtremumGradient, NormScale, UnscaledRoot, InverseNorm, NormGradient,
         ScaledDifference<1>, ScaledDifference<-1>, Over>;

}  // namespace gs::GS_TARGET
