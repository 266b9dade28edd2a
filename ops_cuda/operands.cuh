// Reads operands and writes results of any layout and type, in chunks of 16 bytes where it can.
#pragma once

#include "launch.cuh"

namespace gs::cuda {

template <class T>
inline constexpr int kChunk = 16 / sizeof(T);

// Neighbouring elements, which move in one instruction.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Pack {
  Element at[kCount];
};

template <class T>
using Chunk = Pack<T, kChunk<T>>;
// It takes two chunks of 16-bit elements to fill 16 bytes.
using Halves = Pack<uint16_t, kChunk<float>>;
using PairOfHalves = Pack<Halves, 2>;

enum class Access { kWide, kHalves, kBools, kUniform, kApart };

struct Accesses {
  Access of[kMaxOperands];
};

inline Access dense_access(const void* data, DType dtype, DType compute) {
  if (reinterpret_cast<uintptr_t>(data) % 16 != 0) return Access::kApart;
  if (dtype == compute) return Access::kWide;
  if (dtype == DType::kBool) return Access::kBools;
  return is_half(dtype) && compute == DType::kFloat32 ? Access::kHalves : Access::kApart;
}

// For a job that reads `width` elements at a time, from positions that are multiples of that.
inline Accesses accesses_of(const Operands& operands, int width) {
  Accesses accesses;
  for (int i = 0; i < operands.count; ++i) {
    const auto& [data, constant, dtype, at] = operands.items[i];
    const auto is_multiple = [&](int64_t n) { return n % width == 0; };
    const bool stays_in_a_run = at.rank == 1 || is_multiple(at.sizes[0]);
    const bool is_dense =
        at.strides[0] == 1 && std::all_of(at.strides + 1, at.strides + at.rank, is_multiple);
    accesses.of[i] = !data || (stays_in_a_run && at.strides[0] == 0) ? Access::kUniform
                     : stays_in_a_run && is_dense ? dense_access(data, dtype, operands.compute)
                                                  : Access::kApart;
  }
  return accesses;
}

// What is not inlined has one copy for the kernels of every formula. Being pure, a call is dropped
// if the formula does not use its operand.
#define GS_OUTLINED __device__ __attribute__((noinline, pure)) inline

GS_OUTLINED int64_t nested_offset(const Indexer& at, int64_t position) { return at(position); }

GS_ON_DEVICE int64_t offset_of(const Operand& operand, int64_t position) {
  return operand.at.rank == 1 ? position * operand.at.strides[0]
                              : nested_offset(operand.at, position);
}

GS_ON_DEVICE float widen(uint16_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? math::Float16::widen(bits) : math::BFloat16::widen(bits);
}

GS_ON_DEVICE uint16_t narrow(float value, DType dtype) {
  return dtype == DType::kFloat16 ? math::Float16::narrow(value) : math::BFloat16::narrow(value);
}

template <class T>
GS_OUTLINED T load(const Operand& operand, int64_t position) {
  if (!operand.data) return operand.constant;
  const int64_t offset = offset_of(operand, position);
  switch (operand.dtype) {
    case DType::kBool:
      return static_cast<const uint8_t*>(operand.data)[offset] != 0;
    case DType::kFloat16:
    case DType::kBFloat16:
      return widen(static_cast<const uint16_t*>(operand.data)[offset], operand.dtype);
    case DType::kFloat32:
      return static_cast<const float*>(operand.data)[offset];
    default:
      return static_cast<const T*>(operand.data)[offset];
  }
}

template <class T>
GS_OUTLINED Chunk<T> load_apart(const Operand& operand, int64_t position, int count) {
  Chunk<T> chunk;
  for (int i = 0; i < kChunk<T>; ++i) chunk.at[i] = i < count ? load<T>(operand, position + i) : 0;
  return chunk;
}

template <class P, class Element>
GS_ON_DEVICE P pack_at(const void* data, int64_t offset) {
  return *reinterpret_cast<const P*>(static_cast<const Element*>(data) + offset);
}

// Which of a thread's chunks this is, if it takes two to fill 16 bytes of 16-bit elements.
enum class Turn { kOnly, kFirst, kSecond };

// `spare` carries the second half of a pair from the first turn to the next.
template <class T>
GS_ON_DEVICE Chunk<T> load_chunk(const Operand& operand, Access access, int64_t position, int count,
                                 Turn turn, Halves& spare) {
  Chunk<T> chunk;
  if (access == Access::kApart) return load_apart<T>(operand, position, count);
  if (access == Access::kUniform) {
    const T value = load<T>(operand, position);
    for (T& element : chunk.at) element = value;
    return chunk;
  }
  const int64_t offset = offset_of(operand, position);
  if (access == Access::kWide) return pack_at<Chunk<T>, T>(operand.data, offset);
  if (sizeof(T) == sizeof(double) || access == Access::kBools) {
    const auto bools = pack_at<Pack<uint8_t, kChunk<T>>, uint8_t>(operand.data, offset);
    for (int i = 0; i < kChunk<T>; ++i) chunk.at[i] = bools.at[i] != 0;
    return chunk;
  }
  Halves halves = spare;
  if (turn == Turn::kOnly) halves = pack_at<Halves, uint16_t>(operand.data, offset);
  if (turn == Turn::kFirst) {
    const auto pair = pack_at<PairOfHalves, uint16_t>(operand.data, offset);
    halves = pair.at[0], spare = pair.at[1];
  }
  for (int i = 0; i < kChunk<T>; ++i) chunk.at[i] = widen(halves.at[i], operand.dtype);
  return chunk;
}

// Evaluates a formula on one chunk after another.
template <class T, class F>
class Evaluator {
 public:
  // Unless `is_whole`, only the first `count` elements exist.
  GS_ON_DEVICE Chunk<T> operator()(const Operands& operands, const Accesses& accesses,
                                   int64_t position, bool is_whole, int count,
                                   Turn turn = Turn::kOnly) {
    Chunk<T> inputs[F::arity], results;
#pragma unroll
    for (int i = 0; i < F::arity; ++i) {
      const Access access = is_whole ? accesses.of[i] : Access::kApart;
      inputs[i] = load_chunk<T>(operands.items[i], access, position, count, turn, spares_[i]);
    }
#pragma unroll
    for (int element = 0; element < kChunk<T>; ++element) {
      T values[F::arity];
      for (int i = 0; i < F::arity; ++i) values[i] = inputs[i].at[element];
      results.at[element] = math::evaluate<F>(values);
    }
    return results;
  }

 private:
  Halves spares_[F::arity] = {};
};

template <class T>
__device__ __attribute__((noinline)) void store_apart(void* data, DType dtype, int64_t offset,
                                                      Chunk<T> chunk, int count) {
#pragma unroll
  for (int i = 0; i < kChunk<T>; ++i) {
    if (i >= count) return;
    if (dtype == kDType<T>) {
      static_cast<T*>(data)[offset + i] = chunk.at[i];
    } else if (dtype == DType::kBool) {
      static_cast<uint8_t*>(data)[offset + i] = chunk.at[i] != 0;
    } else if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[offset + i] = chunk.at[i];
    } else {
      static_cast<uint16_t*>(data)[offset + i] = narrow(chunk.at[i], dtype);
    }
  }
}

template <class Element, class P>
GS_ON_DEVICE void put_pack(void* data, int64_t offset, P pack) {
  *reinterpret_cast<P*>(static_cast<Element*>(data) + offset) = pack;
}

// 16-bit elements always come in two turns.
template <class T>
GS_ON_DEVICE void store_chunk(const Result& result, Access access, int64_t offset, Chunk<T> chunk,
                              int count, Turn turn, Halves& spare) {
  if (access == Access::kApart) return store_apart(result.data, result.dtype, offset, chunk, count);
  if (access == Access::kWide) return put_pack<T>(result.data, offset, chunk);
  if (sizeof(T) == sizeof(double) || access == Access::kBools) {
    Pack<uint8_t, kChunk<T>> bools;
    for (int i = 0; i < kChunk<T>; ++i) bools.at[i] = chunk.at[i] != 0;
    return put_pack<uint8_t>(result.data, offset, bools);
  }
  Halves halves = {};
  for (int i = 0; i < kChunk<T>; ++i) halves.at[i] = narrow(chunk.at[i], result.dtype);
  if (turn == Turn::kSecond) {
    put_pack<uint16_t>(result.data, offset - kChunk<T>, PairOfHalves{{spare, halves}});
  }
  spare = halves;
}

}  // namespace gs::cuda
