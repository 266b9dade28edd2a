// Enough of CUDA to run our kernels on the CPU, for tests.
//
// Blocks run one after another, and a block's threads are fibers that run until they finish or
// wait. To expose a missing barrier, shared memory starts each block filled with NaN, and threads
// can run in either order.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>

#include "mock.h"

#define __global__
#define __device__
#define __grid_constant__

struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};

// Kernels that are compiled at run time link against what has this mark.
GS_EMULATOR_API extern thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace gs::emulator {

// Whether this thread's launches take blocks and threads from the last to the first.
extern thread_local bool reversed;

// Throws if the threads of a block wait for each other for ever.
GS_EMULATOR_API void launch(dim3 blocks, dim3 threads, const std::function<void()>& kernel,
                            size_t shared_bytes = 0);

// Device memory, filled with NaN so that a read before a write shows.
std::shared_ptr<void> allocate(int64_t bytes);

// How many threads of the block came with a true vote.
GS_EMULATOR_API int sync_block(bool vote);
// Each thread of a warp that is in `mask` offers a value. This gives all the offers by lane, which
// stand until the thread's next exchange. `wanted` is a lane that must be in the mask.
GS_EMULATOR_API const uint64_t* exchange(unsigned mask, uint64_t value, unsigned wanted);
GS_EMULATOR_API void* shared_memory(int key, size_t bytes);
GS_EMULATOR_API char* dynamic_shared_memory();

template <class T>
T& shared(int key) {
  return *static_cast<T*>(shared_memory(key, sizeof(T)));
}

inline int thread_number() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
inline int own_lane() { return thread_number() % 32; }

template <class T>
T shuffle(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, exchange(mask, bits, lane) + lane, sizeof(T));
  return value;
}

}  // namespace gs::emulator

inline void __syncthreads() { gs::emulator::sync_block(false); }
inline int __syncthreads_count(int vote) { return gs::emulator::sync_block(vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return gs::emulator::shuffle(mask, value, gs::emulator::own_lane() ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const uint64_t* const votes = gs::emulator::exchange(mask, vote != 0, gs::emulator::own_lane());
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= (votes[lane] & mask >> lane & 1) << lane;
  return bits;
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }

// Fibers switch only where they wait, so plain updates are atomic.
#define GS_ATOMIC(name, ...)    \
  template <class T>            \
  T name(T* address, T value) { \
    const T old = *address;     \
    *address = __VA_ARGS__;     \
    return old;                 \
  }
GS_ATOMIC(atomicAdd, old + value)
GS_ATOMIC(atomicMax, std::max(old, value))
GS_ATOMIC(atomicMin, std::min(old, value))
GS_ATOMIC(atomicAnd, old& value)
GS_ATOMIC(atomicOr, old | value)
GS_ATOMIC(atomicXor, old ^ value)
GS_ATOMIC(atomicExch, value)
#undef GS_ATOMIC

template <class T>
T atomicCAS(T* address, T expected, T value) {
  return *address == expected ? atomicExch(address, value) : *address;
}

// Of CUDA's runtime. libraries.cc has the driver.
#define CUDART_VERSION 13000

enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver = 35,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorUnknown = 999
};
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t) { return "unknown error"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  return static_cast<cudaError_t>(gs::emulator::mock.probe_status);
}
