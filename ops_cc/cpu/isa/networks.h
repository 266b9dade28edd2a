// The activations inside a fused network.
#pragma once

#include "cpu/isa/unrolling.h"
#include "cpu/kernels.h"
#include "math/catalog.h"
#include "math/jets.h"
#include "math/simd/exponential.h"

namespace gs::GS_TARGET {

// The compiler shares what the two formulas have in common.
template <class T, class F>
void apply_with_slopes(T* values, T* slopes, int64_t count) {
  using V = Vec<T>;
  constexpr int kGroup = cpu::kMaxGroup;
  int64_t at = 0;
  for (; at + kGroup * kLanes<T> <= count; at += kGroup * kLanes<T>) {
    V y[kGroup], slope[kGroup];
    GS_UNROLLED(v, kGroup) {
      const V z = V::load(values + at + v * kLanes<T>);
      y[v] = F::value(z), slope[v] = F::grad0(V(1), z);
    }
    prefetch_vectors<kGroup>(slopes + at, cpu::kBlockBytes);
    GS_UNROLLED(v, kGroup) {
      y[v].store(values + at + v * kLanes<T>), slope[v].store(slopes + at + v * kLanes<T>);
    }
  }
  for (; at < count; at += kLanes<T>) {
    const int present = count - at < kLanes<T> ? count - at : kLanes<T>;
    const V z = V::load(values + at, present);
    F::value(z).store(values + at, present), F::grad0(V(1), z).store(slopes + at, present);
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

template <class T, int kParts>
void apply_to_jets(const cpu::Jets<T>& given, const T* upstream) {
  const cpu::Jets<T> jets = given;  // Stores cannot alias a copy.
  for (int64_t at = 0; at < jets.count; at += kLanes<T>) {
    Vec<T> z[kParts], other[kParts];
    if (upstream) {
      GS_UNROLLED(i, kParts) z[i] = Vec<T>::load(jets.saved + i * jets.distance + at);
      GS_UNROLLED(i, kParts) other[i] = Vec<T>::load(upstream + i * jets.distance + at);
      TanhJet<kParts>::gradient(other, Vec<T>::load(jets.values + at), z);
    } else {
      GS_UNROLLED(i, kParts) z[i] = Vec<T>::load(jets.values + i * jets.distance + at);
      TanhJet<kParts>::value(z, other);
      GS_UNROLLED(i, kParts) other[i].store(jets.values + i * jets.distance + at);
    }
    GS_UNROLLED(i, kParts) z[i].store(jets.saved + i * jets.distance + at);
  }
}

}  // namespace gs::GS_TARGET
