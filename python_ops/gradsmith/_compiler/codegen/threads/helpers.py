"""The CUDA functions that generated code may call. A source defines those that it needs."""

import re
from collections.abc import Iterable

_DEFINITIONS = """
// a * b, but 0 where a is 0: a value that nothing used makes no NaN.
template <class T>
__device__ T up(T a, T b) { return a == 0 ? 0 : a * b; }

// a * b, but 0 where either is 0.
template <class T>
__device__ T both(T a, T b) { return a == 0 || b == 0 ? 0 : a * b; }

// -1, 0 or 1.
template <class T>
__device__ T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

// 1 - tanh(x)^2, which keeps its digits where tanh is near 1.
template <class T>
__device__ T tanh_slope(T x) { return 1 / (cosh(x) * cosh(x)); }

template <class To, class From>
__device__ To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

__device__ inline unsigned float_bits(float x) { return same_bits<unsigned>(x); }

__device__ inline unsigned long long double_bits(double x) {
  return same_bits<unsigned long long>(x);
}

__device__ inline float as_float(unsigned bits) { return same_bits<float>(bits); }

__device__ inline double as_double(unsigned long long bits) { return same_bits<double>(bits); }

// The nearest __half. A sum with 2^13 times its own power of two drops the bits that a half lacks.
__device__ inline float to_half(float x) {
  const float shifter = fmaxf(as_float(float_bits(x) & 0x7f800000), 1.f / 16384) * 8192;
  return copysignf(fabsf(x) >= 65520 ? as_float(0x7f800000) : fabsf(x) + shifter - shifter, x);
}

// The nearest __nv_bfloat16.
__device__ inline float to_bfloat(float x) {
  const unsigned bits = float_bits(x);
  return x == x ? as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : x;
}

// Leaves 0 there. Of several threads that stored one value, only one gets its gradient.
template <class T>
__device__ T take(T* element) {
  if constexpr (sizeof(T) == 4) return same_bits<T>(atomicExch((unsigned*)element, 0u));
  else return same_bits<T>(atomicExch((unsigned long long*)element, 0ull));
}

__device__ inline unsigned thread_number() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

// The last warp of a block may lack some.
__device__ inline unsigned warp_lanes() {
  const unsigned count = blockDim.x * blockDim.y * blockDim.z - (thread_number() & ~31u);
  return count < 32 ? (1u << count) - 1 : ~0u;
}

__device__ inline unsigned warp_ballot(bool holds) { return __ballot_sync(warp_lanes(), holds); }

// The value of lane `own ^ distance`, or 0 if there is no such thread.
template <class T>
__device__ T warp_shuffle(T value, int distance) {
  const bool exists = warp_lanes() >> ((thread_number() ^ distance) & 31) & 1;
  value = __shfl_xor_sync(warp_lanes(), value, exists ? distance & 31 : 0);
  return exists ? value : 0;
}

// Sends the value to lane `own ^ distance`, and gives the sum of those that arrive.
template <class T>
__device__ T warp_unshuffle(T value, int distance) {
  const int lane = thread_number() & 31;
  unsigned senders = warp_ballot(value != 0);
  for (int bit = 1; bit < 32; bit *= 2) {
    const unsigned with_bit = warp_ballot((lane ^ distance) & bit);
    senders &= lane & bit ? with_bit : ~with_bit;
  }
  T total = 0;
  for (; warp_ballot(senders); senders &= senders - 1) {
    const T arrived = warp_shuffle(value, senders ? lane ^ (__ffs(senders) - 1) : 0);
    if (senders) total += arrived;
  }
  return total;
}
"""

# Each stands after those that it calls.
HELPERS = {
    re.findall(r"__device__ .*?(\w+)\(", text)[0]: f"{text}\n"
    for text in _DEFINITIONS.strip().split("\n\n")
}


def definitions(called: Iterable[str]) -> list[str]:
    needed = set(called)
    for name in reversed(HELPERS):
        if name in needed:
            needed.update(re.findall(r"(\w+)[(<]", HELPERS[name]))
    return [text for name, text in HELPERS.items() if name in needed]
