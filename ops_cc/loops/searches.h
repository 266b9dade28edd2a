// The two passes of a shared search (see _compiler/schedule/searches.py).
//
// Both run the tiles of pairs.h, on rows that they choose themselves. The extremes that go from one
// to the other are a matrix, with a row for each chunk. Its columns are the points of one side, and
// then those of the other, and then a vector to spare. A NaN there stands for an extreme that is
// not known.
#pragma once

#include "loops/pairs.h"

namespace gs::GS_TARGET {

// An axis, cut into chunks of one length but for the last.
struct Chunks {
  static constexpr int kMost = 32, kUnit = 8;

  explicit Chunks(int64_t size)
      : size(size),
        length(round_up(ceil_div(size > 0 ? size : 1, kMost), kUnit)),
        count(ceil_div(size, length)) {}

  Span operator[](int64_t i) const { return {i * length, lesser(size, (i + 1) * length)}; }

  int64_t size, length, count;
};

// A tile whose rows lie anywhere. Any that it has to spare repeat the last, as its columns do.
template <class T, int kColumns>
struct GatheredTile : Tile<T, kColumns> {
  struct Rows {
    Integers<T> rows;
    int count;
  };

  const Integers<T>* rows;

  GS_INLINE Rows vector(int v) const { return {rows[v], kLanes<T>}; }
};

// The first pass. Each lane goes down a chunk of rows of its own, so the lanes of a column's
// accumulator are its extremes over several chunks, and need no fold.
template <class T, class F, int kColumns>
class ChunkExtremes {
  using V = Vec<T>;

 public:
  explicit ChunkExtremes(int64_t packed)
      : packed_(packed),
        block_vectors_(round_up(lesser((128 << 10) / (packed * sizeof(V) + 1) + 1, kMostVectors),
                                Chunks::kUnit)),
        panel_(block_vectors_ * packed) {}

  // It does one of so many parts of the work.
  template <class Pack, class Step>
  GS_INLINE void run(Chunks rows, Chunks columns, int64_t part, int64_t parts, T* extremes,
                     int64_t stride, InterruptPoll& poll, Pack pack, Step step) {
    const int64_t units = ceil_div(rows.count, kLanes<T>) * columns.count;
    for (int64_t unit = units * part / parts, end = units * (part + 1) / parts; unit < end;) {
      const int64_t first_lane = unit / columns.count * kLanes<T>, first = unit % columns.count;
      const int64_t last = lesser(columns.count, first + end - unit);
      for (int64_t top = 0; top < rows.length; top += block_vectors_) {
        const int vectors = lesser(block_vectors_, rows.length - top);
        const int64_t row = first_lane * rows.length + top;
        for (int v = 0; v < vectors; ++v) {
          const Run<T> places{row + v, rows.length, kLanes<T>};
          rows_[v] = int_lanes<integer::Minimum, T>(places, rows.size - 1);
          pack(rows_[v], of_vector(panel_, packed_, v));
        }
        for (int64_t chunk = first; chunk < last; ++chunk) {
          T* const of_columns = extremes + first_lane * stride + rows.size;
          accumulate_tiles(vectors, columns[chunk], of_columns, stride, /*merges=*/top > 0, poll,
                           step);
          write_lanes(accumulators_, vectors, [&](int lane, int v, V values, int count) {
            const int64_t at = row + lane * rows.length + v, present = rows.size - at;
            if (present > 0) values.store(extremes + chunk * stride + at, lesser(count, present));
          });
        }
      }
      unit += last - first;
    }
  }

 private:
  static constexpr int kMostVectors = 64;

  struct Accumulators : GatheredTile<T, kColumns> {
    V of_rows[kTileVectors], of_columns[kColumns];
    // The sum of all values, which tells of a NaN for less than it takes an extreme to keep one.
    V probe, term;

    GS_INLINE void offer(int c, int v, V value) {
      of_rows[v] = Quick<F>::value(of_rows[v], value);
      of_columns[c] = Quick<F>::value(of_columns[c], value);
      term = v == 0 ? value : term + value;
      if (v == kTileVectors - 1) probe = probe + term;
    }
  };

  // Calls write(lane, first vector, that lane of several vectors, their count).
  template <class Write>
  static GS_INLINE void write_lanes(const V* vectors, int count, Write write) {
    for (int first = 0; first < count; first += kLanes<T>) {
      V square[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) square[i] = vectors[lesser(first + i, count - 1)];
      transpose(square);
      for (int i = 0; i < kLanes<T>; ++i)
        write(i, first, square[i], lanes_within<T>(count - first, 0));
    }
  }

  // Leaves the rows' extremes in `accumulators_`, and writes those of the columns.
  template <class Step>
  __attribute__((noinline)) void accumulate_tiles(int vectors, Span columns, T* extremes,
                                                  int64_t stride, bool merges, InterruptPoll& poll,
                                                  const Step step) {
    const int64_t panel_size = packed_ * kTileVectors;
    for (int v = 0; v < vectors; ++v) accumulators_[v] = identity<T, F>();
    Accumulators tile{};
    tile.column_end = columns.end;
    // A lane that has met a NaN knows no extreme.
    const auto known = [&](V extremes) __attribute__((always_inline)) {
      return select(tile.probe == tile.probe, extremes, tile.probe);
    };
    for (int64_t left = columns.begin; left < columns.end; left += kMostVectors) {
      V found[kMostVectors];
      const int count = lesser(kMostVectors, columns.end - left);
      for (int i = 0; i < count; i += kColumns) {
        poll.tick();
        tile.first_column = left + i, tile.panel = panel_, tile.rows = rows_;
        GS_EACH(c, kColumns) tile.of_columns[c] = identity<T, F>();
        for (V* held = accumulators_; held < accumulators_ + vectors; held += kTileVectors) {
          GS_EACH(v, kTileVectors) tile.of_rows[v] = held[v];
          step(tile);
          GS_EACH(v, kTileVectors) held[v] = tile.of_rows[v];
          tile.panel += panel_size, tile.rows += kTileVectors;
        }
        GS_EACH(c, kColumns) found[i + c] = known(tile.of_columns[c]);
      }
      write_lanes(found, count, [&](int lane, int i, V values, int count) {
        T* const to = extremes + lane * stride + left + i;
        (merges ? F::value(values, V::load(to, count)) : values).store(to, count);
      });
    }
    for (int v = 0; v < vectors; ++v) accumulators_[v] = known(accumulators_[v]);
  }

  const int64_t packed_, block_vectors_;
  Array<V> panel_;
  Integers<T> rows_[kMostVectors];
  V accumulators_[kMostVectors];
};

// The second pass. Each chunk of columns meets just the rows that may have one of their best there.
template <class T, int k, bool kLargest, int kColumns>
class Shortlists {
  using V = Vec<T>;
  using Best = Selection<V, k, kLargest>;

 public:
  explicit Shortlists(int64_t packed) : packed_(packed), panel_(kTileVectors * packed) {}

  template <class Pack, class Step, class Finish>
  GS_INLINE void run(Span rows, Chunks columns, const T* extremes, int64_t stride,
                     InterruptPoll& poll, Pack pack, Step step, Finish finish) {
    for (int64_t top = rows.begin; top < rows.end; top += kBlockRows) {
      const int size = lesser(kBlockRows, rows.end - top);
      start(extremes + top, stride, columns.count, size);
      for (int64_t chunk = 0; chunk < columns.count; ++chunk) {
        const int count = shortlist(extremes + chunk * stride + top, size, chunk == 0);
        for (int i = 0; i < count; i += kTileVectors * kLanes<T>) {
          visit(top, listed_ + i, columns[chunk], poll, pack, step);
        }
      }
      for (int i = 0; i < size; i += kLanes<T>) {
        finish(top + i, lanes_within<T>(size - i, 0), &rows_[i / kLanes<T>].best);
      }
    }
  }

 private:
  static constexpr int kBlockRows = 1024, kMostNotes = 64;

  // What is known of a vector of rows.
  struct Row {
    // The key that at least k candidates reach.
    V bar;
    Best best;
  };

  struct Note {
    V value;
    int64_t column;
  };

  // Few columns pass the bar in any lane, and which do cannot be foreseen. So each is noted without
  // a branch, and overwritten by the next unless it passed.
  struct Offers : GatheredTile<T, kColumns> {
    V bars[kTileVectors];
    Note* next[kTileVectors];

    GS_INLINE void offer(int c, int v, V value) {
      next[v]->value = value, next[v]->column = this->first_column + c;
      next[v] += any(!(key_of(value) > bars[v]));
    }
  };

  // The least is the best.
  static GS_INLINE V key_of(V value) { return kLargest ? -value : value; }

  // A row starts with the worst of values. If it is to end with one, its bar lets in all of the
  // first chunk, whose first k columns take the places whatever their values.
  void start(const T* extremes, int64_t stride, int64_t chunks, int size) {
    for (int i = 0; i < size; i += kLanes<T>) {
      V least[k];
      GS_EACH(rank, k) least[rank] = GS_INFINITY;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        // A NaN becomes infinite.
        V key = at_most(V(GS_INFINITY), key_of(V::load(extremes + chunk * stride + i)));
        GS_EACH(rank, k) {
          const V held = least[rank];
          least[rank] = at_most(held, key), key = at_least(held, key);
        }
      }
      Row& row = rows_[i / kLanes<T>] = {least[k - 1], {}};
      for (V& value : row.best.values) value = key_of(GS_INFINITY);
    }
  }

  // Lists the rows that this chunk may improve on, and repeats the last to fill a tile.
  int shortlist(const T* extremes, int size, bool is_first) {
    int count = 0;
    for (int first = 0; first < size; first += 64) {
      uint64_t wanted = 0;
      const int present = lesser(64, size - first);
      for (int i = 0; i < present; i += kLanes<T>) {
        const Row& row = rows_[(first + i) / unsigned{kLanes<T>}];
        const V key = key_of(V::load(extremes + first + i));
        Mask<T> lanes = !(key > row.bar);
        if (!is_first) lanes = lanes && !(key >= key_of(row.best.values[k - 1]));
        wanted |= uint64_t{lane_bits(lanes)} << i;
      }
      wanted &= ~uint64_t{0} >> (64 - present);
      for (; wanted; wanted &= wanted - 1) listed_[count++] = first + __builtin_ctzll(wanted);
    }
    for (int i = 0; count > 0 && i < kTileVectors * kLanes<T>; ++i)
      listed_[count + i] = listed_[count - 1];
    return count;
  }

  // Between the lanes of a tile and those of the block.
  static GS_INLINE void copy_lane(const Row& from, int source, Row& to, int target) {
    to.bar.lanes[target] = from.bar.lanes[source];
    GS_EACH(rank, k) {
      to.best.values[rank].lanes[target] = from.best.values[rank].lanes[source];
      to.best.places[rank].lanes[target] = from.best.places[rank].lanes[source];
    }
  }

  template <class Pack, class Step>
  __attribute__((noinline)) void visit(int64_t top, const unsigned* listed, Span columns,
                                       InterruptPoll& poll, const Pack pack, const Step step) {
    constexpr unsigned kWidth = kLanes<T>;
    Integers<T> rows[kTileVectors];
    Row held[kTileVectors];
    for (unsigned i = 0; i < kTileVectors * kWidth; ++i) {
      copy_lane(rows_[listed[i] / kWidth], listed[i] % kWidth, held[i / kWidth], i % kWidth);
    }
    for (int v = 0; v < kTileVectors; ++v) {
      rows[v] = from_lanes<Integers<T>, T>(GS_LANE(i) { return top + listed[v * kWidth + i]; });
      pack(rows[v], of_vector(panel_, packed_, v));
    }
    Offers tile{{{columns.begin, columns.end, panel_}, rows}};
    while (tile.first_column < columns.end) {
      poll.tick();
      Note notes[kTileVectors][kMostNotes];
      GS_EACH(v, kTileVectors) tile.bars[v] = held[v].bar, tile.next[v] = notes[v];
      const int64_t end = lesser(columns.end, tile.first_column + kMostNotes);
      for (; tile.first_column < end; tile.first_column += kColumns) step(tile);
      GS_EACH(v, kTileVectors) {
        for (const Note* note = notes[v]; note < tile.next[v] && note->column < end; ++note) {
          held[v].best.insert(note->value, note->column);
        }
      }
    }
    for (unsigned i = 0; i < kTileVectors * kWidth; ++i) {
      copy_lane(held[i / kWidth], i % kWidth, rows_[listed[i] / kWidth], listed[i] % kWidth);
    }
  }

  const int64_t packed_;
  Array<V> panel_;
  Row rows_[kBlockRows / kLanes<T>];
  unsigned listed_[kBlockRows + kTileVectors * kLanes<T>];
};

}  // namespace gs::GS_TARGET
