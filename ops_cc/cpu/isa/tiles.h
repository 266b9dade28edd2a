// The register tiles of the matrix product, and the packing that feeds them.
#pragma once

#include "cpu/kernels.h"
#include "math/simd/transpose.h"

namespace gs::GS_TARGET {

// With kTileRows rows, as many accumulators as leave registers for one row of b and a value of a.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kTileVectors = 4;
#else
inline constexpr int kTileVectors = 2;
#endif

#define GS_UNROLLED(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

template <class T, int kRows, int kVectors>
void multiply_tile(const cpu::Tile<T>& job) {
  using V = Vec<T>;
  const cpu::Tile<T> tile = job;  // Stores to c cannot alias a copy.
  V sums[kRows][kVectors];
  GS_UNROLLED(i, kRows) GS_UNROLLED(j, kVectors) {
    sums[i][j] = 0;
    __builtin_prefetch(tile.c + i * tile.c_stride + j * kLanes<T>, 1);
  }

  const T *a = tile.a, *b = tile.b;
#pragma GCC unroll 2
  for (int64_t p = 0; p < tile.depth; ++p) {
    V row[kVectors];
    GS_UNROLLED(j, kVectors) row[j] = V::load(b + p * tile.b_stride + j * kLanes<T>);
    GS_UNROLLED(i, kRows) {
      const V value = a[p * tile.a_depth_stride + i * tile.a_row_stride];
      GS_UNROLLED(j, kVectors) sums[i][j] = fma(value, row[j], sums[i][j]);
    }
  }

  constexpr int kLast = kVectors - 1;
  if (tile.base) {
    GS_UNROLLED(i, kRows) {
      const T* base = tile.base + i * tile.base_stride;
      GS_UNROLLED(j, kLast) sums[i][j] = sums[i][j] + V::load(base + j * kLanes<T>);
      sums[i][kLast] = sums[i][kLast] + V::load(base + kLast * kLanes<T>, tile.last_lanes);
    }
  }
  GS_UNROLLED(i, kRows) {
    T* c = tile.c + i * tile.c_stride;
    GS_UNROLLED(j, kLast) sums[i][j].store(c + j * kLanes<T>);
    sums[i][kLast].store(c + kLast * kLanes<T>, tile.last_lanes);
  }
}

// One of the two strides is 1.
template <class T>
void pack_panel(const T* from, int64_t depth, int64_t depth_stride, int64_t columns,
                int64_t column_stride, int64_t width, T* out) {
  using V = Vec<T>;
  const auto lanes_left = [](int64_t count) -> int {
    return count < kLanes<T> ? count : kLanes<T>;
  };
  if (column_stride == 1) {
    const int64_t last = width - kLanes<T>;
    for (int64_t p = 0; p < depth; ++p, out += width) {
      const T* row = from + p * depth_stride;
      for (int64_t j = 0; j < last; j += kLanes<T>) V::load(row + j).store(out + j);
      V::load(row + last, columns - last).store(out + last);
    }
    return;
  }
  for (int64_t j = 0; j < width; j += kLanes<T>) {
    for (int64_t p = 0; p < depth; p += kLanes<T>) {
      const int present = lanes_left(columns - j), steps = lanes_left(depth - p);
      V square[kLanes<T>];
      GS_UNROLLED(i, kLanes<T>) {
        square[i] = i < present ? V::load(from + (j + i) * column_stride + p, steps) : V(0);
      }
      transpose(square);
      GS_UNROLLED(i, kLanes<T>) {
        if (i < steps) square[i].store(out + (p + i) * width + j);
      }
    }
  }
}

#undef GS_UNROLLED

}  // namespace gs::GS_TARGET
