// The inner loops of the CPU engines, which isa/ provides once for each instruction set.
//
// Everything around them (broadcasting, blocking, threads) is compiled once, for the baseline. So
// this header, which both sides include, must hold no inline code and no templates of the standard
// library: the linker would keep one copy, of an instruction set that the CPU may lack.
#pragma once

#include <stdint.h>

namespace gs::cpu {

// The widest vector of any variant. Buffers that kernels may overrun are padded by this much.
inline constexpr int kVectorBytes = 64;

inline constexpr int kTileRows = 6;
// A tile with more vectors than usual has at most so many rows.
inline constexpr int kWideTileRows = 4;
inline constexpr int kMaxTileVectors = 4;

// The engines work through blocks of this many bytes for each operand, which stay in L1.
inline constexpr int kBlockBytes = 4096;

// The most vectors that a formula's loop takes in one step.
inline constexpr int kMaxGroup = 4;

// Dense values or, if `repeats`, kMaxGroup equal vectors that stand for all of them.
template <class T>
struct Stream {
  const T* values;
  bool repeats;
  int64_t bytes_to_next = kBlockBytes;  // Where the next block lies, for prefetching.
};

// c = a b + base, for one panel of columns. The tiles lie one below another, and each has at most
// kTileRows rows.
template <class T>
struct Tiles {
  int64_t count, depth;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  const T* b;
  int64_t b_stride;
  const T* base;  // May be null. With a stride of 0 it is a bias.
  int64_t base_stride;
  T* c;
  int64_t c_stride;
  int last_lanes;  // The columns in the last vector.
};

// So many rows of memory, each of so many bytes. Their addresses need not be valid.
struct Patch {
  uintptr_t first = 0;
  int64_t rows = 0, bytes = 0, stride = 0;
};

// The same for factors that lie anywhere: a[i, p] is at a_rows[i] + a_steps[p], and row i of c at
// c_rows[i]. There may be any number of rows.
template <class T>
struct ListedTiles {
  int64_t rows, depth;
  const T* a;
  const int64_t *a_rows, *a_steps;
  const T* b;
  int64_t b_stride;
  T* c;
  const int64_t* c_rows;
  bool adds;
  int last_lanes;
  // What will be packed next, which comes from memory meanwhile.
  Patch next;
};

// Forward substitution in a panel x of one or two vectors, whose rows from `begin` to `end` each
// lose a[i, p] times each earlier row p of the `unknowns`. Those rows are then divided by a[i, i].
// With negative strides it goes backward. Unless `unknowns` is `end`, whole tiles lie before it.
template <class T>
struct Substitution {
  int64_t begin, end, unknowns;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  bool has_unit_diagonal;
  T* x;
  int64_t x_stride;
};

// Small squares, at even steps, with a run of elements at each of their points. What lies past so
// many rows, or past so many columns of the last square, counts as 0 and is not written.
template <class T>
struct Squares {
  T* first;
  int64_t row_stride, column_stride, step;
  int rows, last_columns;
};

// The linear maps of Winograd's method (see cpu/winograd.h), each from squares to squares.
enum WinogradMap { kFromImage, kFromFilter, kFromOutput, kToOutput, kToFilter, kWinogradMaps };

template <class T>
struct SquareMapping {
  Squares<const T> from;
  Squares<T> to;
  int64_t count, elements;
  enum Mode { kWrites, kAdds, kWritesFinite } mode = kWrites;
};

// The z and y of math/jets.h, in whole vectors. `values` brings z, and `saved` keeps it.
template <class T>
struct Jets {
  T *values, *saved;
  int64_t count, distance;  // In each part, and from one part to the next.
};

template <class T>
struct Kernels {
  // A tile has `tile_vectors` if it can, and more to spare the next one from having too few.
  int lanes, tile_vectors, max_tile_vectors;

  // By Formula: out[i] = formula(value i of each input).
  void (*const* formulas)(const Stream<T>* inputs, T* out, int64_t count);

  // By Formula, for FusedActivations: replaces values by their results.
  void (*const* with_slopes)(T* values, T* slopes, int64_t count);

  // By whether there are four parts: TanhJet's value or, given an upstream gradient, its gradient.
  void (*jets[2])(const Jets<T>&, const T* upstream);

  // By Fold: reduces the middle axis of values[groups, length, width], which is at most one block.
  void (*folds[3])(const T* values, int64_t groups, int64_t length, int64_t width, T* out);

  // total[i] += values[i] squared, or sums of squares as a fold. Norms take no second pass for
  // them.
  void (*add_squares)(const Stream<T>* total_and_values, T* total, int64_t count);
  void (*sum_squares)(const T* values, int64_t groups, int64_t length, int64_t width, T* out);

  // Adds up the rows of values[rows, width].
  void (*sum_rows)(const T* values, int64_t rows, int64_t width, T* out);

  // out[r, c] = from[r * row_stride + c * column_stride]. It may overrun `out` by one vector.
  void (*expand)(const T* from, int64_t rows, int64_t row_stride, int64_t columns,
                 int64_t column_stride, T* out);

  // Copies from[depth, columns], which has these strides, into rows of `width`, padded with zeros.
  void (*pack_panel)(const T* from, int64_t depth, int64_t depth_stride, int64_t columns,
                     int64_t column_stride, int64_t width, T* out);
  // The way back, to rows that lie `depth_stride` apart.
  void (*unpack_panel)(const T* panel, int64_t depth, int64_t width, int64_t columns, T* out,
                       int64_t depth_stride);

  // By vectors - 1.
  void (*substitute[2])(const Substitution<T>&);

  // By WinogradMap. That from filters tells whether none has a zero beside other weights, and those
  // to outputs and filters whether their results are finite.
  bool (*map_squares[kWinogradMaps])(const SquareMapping<T>&);

  // By rows - 1 and vectors - 1.
  void (*tiles[kTileRows][kMaxTileVectors])(const Tiles<T>&);
  // By whether a has a value for each column too, as in a depthwise convolution, and vectors - 1.
  void (*listed_tiles[2][kMaxTileVectors])(const ListedTiles<T>&);

  void (*from_bool)(const uint8_t* from, int64_t count, T* out);
  void (*to_bool)(const T* from, int64_t count, uint8_t* out);
};

struct Variant {
  const char* name;
  Kernels<float> float32;
  Kernels<double> float64;
  // By whether the 16-bit type is bfloat16.
  void (*widen[2])(const uint16_t* from, int64_t count, float* out);
  void (*narrow[2])(const float* from, int64_t count, uint16_t* out);
};

}  // namespace gs::cpu
