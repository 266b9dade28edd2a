// Cuts the right factor of a product into panels of columns, and multiplies matrices so small that
// they lie in cache.
#pragma once

#include "cpu/blocks.h"
#include "cpu/device.h"

namespace gs::cpu {

// Calls visit(first, size) on parts of nearly equal sizes: a small tile at the end would be slow.
template <class Visit>
void for_even_parts(int64_t count, int64_t parts, const Visit& visit) {
  const int64_t size = count / parts, larger = count % parts;
  for (int64_t i = 0; i < parts; ++i) visit(i * size + std::min(i, larger), size + (i < larger));
}

// Calls visit(its first column, its columns, its vectors) for each panel.
template <class T, class Visit>
void for_panels(const Kernels<T>& kernels, int64_t columns, const Visit& visit) {
  const int64_t lanes = kernels.lanes, vectors = ceil_div(columns, lanes);
  if (vectors <= kernels.max_tile_vectors) return visit(0, columns, vectors);
  const int64_t spare = kernels.max_tile_vectors - kernels.tile_vectors;
  const int64_t panels = ceil_div(vectors - spare, kernels.tile_vectors);
  for_even_parts(vectors, panels, [&](int64_t first, int64_t size) {
    visit(first * lanes, std::min(size * lanes, columns - first * lanes), size);
  });
}

template <class T>
struct Strided {
  const T* values;
  int64_t row_stride, column_stride;

  Strided transposed() const { return {values, column_stride, row_stride}; }
};

// A right factor. Its rows lie end to end, in each panel if it is packed and otherwise in all of
// it.
template <class T>
struct RightFactor {
  const T* values;
  int64_t rows, columns;
  bool is_packed = false;
};

// Owns packed factors, which all threads may read.
template <class T>
class Packer {
 public:
  explicit Packer(const Kernels<T>& kernels) : kernels_(kernels) {}

  RightFactor<T> pack(Strided<T> b, int64_t rows, int64_t columns) {
    const int64_t size = rows * round_up(columns, kernels_.lanes);
    T* out =
        static_cast<T*>(memory_.emplace_back(allocate_aligned(size * sizeof(T))).get());
    for_panels(kernels_, columns, [&](int64_t first, int64_t count, int64_t vectors) {
      if (count == 0) return;
      kernels_.pack_panel(b.values + first * b.column_stride, rows, b.row_stride, count,
                          b.column_stride, vectors * kernels_.lanes, out + first * rows);
    });
    return {out, rows, columns, true};
  }

 private:
  const Kernels<T>& kernels_;
  std::vector<std::shared_ptr<void>> memory_;
};

// c = a b + base, where `base` is null, c itself or a bias.
template <class T>
void multiply_in_cache(const Kernels<T>& kernels, Strided<T> a, int64_t rows, RightFactor<T> b,
                       T* c, const T* base) {
  if (rows == 0 || b.columns == 0) return;
  Tile<T> tile;
  tile.depth = b.rows;
  tile.a_row_stride = a.row_stride;
  tile.a_depth_stride = a.column_stride;
  tile.c_stride = b.columns;
  tile.base_stride = base == c ? b.columns : 0;
  for_panels(kernels, b.columns, [&](int64_t column, int64_t columns, int64_t vectors) {
    tile.b = b.values + column * (b.is_packed ? b.rows : 1);
    tile.b_stride = b.is_packed ? vectors * kernels.lanes : b.columns;
    tile.last_lanes = columns - (vectors - 1) * kernels.lanes;
    const int64_t tiles =
        vectors > kernels.tile_vectors ? ceil_div(rows, kWideTileRows) : ceil_div(rows, kTileRows);
    for_even_parts(rows, tiles, [&](int64_t row, int64_t count) {
      tile.a = a.values + row * a.row_stride;
      tile.c = c + row * b.columns + column;
      tile.base = base ? base + row * tile.base_stride + column : nullptr;
      kernels.tiles[count - 1][vectors - 1](tile);
    });
  });
}

// total += values, or total = values.
template <class T>
void add_into(const Kernels<T>& kernels, const T* values, int64_t count, T* total, bool adds) {
  const Stream<T> terms[] = {{values, false, 0}, {total, false, 0}};
  apply(kernels, adds ? kFormula<math::Add> : kIdentity, terms, total, count);
}

}  // namespace gs::cpu
