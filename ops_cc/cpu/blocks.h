// Brings operands of any layout and type to the kernels as dense blocks, and takes results back.
#pragma once

#include <cstring>

#include "core/device.h"
#include "cpu/kernels.h"

namespace gs::cpu {

template <class T>
inline constexpr int64_t kBlock = kBlockBytes / sizeof(T);

template <class T>
struct alignas(kVectorBytes) Block {
  T values[kBlock<T> + kVectorBytes / sizeof(T)];
};

template <class T>
const Kernels<T>& kernels_for(const Variant& variant) {
  if constexpr (sizeof(T) == 4) {
    return variant.float32;
  } else {
    return variant.float64;
  }
}

template <class T>
void apply(const Kernels<T>& kernels, Formula formula, const Stream<T>* inputs, T* out,
           int64_t count) {
  kernels.formulas[static_cast<int>(formula)](inputs, out, count);
}

// One thread's view of the operands of a job, a block at a time.
template <class T>
class BlockReader {
 public:
  // `pace` is how far apart the blocks are expected to begin.
  BlockReader(const Variant& variant, const Operands& operands, int64_t pace = kBlock<T>)
      : variant_(variant),
        kernels_(kernels_for<T>(variant)),
        operands_(operands),
        bytes_to_next_(pace * sizeof(T)) {}

  // How many positions to take from `begin` on, up to `limit`. Stopping at the end of a long row
  // lets an operand that is broadcast along it, or across it, be read where it lies.
  int64_t reach(int64_t begin, int64_t limit) const {
    for (int i = 0; i < operands_.count; ++i) {
      const Indexer& at = operands_.items[i].at;
      if (at.rank > 1 && at.sizes[0] >= kBlock<T> / 4)
        limit = std::min(limit, at.sizes[0] - begin % at.sizes[0]);
    }
    return limit;
  }

  // Moves to the positions [begin, begin + count), at most one block.
  void seek(int64_t begin, int64_t count) {
    count_ = count;
    for (int i = 0; i < operands_.count; ++i) inputs_[i] = read(i, begin, count);
  }

  // The formula's values here: in `out`, unless they already lie somewhere.
  const T* evaluate(Formula formula, T* out) const {
    if (formula == kIdentity && !inputs_[0].repeats) return inputs_[0].values;
    apply(kernels_, formula, inputs_, out, count_);
    return out;
  }

 private:
  // What a staging block holds of a repeated row: `count` values, from this column on.
  struct Staged {
    int64_t column = -1, count = 0;
  };

  Stream<T> read(int i, int64_t begin, int64_t count) {
    const Operand& operand = operands_.items[i];
    const Indexer& at = operand.at;
    T* out = blocks_[i].values;
    const int64_t column = begin < at.sizes[0] ? begin : begin % at.sizes[0];
    if (column + count <= at.sizes[0]) {
      if (!operand.data || at.strides[0] == 0) {
        T value = operand.constant;
        if (operand.data) convert(operand, at(begin), 1, 1, &value);
        kernels_.expand(&value, 1, 0, kMaxGroup * kernels_.lanes, 0, out);
        staged_[i] = {};
        return {out, true, 0};
      }
      if (at.strides[0] == 1 && operand.dtype == kDType<T>) {
        return {static_cast<const T*>(operand.data) + at(begin), false, bytes_to_next_};
      }
    }
    const bool repeats_rows = at.rank == 2 && at.strides[1] == 0;
    if (!repeats_rows || column != staged_[i].column || count > staged_[i].count) {
      stage(operand, begin, count, out);
      staged_[i] = {column, count};
    }
    return {out, false, 0};
  }

  void stage(const Operand& operand, int64_t begin, int64_t count, T* out) const {
    const Indexer& at = operand.at;
    // As many whole rows at a time as lie at one stride from each other.
    while (count > 0) {
      const int64_t width = at.sizes[0], columns = std::min(count, width - begin % width);
      int64_t rows = 1, row_stride = 0;
      if (columns == width && at.rank > 1) {
        rows = std::min(count / width, at.sizes[1] - begin / width % at.sizes[1]);
        row_stride = at.strides[1];
      }
      if (operand.dtype == kDType<T>) {
        kernels_.expand(static_cast<const T*>(operand.data) + at(begin), rows, row_stride, columns,
                        at.strides[0], out);
      } else {
        for (int64_t row = 0, offset = at(begin); row < rows; ++row, offset += row_stride) {
          convert(operand, offset, columns, at.strides[0], out + row * columns);
        }
      }
      begin += rows * columns, out += rows * columns, count -= rows * columns;
    }
  }

  void convert(const Operand& operand, int64_t offset, int64_t count, int64_t stride,
               T* out) const {
    if (stride == 0 && count > 1) {
      convert(operand, offset, 1, 1, out);
      kernels_.expand(out, 1, 0, count, 0, out);
    } else if (stride > 1) {
      for (int64_t i = 0; i < count; ++i) convert(operand, offset + i * stride, 1, 1, out + i);
    } else if (operand.dtype == kDType<T>) {
      std::copy_n(static_cast<const T*>(operand.data) + offset, count, out);
    } else if (operand.dtype == DType::kBool) {
      kernels_.from_bool(static_cast<const uint8_t*>(operand.data) + offset, count, out);
    } else if constexpr (sizeof(T) == 4) {
      variant_.widen[operand.dtype == DType::kBFloat16](
          static_cast<const uint16_t*>(operand.data) + offset, count, out);
    }
  }

  const Variant& variant_;
  const Kernels<T>& kernels_;
  const Operands& operands_;
  const int64_t bytes_to_next_;
  int64_t count_ = 0;
  Stream<T> inputs_[kMaxOperands];
  Staged staged_[kMaxOperands];
  Block<T> blocks_[kMaxOperands];
};

// Where to compute values that are bound for `result`: in place if no conversion lies between.
template <class T>
T* destination(const Result& result, int64_t begin, Block<T>& spare) {
  return result.dtype == kDType<T> ? static_cast<T*>(result.data) + begin : spare.values;
}

template <class T>
void write(const Variant& variant, const T* values, int64_t count, const Result& result,
           int64_t begin) {
  if (result.dtype == kDType<T>) {
    T* out = static_cast<T*>(result.data) + begin;
    if (out != values) std::memcpy(out, values, count * sizeof(T));
  } else if (result.dtype == DType::kBool) {
    kernels_for<T>(variant).to_bool(values, count, static_cast<uint8_t*>(result.data) + begin);
  } else if constexpr (sizeof(T) == 4) {
    variant.narrow[result.dtype == DType::kBFloat16](values, count,
                                                     static_cast<uint16_t*>(result.data) + begin);
  } else {
    std::copy_n(values, count, static_cast<float*>(result.data) + begin);
  }
}

}  // namespace gs::cpu
