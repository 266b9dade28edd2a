// Loops along a row of kSide values.
#pragma once

#include "common.h"

namespace gs::GS_TARGET {

// Calls visit(column, lanes) for each vector of a row.
template <class Visit>
GS_INLINE void along_row(Visit visit) {
  constexpr int kWhole = kSide / kWidth * kWidth;
#pragma GCC unroll 4
  for (int j = 0; j < kWhole; j += kWidth) visit(j, kWidth);
  if (kWhole < kSide) visit(kWhole, kSide - kWhole);
}

GS_INLINE V load(const T* from, int lanes) {
  return lanes == kWidth ? V::load(from) : V::load(from, lanes);
}

// Folds by step(total, column, lanes) in four chains, which `combine` joins into every lane.
template <class Combine, class Step>
GS_INLINE V fold_row(V start, Combine combine, Step step) {
  V a = start, b = start, c = start, d = start;
  along_row([&](int j, int lanes) {
    const V next = step(a, j, lanes);
    a = b, b = c, c = d, d = next;
  });
  return fold_lanes(combine(combine(a, b), combine(c, d)), combine);
}

}  // namespace gs::GS_TARGET
