// A matrix product whose sizes are compiled in, in tiles of twelve registers.
#pragma once

#include "common.h"

namespace gs::GS_TARGET {

template <int kRows, int kVectors, class Step, class Finish>
GS_INLINE void contract_tile(int row, int column, int depth, Step step, Finish finish) {
  V sums[kRows][kVectors];
  GS_EACH(i, kRows) GS_EACH(j, kVectors) sums[i][j] = 0;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    GS_EACH(i, kRows) GS_EACH(j, kVectors) {
      sums[i][j] = step(int64_t{row} + i, k, int64_t{column} + j * kWidth, sums[i][j]);
    }
  }
  GS_EACH(i, kRows) GS_EACH(j, kVectors) finish(row + i, column + j * kWidth, sums[i][j]);
}

template <int kRows, int kVectors, class Step, class Finish>
GS_INLINE void contract_panel(int column, int depth, Step step, Finish finish) {
  constexpr int kTile = 12 / kVectors, kRest = kRows % kTile;
  for (int row = 0; row < kRows - kRest; row += kTile) {
    contract_tile<kTile, kVectors>(row, column, depth, step, finish);
  }
  if constexpr (kRest > 0)
    contract_tile<kRest, kVectors>(kRows - kRest, column, depth, step, finish);
}

// Folds sum = step(row, k, column, sum) over k for each vector, and calls finish(row, column, sum).
template <int kRows, int kDepth, int kColumns, class Step, class Finish>
__attribute__((noinline, flatten)) void contract(Step step, Finish finish) {
  constexpr int kVectors = padded(kColumns) / kWidth;
  constexpr int kLast = kVectors % 2 ? std::min(kVectors, 3) : 0;
  for (int j = 0; j < kVectors - kLast; j += 2) {
    contract_panel<kRows, 2>(j * kWidth, kDepth, step, finish);
  }
  if constexpr (kLast > 0) {
    contract_panel<kRows, kLast>((kVectors - kLast) * kWidth, kDepth, step, finish);
  }
}

// The product of a and b.
template <int kRows, int kDepth, int kColumns, class A, class B, class Finish>
GS_INLINE void multiply(A& a, B& b, Finish finish) {
  contract<kRows, kDepth, kColumns>(
      [&a, &b](int64_t i, int64_t k, int64_t j, V sum) { return fma(V(a[i][k]), b.at(k, j), sum); },
      finish);
}

// Adds that of the transpose of a, and b, to the total.
template <int kRows, int kDepth, int kColumns, class A, class B, class Total>
GS_INLINE void add_transposed_product(A& a, B& b, Total& total) {
  contract<kRows, kDepth, kColumns>(
      [&a, &b](int64_t i, int64_t k, int64_t j, V sum) { return fma(V(a[k][i]), b.at(k, j), sum); },
      [&total](int i, int j, V sum) { total.at(i, j) = total.at(i, j) + sum; });
}

}  // namespace gs::GS_TARGET
