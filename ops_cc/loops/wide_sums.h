// The sums over pairs that have a long axis of their own (see
// _compiler/schedule/wide_sums.py).
//
// The tiles of pairs.h leave a few values for each pair of a block. These loops multiply them out
// as a matrix product does, with the lanes along that third axis. The sums of a few rows stay in
// registers while the columns go by, so no sum is ever folded across the lanes.
#pragma once

#include "loops/pairs.h"

namespace gs::GS_TARGET {

template <class T>
GS_INLINE void add_into(T* to, Run<T> at, Vec<T> values, bool adds) {
  store(to, at, adds ? load<Vec<T>>(to, at) + values : values);
}

// The numbers of values that a row or a column gives to each term, and of the sums that it takes.
template <int kValueCount, int kSumCount>
struct Side {
  static constexpr int kValues = kValueCount, kSums = kSumCount;
};

// `values(number, place, count, out)` and `finish(number, place, count, sums, adds)` take one
// vector along the third axis. `quick` and `exact` add a term to its sums.
template <class T, class Rows, class Columns, class RowValues, class ColumnValues, class QuickTerm,
          class ExactTerm, class FinishRow, class FinishColumn>
class WideSums {
  using V = Vec<T>;
  using Block = KeptBlock<T>;

  // Three quarters of the registers hold what belongs to the rows.
  static constexpr int kVectors = 2, kRegisters = GS_VECTOR_BYTES == 64 ? 24 : 12;
  static constexpr int kHeld = Rows::kValues + Rows::kSums;
  static constexpr int kFitting = kRegisters / kVectors / (kHeld > 0 ? kHeld : 1);
  static constexpr int kRows = kFitting > 6 ? 6 : kFitting < 2 ? 2 : kFitting;

 public:
  WideSums(T, Rows, Columns, int64_t length, RowValues row_values, ColumnValues column_values,
           QuickTerm quick, ExactTerm exact, FinishRow finish_row, FinishColumn finish_column)
      : length_(length),
        row_values_(row_values),
        column_values_(column_values),
        quick_(quick),
        exact_(exact),
        finish_row_(finish_row),
        finish_column_(finish_column),
        totals_(ceil_div(length, kLanes<T>) * Block::kRows * Rows::kSums),
        slice_(1) {}

  void begin(Span rows) {
    for (int64_t place = 0; place < length_; place += kLanes<T>) {
      for (int64_t i = 0; i < rows.size() * Rows::kSums; ++i) totals_at(place)[i] = {};
    }
  }

  // `adds` tells that the columns have the sums of earlier rows.
  void take(const Block& block, bool adds, InterruptPoll& poll) {
    int64_t place = 0;
    for (; length_ - place > kLanes<T>; place += kVectors * kLanes<T>) {
      poll.tick();
      take_slice<kVectors>(block, place, adds);
    }
    if (place < length_) take_slice<1>(block, place, adds);
  }

  void finish(Span rows) {
    for (int64_t row = 0; Rows::kSums > 0 && row < rows.size(); ++row) {
      for (int64_t place = 0; place < length_; place += kLanes<T>) {
        V sums[Rows::kSums + 1];
        GS_EACH(i, Rows::kSums) sums[i] = totals_at(place)[row * Rows::kSums + i].high;
        finish_row_(rows.begin + row, place, lanes_at(place), sums, false);
      }
    }
  }

 private:
  template <int kCount>
  using Vectors = V[kVectors][kCount];

  // A few vectors along the third axis, for all rows and columns of a block.
  struct Slice {
    Vectors<Columns::kValues> column_values[Block::kColumns];
    Vectors<Columns::kSums> column_sums[Block::kColumns];
    Vectors<Rows::kSums> row_sums[Block::kRows];
  };

  struct Term {
    const T* kept;
    const V *row_values, *column_values;
    V *row_sums, *column_sums;

    GS_INLINE V of_pair(int slot) const { return kept[slot * Block::kSlotStride]; }
  };

  GS_INLINE int lanes_at(int64_t place) const { return lesser(kLanes<T>, length_ - place); }

  GS_INLINE LongSum<V>* totals_at(int64_t place) const {
    return totals_ + place / kLanes<T> * Block::kRows * Rows::kSums;
  }

  template <int kCount>
  __attribute__((noinline)) void take_slice(const Block& block, int64_t place, bool adds) {
    Slice& slice = *slice_;
    for (int64_t c = 0; c < block.columns.size(); ++c) {
      GS_EACH(v, kCount) {
        const int64_t at = place + v * kLanes<T>;
        column_values_(block.columns.begin + c, at, lanes_at(at), slice.column_values[c][v]);
      }
    }
    if (!sum<kRows, kCount>(block, place, quick_)) sum<1, kCount>(block, place, exact_);
    GS_EACH(v, kCount) {
      const int64_t at = place + v * kLanes<T>;
      LongSum<V>* total = totals_at(at);
      for (int64_t row = 0; row < block.rows.size(); ++row) {
        GS_EACH(i, Rows::kSums) total++->take(slice.row_sums[row][v][i]);
      }
      for (int64_t c = 0; Columns::kSums > 0 && c < block.columns.size(); ++c) {
        finish_column_(block.columns.begin + c, at, lanes_at(at), slice.column_sums[c][v], adds);
      }
    }
  }

  // Fills the sums of the slice, and tells whether none is NaN.
  template <int kHeight, int kCount, class Step>
  __attribute__((noinline)) bool sum(const Block& block, int64_t place, const Step step) {
    Slice& slice = *slice_;
    for (int64_t c = 0; c < block.columns.size(); ++c) {
      GS_EACH(v, kCount) GS_EACH(i, Columns::kSums) slice.column_sums[c][v][i] = 0;
    }
    sum_from<kHeight, kCount>(0, block, place, step);
    Mask<T> found = Mask<T>::first(0);
    const auto look_at = [&](const auto* sums, int64_t size,
                             int each) __attribute__((always_inline)) {
      for (int64_t n = 0; n < size; ++n) {
        GS_EACH(v, kCount) GS_EACH(i, each) found = found || sums[n][v][i] != sums[n][v][i];
      }
    };
    look_at(slice.row_sums, block.rows.size(), Rows::kSums);
    look_at(slice.column_sums, block.columns.size(), Columns::kSums);
    return !any(found);
  }

  template <int kHeight, int kCount, class Step>
  GS_INLINE void sum_from(int64_t row, const Block block, int64_t place, const Step& step) {
    Slice& slice = *slice_;
    for (; row + kHeight <= block.rows.size(); row += kHeight) {
      Vectors<Rows::kValues> values[kHeight];
      Vectors<Rows::kSums> sums[kHeight];
      GS_EACH(r, kHeight) GS_EACH(v, kCount) {
        const int64_t at = place + v * kLanes<T>;
        row_values_(block.rows.begin + row + r, at, lanes_at(at), values[r][v]);
        GS_EACH(i, Rows::kSums) sums[r][v][i] = 0;
      }
      for (int64_t c = 0; c < block.columns.size(); ++c) {
        Vectors<Columns::kSums> held;
        GS_EACH(v, kCount) GS_EACH(i, Columns::kSums) held[v][i] = slice.column_sums[c][v][i];
        GS_EACH(r, kHeight) GS_EACH(v, kCount) {
          step(Term{block.at(row + r, c), values[r][v], slice.column_values[c][v], sums[r][v],
                    held[v]});
        }
        GS_EACH(v, kCount) GS_EACH(i, Columns::kSums) slice.column_sums[c][v][i] = held[v][i];
      }
      GS_EACH(r, kHeight) GS_EACH(v, kCount) GS_EACH(i, Rows::kSums) {
        slice.row_sums[row + r][v][i] = sums[r][v][i];
      }
    }
    if constexpr (kHeight > 1) sum_from<kHeight / 2, kCount>(row, block, place, step);
  }

  const int64_t length_;
  const RowValues row_values_;
  const ColumnValues column_values_;
  const QuickTerm quick_;
  const ExactTerm exact_;
  const FinishRow finish_row_;
  const FinishColumn finish_column_;
  // Of the block of rows, over the columns so far.
  Array<LongSum<V>> totals_;
  Array<Slice> slice_;
};

}  // namespace gs::GS_TARGET
