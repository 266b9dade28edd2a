// The linear maps of Winograd's method. Each is written for one axis, and applied along both.
#pragma once

#include "cpu/isa/unrolling.h"
#include "cpu/kernels.h"

namespace gs::GS_TARGET {

struct FromImage {
  static constexpr int kIn = 4, kOut = 4;

  template <class V>
  static GS_INLINE void apply(const V* x, V* y) {
    y[0] = x[0] - x[2], y[1] = x[1] + x[2], y[2] = x[2] - x[1], y[3] = x[1] - x[3];
  }
};

struct FromFilter {
  static constexpr int kIn = 3, kOut = 4;

  template <class V>
  static GS_INLINE void apply(const V* x, V* y) {
    const V ends = x[0] + x[2];
    y[0] = x[0], y[1] = (ends + x[1]) * 0.5, y[2] = (ends - x[1]) * 0.5, y[3] = x[2];
  }
};

struct ToOutput {
  static constexpr int kIn = 4, kOut = 2;

  template <class V>
  static GS_INLINE void apply(const V* x, V* y) {
    y[0] = x[0] + x[1] + x[2], y[1] = x[1] - x[2] - x[3];
  }
};

// The adjoint of ToOutput.
struct FromOutput {
  static constexpr int kIn = 2, kOut = 4;

  template <class V>
  static GS_INLINE void apply(const V* x, V* y) {
    y[0] = x[0], y[1] = x[0] + x[1], y[2] = x[0] - x[1], y[3] = -x[1];
  }
};

// The adjoint of FromFilter.
struct ToFilter {
  static constexpr int kIn = 4, kOut = 3;

  template <class V>
  static GS_INLINE void apply(const V* x, V* y) {
    const V middle = (x[1] + x[2]) * 0.5;
    y[0] = x[0] + middle, y[1] = (x[1] - x[2]) * 0.5, y[2] = middle + x[3];
  }
};

// Some lanes of the first square, which needs no tests if it is whole. What it gives is finite
// unless `map_squares` is to fail.
template <class T, class Map, bool kIsWhole>
GS_INLINE Vec<T> map_square(const cpu::SquareMapping<T>& job, int64_t at, int lanes, bool is_last) {
  using V = Vec<T>;
  const auto has = [&](const auto& squares, int i, int j) {
    return kIsWhole || (i < squares.rows && (!is_last || j < squares.last_columns));
  };
  const auto load = [&](const T* from) { return kIsWhole ? V::load(from) : V::load(from, lanes); };
  V columns[Map::kOut][Map::kIn], total = 0, least = GS_INFINITY, most = 0;
  GS_UNROLLED(i, Map::kIn) {
    V row[Map::kIn], mapped[Map::kOut];
    const T* from = job.from.first + at + i * job.from.row_stride;
    GS_UNROLLED(j, Map::kIn) {
      row[j] = has(job.from, i, j) ? load(from + j * job.from.column_stride) : V(0);
      least = at_most(abs(row[j]), least), most = at_least(abs(row[j]), most);
    }
    Map::apply(row, mapped);
    GS_UNROLLED(j, Map::kOut) columns[j][i] = mapped[j];
  }
  GS_UNROLLED(j, Map::kOut) {
    V mapped[Map::kOut];
    Map::apply(columns[j], mapped);
    GS_UNROLLED(i, Map::kOut) {
      // A NaN or an infinity goes on through the products, and shows in the maps that come last.
      if constexpr (Map::kOut < Map::kIn) total = total + mapped[i];
      if (!has(job.to, i, j)) continue;
      T* to = job.to.first + at + i * job.to.row_stride + j * job.to.column_stride;
      V value = mapped[i];
      if (!kIsWhole && job.mode == job.kAdds) value = value + load(to);
      if (!kIsWhole && job.mode == job.kWritesFinite)
        value = select(value - value == 0, value, load(to));
      kIsWhole ? value.store(to) : value.store(to, lanes);
    }
  }
  if constexpr (kSame<Map, FromFilter>) return select(least == 0 && most != 0, V(GS_NAN), V(0));
  return total;
}

template <class T, class Map>
bool map_squares(const cpu::SquareMapping<T>& given) {
  cpu::SquareMapping<T> job = given;
  const bool has_all_rows = job.from.rows >= Map::kIn && job.to.rows >= Map::kOut;
  const bool ends_whole = job.from.last_columns >= Map::kIn && job.to.last_columns >= Map::kOut;
  Vec<T> total = 0;
  for (int64_t left = job.count; left > 0; --left) {
    int64_t at = 0;
    if (job.mode == job.kWrites && has_all_rows && (left > 1 || ends_whole)) {
      // A ragged last vector is moved back until it is whole.
      for (const int64_t last = job.elements - kLanes<T>; last >= 0 && at < job.elements;
           at += kLanes<T>)
        total = total + map_square<T, Map, true>(job, at < last ? at : last, kLanes<T>, false);
    }
    for (; at < job.elements; at += kLanes<T>) {
      const int lanes = job.elements - at < kLanes<T> ? job.elements - at : kLanes<T>;
      total = total + map_square<T, Map, false>(job, at, lanes, left == 1);
    }
    job.from.first += job.from.step, job.to.first += job.to.step;
  }
  return !any(total - total != 0);
}

}  // namespace gs::GS_TARGET
