"""Runs CUDA source as it stands, through the C++ compiler and the emulator, and not through us."""

import ctypes
import re

import numpy as np

from gradsmith._runtime import cache, toolchains

_OPENING = """
#include <math.h>
#include <string.h>
#include <stdint.h>
#include <array>
#define __shared__ static
#define __constant__ static const
#define __trap abort
using std::max, std::min;

using __half = _Float16;
inline __half __float2half(float x) { return x; }
inline float __half2float(__half x) { return x; }
inline __half __hadd(__half a, __half b) { return a + b; }
inline __half __hmul(__half a, __half b) { return a * b; }
inline __half __hdiv(__half a, __half b) { return a / b; }

struct double2 { double x, y; };
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline void __syncwarp(unsigned mask) { __ballot_sync(mask, 0); }

// The source lane, counted within a group, or the thread's own if it lies outside that.
template <class T>
T from_lane(unsigned mask, T value, int source, int width) {
  const int own = gs::emulator::own_lane(), first = own / width * width;
  return gs::emulator::shuffle(mask, value, 0 <= source && source < width ? first + source : own);
}
template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return from_lane(mask, value, lane % width, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  return from_lane(mask, value, gs::emulator::own_lane() % width + delta, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
  return __shfl_down_sync(mask, value, -delta, width);
}
"""

_LAUNCHER = """
template <class... T, size_t... i>
void call(void (*kernel)(T...), void** arguments, std::index_sequence<i...>) {
  kernel([&]() -> T {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(arguments[i]);
    else return *static_cast<double*>(arguments[i]);
  }()...);
}

template <class... T>
void call(void (*kernel)(T...), void** arguments) {
  call(kernel, arguments, std::index_sequence_for<T...>());
}

extern "C" GS_EMULATOR_API void launch(void** arguments, const dim3* sizes) {
  gs::emulator::launch(sizes[0], sizes[1], [&] { call(ENTRY, arguments); }, 1 << 16);
}
"""


def run_plainly(source, entry, arguments, grid=1, block=1):
    """The arguments as the kernel leaves them. Arrays must have the types that it declares."""
    source = re.sub(
        r"extern __shared__ (\w+) (\w+)\[\]",
        r"\1* \2 = (\1*)gs::emulator::dynamic_shared_memory()",
        source,
    )
    text = _OPENING + source + _LAUNCHER.replace("ENTRY", entry)
    library = ctypes.CDLL(str(cache.compiled(text, toolchains.toolchain_for("emulator"))))
    arrays = [np.array(x, None if np.ndim(x) else np.float64) for x in arguments]
    sizes = np.array([[*np.ravel(x), 1, 1][:3] for x in (grid, block)], np.uint32)
    addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
    library.launch(*(ctypes.c_void_p(x.ctypes.data) for x in (addresses, sizes)))
    return arrays
