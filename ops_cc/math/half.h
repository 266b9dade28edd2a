// The two 16-bit types, as bits. Both round to the nearest even, and keep NaN.
#pragma once

#include "math/scalar.h"

namespace gs::GS_TARGET {

template <class To, class From>
GS_INLINE To bit_cast(From from) {
  union {
    From from;
    To to;
  } bits{from};
  return bits.to;
}

struct BFloat16 {
  static GS_INLINE float widen(unsigned short half) {
    return bit_cast<float>(unsigned{half} << 16);
  }

  static GS_INLINE unsigned short narrow(float value) {
    const unsigned bits = bit_cast<unsigned>(value);
    return (value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Its subnormals go through sums with a normal float, so they survive flushing to zero.
struct Float16 {
  static constexpr unsigned kRebias = (127 - 15) << 23;

#ifdef __CUDA_ARCH__
  static GS_INLINE float widen(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
  }

  static GS_INLINE unsigned short narrow(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
  }
#else
  static GS_INLINE float widen(unsigned short half) {
    const unsigned magnitude = half & 0x7fffu, normal = (magnitude << 13) + kRebias;
    const unsigned subnormal = bit_cast<unsigned>(bit_cast<float>(normal + (1 << 23)) - 0x1p-14f);
    const unsigned bits = magnitude < 0x400    ? subnormal
                          : magnitude < 0x7c00 ? normal
                                               : normal + kRebias;
    return bit_cast<float>(bits | (half & 0x8000u) << 16);
  }

  static GS_INLINE unsigned short narrow(float value) {
    const float size = abs(value);
    const unsigned bits = bit_cast<unsigned>(size);
    const unsigned normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    const unsigned subnormal = bit_cast<unsigned>(size + 0.5f) & 0x7ff;
    const unsigned special = size != size ? 0x7e00 : 0x7c00;
    const unsigned magnitude = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
    return magnitude | (bit_cast<unsigned>(value) >> 16 & 0x8000);
  }
#endif
};

// An element of a 16-bit tensor.
template <class Format>
struct Half {
  unsigned short bits;

  Half() = default;
  GS_INLINE explicit Half(float value) : bits(Format::narrow(value)) {}
  GS_INLINE operator float() const { return Format::widen(bits); }
};

}  // namespace gs::GS_TARGET
