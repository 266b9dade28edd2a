// Loads and launches the compiled loops of users' kernels.
#include "core/error.h"
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

// Enough threads to fill a large GPU, and the fewest steps that repay a copy of a fold's result.
constexpr int64_t kEnoughThreads = 1 << 18, kMinFoldSteps = 8;

}  // namespace

std::string CudaDevice::target() const {
#ifdef __CUDACC__
  int device, major, minor;
  check(cudaGetDevice(&device), "find its device");
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "describe it");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "describe it");
  return "sm_" + std::to_string(10 * major + minor);
#else
  return "emulator";
#endif
}

Device::Symbols CudaDevice::load(const std::string& path) {
#if defined(__CUDACC__) && CUDART_VERSION < 12080
  throw Unavailable("kernels run on a GPU only if Gradsmith is built with CUDA 12.8 or later");
#else
  cudaLibrary_t library;
  check(cudaLibraryLoadFromFile(&library, path.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "load a compiled kernel");
  return [library](const std::string& name) -> const void* {
    cudaKernel_t kernel;
    check(cudaLibraryGetKernel(&kernel, library, name.c_str()), "find a compiled kernel");
    return kernel;
  };
#endif
}

// A thread takes one segment of one item. Scatters are atomic, and share one copy.
NestCut CudaDevice::cut(const NestSize& size) const {
  int64_t segments = size.sweep;
  if (size.folded > 0) {
    const int64_t coalescing = size.lanes == NestSize::Lanes::kSweep ? kWarp : 1;
    segments = std::max(kEnoughThreads / std::max<int64_t>(size.items, 1), coalescing);
    segments = std::min(segments, size.sweep / kMinFoldSteps);
  }
  return {std::max<int64_t>(segments, 1), 0, 1};
}

void CudaDevice::run_nest(const void* code, Frame& frame, const NestSize&) {
  const int64_t threads = Shape{frame.items, frame.segments}.size();
  const unsigned blocks = std::min(ceil_div(threads, kThreads), kMaxBlocks);
  void* arguments[] = {&frame};
  check(cudaLaunchKernel(code, dim3{blocks}, dim3{kThreads}, arguments, 0,
                         static_cast<cudaStream_t>(stream_)),
        "launch a kernel");
}

void CudaDevice::read(const void* from, int64_t bytes, void* to) {
  const auto stream = static_cast<cudaStream_t>(stream_);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copy a value");
  check(cudaStreamSynchronize(stream), "finish the work on its stream");
}

}  // namespace gs::cuda
