// Finds out whether the kernels in this build can run on a card.
#include <mutex>

#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

__global__ void probe_kernel() {}

std::string probe(const Card& card) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (status == cudaSuccess) return "";
  cudaGetLastError();  // Or the next launch would be blamed.

  std::ostringstream text;
  text << "it was built with CUDA " << CUDART_VERSION / 1000 << "." << CUDART_VERSION % 1000 / 10;
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    text << ", and the driver of the " << card.name << " runs only CUDA " << driver_version()
         << ". Update the driver, or install Gradsmith again with an nvcc no newer than that";
  } else if (status == cudaErrorNoKernelImageForDevice ||
             status == cudaErrorInvalidDeviceFunction) {
    text << " for other cards than the " << card.name
         << ". Install it again with CUDAARCHS=" << card.capability;
  } else {
    text << ", which cannot start on the " << card.name << ": " << cudaGetErrorString(status);
  }
  return text.str();
}

}  // namespace

const std::string& CudaDevice::obstacle_on(const Card& card) {
  static auto* const mutex = new std::mutex;
  static auto* const known = new std::map<int, std::string>;
  const std::lock_guard lock(*mutex);
  const auto [entry, is_new] = known->try_emplace(card.ordinal);
  if (is_new) entry->second = probe(card);
  return entry->second;
}

}  // namespace gs::cuda
