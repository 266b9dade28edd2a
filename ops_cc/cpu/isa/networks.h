// The activations inside a fused network.
#pragma once

#include "cpu/kernels.h"
#include "math/catalog.h"
#include "math/jets.h"
#include "math/simd/exponential.h"

namespace gs::GS_TARGET {

// The compiler shares what the two formulas have in common.
template <class T, class F>
void apply_with_slopes(T* values, T* slopes, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes<T>) {
    const bool whole = __builtin_expect(count - at >= kLanes<T>, 1);
    const Vec<T> z = whole ? Vec<T>::load(values + at) : Vec<T>::load(values + at, count - at);
    const Vec<T> y = F::value(z), slope = F::grad0(Vec<T>(1), z);
    prefetch(slopes + at, cpu::kBlockBytes);
    if (whole) {
      y.store(values + at), slope.store(slopes + at);
    } else {
      y.store(values + at, count - at), slope.store(slopes + at, count - at);
    }
  }
}

template <class T, class F>
constexpr auto with_slopes_if_fused() -> void (*)(T*, T*, int64_t) {
  if constexpr (position<F>(FusedActivations{}) >= 0) return apply_with_slopes<T, F>;
  return nullptr;
}

template <class T, class Members>
struct SlopeTable;

template <class T, class... F>
struct SlopeTable<T, List<F...>> {
  static constexpr void (*spans[])(T*, T*, int64_t) = {with_slopes_if_fused<T, F>()...};
};

#define GS_PARTS(i) GS_UNROLL for (int i = 0; i < kParts; ++i)

template <class T, int kParts>
void apply_to_jets(const cpu::Jets<T>& given, const T* upstream) {
  const cpu::Jets<T> jets = given;  // Stores cannot alias a copy.
  for (int64_t at = 0; at < jets.count; at += kLanes<T>) {
    Vec<T> z[kParts], other[kParts];
    if (upstream) {
      GS_PARTS(i) z[i] = Vec<T>::load(jets.saved + i * jets.distance + at);
      GS_PARTS(i) other[i] = Vec<T>::load(upstream + i * jets.distance + at);
      TanhJet<kParts>::gradient(other, Vec<T>::load(jets.values + at), z);
    } else {
      GS_PARTS(i) z[i] = Vec<T>::load(jets.values + i * jets.distance + at);
      TanhJet<kParts>::value(z, other);
      GS_PARTS(i) other[i].store(jets.values + i * jets.distance + at);
    }
    GS_PARTS(i) z[i].store(jets.saved + i * jets.distance + at);
  }
}

#undef GS_PARTS

}  // namespace gs::GS_TARGET
