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

#define __global__
#define __device__
#define __grid_constant__
#define GS_EMULATOR_API __attribute__((visibility("default")))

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
// Each thread of a whole warp offers a value, and takes the one that `lane` offered.
uint64_t exchange(uint64_t value, unsigned lane);
void* shared_memory(int key, size_t bytes);
GS_EMULATOR_API char* dynamic_shared_memory();

template <class T>
T& shared(int key) {
  return *static_cast<T*>(shared_memory(key, sizeof(T)));
}

}  // namespace gs::emulator

inline void __syncthreads() { gs::emulator::sync_block(false); }
inline int __syncthreads_or(int vote) { return gs::emulator::sync_block(vote); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = gs::emulator::exchange(bits, threadIdx.x % 32 ^ distance);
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

enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

// Compiled code is a shared library here, whose kernels each take one argument by address.
using cudaLibrary_t = void*;
using cudaKernel_t = void*;
cudaError_t cudaLibraryLoadFromFile(cudaLibrary_t* library, const char* path, ...);
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name);
cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                             size_t, cudaStream_t);

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
