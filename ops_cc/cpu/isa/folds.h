// Reductions within one block. Every sum is a shallow tree.
#pragma once

#include "cpu/kernels.h"
#include "math/catalog.h"
#include "math/simd/transpose.h"

namespace gs::GS_TARGET {

// It folds `Term` of each value.
template <class T, class F, class Term = Identity>
struct Folder {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

  static GS_INLINE V identity() {
    return kSame<F, Add> ? 0 : kSame<F, Maximum> ? -GS_INFINITY : GS_INFINITY;
  }

  // Folds load(0) to load(count - 1), in four chains to hide the latency.
  template <class Load>
  static GS_INLINE V fold_vectors(int64_t count, Load load) {
    V total = identity();
    int64_t i = 0;
    if (count >= 4) {
      V a = load(0), b = load(1), c = load(2), d = load(3);
      for (i = 4; i + 4 <= count; i += 4) {
        a = F::value(a, load(i)), b = F::value(b, load(i + 1));
        c = F::value(c, load(i + 2)), d = F::value(d, load(i + 3));
      }
      total = F::value(F::value(a, b), F::value(c, d));
    }
    for (; i < count; ++i) total = F::value(total, load(i));
    return total;
  }

  // One vector, whose lanes are still to be folded.
  static GS_INLINE V fold_row(const T* row, int64_t length) {
    const int64_t whole = length / kWidth;
    const int rest = length % kWidth;
    const V tail =
        select(Mask<T>::first(rest), Term::value(V::load(row + whole * kWidth, rest)), identity());
    if (whole == 0) return tail;
    const auto load = [&](int64_t i) {
      if (i * GS_VECTOR_BYTES % 64 == 0) prefetch(row + i * kWidth, cpu::kBlockBytes);
      return Term::value(V::load(row + i * kWidth));
    };
    return F::value(tail, fold_vectors(whole, load));
  }

  // Folds the lanes of kCount rows at once: each step halves the vectors, and the lanes of a row.
  template <int kCount, class Row>
  static GS_INLINE V fold_lanes(int64_t first, Row row) {
    if constexpr (kCount == 1) {
      return row(first);
    } else {
      const V a = fold_lanes<kCount / 2>(first, row),
              b = fold_lanes<kCount / 2>(first + kCount / 2, row);
      return F::value(deinterleave<0>(a, b), deinterleave<1>(a, b));
    }
  }

  static void fold_rows(const T* values, int64_t rows, int64_t length, T* out) {
    V partial[kWidth];
    for (int64_t first = 0; first < rows; first += kWidth) {
      const int count = rows - first < kWidth ? rows - first : kWidth;
      if (count == 1) {
        V total = fold_row(values + first * length, length);
        for (int live = kWidth; live > 1; live /= 2) {
          total = F::value(deinterleave<0>(total, total), deinterleave<1>(total, total));
        }
        out[first] = total.lanes[0];
        return;
      }
      for (int i = 0; i < count; ++i) partial[i] = fold_row(values + (first + i) * length, length);
      for (int i = count; i < kWidth; ++i) partial[i] = identity();
      fold_lanes<kWidth>(0, [&](int64_t i) { return partial[i]; }).store(out + first, count);
    }
  }

  static GS_INLINE void fold_columns(const T* values, int64_t length, int64_t width, T* out) {
    for (int64_t at = 0; at < width; at += kWidth) {
      const int count = width - at < kWidth ? width - at : kWidth;
      const auto load = [&](int64_t row) {
        prefetch(values + row * width + at, cpu::kBlockBytes);
        return Term::value(V::load(values + row * width + at, count));
      };
      fold_vectors(length, load).store(out + at, count);
    }
  }

  static void fold(const T* values, int64_t groups, int64_t length, int64_t width, T* out) {
    if (width == 1) return fold_rows(values, groups, length, out);
    // Many narrow rows are first taken kMerged at a time as wide ones, to fill the vectors.
    constexpr int kMerged = 16;
    T merged[cpu::kBlockBytes / sizeof(T)];
    for (int64_t group = 0; group < groups; ++group, values += length * width, out += width) {
      if (length < 4 * kMerged) {
        fold_columns(values, length, width, out);
        continue;
      }
      const int64_t rest = length % kMerged;
      fold_columns(values, length / kMerged, kMerged * width, merged);
      fold_columns(values + (length - rest) * width, 1, rest * width, merged + kMerged * width);
      Folder<T, F>::fold_columns(merged, kMerged + rest, width, out);
    }
  }
};

}  // namespace gs::GS_TARGET
