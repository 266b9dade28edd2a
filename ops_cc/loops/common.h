// What generated loops are written in on either device, besides the formulas.
#pragma once

#include "loops/integers.h"
#include "loops/philox.h"
#include "loops/precision.h"
#include "math/activations.h"
#include "math/binary.h"
#include "math/division.h"
#include "math/hyperbolic.h"
#include "math/matrices.h"
#include "math/special.h"
#include "math/steps.h"
#include "math/unary.h"

#ifdef __CUDACC__
#define GS_OUTLINE __device__ __noinline__
#else
#define GS_OUTLINE __attribute__((noinline, const))
#endif

namespace gs::GS_TARGET {

// The tail of a softplus. The C++ compiler shares it with that of a sigmoid.
struct ExpOfNonpositive : Unary {
  GS_FORMULA value(V x) { return exp_of_nonpositive(x); }
};

// A long sum adds this many steps plainly, and then hands them to a LongSum.
inline constexpr int kBlockSteps = 32;

template <class V>
struct LongSum {
  V high = V(0), low = V(0);

  GS_INLINE void take(V& block) {
    const Wide<V> sum = exact_sum(high, block + low);
    block = V(0);
    high = sum.high;
    low = select(sum.low == sum.low, sum.low, V(0));  // An infinite sum has no remainder.
  }
};

// So many terms of a contraction, or columns of a row's sum, are added plainly.
inline constexpr int kDepth = 256;

// The order of a sum that must have the same bits in a tile, along the lanes and in a plain loop.
//
// Its terms are dealt out to kWidth strands, in rounds of kSteps terms for each. A strand is summed
// from 0, and then joins the total. Along the lanes, the strands of a round run side by side.
// Anywhere else they run one after another. A strand is named by its first term.
template <int kWidth, int kSteps>
struct Strands {
  static GS_INLINE int64_t next_round(int64_t strand) {
    return strand - strand % kWidth + kWidth * kSteps;
  }
  static GS_INLINE int64_t next(int64_t strand) {
    return (strand + 1) % kWidth ? strand + 1 : next_round(strand);
  }
  static GS_INLINE int64_t end(int64_t strand, int64_t terms) {
    return lesser(terms, next_round(strand));
  }
};

template <class V>
inline constexpr int kStrands = sizeof(V) / sizeof(typename ValueTraits<V>::Element);

template <class V>
struct OrderedSum {
  V high = V(0);

  GS_INLINE void take(V& strand) {
    high = high + strand;
    strand = V(0);
  }

  GS_INLINE void take_lanes(V& strands) {
    auto total = high.lanes[0];
    for (int i = 0; i < kStrands<V>; ++i) total += strands.lanes[i];
    high = V(total);
    strands = V(0);
  }
};

template <class F, class V, class... Rest>
GS_OUTLINE V call(V first, Rest... rest) {
  return F::value(first, rest...);
}

}  // namespace gs::GS_TARGET
