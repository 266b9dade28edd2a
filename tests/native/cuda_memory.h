// Memory and a stream for the CUDA engines: on a GPU, or else in the emulator.
#pragma once

#include "cuda_device.h"

#ifdef GS_ON_GPU
#include <cuda_runtime.h>
#else
#include "emulator/emulator.h"
#endif

namespace gs::check {

#ifdef GS_ON_GPU
inline void expect_success(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Not the default stream, so that a launch that strays there is not ordered with the others.
inline cudaStream_t stream() {
  static const cudaStream_t stream = [] {
    cudaStream_t created;
    expect_success(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
    // The pool keeps what is freed, as TensorFlow's allocator does.
    cudaMemPool_t pool;
    uint64_t everything = UINT64_MAX;
    expect_success(cudaDeviceGetDefaultMemPool(&pool, 0));
    expect_success(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
    return created;
  }();
  return stream;
}

inline std::shared_ptr<void> allocate_on_device(int64_t bytes) {
  void* memory;
  expect_success(cudaMallocAsync(&memory, std::max<int64_t>(bytes, 1), stream()));
  return {memory, [](void* memory) { cudaFreeAsync(memory, stream()); }};
}

inline void wait_for_device() { expect_success(cudaStreamSynchronize(stream())); }

inline void copy(void* to, const void* from, int64_t bytes) {
  expect_success(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
  wait_for_device();
}

inline std::string device_name() {
  cudaDeviceProp properties;
  expect_success(cudaGetDeviceProperties(&properties, 0));
  return properties.name;
}
#else
inline void* stream() { return nullptr; }
inline std::shared_ptr<void> allocate_on_device(int64_t bytes) { return emulator::allocate(bytes); }
inline void wait_for_device() {}
inline void copy(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }
inline std::string device_name() { return "the emulator"; }
#endif

}  // namespace gs::check
