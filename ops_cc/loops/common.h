// What generated loops are written in on either device, besides the formulas.
#pragma once

#include "loops/integers.h"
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

template <class F, class V, class... Rest>
GS_OUTLINE V call(V first, Rest... rest) {
  return F::value(first, rest...);
}

}  // namespace gs::GS_TARGET
