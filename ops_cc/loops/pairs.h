// The loops around the tiles of a nest over pairs (see _compiler/schedule/tiling.py).
//
// A block of rows is packed, and then meets the columns, a block at a time. Inside those, a few
// columns go down all the rows. Every result is accumulated in whole vectors: a row's in its own
// lane, and a column's in all lanes, which are folded at the foot of the block.
#pragma once

#include <new>

#include "core/rounding.h"
#include "loops/cpu.h"

#define GS_EACH(index, count) _Pragma("GCC unroll 6") for (int index = 0; index < (count); ++index)
#define GS_EACH_ROLLED(index, count) \
  _Pragma("GCC unroll 1") for (int index = 0; index < (count); ++index)

namespace gs::GS_TARGET {

inline constexpr int kTileVectors = 2;

template <class F, class T>
GS_INLINE void fold_into(T* to, int64_t at, Vec<T> value, bool adds) {
  to[at] = adds ? F::value(to[at], value.lanes[0]) : value.lanes[0];
}

// Folds the lanes whose numbers differ in this bit. Those with it clear come from a, the rest from
// b.
template <class F, int kBit, class T, int... kLane>
GS_INLINE Vec<T> fold_halves(Vec<T> a, Vec<T> b) {
  if constexpr (sizeof...(kLane) < kLanes<T>) {
    return fold_halves<F, kBit, T, kLane..., sizeof...(kLane)>(a, b);
  } else {
    const Vec<T> own = shuffle<(kLane & kBit ? kLanes<T> + kLane : kLane)...>(a, b);
    const Vec<T> other = shuffle<(kLane & kBit ? kLanes<T> + kLane : kLane)...>(b, a);
    return F::value(own, shuffle<(kLane ^ kBit)...>(other, other));
  }
}

// Lane i of the result is the fold of the lanes of vectors[i].
template <class F, int kCount, class T>
GS_INLINE Vec<T> fold_each(const Vec<T>* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return fold_halves<F, kCount / 2>(fold_each<F, kCount / 2>(vectors),
                                      fold_each<F, kCount / 2>(vectors + kCount / 2));
  }
}

// F, except that an extreme may overlook a NaN.
template <class F>
struct Quick {
  template <class V>
  static GS_INLINE V value(V a, V b) {
    return kSame<F, Add> ? a + b : kSame<F, Maximum> ? at_least(a, b) : at_most(a, b);
  }
};

// Aligned by hand, which is several times faster than the allocator's own way.
template <class Element>
class Array {
 public:
  explicit Array(int64_t size) : memory_(operator new(size * sizeof(Element) + kAlignment)) {}
  Array(const Array&) = delete;
  ~Array() { operator delete(memory_); }

  GS_INLINE operator Element*() const {
    return reinterpret_cast<Element*>((reinterpret_cast<uintptr_t>(memory_) | (kAlignment - 1)) +
                                      1);
  }

 private:
  static constexpr uintptr_t kAlignment = 64;
  void* memory_;
};

// Every kStride-th element.
template <class Element, int kStride>
struct Spaced {
  Element* first;

  GS_INLINE Element& operator[](int64_t i) const { return first[i * kStride]; }
};

// The slots of one vector of rows, in an array that has those of a tile's vectors side by side.
template <class Element>
GS_INLINE Spaced<Element, kTileVectors> of_vector(const Array<Element>& all, int64_t slots,
                                                  int64_t v) {
  return {all + v / kTileVectors * kTileVectors * slots + v % kTileVectors};
}

struct Span {
  int64_t begin, end;

  GS_INLINE int64_t size() const { return end - begin; }
};

// What the tiles of a block keep for its wide sums (see wide_sums.h).
template <class T>
struct KeptBlock {
  static constexpr int kRows = 256, kColumns = 128;
  // The padding spreads a row's values over the sets of the cache.
  static constexpr int kColumnStride = kRows + 64 / sizeof(T);
  static constexpr int kSlotStride = kColumns * kColumnStride;

  Span rows, columns;
  T* values;

  // These count from the corner of the block.
  GS_INLINE T* at(int64_t row, int64_t column) const {
    return values + column * kColumnStride + row;
  }
};

template <class T, class F>
GS_INLINE Vec<T> identity() {
  return T(kSame<F, Add> ? 0 : kSame<F, Maximum> ? -GS_INFINITY : GS_INFINITY);
}

// A value for each pair of a tile.
template <class T, int kColumns>
struct PerPair {
  Vec<T> values[kColumns][kTileVectors];

  GS_INLINE Vec<T>* operator[](int column) { return values[column]; }
  GS_INLINE void operator+=(PerPair& other) {
    GS_EACH(c, kColumns) GS_EACH(v, kTileVectors) values[c][v] = values[c][v] + other[c][v];
  }
};

// A value of a vector of rows goes into one slot of the panel. Integers take two.
template <class T>
using Panel = Spaced<Vec<T>, kTileVectors>;

template <class T>
GS_INLINE void pack_into(Panel<T> panel, int64_t slot, Vec<T> values) {
  panel[slot] = values;
}

template <class T>
GS_INLINE void pack_into(Panel<T> panel, int64_t slot, Mask<T> truths) {
  panel[slot] = kept(truths, Vec<T>(1));
}

template <class T>
GS_INLINE void pack_into(Panel<T> panel, int64_t slot, Integers<T> values) {
  using Lanes = typename Vec<T>::Lanes;
  panel[slot] = (Lanes)values.low, panel[slot + 1] = (Lanes)values.high;
}

// What the code for any tile reads.
template <class T, int kColumnCount>
struct Tile {
  static constexpr int kColumns = kColumnCount;

  int64_t first_column, column_end;
  const Vec<T>* panel;

  GS_INLINE int64_t column(int c) const { return lesser(first_column + c, column_end - 1); }
  GS_INLINE void unpack(int v, int64_t slot, Vec<T>& to) const {
    to = panel[slot * kTileVectors + v];
  }
  GS_INLINE void unpack(int v, int64_t slot, Mask<T>& to) const {
    to = panel[slot * kTileVectors + v] != 0;
  }
  GS_INLINE void unpack(int v, int64_t slot, Integers<T>& to) const {
    const Vec<T>* const parts = panel + slot * kTileVectors + v;
    to = {(Part)parts[0].lanes, (Part)parts[kTileVectors].lanes};
  }
  static GS_INLINE PerPair<T, kColumns> zeros() { return {}; }
};

// At the edges, a tile repeats the last column and the last vector. Those pairs are dead.
template <class T, class F, int kColumns, class Row>
struct PairTile : Tile<T, kColumns> {
  using V = Vec<T>;
  using Tile<T, kColumns>::first_column, Tile<T, kColumns>::column_end;

  struct Rows {
    int64_t first;
    int count;
  };

  int64_t first_row, row_end;
  const Mask<T>* live_rows;
  Row* row_accumulators;
  V* column_accumulators;
  // The sums of all that `watched` has seen, which are NaN if any of it was.
  V probes[kTileVectors];
  // The tile's corner in a KeptBlock.
  T* kept_values;

  GS_INLINE Rows vector(int v) const {
    const int64_t first =
        first_row + v * kLanes<T> < row_end ? first_row + v * kLanes<T> : first_row;
    return {first, static_cast<int>(lesser(kLanes<T>, row_end - first))};
  }

  GS_INLINE Row& rows(int v, int64_t slot) const {
    return row_accumulators[slot * kTileVectors + v];
  }
  GS_INLINE V& columns(int c, int64_t slot) const {
    return column_accumulators[slot * kColumns + c];
  }

  // The value, or the identity for a dead pair. An extreme does not mind a repeated column.
  GS_INLINE V live(int c, int v, V value) const {
    if constexpr (kSame<F, Add>) {
      const Mask<T> column = Mask<T>::first(first_column + c < column_end ? kLanes<T> : 0);
      return kept(live_rows[v] && column, value);
    } else {
      return select(live_rows[v], value, identity<T, F>());
    }
  }

  // What a quick pass does in place of that. One for extremes meets no dead rows.
  GS_INLINE V watched(int c, int v, V value) {
    if constexpr (kSame<F, Add>) return live(c, v, value);
    probes[v] = probes[v] + value;
    return value;
  }

  GS_INLINE void keep(int c, int v, int slot, V value) {
    using Block = KeptBlock<T>;
    value.store(kept_values + slot * Block::kSlotStride + c * Block::kColumnStride + v * kLanes<T>);
    probes[v] = probes[v] + value;
  }

  GS_INLINE void offer(int c, int v, V value) const {
    if (first_column + c < column_end) rows(v, 0).offer(value, first_column + c);
  }
};

// Accumulators are combined by F. A row may hold a Selection in place of those.
template <class T, class F, int kColumns, class Row = Vec<T>>
class Pairs {
  using V = Vec<T>;
  static constexpr int kTileRows = kTileVectors * kLanes<T>;
  static constexpr bool kSelects = !kSame<Row, V>, kSums = kSame<F, Add> && !kSelects;

 public:
  // The numbers of slots: in the panel, of a row, of a column, and kept for each pair.
  Pairs(int64_t packed, int64_t per_row, int64_t per_column, int64_t per_pair)
      : packed_(packed),
        per_row_(per_row),
        per_column_(per_column),
        per_pair_(per_pair),
        group_size_(round_up(per_column * kColumns, kLanes<T>)),
        block_vectors_(block_vectors()),
        panel_(block_vectors_ * packed),
        live_rows_(block_vectors_),
        rows_(block_vectors_ * per_row),
        earlier_rows_(kSelects ? 0 : block_vectors_ * per_row),
        group_(group_size_),
        columns_(group_size_ * (kDepth / kColumns)),
        kept_(per_pair * KeptBlock<T>::kSlotStride) {}

  // `quick` may be null. If it meets a NaN, `exact` takes the same pairs again.
  template <class Pack, class QuickStep, class Step, class FinishRows, class FinishColumn,
            class... WideSums>
  GS_INLINE void run(Span rows, Span columns, InterruptPoll& poll, Pack pack, QuickStep quick,
                     Step exact, FinishRows finish_rows, FinishColumn finish_column,
                     WideSums&... wide) {
    constexpr bool kHasQuick = !kSame<QuickStep, decltype(nullptr)>;
    constexpr int kWidth = sizeof...(wide) > 0 ? KeptBlock<T>::kColumns : kDepth;
    // With no rows, one empty block gives the columns their results.
    int64_t top = rows.begin;
    do {
      int64_t size = lesser(rows.end - top, block_vectors_ * kLanes<T>);
      if (kHasQuick && !kSums && size > kTileRows) size -= size % kTileRows;
      const Span block{top, top + size};
      const int64_t vectors = round_up(size, kTileRows) / kLanes<T>;
      pack_rows(block, vectors, pack);
      clear_rows(vectors);
      (wide.begin(block), ...);
      for (int64_t left = columns.begin; left < columns.end; left += kWidth) {
        const Span some{left, lesser(columns.end, left + kWidth)};
        if (left > columns.begin) set_rows_aside(vectors, left == columns.begin + kWidth);
        bool is_done = false;
        if constexpr (kHasQuick) {
          is_done = (kSums || size % kTileRows == 0) &&
                    accumulate_tiles<Quick<F>>(block, some, poll, quick) &&
                    !has_nan(rows_, vectors * per_row_);
          if (!is_done) clear_rows(vectors);
        }
        if (!is_done) accumulate_tiles<F>(block, some, poll, exact);
        for (int64_t c = 0; per_column_ > 0 && c < some.end - left; ++c) {
          const T* accumulators = columns_ + c / kColumns * group_size_ + c % kColumns;
          finish_column(left + c, top > rows.begin, Spaced<const T, kColumns>{accumulators});
        }
        (wide.take({block, some, kept_}, top > rows.begin, poll), ...);
      }
      (wide.finish(block), ...);
      if (columns.size() > kWidth) take_rows_back(vectors);
      for (int64_t v = 0, row = top; row < block.end; ++v, row += kLanes<T>) {
        finish_rows(row, lesser(kLanes<T>, block.end - row), of_vector(rows_, per_row_, v));
      }
      top = block.end;
    } while (top < rows.end);
  }

 private:
  // A block stays in the first cache. If columns have accumulators, the cost of folding those would
  // outweigh that, and the second will do.
  int64_t block_vectors() const {
    if (per_pair_ > 0) return KeptBlock<T>::kRows / kLanes<T>;
    const int64_t bytes = per_column_ > 0 ? 192 << 10 : 16 << 10;
    const int64_t fitting = bytes / (packed_ * sizeof(V) + per_row_ * sizeof(Row) + 1);
    return round_up(lesser(fitting + 1, 64), kTileVectors);
  }

  template <class Pack>
  GS_INLINE void pack_rows(Span block, int64_t vectors, Pack pack) {
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t row = block.begin + v * kLanes<T>;
      const int64_t first = row < block.end ? row : row - kLanes<T>;
      const int count = lesser(kLanes<T>, block.end - first);
      live_rows_[v] = Mask<T>::first(first == row ? count : 0);
      pack(first, count, of_vector(panel_, packed_, v));
    }
  }

  void clear_rows(int64_t vectors) {
    for (int64_t i = 0; i < vectors * per_row_; ++i) {
      if constexpr (kSelects) {
        rows_[i] = Row();
      } else {
        rows_[i] = identity<T, F>();
      }
    }
  }

  void set_rows_aside(int64_t vectors, bool is_first) {
    if constexpr (!kSelects) {
      for (int64_t i = 0; i < vectors * per_row_; ++i) {
        LongSum<V>& earlier = earlier_rows_[i];
        if (is_first) {
          earlier = {rows_[i], V(0)};
        } else if (kSums) {
          earlier.take(rows_[i]);
        } else {
          earlier.high = F::value(earlier.high, rows_[i]);
        }
        rows_[i] = identity<T, F>();
      }
    }
  }

  void take_rows_back(int64_t vectors) {
    if constexpr (!kSelects) {
      set_rows_aside(vectors, false);
      for (int64_t i = 0; i < vectors * per_row_; ++i) rows_[i] = earlier_rows_[i].high;
    }
  }

  static bool has_nan(const V* values, int64_t count) {
    Mask<T> found = Mask<T>::first(0);
    for (int64_t i = 0; i < count; ++i) found = found || values[i] != values[i];
    return any(found);
  }

  // Whether it has seen no NaN, outside the accumulators of the rows.
  template <class Combine, class Step>
  __attribute__((noinline)) bool accumulate_tiles(Span rows, Span columns, InterruptPoll& poll,
                                                  const Step step) {
    const int64_t panel_size = packed_ * kTileVectors, rows_size = per_row_ * kTileVectors;
    PairTile<T, F, kColumns, Row> tile{{0, columns.end}, 0, rows.end, nullptr, nullptr, group_, {}};
    T* folded = columns_;
    for (tile.first_column = columns.begin; tile.first_column < columns.end;
         tile.first_column += kColumns) {
      poll.tick();
      for (int64_t i = 0; i < group_size_; ++i) group_[i] = identity<T, F>();
      tile.panel = panel_, tile.live_rows = live_rows_, tile.row_accumulators = rows_;
      tile.kept_values =
          KeptBlock<T>{rows, columns, kept_}.at(0, tile.first_column - columns.begin);
      for (tile.first_row = rows.begin; tile.first_row < rows.end; tile.first_row += kTileRows) {
        step(tile);
        tile.panel += panel_size, tile.live_rows += kTileVectors,
            tile.row_accumulators += rows_size;
        tile.kept_values += kTileRows;
      }
      for (int64_t i = 0; i < group_size_; i += kLanes<T>, folded += kLanes<T>) {
        const V totals = fold_each<Combine, kLanes<T>>(group_ + i);
        totals.store(folded);
        tile.probes[0] = select(totals == totals, tile.probes[0], totals);
      }
    }
    return !has_nan(tile.probes, kTileVectors);
  }

  const int64_t packed_, per_row_, per_column_, per_pair_, group_size_, block_vectors_;
  Array<V> panel_;
  Array<Mask<T>> live_rows_;
  // Over the block of columns at hand, and over those before it.
  Array<Row> rows_;
  Array<LongSum<V>> earlier_rows_;
  // The accumulators of a tile's columns, and their folds for a block of columns.
  Array<V> group_;
  Array<T> columns_, kept_;
};

}  // namespace gs::GS_TARGET
