// The register tiles of the matrix product, and the packing that feeds them.
#pragma once

#include "cpu/isa/unrolling.h"
#include "cpu/kernels.h"
#include "math/simd/transpose.h"

namespace gs::GS_TARGET {

// With kTileRows rows, as many accumulators as leave registers for one row of b and a value of a.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kTileVectors = 4, kMaxTileVectors = 4;
#else
inline constexpr int kTileVectors = 2, kMaxTileVectors = 3;
#endif

// Out of the compiler's sight, which would else work out the offset of every row ahead, and spill
// them.
template <class Element>
GS_INLINE void next_row(Element*& row, int64_t stride) {
  row += stride;
  asm("" : "+r"(row));
}

// A ragged last vector is moved back until it is whole, and repeats some columns of the one before.
// Only a panel narrower than one vector needs a mask.
template <class T, int kRows, int kVectors, bool kIsMasked>
GS_INLINE void multiply_rows(const cpu::Tiles<T> tiles) {
  using V = Vec<T>;
  const auto column = [&](int j) -> int64_t {
    return j > 0 && j == kVectors - 1 ? (j - 1) * kLanes<T> + tiles.last_lanes : j * kLanes<T>;
  };
  const auto load = [&](const T* row, int j) {
    return kIsMasked ? V::load(row, tiles.last_lanes) : V::load(row + column(j));
  };
  const T* base = tiles.base;
  T* c = tiles.c;
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    V sums[kRows][kVectors];
    const T* ahead = c;
    GS_UNROLLED(i, kRows) {
      GS_UNROLLED(j, kVectors) sums[i][j] = 0;
      prefetch_vectors<kVectors>(ahead, 0);
      next_row(ahead, tiles.c_stride);
    }

    const T *a = tiles.a + tile * kRows * tiles.a_row_stride, *b = tiles.b;
    for (int64_t left = tiles.depth; left > 0; --left) {
      V row[kVectors];
      GS_UNROLLED(j, kVectors) row[j] = load(b, j);
      GS_UNROLLED(i, kRows) {
        const V value = a[i * tiles.a_row_stride];
        GS_UNROLLED(j, kVectors) sums[i][j] = fma(value, row[j], sums[i][j]);
      }
      a += tiles.a_depth_stride, b += tiles.b_stride;
    }

    if (base) {
      GS_UNROLLED(i, kRows) {
        GS_UNROLLED(j, kVectors) sums[i][j] = sums[i][j] + load(base, j);
        next_row(base, tiles.base_stride);
      }
    }
    GS_UNROLLED(i, kRows) {
      GS_UNROLLED(j, kVectors) {
        kIsMasked ? sums[i][j].store(c, tiles.last_lanes) : sums[i][j].store(c + column(j));
      }
      next_row(c, tiles.c_stride);
    }
  }
}

template <class T, int kRows, int kVectors>
void multiply_tiles(const cpu::Tiles<T>& tiles) {
  if constexpr (kVectors == 1) {
    if (tiles.last_lanes < kLanes<T>) return multiply_rows<T, kRows, 1, true>(tiles);
  }
  multiply_rows<T, kRows, kVectors, false>(tiles);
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

}  // namespace gs::GS_TARGET
