// For loops that take several vectors in each step.
#pragma once

#include "math/simd/vec.h"

#define GS_UNROLLED(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

namespace gs::GS_TARGET {

// Once for each cache line.
template <int kVectors>
GS_INLINE void prefetch_vectors(const void* from, int64_t bytes_ahead) {
  GS_UNROLLED(line, (kVectors * GS_VECTOR_BYTES + 63) / 64) prefetch(from, bytes_ahead + 64 * line);
}

}  // namespace gs::GS_TARGET
