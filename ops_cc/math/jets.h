// tanh on a jet: a value, its derivative along one direction (2 parts) or, with 4 parts, along a
// second direction too and along both. A network's derivatives by its input travel as these.
#pragma once

#include "math/activations.h"

#ifdef __CUDACC__
#define GS_UNROLL _Pragma("unroll")
#else
#define GS_UNROLL _Pragma("GCC unroll 4")
#endif

namespace gs::GS_TARGET {

template <int kParts>
struct TanhJet {
  static_assert(kParts == 2 || kParts == 4);

  // Replaces z[0] by the slope, which `gradient` needs in its place.
  template <class V>
  static GS_INLINE void value(V* z, V* y) {
    y[0] = tanh(z[0]);
    z[0] = tanh_slope(z[0]);
    GS_UNROLL for (int i = 1; i < kParts; ++i) y[i] = z[0] * z[i];
    if constexpr (kParts == 4) y[3] = fma(TanhCurve::of(y[0], z[0]) * z[1], z[2], y[3]);
  }

  // Replaces z by its gradient, for the upstream gradient d. `y` is the first part of the result.
  template <class V>
  static GS_INLINE void gradient(const V* d, V y, V* z) {
    const V slope = z[0], curve = TanhCurve::of(y, slope);
    V dz[kParts];
    GS_UNROLL for (int i = 0; i < kParts; ++i) dz[i] = up(d[i], slope);
    GS_UNROLL for (int i = 1; i < kParts; ++i) dz[0] = dz[0] + up(d[i], curve * z[i]);
    if constexpr (kParts == 4) {
      dz[0] = dz[0] + up(d[3], TanhCurve::slope_of(slope) * z[1] * z[2]);
      dz[1] = dz[1] + up(d[3], curve * z[2]);
      dz[2] = dz[2] + up(d[3], curve * z[1]);
    }
    GS_UNROLL for (int i = 0; i < kParts; ++i) z[i] = dz[i];
  }
};

}  // namespace gs::GS_TARGET
