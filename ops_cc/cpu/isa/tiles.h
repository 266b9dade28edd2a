// The register tiles of the matrix product, and the packing that feeds them.
#pragma once

#include "cpu/kernels.h"
#include "math/simd/transpose.h"

namespace gs::GS_TARGET {

// With kTileRows rows, as many accumulators as leave registers for one row of b and a value of a.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kTileVectors = 4, kMaxTileVectors = 4;
#else
inline constexpr int kTileVectors = 2, kMaxTileVectors = 3;
#endif

#define GS_UNROLLED(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

// A ragged last vector is moved back until it is whole, and repeats some columns of the one before.
template <class T, int kRows, int kVectors>
GS_INLINE void multiply_rows(const cpu::Tile<T>& tile, int first) {
  using V = Vec<T>;
  const auto column = [&](int j) -> int64_t {
    return j > 0 && j == kVectors - 1 ? (j - 1) * kLanes<T> + tile.last_lanes : j * kLanes<T>;
  };
  const auto load = [&](const T* row, int j) {
    return kVectors == 1 ? V::load(row, tile.last_lanes) : V::load(row + column(j));
  };
  T* const c = tile.c + first * tile.c_stride;
  V sums[kRows][kVectors];
  GS_UNROLLED(i, kRows) {
    GS_UNROLLED(j, kVectors) sums[i][j] = 0;
    for (int bytes = 0; bytes < kVectors * GS_VECTOR_BYTES; bytes += 64)
      prefetch(c + i * tile.c_stride, bytes);
  }

  const T *a = tile.a + first * tile.a_row_stride, *b = tile.b;
#pragma GCC unroll 2
  for (int64_t p = 0; p < tile.depth; ++p) {
    V row[kVectors];
    GS_UNROLLED(j, kVectors) row[j] = load(b + p * tile.b_stride, j);
    GS_UNROLLED(i, kRows) {
      const V value = a[p * tile.a_depth_stride + i * tile.a_row_stride];
      GS_UNROLLED(j, kVectors) sums[i][j] = fma(value, row[j], sums[i][j]);
    }
  }

  if (tile.base) {
    GS_UNROLLED(i, kRows) GS_UNROLLED(j, kVectors) {
      sums[i][j] = sums[i][j] + load(tile.base + (first + i) * tile.base_stride, j);
    }
  }
  GS_UNROLLED(i, kRows) GS_UNROLLED(j, kVectors) {
    T* const to = c + i * tile.c_stride + column(j);
    kVectors == 1 ? sums[i][j].store(to, tile.last_lanes) : sums[i][j].store(to);
  }
}

template <class T, int kRows, int kVectors>
void multiply_tile(const cpu::Tile<T>& job) {
  const cpu::Tile<T> tile = job;  // Stores to c cannot alias a copy.
  if constexpr (kVectors > kTileVectors && kRows > cpu::kWideTileRows) {
    multiply_rows<T, kRows / 2, kVectors>(tile, 0);
    multiply_rows<T, kRows - kRows / 2, kVectors>(tile, kRows / 2);
  } else {
    multiply_rows<T, kRows, kVectors>(tile, 0);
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
