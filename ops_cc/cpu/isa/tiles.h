// The register tiles of the matrix product and of substitution, and the packing that feeds them.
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

// Only vectors of this width often leave half of their lanes idle.
inline constexpr bool kPairsRows = GS_VECTOR_BYTES == 64;

// Out of the compiler's sight, which would else work out the offset of every row ahead, and spill
// them.
template <class Element>
GS_INLINE void next_row(Element*& row, int64_t stride) {
  row += stride;
  asm("" : "+r"(row));
}

// The vectors in one row of a panel. A ragged last one is moved back until it is whole, and repeats
// some columns of the one before. Only a panel narrower than one vector needs a mask.
template <class T, int kVectors, bool kIsMasked>
struct PanelRow {
  int last_lanes;

  GS_INLINE int64_t column(int j) const {
    return j > 0 && j == kVectors - 1 ? (j - 1) * kLanes<T> + last_lanes : j * kLanes<T>;
  }
  GS_INLINE Vec<T> load(const T* row, int j) const {
    return kIsMasked ? Vec<T>::load(row, last_lanes) : Vec<T>::load(row + column(j));
  }
  GS_INLINE void store(Vec<T> values, T* row, int j) const {
    kIsMasked ? values.store(row, last_lanes) : values.store(row + column(j));
  }
};

template <class T, int kRows, int kVectors, bool kIsMasked>
GS_INLINE void multiply_rows(const cpu::Tiles<T> tiles) {
  using V = Vec<T>;
  const PanelRow<T, kVectors, kIsMasked> panel{tiles.last_lanes};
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
      GS_UNROLLED(j, kVectors) row[j] = panel.load(b, j);
      GS_UNROLLED(i, kRows) {
        const V value = a[i * tiles.a_row_stride];
        GS_UNROLLED(j, kVectors) sums[i][j] = fma(value, row[j], sums[i][j]);
      }
      a += tiles.a_depth_stride, b += tiles.b_stride;
    }

    if (base) {
      GS_UNROLLED(i, kRows) {
        GS_UNROLLED(j, kVectors) sums[i][j] = sums[i][j] + panel.load(base, j);
        next_row(base, tiles.base_stride);
      }
    }
    GS_UNROLLED(i, kRows) {
      GS_UNROLLED(j, kVectors) panel.store(sums[i][j], c, j);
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

// Asks the second cache for some rows of a patch, and takes them off it.
GS_INLINE void fetch_rows(cpu::Patch& patch, int64_t rows) {
  for (; rows > 0 && patch.rows > 0; --rows, --patch.rows, patch.first += patch.stride) {
    const uintptr_t end = patch.first + patch.bytes;
    for (uintptr_t line = patch.first / 64 * 64; line < end; line += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
  }
}

// The upper half of a, and then that of b.
template <class T, int... kLane>
GS_INLINE Vec<T> upper_halves(Vec<T> a, Vec<T> b) {
  constexpr int kHalf = kLanes<T> / 2;
  if constexpr (sizeof...(kLane) < kLanes<T>) {
    return upper_halves<T, kLane..., sizeof...(kLane)>(a, b);
  } else {
    return shuffle<(kLane + (kLane < kHalf ? kHalf : kLanes<T>))...>(a, b);
  }
}

// The sums for the last columns of a panel, if those fill at most half of a vector. Two rows then
// share one. Each `last` is a whole vector that ends with those columns.
template <class T, int kRows>
struct PairedSums {
  static constexpr int kHalf = kLanes<T> / 2;

  Vec<T> pairs[kRows / 2]{};

  GS_INLINE void add_products(const Vec<T> (&values)[kRows], Vec<T> last) {
    const Vec<T> factors = upper_halves(last, last);
    GS_UNROLLED(i, kRows / 2) {
      const Vec<T> pair = select(Mask<T>::first(kHalf), values[2 * i], values[2 * i + 1]);
      pairs[i] = fma(pair, factors, pairs[i]);
    }
  }

  GS_INLINE void add(const Vec<T> (&last)[kRows]) {
    GS_UNROLLED(i, kRows / 2) pairs[i] = pairs[i] + upper_halves(last[2 * i], last[2 * i + 1]);
  }

  GS_INLINE void store(int row, T* last) const {
    using Half = typename Register<T, kHalf>::Type;
    const Vec<T> pair = pairs[row / 2], own = row % 2 ? upper_halves(pair, pair) : pair;
    write_register(read_register<Half>(&own), last + kHalf);
  }
};

// A low tile at the end takes its last row several times.
template <class T, bool kIsLanewise, int kVectors, bool kIsMasked, bool kIsPaired = false>
GS_INLINE void multiply_listed_rows(const cpu::ListedTiles<T> tiles) {
  using V = Vec<T>;
  // One vector alone needs more rows to keep the multipliers busy.
  constexpr int kRows = kVectors == 1              ? 9
                        : kVectors <= kTileVectors ? cpu::kTileRows
                                                   : cpu::kWideTileRows;
  static_assert(!kIsPaired || kRows % 2 == 0);
  constexpr int kWhole = kVectors - kIsPaired;
  const PanelRow<T, kVectors, kIsMasked> panel{tiles.last_lanes};
  cpu::Patch next = tiles.next;
  const int64_t fetched_by_a_tile = next.rows * kRows / tiles.rows + 1;
  for (int64_t first = 0; first < tiles.rows; first += kRows) {
    fetch_rows(next, fetched_by_a_tile);
    const auto row = [&](int i) { return first + i < tiles.rows ? first + i : tiles.rows - 1; };
    V sums[kRows][kWhole];
    PairedSums<T, kRows> paired;
    const T* a[kRows];
    GS_UNROLLED(i, kRows) {
      GS_UNROLLED(j, kWhole) sums[i][j] = 0;
      a[i] = tiles.a + tiles.a_rows[row(i)];
      asm("" : "+r"(a[i]));  // Or each step would add its offset to `tiles.a` anew.
      prefetch_vectors<kVectors>(tiles.c + tiles.c_rows[row(i)], 0);
    }
    const T* b = tiles.b;
    for (const int64_t *step = tiles.a_steps, *end = step + tiles.depth; step < end; ++step) {
      V factors[kVectors], values[kRows];
      GS_UNROLLED(j, kVectors) factors[j] = panel.load(b, j);
      GS_UNROLLED(i, kRows) {
        GS_UNROLLED(j, kWhole) {
          values[i] = kIsLanewise ? panel.load(a[i] + *step, j) : V(a[i][*step]);
          sums[i][j] = fma(values[i], factors[j], sums[i][j]);
        }
      }
      if constexpr (kIsPaired) paired.add_products(values, factors[kWhole]);
      b += tiles.b_stride;
    }
    if (tiles.adds) {
      V last[kRows];
      GS_UNROLLED(i, kRows) {
        const T* c = tiles.c + tiles.c_rows[row(i)];
        GS_UNROLLED(j, kWhole) sums[i][j] = sums[i][j] + panel.load(c, j);
        if constexpr (kIsPaired) last[i] = panel.load(c, kWhole);
      }
      if constexpr (kIsPaired) paired.add(last);
    }
    GS_UNROLLED(i, kRows) {
      T* c = tiles.c + tiles.c_rows[row(i)];
      GS_UNROLLED(j, kWhole) panel.store(sums[i][j], c, j);
      if constexpr (kIsPaired) paired.store(i, c + panel.column(kWhole));
    }
  }
}

template <class T, bool kIsLanewise, int kVectors>
void multiply_listed(const cpu::ListedTiles<T>& tiles) {
  if constexpr (kVectors == 1) {
    if (tiles.last_lanes < kLanes<T>) return multiply_listed_rows<T, kIsLanewise, 1, true>(tiles);
  } else if constexpr (kPairsRows && !kIsLanewise) {
    if (2 * tiles.last_lanes <= kLanes<T>)
      return multiply_listed_rows<T, false, kVectors, false, true>(tiles);
  }
  multiply_listed_rows<T, kIsLanewise, kVectors, false>(tiles);
}

// A low tile at the end repeats its last row, and drops the repeats.
template <class T, int kVectors>
void substitute(const cpu::Substitution<T>& given) {
  using V = Vec<T>;
  constexpr int kRows = 4;
  const cpu::Substitution<T> job = given;
  for (int64_t first = job.begin; first < job.end; first += kRows) {
    V rest[kRows][kVectors];
    const T* a[kRows];
    GS_UNROLLED(i, kRows) {
      const int64_t row = first + i < job.end ? first + i : job.end - 1;
      GS_UNROLLED(j, kVectors) rest[i][j] = V::load(job.x + row * job.x_stride + j * kLanes<T>);
      a[i] = job.a + row * job.a_row_stride;
    }
    const auto eliminate = [&](int from, int64_t at,
                               const V* known) __attribute__((always_inline)) {
      GS_UNROLLED(i, kRows) {
        if (i < from) continue;
        GS_UNROLLED(j, kVectors) rest[i][j] = fma(-V(a[i][at]), known[j], rest[i][j]);
      }
    };
    const bool solves = first < job.unknowns;
    const T* x = job.x;
    int64_t at = 0;
    for (int64_t left = solves ? first : job.unknowns; left > 0; --left) {
      V known[kVectors];
      GS_UNROLLED(j, kVectors) known[j] = V::load(x + j * kLanes<T>);
      eliminate(0, at, known);
      x += job.x_stride, at += job.a_depth_stride;
    }
    GS_UNROLLED(i, kRows) {
      if (first + i >= job.end) break;
      if (solves && !job.has_unit_diagonal) {
        GS_UNROLLED(j, kVectors) rest[i][j] = rest[i][j] / V(a[i][at]);
      }
      GS_UNROLLED(j, kVectors) rest[i][j].store(job.x + (first + i) * job.x_stride + j * kLanes<T>);
      if (solves) eliminate(i + 1, at, rest[i]);
      at += job.a_depth_stride;
    }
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

template <class T>
void unpack_panel(const T* panel, int64_t depth, int64_t width, int64_t columns, T* out,
                  int64_t depth_stride) {
  const int64_t last = width - kLanes<T>;
  for (int64_t p = 0; p < depth; ++p, panel += width, out += depth_stride) {
    for (int64_t j = 0; j < last; j += kLanes<T>) Vec<T>::load(panel + j).store(out + j);
    Vec<T>::load(panel + last).store(out + last, columns - last);
  }
}

}  // namespace gs::GS_TARGET
