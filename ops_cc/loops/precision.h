// Values of a narrower type than the one that a kernel computes in (see schedule/precision.py).
// These are the scalar forms, and loops/lanes.h has those of vectors.
#pragma once

#include "math/arithmetic.h"
#include "math/half.h"

namespace gs::GS_TARGET {

GS_INLINE float to_float32(float x) { return x; }
GS_INLINE float to_float32(double x) { return static_cast<float>(x); }

// The second argument lends its type.
template <class T>
GS_INLINE T from_float32(float x, T) {
  return x;
}

template <class Format>
GS_INLINE float round_to(Format, float x) {
  return Format::widen(Format::narrow(x));
}

template <class F>
struct InFloat32 {
  template <class V, class... Rest>
  static GS_INLINE V value(V first, Rest... rest) {
    return from_float32(F::value(to_float32(first), to_float32(rest)...), first);
  }
};

struct RoundToFloat32 {
  GS_FORMULA value(V x) { return from_float32(to_float32(x), x); }
};

// A float64 goes by way of float32, as in TensorFlow.
template <class Format>
struct RoundToHalf {
  GS_FORMULA value(V x) { return from_float32(round_to(Format{}, to_float32(x)), x); }
};

using RoundToFloat16 = RoundToHalf<Float16>;
using RoundToBFloat16 = RoundToHalf<BFloat16>;

}  // namespace gs::GS_TARGET
