// What generated loops are written in on either device, besides the formulas.
#pragma once

#include "loops/integers.h"
#include "math/activations.h"
#include "math/binary.h"
#include "math/division.h"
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

GS_INLINE bool any(bool condition) { return condition; }

// How a Selection holds an index beside each value. lanes.h has the way of vectors.
template <class V>
struct Place {
  using Type = int64_t;
  static GS_INLINE Type of(int64_t index) { return index; }
};

GS_INLINE int64_t index_of(int64_t place) { return place; }

// The k best of the values that it is offered in order, best first. NaN is best of all, and the
// earlier value wins a tie.
template <class V, int k, bool kLargest>
struct Selection {
  V values[k] = {};
  typename Place<V>::Type places[k] = {};

  GS_INLINE void offer(V value, int64_t index) {
    const V worst = values[k - 1];
    if (index < k || any(!(kLargest ? value <= worst : value >= worst))) {
      insert(value, index);
    }
  }

  // From the last place up, each takes its neighbour's entry if the value beats that too.
  GS_INLINE void insert(V value, int64_t index) {
    const auto place = Place<V>::of(index);
    const auto beats = [&](int rank) {
      const V held = values[rank];
      const auto is_vacant = V(int64_t{rank}) >= V(index);
      return is_vacant || (held == held && !(kLargest ? value <= held : value >= held));
    };
    auto here = beats(k - 1);
    for (int rank = k - 1; rank > 0; --rank) {
      const auto above = beats(rank - 1);
      values[rank] = select(above, values[rank - 1], select(here, value, values[rank]));
      places[rank] = select(above, places[rank - 1], select(here, place, places[rank]));
      here = above;
    }
    values[0] = select(here, value, values[0]);
    places[0] = select(here, place, places[0]);
  }
};

}  // namespace gs::GS_TARGET
