// Integers in generated loops. All are computed in 64 bits.
//
// I is int64_t or, unless a function is kPlainOnly, a register of them. A comparison of registers
// gives all ones for true.
#pragma once

#include "loops/frame.h"
#include "math/arithmetic.h"

// Declares a function of integers.
#define GS_INTEGER(Name, plain_only, parameters, ...) \
  struct Name {                                       \
    static constexpr bool kPlainOnly = plain_only;    \
    template <class I>                                \
    static GS_INLINE I value parameters {             \
      return __VA_ARGS__;                             \
    }                                                 \
  }

namespace gs::GS_TARGET {

// What a NaN, an infinity or an overflow becomes. It is so far out that an index which is computed
// from it stays out of range, where one that wrapped around could land anywhere.
inline constexpr int64_t kInvalid = Fault::kInvalid;

GS_INLINE int64_t checked_product(int64_t a, int64_t b) {
#ifdef __CUDA_ARCH__
  const int64_t product = static_cast<unsigned long long>(a) * b;
  return __mul64hi(a, b) != product >> 63 ? kInvalid : product;
#else
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? kInvalid : product;
#endif
}

// The same bits without a sign, whose arithmetic wraps around.
template <class I>
GS_INLINE auto as_unsigned(I a) {
  if constexpr (sizeof(I) == sizeof(int64_t)) {
    return static_cast<unsigned long long>(a);
  } else {
#ifndef __CUDACC__
    typedef unsigned long long Register __attribute__((vector_size(sizeof(I))));
    return (Register)a;
#endif
  }
}

// A sum has overflowed if its sign is that of neither term.
template <class I>
GS_INLINE I checked_sum(I a, I b) {
  const I sum = (I)(as_unsigned(a) + as_unsigned(b));
  return ((a ^ sum) & (b ^ sum)) < 0 ? I{} + kInvalid : sum;
}

template <class I>
GS_INLINE I checked_difference(I a, I b) {
  const I difference = (I)(as_unsigned(a) - as_unsigned(b));
  return ((a ^ b) & (a ^ difference)) < 0 ? I{} + kInvalid : difference;
}

// Arithmetic on users' integers, under the names of the primitives.
namespace integer {

GS_INTEGER(Add, false, (I a, I b), checked_sum(a, b));
GS_INTEGER(Negative, false, (I a), checked_difference(I{}, a));
GS_INTEGER(Subtract, false, (I a, I b), checked_difference(a, b));
GS_INTEGER(Multiply, true, (I a, I b), checked_product(a, b));
GS_INTEGER(Abs, false, (I a), a < 0 ? Negative::value(a) : a);
GS_INTEGER(Sign, false, (I a), a > 0 ? I{} + 1 : a >> 63);
GS_INTEGER(Maximum, false, (I a, I b), a > b ? a : b);
GS_INTEGER(Minimum, false, (I a, I b), a < b ? a : b);
GS_INTEGER(ClipByValue, false, (I a, I low, I high), Maximum::value(Minimum::value(a, high), low));
GS_INTEGER(Where, false, (I condition, I yes, I no), condition != 0 ? yes : no);
// On the way to an int32 output.
GS_INTEGER(Narrow, false, (I a), (a < -0x80000000LL) | (a > 0x7fffffff) ? I{} - 0x80000000LL : a);

// TensorFlow's own integers wrap around.
GS_INTEGER(WrappingAdd, false, (I a, I b), (I)(as_unsigned(a) + as_unsigned(b)));
GS_INTEGER(WrappingSubtract, false, (I a, I b), (I)(as_unsigned(a) - as_unsigned(b)));
GS_INTEGER(WrappingMultiply, false, (I a, I b), (I)(as_unsigned(a) * as_unsigned(b)));
GS_INTEGER(WrapToInt32, false, (I a), ((a & 0xffffffffLL) ^ 0x80000000LL) - 0x80000000LL);

GS_INTEGER(BitwiseAnd, false, (I a, I b), a& b);
GS_INTEGER(BitwiseOr, false, (I a, I b), a | b);
GS_INTEGER(BitwiseXor, false, (I a, I b), a ^ b);
GS_INTEGER(LeftShift, false, (I a, I b), (I)(as_unsigned(a) << as_unsigned(b & 63)));
GS_INTEGER(RightShift, false, (I a, I b), a >> (b & 63));

// A divisor of 0 is reported by a check of its own.
GS_INTEGER(FloorDivide, true, (I a, I b),
           b == 0 || b == -1 ? Negative::value(a) : a / b - (a % b != 0 && (a ^ b) < 0));
GS_INTEGER(FloorModulo, true, (I a, I b),
           b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0));

GS_INTEGER(Less, false, (I a, I b), a < b);
GS_INTEGER(LessEqual, false, (I a, I b), a <= b);
GS_INTEGER(Greater, false, (I a, I b), a > b);
GS_INTEGER(GreaterEqual, false, (I a, I b), a >= b);
GS_INTEGER(Equal, false, (I a, I b), a == b);
GS_INTEGER(NotEqual, false, (I a, I b), a != b);

}  // namespace integer

template <class T>
GS_INLINE int64_t truncate(T x) {
  return abs(x) < T(0x1p63) ? static_cast<int64_t>(x) : kInvalid;
}

// Arithmetic on positions in tensors, which cannot overflow.
GS_INTEGER(Plus, false, (I a, I b), a + b);
GS_INTEGER(Times, false, (I a, I b), a* b);
GS_INTEGER(Quotient, true, (I a, I b), a / b);
GS_INTEGER(Remainder, true, (I a, I b), a % b);
GS_INTEGER(IsIndex, false, (I index, I size), (index >= 0) & (index < size));
// An index that is safe to use on an axis that is not empty.
GS_INTEGER(Clamp, false, (I index, I size), IsIndex::value(index, size) != 0 ? index : I{});

GS_INLINE int64_t lesser(int64_t a, int64_t b) { return integer::Minimum::value(a, b); }

// A search counts the leading elements that pass a test, in steps that halve.
GS_INLINE int64_t first_step(int64_t size) {
  int64_t step = 1;
  while (step <= size / 2) step *= 2;
  return step;
}

GS_INTEGER(Probe, false, (I count, I step, I size),
           integer::Minimum::value(count + step, size) - 1);
GS_INTEGER(Advance, false, (I passed, I probe, I count), passed != 0 ? probe + 1 : count);

}  // namespace gs::GS_TARGET

#undef GS_INTEGER
