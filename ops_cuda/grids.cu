// Launches the compiled code of users' CUDA kernels.
#include "core/error.h"
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

// A grid whose tapes would take more than this runs in several launches.
constexpr int64_t kMaxTapeBytes = 256 << 20;
// A block gets more shared memory than this only by asking.
constexpr int64_t kPlainSharedBytes = 48 * 1024;

}  // namespace

ThreadError CudaDevice::run_grid(const void* code, const LaunchJob& job) {
  Launch launch = job.launch;
  if (launch.shared_size > kPlainSharedBytes &&
      cudaFuncSetAttribute(code, cudaFuncAttributeMaxDynamicSharedMemorySize, launch.shared_size)) {
    cudaGetLastError();  // Or the next launch would be blamed.
    reject("a block needs ", launch.shared_size, " bytes of shared memory, which this GPU lacks");
  }
  const int64_t blocks = launch.grid.size();
  const int64_t tape_bytes = launch.block.size() * launch.tape_size * sizeof(*launch.tape);
  const int64_t at_once = std::clamp<int64_t>(kMaxTapeBytes / std::max<int64_t>(tape_bytes, 1), 1,
                                              std::min(blocks, kMaxBlocks));
  const auto tape = allocate(at_once * tape_bytes), error = allocate(sizeof(ThreadError));
  fill(error.get(), nullptr, sizeof(ThreadError));
  launch.tape = static_cast<long long*>(tape.get());
  launch.error = static_cast<ThreadError*>(error.get());

  const dim3 threads{launch.block.x, launch.block.y, launch.block.z};
  void* arguments[] = {&launch};
  for (launch.first_block = 0; launch.first_block < blocks; launch.first_block += at_once) {
    const unsigned count = std::min(at_once, blocks - launch.first_block);
    check(cudaLaunchKernel(code, dim3{count}, threads, arguments, launch.shared_size,
                           static_cast<cudaStream_t>(stream_)),
          "launch a kernel");
  }
  ThreadError found;
  read(error.get(), sizeof(found), &found);
  return found;
}

void CudaDevice::fill(void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  const auto stream = static_cast<cudaStream_t>(stream_);
  check(from ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)
             : cudaMemsetAsync(to, 0, bytes, stream),
        "fill a buffer");
}

}  // namespace gs::cuda
