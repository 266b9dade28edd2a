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

// Whether any thread of the block came with a true vote.
GS_EMULATOR_API bool sync_block(bool vote);
// Each thread of a warp that is in `mask` offers a value, and takes the one that the thread offered
// whose lane differs from its own by the bits of `distance`.
GS_EMULATOR_API uint64_t exchange(unsigned mask, uint64_t value, unsigned distance);
GS_EMULATOR_API void* shared_memory(int key, size_t bytes);
GS_EMULATOR_API char* dynamic_shared_memory();

template <class T>
T& shared(int key) {
  return *static_cast<T*>(shared_memory(key, sizeof(T)));
}

}  // namespace gs::emulator

inline void __syncthreads() { gs::emulator::sync_block(false); }
inline int __syncthreads_or(int vote) { return gs::emulator::sync_block(vote); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = gs::emulator::exchange(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }

// Fibers switch only where they wait, so plain updates are atomic.
template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

template <class T>
T atomicMin(T* address, T value) {
  const T old = *address;
  *address = std::min(old, value);
  return old;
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
