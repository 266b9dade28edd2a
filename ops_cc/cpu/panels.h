// Cuts the right factor of a product into panels of columns, and multiplies matrices so small that
// they lie in cache.
#pragma once

#include "cpu/blocks.h"
#include "cpu/device.h"

namespace gs::cpu {

inline constexpr int64_t kMaxStripRows = 4 * kStripRows;

// Calls visit(its first column, its columns, its vectors) for each panel.
template <class T, class Visit>
void for_panels(const Kernels<T>& kernels, int64_t columns, const Visit& visit) {
  const int64_t lanes = kernels.lanes, vectors = ceil_div(columns, lanes);
  if (vectors <= kernels.max_tile_vectors) return visit(0, columns, vectors);
  const int64_t spare = kernels.max_tile_vectors - kernels.tile_vectors;
  const int64_t panels = ceil_div(vectors - spare, kernels.tile_vectors);
  for (int64_t i = 0, first = 0; i < panels; ++i) {
    const int64_t size = vectors / panels + (i < vectors % panels);
    visit(first, std::min(size * lanes, columns - first), size);
    first += size * lanes;
  }
}

// Runs tiles of nearly equal heights down so many rows: a low one at the end would be slow.
template <class T>
void multiply_panel(const Kernels<T>& kernels, Tiles<T> tiles, int64_t rows, int vectors) {
  const int64_t count =
      vectors > kernels.tile_vectors ? ceil_div(rows, kWideTileRows) : ceil_div(rows, kTileRows);
  const auto run = [&](int64_t height, int64_t alike) {
    if (alike == 0) return;
    tiles.count = alike;
    kernels.tiles[height - 1][vectors - 1](tiles);
    tiles.a += alike * height * tiles.a_row_stride;
    tiles.c += alike * height * tiles.c_stride;
    if (tiles.base) tiles.base += alike * height * tiles.base_stride;
  };
  run(rows / count + 1, rows % count);
  run(rows / count, count - rows % count);
}

template <class T>
struct Strided {
  const T* values;
  int64_t row_stride, column_stride;

  Strided transposed() const { return {values, column_stride, row_stride}; }
};

// A right factor, whose rows lie end to end in all of it or in each panel, or else whose columns
// do.
template <class T>
struct RightFactor {
  enum Layout { kByRows, kByColumns, kPacked };

  const T* values;
  int64_t rows, columns;
  Layout layout = kByRows;

  Strided<T> strided() const {
    return layout == kByColumns ? Strided<T>{values, 1, rows} : Strided<T>{values, columns, 1};
  }
};

// Owns packed factors, which all threads may read.
template <class T>
class Packer {
 public:
  explicit Packer(const Kernels<T>& kernels) : kernels_(kernels) {}

  // The factor may be read once `fill` has run for each of the `panels`.
  RightFactor<T> reserve(Strided<T> b, int64_t rows, int64_t columns) {
    const int64_t size = rows * round_up(columns, kernels_.lanes);
    T* out = static_cast<T*>(memory_.emplace_back(allocate_aligned(size * sizeof(T))).get());
    for_panels(kernels_, columns, [&](int64_t first, int64_t count, int64_t vectors) {
      const Strided<T> part{b.values + first * b.column_stride, b.row_stride, b.column_stride};
      if (count > 0) panels_.push_back({part, rows, count, vectors, out + first * rows});
    });
    elements_ += size;
    return {out, rows, columns, RightFactor<T>::kPacked};
  }

  int64_t panels() const { return panels_.size(); }
  int64_t panels_to_a_task() const { return panels() * kTaskElements / (elements_ + 1); }

  void fill(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      const auto& [from, rows, columns, vectors, to] = panels_[i];
      kernels_.pack_panel(from.values, rows, from.row_stride, columns, from.column_stride,
                          vectors * kernels_.lanes, to);
    }
  }

 private:
  struct Panel {
    Strided<T> from;
    int64_t rows, columns, vectors;
    T* to;
  };

  const Kernels<T>& kernels_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<Panel> panels_;
  int64_t elements_ = 0;
};

// c = a b + base, where `base` is null, c itself or a bias.
template <class T>
void multiply_in_cache(const Kernels<T>& kernels, Strided<T> a, int64_t rows, RightFactor<T> b,
                       T* c, const T* base) {
  if (rows == 0 || b.columns == 0) return;
  // The rows of a wide factor crowd into a few sets of the cache, or straddle its lines.
  const bool is_wide = rows > 3 * kTileRows && b.columns * sizeof(T) > 128;
  const bool packs = b.layout == b.kByColumns || (b.layout == b.kByRows && is_wide);
  const int64_t stretches = packs ? std::max<int64_t>(ceil_div(b.rows, kMaxStripRows), 1) : 1;
  const Strided<T> from = b.strided();
  alignas(kVectorBytes) T panel[kMaxStripRows * kMaxTileVectors * kVectorBytes / sizeof(T)];
  for (int64_t i = 0; i < stretches; ++i, base = c) {
    const int64_t first = b.rows * i / stretches;
    Tiles<T> tiles;
    tiles.depth = b.rows * (i + 1) / stretches - first;
    tiles.a = a.values + first * a.column_stride;
    tiles.a_row_stride = a.row_stride;
    tiles.a_depth_stride = a.column_stride;
    tiles.c_stride = b.columns;
    tiles.base_stride = base == c ? b.columns : 0;
    for_panels(kernels, b.columns, [&](int64_t column, int64_t columns, int64_t vectors) {
      const int64_t width = vectors * kernels.lanes;
      if (packs) {
        kernels.pack_panel(from.values + first * from.row_stride + column * from.column_stride,
                           tiles.depth, from.row_stride, columns, from.column_stride, width, panel);
      }
      tiles.b = packs ? panel : b.values + column * (b.layout == b.kPacked ? b.rows : 1);
      tiles.b_stride = packs || b.layout == b.kPacked ? width : b.columns;
      tiles.last_lanes = columns - (vectors - 1) * kernels.lanes;
      tiles.c = c + column;
      tiles.base = base ? base + column : nullptr;
      multiply_panel(kernels, tiles, rows, vectors);
    });
  }
}

// total += values, or total = values.
template <class T>
void add_into(const Kernels<T>& kernels, const T* values, int64_t count, T* total, bool adds) {
  const Stream<T> terms[] = {{values, false, 0}, {total, false, 0}};
  apply(kernels, adds ? kFormula<math::Add> : kIdentity, terms, total, count);
}

}  // namespace gs::cpu
