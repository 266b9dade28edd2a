// Philox 4x32-10 (Salmon et al., 2011), the generator behind TensorFlow's random numbers.
//
// A word has 64 bits here, as every integer has. Only its lower 32 count, and a product is the one
// step that must drop the rest.
#pragma once

#include "loops/integers.h"

#if defined(__SSE2__) && !defined(__CUDACC__)
#include "math/simd/vec.h"
#endif

namespace gs::GS_TARGET {

template <class Word>
GS_INLINE Word wide_product(Word word, unsigned factor) {
#if defined(__SSE2__) && !defined(__CUDACC__)
  const Word factors = Word{} + factor;
  if constexpr (sizeof(Word) == 16) return (Word)_mm_mul_epu32((__m128i)word, (__m128i)factors);
#ifdef __AVX2__
  if constexpr (sizeof(Word) == 32) return (Word)_mm256_mul_epu32((__m256i)word, (__m256i)factors);
#endif
#ifdef __AVX512F__
  if constexpr (sizeof(Word) == 64) return (Word)_mm512_mul_epu32((__m512i)word, (__m512i)factors);
#endif
#endif
  return (word & 0xffffffffu) * factor;
}

namespace integer {

// The first two words, or else the last two, of the block that lies so far past a 128-bit counter.
struct Philox {
  static constexpr bool kPlainOnly = false;

  template <class I>
  static GS_INLINE I value(I key, I counter_low, I counter_high, I block, I is_last) {
    const auto low = as_unsigned(counter_low) + as_unsigned(block);
    const auto high = as_unsigned(counter_high);
    auto a = low, b = low >> 32, c = low < as_unsigned(block) ? high + 1 : high, d = c >> 32;
    auto first_key = as_unsigned(key), second_key = first_key >> 32;
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
    for (int round = 0; round < 10; ++round) {
      const auto left = wide_product(a, 0xd2511f53), right = wide_product(c, 0xcd9e8d57);
      a = (right >> 32) ^ b ^ first_key, b = right;
      c = (left >> 32) ^ d ^ second_key, d = left;
      first_key += 0x9e3779b9, second_key += 0xbb67ae85;
    }
    return (I)(((is_last != 0 ? c : a) & 0xffffffffu) | (is_last != 0 ? d : b) << 32);
  }
};

}  // namespace integer
}  // namespace gs::GS_TARGET
